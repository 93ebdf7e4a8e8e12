"""A subclass of FedProx that decays the learning rate and looks at the replies."""
