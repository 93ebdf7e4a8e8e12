"""The client daemon: its connection to the server, and the worker that runs the app."""
