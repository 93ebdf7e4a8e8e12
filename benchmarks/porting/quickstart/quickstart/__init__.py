"""A PyTorch model with BatchNorm under FedAvg, evaluated on the nodes and on the server."""
