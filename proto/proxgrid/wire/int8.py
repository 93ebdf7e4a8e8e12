"""ENCODING_INT8: an array as its difference from a base, with a scale for each block of values."""

import numpy as np

from proxgrid.app import Array
from proxgrid.app.array import Values, form
from proxgrid.app.dtypes import numpy_dtype

BLOCK = 256
DTYPES = frozenset(["float16", "bfloat16", "float32", "float64"])
MIN_VALUES = 1024
STATISTICS = ("running_mean", "running_var")
_PIECE = 256 * BLOCK


def encoded_size(count: int) -> int:
    return 4 * _blocks(count) + count


def encode(
    name: str, array: Array, base: Array | None, owed: Array | None = None
) -> tuple[Array, Array] | None:
    """The step from `base` to `array` plus `owed`, and what rounding leaves owed after it.

    None if the array must travel exactly: it is small, not floating-point or not finite; a
    statistic, by its name or by having no negative value (as a variance must not get one); or no
    nearer to its base than to zero, and so no new version of it.
    """
    count = array.size
    if array.dtype not in DTYPES or count < MIN_VALUES or name.endswith(STATISTICS):
        return None
    if base is None or form(base) != form(array):
        return None
    step, left = np.empty(encoded_size(count), np.uint8), np.empty(count, np.float32)
    scales = step[: 4 * _blocks(count)].view(np.float32)
    levels = step[scales.nbytes :].view(np.int8)
    wide, negative, moved, length = _wide(array), False, 0.0, 0.0
    with np.errstate(all="ignore"):
        for start in range(0, count, _PIECE):
            stop = min(start + _PIECE, count)
            values = array.read(start, stop).astype(wide, copy=False)
            negative = negative or bool(values.min() < 0)
            rows = np.zeros((_blocks(stop - start), BLOCK), wide)
            wanted = rows.reshape(-1)[: stop - start]
            np.subtract(values, base.read(start, stop).astype(wide, copy=False), out=wanted)
            moved += float(np.dot(wanted, wanted))
            length += float(np.dot(values, values))
            if owed is not None and owed.size == count:
                wanted += owed.read(start, stop)
            scale = (np.abs(rows).max(axis=1, keepdims=True) / 127).astype(np.float32)
            rounded = np.rint(rows / np.where(scale > 0, scale, 1)).clip(-127, 127)
            scales[start // BLOCK : _blocks(stop)] = scale[:, 0]
            levels[start:stop] = rounded.reshape(-1)[: stop - start]
            left[start:stop] = (rows - rounded * scale).reshape(-1)[: stop - start]
    if not (negative and moved <= length < np.inf and np.isfinite(scales).all()):
        return None
    return Array.backed_by(step, "uint8", step.shape), Array.backed_by(left, "float32", (count,))


def apply(base: Array, step: Array) -> Array:
    """`base` after the step, worked out as it is read. Every machine gets the same bits."""
    wide, first_level = _wide(base), 4 * _blocks(base.size)

    def read(start: int, stop: int) -> Values:
        scales = step.read(4 * (start // BLOCK), 4 * _blocks(stop)).view(np.float32)
        values = step.read(first_level + start, first_level + stop).view(np.int8).astype(wide)
        with np.errstate(all="ignore"):
            values *= np.repeat(scales, BLOCK)[start % BLOCK :][: stop - start]
            values += base.read(start, stop).astype(wide, copy=False)
            return values.astype(numpy_dtype(base.dtype), copy=False)

    return Array.backed_by(read, base.dtype, base.shape)


def _blocks(count: int) -> int:
    return -(-count // BLOCK)


def _wide(array: Array) -> type[np.floating]:
    return np.float64 if array.dtype == "float64" else np.float32
