"""Softmax regression on synthetic data, trained with FedProx in NumPy."""
