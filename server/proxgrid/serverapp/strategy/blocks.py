"""Arithmetic on models a block at a time, so that memory stays flat and the work stays in cache."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from proxgrid.app import Array, ArrayRecord
from proxgrid.app.array import Values
from proxgrid.app.dtypes import PACKED, is_float, numpy_dtype
from proxgrid.app.errors import ProxgridError

BLOCK_VALUES = 1 << 16
THREADS = min(os.cpu_count() or 1, 4)

Model = Mapping[str, Array]


class NotFinite(Exception):
    """A result has NaN or infinity where the sent model has none: look for the reply at fault."""


@dataclass(frozen=True, slots=True)
class Block:
    """A flat range of one large array, or several whole small ones of one dtype, end to end."""

    dtype: str
    names: tuple[str, ...]
    start: int
    stop: int

    def read(self, model: Model) -> Values:
        """This block of a model, in that model's dtype. Do not write to it."""
        if len(self.names) == 1:
            return model[self.names[0]].read(self.start, self.stop)
        return np.concatenate([model[name].read() for name in self.names])


def blocks(like: Model, size: int = BLOCK_VALUES) -> Iterator[Block]:
    """Blocks of at most `size` values that cover a model."""
    names: dict[str, list[str]] = {}
    filled: dict[str, int] = {}
    for name, array in like.items():
        dtype = array.dtype
        if array.size > size // 2:
            for start in range(0, array.size, size):
                yield Block(dtype, (name,), start, min(start + size, array.size))
            continue
        if filled.get(dtype, 0) + array.size > size:
            yield Block(dtype, tuple(names.pop(dtype)), 0, filled.pop(dtype))
        names.setdefault(dtype, []).append(name)
        filled[dtype] = filled.get(dtype, 0) + array.size
    for dtype, rest in names.items():
        yield Block(dtype, tuple(rest), 0, filled[dtype])


def assemble(
    like: Model,
    compute: Callable[[Block], Values],
    sent: Model | None = None,
    size: int = BLOCK_VALUES,
) -> ArrayRecord:
    """A model with the names, shapes and dtypes of `like`, from `compute` rounded once.

    `compute` is called on several threads. Raises NotFinite unless `sent` excuses every value that
    is not finite.
    """
    flats: dict[str, Values] = {}
    work: list[tuple[Block, Values]] = []
    for block in blocks(like, size):
        first = block.names[0]
        if block.dtype == PACKED:
            raise ProxgridError(f"array {first!r} cannot be aggregated: its dtype is {PACKED}")
        if block.start == 0:
            sizes = [like[name].size for name in block.names]
            whole, start = np.empty(sum(sizes), numpy_dtype(block.dtype)), 0
            for name, length in zip(block.names, sizes, strict=True):
                flats[name] = whole[start : start + length]
                start += length
        work.append((block, whole[block.start : block.stop]))

    def fill(share: Sequence[tuple[Block, Values]]) -> None:
        with np.errstate(all="ignore"):
            for block, out in share:
                if spoilt(round_into(out, compute(block), block.dtype), block, sent):
                    raise NotFinite

    if len(work) < 8:
        fill(work)
    else:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(fill, [work[i::THREADS] for i in range(THREADS)]))
    return ArrayRecord.unchecked(
        {name: Array.backed_by(flats[name], x.dtype, x.shape) for name, x in like.items()}
    )


def round_into(out: Values, values: Values, dtype: str) -> Values:
    """Store the nearest values. Returns whichever of the two would show NaN or an overflow."""
    if values.dtype == out.dtype or is_float(dtype) or out.dtype.kind == "c":
        np.copyto(out, values, casting="unsafe")
        return out
    if dtype == "bool":
        np.greater(values, 0.5, out=out)
    else:
        limits = np.iinfo(out.dtype)
        highest = limits.max if limits.bits < 64 else np.nextafter(float(limits.max), 0)
        np.copyto(out, np.clip(np.rint(values), limits.min, highest), casting="unsafe")
    return values


def spoilt(values: Values, block: Block, sent: Model | None) -> bool:
    """Whether there is NaN or infinity at a place where the sent model has none."""
    finite = np.isfinite(values)
    if finite.all():
        return False
    return sent is None or bool((~finite & np.isfinite(block.read(sent))).any())


def weighted_mean(models: Sequence[Model], weights: Sequence[float]) -> Callable[[Block], Values]:
    """For `assemble`: the mean in double precision, summed in the order given."""
    # Scaling by a power of two loses nothing, and with a total below 1 the sum cannot overflow.
    exponent = math.frexp(max(weights))[1] + len(weights).bit_length()
    scaled = [math.ldexp(weight, -exponent) for weight in weights]
    total = math.fsum(scaled)

    def compute(block: Block) -> Values:
        wide = np.complex128 if block.dtype == "complex64" else np.float64
        first = block.read(models[0])
        mean: Values = first.astype(wide)
        mean *= scaled[0]
        term = np.empty_like(mean)
        # Rounding to a narrower dtype gives back a value on which all agree. These need help.
        agree = np.ones(mean.size, bool) if block.dtype in ("float64", "int64", "uint64") else None
        for model, weight in zip(models[1:], scaled[1:], strict=True):
            values = block.read(model)
            np.copyto(term, values, casting="unsafe")
            term *= weight
            mean += term
            if agree is not None:
                agree &= values == first
        mean /= total
        if agree is None:
            return mean
        if block.dtype != "float64" and first.dtype == block.dtype and np.isfinite(mean).all():
            rounded = np.empty_like(first)
            round_into(rounded, mean, block.dtype)
            mean = rounded
        return np.where(agree, first, mean)

    return compute
