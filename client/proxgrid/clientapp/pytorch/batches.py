"""What the ready-made loops take from a loader: its batches, and how much it holds."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from proxgrid.app.errors import ProxgridError

Loader = Iterable[Any]
"""A DataLoader, or any other collection of batches that are `(inputs, targets)` tensors."""


def batches(loader: Loader, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in loader:
        inputs, targets = _pair(batch)
        yield inputs.to(device), targets.to(device)


def extent(loader: Loader) -> tuple[int, int]:
    """Its numbers of examples and of batches. A loader that cannot tell is read through once."""
    if isinstance(loader, Iterator):
        raise ProxgridError(
            f"a {type(loader).__name__} can be read only once; pass a DataLoader or a list"
        )
    if isinstance(loader, DataLoader) and loader.batch_sampler is not None:
        dataset, sampler = loader.dataset, getattr(loader.batch_sampler, "sampler", None)
        if isinstance(dataset, IterableDataset) and isinstance(dataset, Sized):
            return len(dataset), len(loader)
        if isinstance(dataset, Sized) and isinstance(sampler, Sized):
            # A sampler may pick out this node's part of a larger set, or repeat examples.
            return min(len(dataset), len(sampler)), len(loader)
    sizes = [len(_pair(batch)[1]) for batch in loader]
    return sum(sizes), len(sizes)


def _pair(batch: object) -> tuple[Tensor, Tensor]:
    match batch:
        case [Tensor() as inputs, Tensor() as targets] if targets.ndim > 0:
            return inputs, targets
    found = type(batch).__name__
    if isinstance(batch, list | tuple):
        parts = (tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in batch[:5])
        found = f"({', '.join(map(str, parts))})"
    raise ProxgridError(
        f"a batch must be two tensors, (inputs, targets), with a row for each example, not "
        f"{found}; give the DataLoader a collate_fn, or write your own loop around `proximal`"
    )
