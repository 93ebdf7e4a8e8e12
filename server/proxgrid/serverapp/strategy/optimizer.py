"""Strategies that take the nodes' mean change as a gradient for an optimizer on the server."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase

import numpy as np

from proxgrid.app import Array, ArrayRecord
from proxgrid.app.array import Values
from proxgrid.app.dtypes import is_float
from proxgrid.serverapp.strategy.blocks import Block, NotFinite, allocate, assemble, weighted_mean
from proxgrid.serverapp.strategy.fedavg import changed, replaced
from proxgrid.serverapp.strategy.fedprox import Variant
from proxgrid.serverapp.strategy.replies import Update


@dataclass(eq=False)
class ServerOptimizer(Variant):
    """Integers, bools and arrays whose names match a pattern in `statistics` are only averaged.

    Moments are in single precision, unless the array is float64. An array has none until some node
    changes it, so that a frozen part of the model costs nothing.
    """

    _: KW_ONLY
    statistics: Sequence[str] = ("*running_mean", "*running_var")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.statistics, str):
            raise TypeError(f"statistics is a list of patterns: write [{self.statistics!r}]")
        self.statistics = tuple(self.statistics)
        self.moments: list[ArrayRecord] = []

    @abstractmethod
    def initial_moments(self) -> list[float]:
        """The value that each of the optimizer's moments starts from."""

    @abstractmethod
    def step(self, delta: Values, old: list[Values], new: list[Values]) -> Values:
        """For one block: write the `new` moments, and return a scratch array to add to the model.

        `delta` is the mean of the nodes' models less the sent one, and may be overwritten.
        """

    def combine(
        self, updates: Sequence[Update], like: ArrayRecord, sent: ArrayRecord | None
    ) -> ArrayRecord:
        if sent is None:
            return super().combine(updates, like, sent)
        models = [update.arrays for update in updates]
        mean = weighted_mean(models, [update.weight for update in updates])
        moved = changed(models, like, sent)
        stepped = {
            name: array
            for name, array in sent.items()
            if (name in moved or self._has_moments(name, array)) and self._is_weight(name, array)
        }
        old = [
            {
                name: self.moments[i][name] if self._has_moments(name, x) else _filled(x, value)
                for name, x in stepped.items()
            }
            for i, value in enumerate(self.initial_moments())
        ]
        new = [allocate(stepped, retype=_moment_dtype) for _ in old]

        def compute(block: Block) -> Values:
            outs = [places[block] for _, places in new]
            start, target = block.read(sent).astype(outs[0].dtype, copy=False), mean(block)
            delta = np.subtract(target, start, out=np.empty_like(start))
            # Infinities in the model, as in a mask, have no gradient, and are only averaged.
            fixed = None if np.isfinite(start).all() else ~np.isfinite(start)
            if fixed is not None:
                delta[fixed] = 0
            result = self.step(delta, [block.read(moment) for moment in old], outs)
            result += start
            if fixed is not None:
                result[fixed] = target[fixed]
            if not all(np.isfinite(out).all() for out in outs):
                raise NotFinite
            return result

        arrays = assemble({name: x for name, x in moved.items() if name not in stepped}, mean, sent)
        arrays.update(assemble(stepped, compute, sent))
        self.moments = [moment for moment, _ in new]
        return replaced(sent, arrays)

    def _is_weight(self, name: str, array: Array) -> bool:
        inexact = is_float(array.dtype) or array.dtype == "complex64"
        return inexact and not any(fnmatchcase(name, pattern) for pattern in self.statistics)

    def _has_moments(self, name: str, array: Array) -> bool:
        moment = self.moments[0].get(name) if self.moments else None
        return moment is not None and moment.shape == array.shape


def _moment_dtype(dtype: str) -> str:
    return dtype if dtype in ("float64", "complex64") else "float32"


def _filled(like: Array, value: float) -> Array:
    dtype = _moment_dtype(like.dtype)
    fill = complex(value, value) if dtype == "complex64" else value
    return Array.backed_by(
        lambda start, stop: np.full(stop - start, fill, dtype), dtype, like.shape
    )
