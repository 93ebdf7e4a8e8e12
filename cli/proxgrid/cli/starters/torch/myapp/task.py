"""The model and the data. Replace these with your own.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak, from the UCI Machine Learning Repository: 1,797 of 8 × 8 pixels, from 0 to 16.
"""

import functools
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from proxgrid.app.errors import ProxgridError
from proxgrid.clientapp.partition import dirichlet

# The model is so small that more threads only get in each other's way. Remove this for a large one.
torch.set_num_threads(1)

TEST_SIZE = 360
ALPHA = 0.5  # the lower, the more the nodes differ in which digits they have

Values = NDArray[Any]
Loader = DataLoader[tuple[torch.Tensor, ...]]


class Net(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 10),
        )


@functools.cache
def digits() -> tuple[Values, Values]:
    """All the images and labels, shuffled in the same way in every process."""
    from sklearn.datasets import load_digits  # slow to import, and not needed with a file

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return x[order], y[order]


@functools.cache
def load_test_data() -> Loader:
    x, y = digits()
    return DataLoader(dataset(x[:TEST_SIZE], y[:TEST_SIZE]), batch_size=256)


@functools.cache
def load_partition(partition: int, num_partitions: int, seed: int = 0) -> tuple[Loader, Loader]:
    """One node's part of the digits that are not kept for the test."""
    if not 0 <= partition < num_partitions:
        raise ProxgridError(
            f"partition-id is {partition}, but with num-partitions={num_partitions} "
            f"it must be from 0 to {num_partitions - 1}"
        )
    x, y = (values[TEST_SIZE:] for values in digits())
    mine = dirichlet(y, num_partitions, ALPHA, min_size=10, seed=seed)[partition]
    return loaders(x[mine], y[mine])


@functools.cache
def load_file(name: str) -> tuple[Loader, Loader]:
    """A node's own images and labels, as `np.savez(name, x=x, y=y)` wrote them."""
    path = Path(name).expanduser().absolute()
    try:
        with path.open("rb") as stream, NpzFile(stream, allow_pickle=False) as file:
            x, y = file["x"], file["y"]
    except (OSError, BadZipFile, KeyError, ValueError) as error:
        raise ProxgridError(f"cannot read arrays x and y from the .npz {path}: {error}") from None
    if x.shape[1:] not in [(64,), (8, 8), (1, 8, 8)] or y.shape != x.shape[:1] or not len(y):
        raise ProxgridError(
            f"{path} must have some images x of shape (n, 8, 8) or (n, 64) and labels y of shape "
            f"(n,), not {x.shape} and {y.shape}"
        )
    if x.dtype.kind not in "iuf" or not ((x >= 0) & (x <= 16)).all():
        raise ProxgridError(f"the pixels x in {path} must be numbers from 0 to 16; rescale them")
    if y.dtype.kind not in "iuf" or not np.isin(y, range(10)).all():
        raise ProxgridError(f"the labels y in {path} must be whole numbers from 0 to 9")
    order = np.random.default_rng(0).permutation(len(y))
    return loaders(x[order], y[order])


def loaders(x: Values, y: Values) -> tuple[Loader, Loader]:
    """Nine tenths for training, and one for validation."""
    cut = len(y) // 10
    return (
        DataLoader(dataset(x[cut:], y[cut:]), batch_size=32, shuffle=True),
        DataLoader(dataset(x[:cut], y[:cut]), batch_size=256),
    )


def dataset(x: Values, y: Values) -> TensorDataset:
    images = torch.from_numpy(x.astype(np.float32).reshape(-1, 1, 8, 8) / 16)
    return TensorDataset(images, torch.from_numpy(y.astype(np.int64)))
