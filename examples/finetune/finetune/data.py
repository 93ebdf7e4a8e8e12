"""scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak,
from the UCI Machine Learning Repository: 1,797 images of 8 × 8 pixels, from 0 to 16.
"""

import functools

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, TensorDataset

from proxgrid.clientapp.partition import dirichlet

# Of ImageNet, on which the backbone was trained.
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)

Loader = DataLoader[tuple[torch.Tensor, ...]]


@functools.cache
def load_partition(partition: int, num_partitions: int, pixels: int) -> tuple[Loader, Loader]:
    """One node's uneven share of the classes: four fifths for training and one for testing."""
    x, y = load_digits(return_X_y=True)
    mine = dirichlet(y, num_partitions, 1.0, min_size=10, seed=0)[partition]
    mine = np.random.default_rng(0).permutation(mine)
    grey = torch.from_numpy(x[mine] / 16).float().view(-1, 1, 8, 8)
    images = (interpolate(grey, size=pixels, mode="bilinear") - MEAN) / STD
    labels, cut = torch.from_numpy(y[mine]).long(), len(mine) // 5
    return (
        DataLoader(TensorDataset(images[cut:], labels[cut:]), batch_size=32, shuffle=True),
        DataLoader(TensorDataset(images[:cut], labels[:cut]), batch_size=64),
    )
