"""Arithmetic on models a block at a time, so that memory stays flat and the work stays in cache."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from proxgrid.app import Array, ArrayRecord
from proxgrid.app.array import Values, cut
from proxgrid.app.dtypes import PACKED, dtype_name, is_float, numpy_dtype, widened
from proxgrid.app.errors import ProxgridError
from proxgrid.app.stretches import joined

BLOCK_VALUES = 1 << 17
STACK_VALUES = 1 << 19
SLAB_VALUES = 1 << 22
"""Results share allocations of this size: NumPy asks for huge pages, which are far cheaper to
touch, only for large ones."""
THREADS = min(os.cpu_count() or 1, 4)

Model = Mapping[str, Array]


class NotFinite(Exception):
    """A result has NaN or infinity where the sent model has none: look for the reply at fault."""


class Block(NamedTuple):
    """A flat range of one large array, or several whole small ones of one dtype, end to end."""

    dtype: str
    names: tuple[str, ...]
    start: int
    stop: int

    def read(self, model: Model) -> Values:
        """This block of a model, in that model's dtype. Do not write to it.

        A complex number is given as two real ones, so that no rule needs a case for it.
        """
        if len(self.names) == 1:
            values = model[self.names[0]].read(self.start, self.stop)
        else:
            values = joined(map(model.__getitem__, self.names))
            values = values if values.base is None else values.copy()
        if self.dtype == "complex64":
            return values.astype(np.complex64, copy=False).view(np.float32)
        return values


def blocks(like: Model, size: int = BLOCK_VALUES) -> Iterator[Block]:
    """Blocks of at most `size` values that cover a model."""
    names: dict[str, list[str]] = {}
    filled: dict[str, int] = {}
    for name, array in like.items():
        dtype = array.dtype
        # To join arrays costs a copy, which pays only if they are small.
        if array.size > size // 4:
            for start in range(0, array.size, size):
                yield Block(dtype, (name,), start, min(start + size, array.size))
            continue
        if filled.get(dtype, 0) + array.size > size:
            yield Block(dtype, tuple(names.pop(dtype)), 0, filled.pop(dtype))
        names.setdefault(dtype, []).append(name)
        filled[dtype] = filled.get(dtype, 0) + array.size
    for dtype, rest in names.items():
        yield Block(dtype, tuple(rest), 0, filled[dtype])


def stack_size(models: int) -> int:
    """A size for blocks that are read from all models at once, so that more take no more memory."""
    return max(min(STACK_VALUES // models, BLOCK_VALUES), 1)


def allocate(
    like: Model, size: int = BLOCK_VALUES, retype: Callable[[str], str] = str
) -> tuple[ArrayRecord, dict[Block, Values]]:
    """A blank model with the names and shapes of `like`, and where to write each of its blocks."""
    arrays, places = dict(like.items()), {}  # Each is replaced, and keeps its place in the order.
    left: dict[str, int] = defaultdict(int)
    for array in like.values():
        left[array.dtype] += array.size
    spare: dict[str, Values] = {}
    for block in blocks(like, size):
        if block.start == 0:
            kind, dtype = block.dtype, retype(block.dtype)
            members = [like[name] for name in block.names]
            count = sum([array.size for array in members])
            if kind not in spare or spare[kind].size < count:
                spare[kind] = np.empty(max(count, min(left[kind], SLAB_VALUES)), numpy_dtype(dtype))
            whole, spare[kind] = spare[kind][:count], spare[kind][count:]
            left[kind] -= count
            made = cut(whole, dtype, [array.shape for array in members])
            arrays.update(zip(block.names, made, strict=True))
        place = whole[block.start : block.stop]
        places[block] = place.view(np.float32) if dtype == "complex64" else place
    return ArrayRecord.unchecked(arrays), places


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
    model, places = allocate(like, size)
    work = iter(list(places))

    def fill() -> None:
        with np.errstate(all="ignore"):
            for block in work:
                if block.dtype == PACKED:
                    raise ProxgridError(
                        f"array {block.names[0]!r} cannot be aggregated: its dtype is {PACKED}"
                    )
                if spoilt(round_into(places[block], compute(block)), block, sent):
                    raise NotFinite

    if sum([place.size for place in places.values()]) < 2 * size:
        fill()
    else:
        with ThreadPoolExecutor(THREADS) as pool:
            helpers = [pool.submit(fill) for _ in range(THREADS - 1)]
            fill()
            for helper in helpers:
                helper.result()
    return model


def round_into(out: Values, values: Values) -> Values:
    """Store the nearest values. Returns whichever of the two would show NaN or an overflow."""
    if values.dtype == np.float64 and dtype_name(out.dtype) == "bfloat16":
        _round_to_bfloat16(out, values)
        return out
    if values.dtype == out.dtype or out.dtype.kind not in "biu":
        np.copyto(out, values, casting="unsafe")
        return out
    values = values.astype(np.float64, copy=False)
    if out.dtype.kind == "b":
        np.greater(values, 0.5, out=out)
    else:
        limits = np.iinfo(out.dtype)
        highest = limits.max if limits.bits < 64 else np.nextafter(float(limits.max), 0)
        np.copyto(out, np.clip(np.rint(values), limits.min, highest), casting="unsafe")
    return values


def _round_to_bfloat16(out: Values, values: Values) -> None:
    """As ml_dtypes does, several times as fast: a float32's upper half, with ties to even."""
    narrow = values.astype(np.float32)
    bits = narrow.view(np.uint32)
    out.view(np.uint16)[:] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    # That is wrong only for NaN, and where the first rounding made a tie.
    odd = np.flatnonzero(((bits & 0xFFFF == 0x8000) & (narrow != values)) | np.isnan(narrow))
    out[odd] = values[odd].astype(out.dtype)


def spoilt(values: Values, block: Block, sent: Model | None) -> bool:
    """Whether there is NaN or infinity at a place where the sent model has none."""
    finite = np.isfinite(widened(values))
    if finite.all():
        return False
    return sent is None or bool((~finite & np.isfinite(block.read(sent))).any())


def weighted_mean(models: Sequence[Model], weights: Sequence[float]) -> Callable[[Block], Values]:
    """For `assemble`: the mean of the models, which are read one at a time."""
    return lambda block: mean(map(block.read, models), weights, block.dtype)


def mean(rows: Iterable[Values], weights: Sequence[float], dtype: str) -> Values:
    """A new array: the mean in double precision, summed in the order given.

    Where all rows agree, rounding it to `dtype` gives their value.
    """
    # Scaling by a power of two loses nothing, and with a total below 1 the sum cannot overflow.
    exponent = math.frexp(max(weights))[1] + len(weights).bit_length()
    weights = [math.ldexp(weight, -exponent) for weight in weights]
    pairs = zip(map(widened, rows), weights, strict=True)
    first, weight = next(pairs)
    total: Values = first.astype(np.float64)
    total *= weight
    term = np.empty_like(total)
    # Rounding to a narrower dtype undoes the error of the sum. These have no bits to spare.
    agree = np.ones(total.size, bool) if dtype in ("float64", "int64", "uint64") else None
    for values, weight in pairs:
        np.copyto(term, values, casting="unsafe")
        term *= weight
        total += term
        if agree is not None:
            agree &= values == first
    total /= math.fsum(weights)
    if agree is None:
        return total
    if not is_float(dtype) and first.dtype == dtype and np.isfinite(total).all():
        rounded = np.empty_like(first)
        round_into(rounded, total)
        total = rounded
    np.copyto(total, first, where=agree, casting="unsafe")
    return total
