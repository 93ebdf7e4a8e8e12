"""What a server app imports."""

from proxgrid.serverapp.grid import Grid
from proxgrid.serverapp.round import Round
from proxgrid.serverapp.server_app import ServerApp

__all__ = ["Grid", "Round", "ServerApp"]
