"""Checks of the arguments that strategies are built with."""

import math
from numbers import Integral, Real


def number(name: str, value: float, low: float = 0.0, high: float = math.inf) -> float:
    """`value` as a float, if it is a finite number from `low` to `high`."""
    wanted = f"a number from {low:g} " + ("up" if high == math.inf else f"to {high:g}")
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be {wanted}, not {value!r}")
    if not (math.isfinite(value) and low <= value <= high):
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    return float(value)


def below(name: str, value: float, limit: float) -> float:
    if number(name, value, high=limit) == limit:
        raise ValueError(f"{name} must be less than {limit:g}, not {value!r}")
    return float(value)


def positive(name: str, value: float) -> float:
    if number(name, value) == 0:
        raise ValueError(f"{name} must be more than 0, not {value!r}")
    return float(value)


def count(name: str, value: int, low: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < low:
        raise ValueError(f"{name} must be at least {low}, not {value!r}")
    return int(value)
