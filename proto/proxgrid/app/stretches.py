"""Arrays that lie end to end in memory, handled as one: for small ones, each call is the cost."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from proxgrid.app.array import SMALL_BYTES, Array, Values, cut
from proxgrid.app.dtypes import NATIVE, dtype_name


def stretches(arrays: Iterable[Array]) -> list[Array]:
    """The same values in fewer arrays: those that follow each other in a source become one.

    A stretch ends where a payload would have padding, so they make the same payload too.
    """
    firsts: list[Array] = []
    sizes, source, stop = [], None, None
    for array in arrays:
        if array._start != stop or array._source is not source:
            firsts.append(array)
            sizes.append(array.size)
            source = array._source
        else:
            sizes[-1] += array.size
        stop = None if array.nbytes & 7 else array._start + array.size
    return [
        x if size == x.size else Array.backed_by(x._source, x._dtype, (size,), x._start)
        for x, size in zip(firsts, sizes, strict=True)
    ]


def joined(arrays: Iterable[Array]) -> Values:
    """Their values end to end, on the terms of `Array.read`."""
    parts = [array.read() for array in stretches(arrays)]
    try:
        return np.concatenate(parts) if len(parts) > 1 else parts[0]
    except TypeError:  # no common dtype, as with float16 and bfloat16
        return np.concatenate(parts, dtype=np.float64, casting="unsafe")


def copy_small(values: Iterable[Any]) -> list[Any]:
    """The same values, with small NumPy arrays as Arrays that were copied a stretch at a time.

    An Array keeps its whole stretch in memory, so none has more than SMALL_BYTES.
    """
    groups: list[tuple[str, list[Any]]] = []
    room = 0
    for value in values:
        small = type(value) is np.ndarray and value.nbytes < SMALL_BYTES
        dtype, nbytes = (dtype_name(value.dtype), value.nbytes) if small else ("", 0)
        if not groups or dtype != groups[-1][0] or nbytes > room:
            groups.append((dtype, []))
            room = SMALL_BYTES
        groups[-1][1].append(value)
        room -= nbytes
    copied: list[Any] = []
    for dtype, group in groups:
        if dtype in NATIVE:
            copied += cut(np.concatenate(group, None, dtype=dtype), dtype, [x.shape for x in group])
        else:
            copied += group
    return copied
