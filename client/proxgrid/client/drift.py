"""How far a reply's arrays are from the task's."""

import itertools

import numpy as np

from proxgrid.app import Array
from proxgrid.app.array import Values
from proxgrid.app.dtypes import is_float
from proxgrid.wire.codec import Key

PIECE = 1 << 16
SMALL = 1 << 12


def squared_distances(new: dict[Key, Array], bases: dict[Key, Array]) -> dict[Key, float]:
    """For the floating-point arrays, matched by name even if their records' names differ."""
    if not new.keys() <= bases.keys():
        by_name = {name: array for (_, name), array in reversed(bases.items())}
        bases = {key: bases.get(key) or by_name[key[1]] for key in new if key[1] in by_name}
    found: dict[Key, float] = {}
    small: dict[tuple[str, str, int], list[Key]] = {}
    with np.errstate(all="ignore"):
        for i, (key, array) in enumerate(new.items()):
            base = bases.get(key)
            if not (base and array.size and base.shape == array.shape and is_float(array.dtype)):
                continue
            if array.size <= SMALL:
                small.setdefault((array.dtype, base.dtype, i // 256), []).append(key)
                continue
            found[key] = 0.0
            for start in range(0, array.size, PIECE):
                moved = _difference(
                    array.read(start, start + PIECE), base.read(start, start + PIECE)
                )
                found[key] += float(moved.dot(moved))
        # Small arrays are taken end to end, because for them each call of NumPy is the cost.
        for keys in small.values():
            ours, theirs = (np.concatenate([x[key].read() for key in keys]) for x in (new, bases))
            moved = _difference(ours, theirs)
            starts = [0, *itertools.accumulate([new[key].size for key in keys[:-1]])]
            found.update(zip(keys, np.add.reduceat(moved * moved, starts).tolist(), strict=True))
    return found


def _difference(ours: Values, theirs: Values) -> Values:
    wide = np.float64 if ours.itemsize == 8 else np.float32
    moved: Values = ours.astype(wide, copy=False) - theirs.real.astype(wide, copy=False)
    return moved
