"""The head of a pretrained ResNet-18, trained with FedProx on a frozen backbone."""
