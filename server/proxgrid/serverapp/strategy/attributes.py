"""A strategy's plain attributes as records, so that a subclass resumes without code of its own."""

import logging
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from proxgrid.app import ArrayRecord, ConfigRecord, RecordDict
from proxgrid.app.array import is_tensor
from proxgrid.app.records import AnyRecord

log = logging.getLogger("proxgrid")

_REBUILD: dict[str, Callable[[Any], object]] = {
    "record": lambda record: record,
    "dict": dict,
    "ndarray": lambda record: record["0"].numpy(),
    "ndarrays": lambda record: record.to_numpy_ndarrays(),
    "named ndarrays": lambda record: {name: array.numpy() for name, array in record.items()},
    "tensors": lambda record: record.to_torch_state_dict(),
}


def capture(owner: object) -> RecordDict:
    state, plain, lost = RecordDict(), ConfigRecord(), []
    for name, value in vars(owner).items():
        if value is None or callable(value) or name == "_phase" or isinstance(value, Enum):
            continue
        try:
            if found := _as_record(value):
                state[f"{found[0]}:{name}"] = found[1]
            elif not isinstance(value, tuple):
                plain[name] = value
        except TypeError:
            lost.append(name)
    state["plain"] = plain
    if lost:
        state["lost"] = ConfigRecord({"names": lost})
    return state


def restore(owner: object, state: RecordDict) -> None:
    for name, value in state["plain"].items():
        setattr(owner, name, value)
    for key, record in state.items():
        kind, _, name = key.partition(":")
        if name:
            setattr(owner, name, _REBUILD[kind](record))
    if "lost" in state:
        log.warning(
            "%s resumes without its attributes %s; if they change from round to round, "
            "override state_dict and load_state_dict",
            type(owner).__name__,
            ", ".join(state["lost"]["names"]),
        )


def _as_record(value: object) -> tuple[str, AnyRecord] | None:
    if isinstance(value, int | float | str):
        return None
    if isinstance(value, AnyRecord):
        return "record", value.copy()
    if isinstance(value, np.ndarray):
        return "ndarray", ArrayRecord([value])
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return "ndarrays", ArrayRecord(value)
    if isinstance(value, dict):
        first = next(iter(value.values()), None)
        if is_tensor(first):
            return "tensors", ArrayRecord(value)
        if isinstance(first, np.ndarray):
            return "named ndarrays", ArrayRecord(value)
        return "dict", ConfigRecord(value)
    if is_tensor(value):
        raise TypeError("a tensor's device and gradient cannot be kept")
    return None
