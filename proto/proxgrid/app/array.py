"""An array that never changes, and so can be shared between messages, threads and checkpoints."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from proxgrid.app.dtypes import NATIVE, dtype_name, numpy_dtype

if TYPE_CHECKING:
    import torch

Values = NDArray[Any]
Reader = Callable[[int, int], Values]
"""Gives the values from one flat index up to another."""

Form = tuple[str, tuple[int, ...]]

PIECE_BYTES = 1 << 20
SMALL_BYTES = 1 << 16
"""Below this, copying an array costs less than keeping track of it."""

form: Callable[[Array], Form] = operator.attrgetter("_dtype", "_shape")

allocator: ContextVar[Callable[[Array], Values | None] | None] = ContextVar(
    "allocator", default=None
)
"""Lets a worker place large new arrays where its daemon can send them without a copy."""


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


class Array:
    """A copy of a NumPy array or a torch tensor. Writing to the original does not change it."""

    __slots__ = ("__weakref__", "_dtype", "_shape", "_source", "_start", "nbytes", "size")

    _shape: tuple[int, ...]
    _source: Values | Reader
    """Flat, and of this dtype. It may hold other arrays too, and this one from `_start` on."""

    def __init__(
        self,
        ndarray: Values | np.generic | torch.Tensor | None = None,
        *,
        torch_tensor: torch.Tensor | None = None,
    ) -> None:
        if ndarray is not None and torch_tensor is not None:
            raise TypeError("an Array is made from a NumPy array or a torch tensor, not from both")
        values: Any = ndarray if torch_tensor is None else torch_tensor
        if isinstance(values, (np.ndarray, np.generic)):
            name, given = dtype_name(values.dtype), np.asarray(values)
        elif is_tensor(values):
            name, given = _tensor_values(values)
        else:
            raise TypeError(
                f"an Array is made from a NumPy array or a torch tensor, "
                f"not from {type(values).__name__}"
            )
        dtype = numpy_dtype(name)
        self._dtype, self._shape, self._start = name, given.shape, 0
        self.size, self.nbytes = given.size, given.nbytes
        allocate = allocator.get()
        if allocate is None or (place := allocate(self)) is None:
            self._source = given.astype(dtype, order="C").reshape(-1)
        else:
            place.reshape(given.shape)[...] = given
            self._source = place

    @classmethod
    def from_numpy_ndarray(cls, ndarray: Values) -> Self:
        return cls(ndarray)

    @classmethod
    def from_torch_tensor(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor)

    @staticmethod
    def backed_by(
        source: Values | Reader, dtype: str, shape: tuple[int, ...], start: int = 0
    ) -> Array:
        """Wrap flat values, or a reader of them, without a copy. They must not change."""
        return cut(source, dtype, [shape], start)[0]

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def numpy(self) -> Values:
        """A writable copy."""
        if isinstance(self._source, np.ndarray):
            return self._source[self._start : self._start + self.size].reshape(self._shape).copy()
        values = np.empty(self.size, numpy_dtype(self._dtype))
        start = 0
        for piece in self.pieces():
            values[start : start + piece.size] = piece
            start += piece.size
        return values.reshape(self._shape)

    def torch(self) -> torch.Tensor:
        """A writable copy, on the CPU."""
        import torch

        values = self.numpy()
        if self._dtype in NATIVE:
            return torch.from_numpy(values)
        bits = torch.from_numpy(values.view(f"u{values.itemsize}"))
        return bits.view(getattr(torch, self._dtype))

    def read(self, start: int = 0, stop: int = sys.maxsize) -> Values:
        """A flat range, by indices from 0 up, to look at now: neither write to it nor keep it."""
        source, first = self._source, self._start
        stop = stop if stop < self.size else self.size
        if isinstance(source, np.ndarray):
            return source[first + start : first + stop]
        return source(first + start, first + stop)

    def pieces(self) -> Iterator[Values]:
        """All the values, by `read`, a little at a time."""
        step = PIECE_BYTES // numpy_dtype(self._dtype).itemsize
        for start in range(0, self.size, step):
            yield self.read(start, start + step)

    def detach(self) -> None:
        """Move the values into memory of their own, so that what backed them can be reused."""
        self._source, self._start = self.numpy().reshape(-1), 0

    def __eq__(self, other: object) -> bool:
        """Whether the dtype, the shape and every bit agree."""
        if self is other:
            return True
        if not isinstance(other, Array):
            return NotImplemented
        if self._dtype != other._dtype or self._shape != other._shape:
            return False
        # Arrays that differ mostly do so from the start.
        if self.read(0, 32).tobytes() != other.read(0, 32).tobytes():
            return False
        return all(
            np.array_equal(ours.view(np.uint8), theirs.view(np.uint8))
            for ours, theirs in zip(self.pieces(), other.pieces(), strict=True)
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Array.backed_by, (self.numpy().reshape(-1), self._dtype, self._shape)

    def __repr__(self) -> str:
        return f"Array(dtype={self._dtype}, shape={self._shape})"


def cut(
    source: Values | Reader, dtype: str, shapes: Iterable[tuple[int, ...]], start: int = 0
) -> list[Array]:
    """Arrays that follow each other in a flat source, from `start` on. It must not change."""
    arrays, itemsize = [], numpy_dtype(dtype).itemsize
    for shape in shapes:
        array, size = Array.__new__(Array), math.prod(shape)
        array._source, array._start = source, start
        array._dtype, array._shape = dtype, shape
        array.size, array.nbytes = size, size * itemsize
        arrays.append(array)
        start += size
    return arrays


def _tensor_values(tensor: torch.Tensor) -> tuple[str, Values]:
    import torch

    if tensor.layout != torch.strided:
        raise TypeError(f"tensors of layout {tensor.layout} are not supported; use .to_dense()")
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = numpy_dtype(name)
    if name in NATIVE:
        return name, tensor.numpy(force=True)
    bits = tensor.detach().view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    return name, bits.numpy(force=True).view(dtype)
