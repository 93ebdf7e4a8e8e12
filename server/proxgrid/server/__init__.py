"""The server daemon: the Grid service, the roster of nodes, and the record of each run."""
