"""A strategy's attributes as records, so that a subclass resumes without code of its own.

Their structure is JSON, in which a list is always [kind, content]. Arrays are kept beside it.
"""

import json
import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from proxgrid.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from proxgrid.app.array import is_tensor

log = logging.getLogger("proxgrid")

_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = (list, tuple, set, frozenset)
_MAPPINGS = (dict, OrderedDict, ArrayRecord, ConfigRecord, MetricRecord, RecordDict)
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (*_SEQUENCES, *_MAPPINGS)}
_FROM_ARRAY: dict[str, Callable[[Array], object]] = {
    "Array": lambda array: array,
    "ndarray": Array.numpy,
    "scalar": lambda array: array.numpy()[()],
    "tensor": Array.torch,
    "bytes": lambda array: array.numpy().tobytes(),
}


def capture(owner: object) -> RecordDict:
    arrays, kept, lost = ArrayRecord(), {}, []
    for name, value in vars(owner).items():
        # Functions are given again when the app builds the strategy. A module also has weights.
        if name == "_phase" or (callable(value) and not hasattr(value, "state_dict")):
            continue
        before = len(arrays)
        try:
            kept[name] = _encode(dict(value) if isinstance(value, dict) else value, arrays)
        except (TypeError, RecursionError):
            lost.append(name)
            for index in range(before, len(arrays)):
                del arrays[str(index)]
    attributes = ConfigRecord.unchecked({"kept": json.dumps(kept), "lost": ", ".join(lost)})
    return RecordDict.unchecked({"attributes": attributes, "arrays": arrays})


def restore(owner: object, state: RecordDict) -> None:
    for name, encoded in json.loads(state["attributes"]["kept"]).items():
        value, current = _decode(encoded, state["arrays"]), getattr(owner, name, None)
        if isinstance(value, dict) and isinstance(current, dict):
            # In place, so that a defaultdict or a Counter stays one.
            current.clear()
            current.update(value)
        else:
            setattr(owner, name, value)


def warn_of_losses(owner: object, state: RecordDict) -> None:
    if lost := state["attributes"]["lost"]:
        log.warning(
            "%s resumes without its attributes %s; if they change from round to round, "
            "override state_dict and load_state_dict",
            type(owner).__name__,
            lost,
        )


def _encode(value: Any, arrays: ArrayRecord) -> object:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in _SEQUENCES:
        return [kind.__name__, [_encode(item, arrays) for item in value]]
    if kind in _MAPPINGS:
        return [kind.__name__, [[_encode(k, arrays), _encode(x, arrays)] for k, x in value.items()]]
    if kind in (Array, np.ndarray):
        name = kind.__name__
    elif kind is bytes:
        name, value = "bytes", np.frombuffer(value, np.uint8)
    elif isinstance(value, np.generic):
        name = "scalar"
    elif is_tensor(value) and value.is_cpu and not value.requires_grad:
        name = "tensor"
    else:
        raise TypeError(f"a {kind.__name__} cannot be kept")
    key = str(len(arrays))
    arrays[key] = value
    return [name, key]


def _decode(encoded: Any, arrays: ArrayRecord) -> Any:
    if not isinstance(encoded, list):
        return encoded
    name, content = encoded
    if name in _FROM_ARRAY:
        return _FROM_ARRAY[name](arrays[content])
    kind = _CONTAINERS[name]
    if kind in _SEQUENCES:
        return kind(_decode(item, arrays) for item in content)
    return kind({_decode(key, arrays): _decode(item, arrays) for key, item in content})
