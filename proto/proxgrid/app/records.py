"""Ordered, type-checked mappings: the content of a message and the state of a node."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, Mapping, MutableMapping, ValuesView
from typing import TYPE_CHECKING, Any, Final, Generic, Self, TypeVar

import numpy as np

from proxgrid.app.array import Array, Values, is_tensor
from proxgrid.app.stretches import copy_small

if TYPE_CHECKING:
    import torch

V = TypeVar("V")
Metric = int | float | list[int] | list[float]
Setting = Metric | bool | str | bytes | list[bool] | list[str] | list[bytes]

_MAPPINGS = (dict, Mapping)
"""For isinstance, which is slow to ask an abstract class."""


class Record(MutableMapping[str, V], Generic[V]):
    def __init__(self, items: Mapping[str, Any] | None = None) -> None:
        self._items: dict[str, V] = {}
        if items is None:
            return
        if not isinstance(items, _MAPPINGS):
            raise TypeError(
                f"{type(self).__name__} is made from a dict, not from {type(items).__name__}"
            )
        for key, value in items.items():
            self[key] = value

    @classmethod
    def unchecked(cls, items: dict[str, V]) -> Self:
        """Take over a dict whose keys and values are known to be right."""
        record = cls.__new__(cls)
        record._items = items
        return record

    def _accept(self, value: Any) -> V:
        raise NotImplementedError

    def __setitem__(self, key: str, value: V) -> None:
        if not isinstance(key, str):
            raise TypeError(f"{type(self).__name__} keys are strings, not {key!r}")
        try:
            self._items[key] = self._accept(value)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}[{key!r}]: {error}") from None

    def __getitem__(self, key: str) -> V:
        try:
            return self._items[key]
        except KeyError:
            error = KeyError(key)
            error.add_note(f"This {type(self).__name__} has the keys {list(self._items)[:20]}.")
            raise error from None

    def __delitem__(self, key: str) -> None:
        del self._items[key]

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def items(self) -> ItemsView[str, V]:
        return self._items.items()

    def values(self) -> ValuesView[V]:
        return self._items.values()

    def copy(self) -> Self:
        """A ConfigRecord's copy shares `keys_read`, so reading from it counts."""
        record = self.__new__(type(self))
        record.__dict__.update(self.__dict__, _items=self._items.copy())
        return record

    __copy__ = copy

    def __repr__(self) -> str:
        return repr(self._items)


class ArrayRecord(Record[Array]):
    """Named arrays, from a list of ndarrays, a torch state dict or a dict of Array.

    The arrays of a list are named "0", "1" and so on. `keep_input=False` empties what was given.
    """

    record_kind: Final = "arrays"

    def __init__(
        self,
        arrays: Iterable[Values] | Mapping[str, Any] | None = None,
        *,
        numpy_ndarrays: Iterable[Values] | None = None,
        torch_state_dict: Mapping[str, Any] | None = None,
        array_dict: Mapping[str, Array] | None = None,
        keep_input: bool = True,
    ) -> None:
        given = [x for x in (arrays, numpy_ndarrays, torch_state_dict, array_dict) if x is not None]
        if len(given) > 1:
            raise TypeError("an ArrayRecord is made from one list or dict of arrays, not several")
        source = given[0] if given else {}
        named = _by_name(source)
        super().__init__()
        # Another kind of mapping may load each array as it is asked for.
        values = copy_small(named.values()) if isinstance(named, dict) else named.values()
        for name, value in zip(named, values, strict=True):
            self[name] = value
        if not keep_input and isinstance(source, list | dict):
            source.clear()

    def _accept(self, value: Any) -> Array:
        return value if isinstance(value, Array) else Array(value)

    @classmethod
    def from_numpy_ndarrays(cls, ndarrays: list[Values], *, keep_input: bool = True) -> Self:
        return cls(ndarrays, keep_input=keep_input)

    @classmethod
    def from_torch_state_dict(
        cls, state_dict: Mapping[str, Any], *, keep_input: bool = True
    ) -> Self:
        return cls(state_dict, keep_input=keep_input)

    @classmethod
    def from_array_dict(cls, array_dict: Mapping[str, Array], *, keep_input: bool = True) -> Self:
        return cls(array_dict, keep_input=keep_input)

    def to_numpy_ndarrays(self, *, keep_input: bool = True) -> list[Values]:
        """Writable copies, in order. `keep_input=False` empties this record."""
        ndarrays = [array.numpy() for array in self.values()]
        if not keep_input:
            self._items.clear()
        return ndarrays

    def to_torch_state_dict(self, *, keep_input: bool = True) -> OrderedDict[str, torch.Tensor]:
        """Writable copies on the CPU, for `load_state_dict`."""
        state_dict = OrderedDict((name, array.torch()) for name, array in self.items())
        if not keep_input:
            self._items.clear()
        return state_dict

    def count_bytes(self) -> int:
        return sum(array.nbytes for array in self.values())


def _by_name(arrays: Iterable[Values] | Mapping[str, Any]) -> Mapping[str, Any]:
    if type(arrays) is not list:
        if isinstance(arrays, _MAPPINGS):
            return arrays
        if isinstance(arrays, np.ndarray) or is_tensor(arrays) or not isinstance(arrays, Iterable):
            raise TypeError(
                f"an ArrayRecord is made from a list of arrays or a state dict, "
                f"not from one {type(arrays).__name__}"
            )
    return {str(i): x for i, x in enumerate(arrays)}


class MetricRecord(Record[Metric]):
    """Numbers, and lists of numbers. NumPy and torch scalars become Python ones."""

    record_kind: Final = "metrics"

    def __init__(self, metric_dict: Mapping[str, Any] | None = None) -> None:
        super().__init__(metric_dict)

    def _accept(self, value: Any) -> Any:
        return _plain(value, (int, float))


class ConfigRecord(Record[Setting]):
    """Numbers, bools, strings and bytes, and lists of one such kind."""

    record_kind: Final = "config"

    def __init__(self, config_dict: Mapping[str, Any] | None = None) -> None:
        self.keys_read: set[str] = set()
        """Shows whether a handler looked at "proximal-mu"."""
        super().__init__(config_dict)

    @classmethod
    def unchecked(cls, items: dict[str, Setting]) -> Self:
        record = cls.__new__(cls)
        record._items, record.keys_read = items, set()
        return record

    def _accept(self, value: Any) -> Any:
        return _plain(value, (bool, int, float, str, bytes))

    def __getitem__(self, key: str) -> Setting:
        self.keys_read.add(key)
        return super().__getitem__(key)

    def items(self) -> ItemsView[str, Setting]:
        self.keys_read.update(self._items)
        return super().items()

    def values(self) -> ValuesView[Setting]:
        self.keys_read.update(self._items)
        return super().values()


def _plain(value: Any, kinds: tuple[type, ...]) -> Any:
    """`value` as a plain Python scalar of one of these kinds, or as a new list of one kind."""
    if type(value) is float or (type(value) is int and 0 <= value < 1 << 63):
        return value
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return _scalar(value, kinds, limit=1 << 64)
    values = [_scalar(x.item() if isinstance(x, np.generic) else x, kinds, 1 << 63) for x in value]
    found = set(map(type, values))
    if found == {int, float}:
        return [float(x) for x in values]
    if len(found) > 1:
        raise TypeError(f"a list holds one type, not {sorted(kind.__name__ for kind in found)}")
    return values


def _scalar(value: Any, kinds: tuple[type, ...], limit: int) -> Any:
    for kind in kinds:
        if isinstance(value, kind) and (kind is not int or not isinstance(value, bool)):
            if isinstance(value, int) and not -(1 << 63) <= value < limit:
                raise TypeError(f"{value} does not fit in 64 bits")
            return str.__str__(value) if isinstance(value, str) else kind(value)
    names = ", ".join(kind.__name__ for kind in kinds)
    raise TypeError(f"a value is {names} or a flat list of one of them, not {type(value).__name__}")


AnyRecord = ArrayRecord | MetricRecord | ConfigRecord
_KINDS = (ArrayRecord, MetricRecord, ConfigRecord)
R = TypeVar("R", ArrayRecord, MetricRecord, ConfigRecord)


class RecordDict(Record[Any]):
    """Named ArrayRecords, MetricRecords and ConfigRecords."""

    def __init__(self, records: Mapping[str, AnyRecord] | None = None) -> None:
        super().__init__(records)

    def _accept(self, value: Any) -> AnyRecord:
        if type(value) not in _KINDS and not isinstance(value, _KINDS):
            raise TypeError(
                f"a value is an ArrayRecord, MetricRecord or ConfigRecord, "
                f"not {type(value).__name__}"
            )
        record: AnyRecord = value
        return record

    @property
    def array_records(self) -> MutableMapping[str, ArrayRecord]:
        return _View(self, ArrayRecord)

    @property
    def metric_records(self) -> MutableMapping[str, MetricRecord]:
        return _View(self, MetricRecord)

    @property
    def config_records(self) -> MutableMapping[str, ConfigRecord]:
        return _View(self, ConfigRecord)


class _View(MutableMapping[str, R]):
    """The records of one kind in a RecordDict. Changes go through to it."""

    def __init__(self, records: RecordDict, kind: type[R]) -> None:
        self._records = records
        self._kind: type[R] = kind

    def __getitem__(self, key: str) -> R:
        record = self._records[key]
        if not isinstance(record, self._kind):
            raise KeyError(key)
        return record

    def __setitem__(self, key: str, record: R) -> None:
        if not isinstance(record, self._kind):
            raise TypeError(f"{key!r} must be a {self._kind.__name__}, not {type(record).__name__}")
        self._records[key] = record

    def __delitem__(self, key: str) -> None:
        self[key]
        del self._records[key]

    def __iter__(self) -> Iterator[str]:
        return iter([key for key, x in self._records.items() if isinstance(x, self._kind)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))
