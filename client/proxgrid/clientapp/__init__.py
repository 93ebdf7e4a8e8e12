"""What a client app imports."""

from proxgrid.clientapp.client_app import ClientApp, ClientAppCallable, Mod

__all__ = ["ClientApp", "ClientAppCallable", "Mod"]
