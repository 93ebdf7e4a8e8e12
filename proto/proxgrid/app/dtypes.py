"""The dtypes that an Array can have: those that safetensors stores, by their torch names."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

NATIVE = frozenset(
    ["bool", "float16", "float32", "float64", "complex64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)
PACKED = "float4_e2m1fn_x2"
"""Two values to a byte. NumPy has no such type, and sees the bytes."""
EXTENDED = frozenset(
    ["bfloat16", PACKED]
    + [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in NATIVE:
        return np.dtype(name)
    if name not in EXTENDED:
        raise TypeError(
            f"arrays of dtype {name[:40]} are not supported; "
            f"convert to one of {', '.join(sorted(NATIVE))}, bfloat16 or a float8"
        )
    import ml_dtypes

    return np.dtype(np.uint8 if name == PACKED else getattr(ml_dtypes, name))


@functools.lru_cache(maxsize=64)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which NumPy works out slowly each time."""
    return dtype.name


def widened(values: NDArray[Any]) -> NDArray[Any]:
    """bfloat16 as the float32 whose upper half it is, in half the time that ml_dtypes takes."""
    if values.itemsize != 2 or dtype_name(values.dtype) != "bfloat16":
        return values
    return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)


def is_float(name: str) -> bool:
    """Whether its values are real floating-point numbers that NumPy can compute with."""
    return "float" in name and name != PACKED
