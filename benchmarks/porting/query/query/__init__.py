"""Federated statistics without a strategy: the server app drives the Grid by hand."""
