"""How far a reply's arrays are from the task's."""

import math

import numpy as np

from proxgrid.app import Array
from proxgrid.app.array import Values
from proxgrid.app.dtypes import is_float, widened
from proxgrid.app.stretches import joined
from proxgrid.wire.layout import Key

PIECE = 1 << 16
SMALL, SMALL_AT_ONCE = 1 << 12, 256


@np.errstate(all="ignore")
def distance(new: dict[Key, Array], bases: dict[Key, Array]) -> float:
    """Over the floating-point arrays, matched by name even if their records' names differ."""
    if not new.keys() <= bases.keys():
        by_name = {name: array for (_, name), array in reversed(bases.items())}
        bases = {key: bases.get(key) or by_name[key[1]] for key in new if key[1] in by_name}
    by_dtypes: dict[tuple[str, str], list[tuple[Array, Array]]] = {}
    for key, array in new.items():
        if (base := bases.get(key)) and base.shape == array.shape:
            by_dtypes.setdefault((array.dtype, base.dtype), []).append((array, base))
    total = 0.0
    for (dtype, _), pairs in by_dtypes.items():
        if is_float(dtype):
            total += _squared_distance(pairs)
    return math.sqrt(total)


def _squared_distance(pairs: list[tuple[Array, Array]]) -> float:
    total, ours, theirs = 0.0, [], []
    for array, base in pairs:
        if array.size <= SMALL:
            ours.append(array)
            theirs.append(base)
            continue
        for start in range(0, array.size, PIECE):
            total += _squares(array.read(start, start + PIECE), base.read(start, start + PIECE))
    # Small arrays are taken end to end, because for them each call of NumPy is the cost.
    for start in range(0, len(ours), SMALL_AT_ONCE):
        some = slice(start, start + SMALL_AT_ONCE)
        total += _squares(joined(ours[some]), joined(theirs[some]))
    return total


def _squares(ours: Values, theirs: Values) -> float:
    wide = np.float64 if ours.itemsize == 8 else np.float32
    moved = widened(ours).astype(wide, copy=False) - widened(theirs).real.astype(wide, copy=False)
    return float(moved.dot(moved))
