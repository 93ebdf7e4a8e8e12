"""A small CNN for handwritten digits, trained with FedProx in PyTorch."""
