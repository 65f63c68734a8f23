"""What a trace cannot record, NumPy does on the spot, if the arrays that it needs follow from no argument."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ckw.fusion.mistakes import UnsupportedError


def _replaced(value: Any, swap: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_replaced(each, swap) for each in value)
    return swap(value) if hasattr(type(value), "known_values") else value


def _arrays(value: Any) -> list[Any]:
    found: list[Any] = []
    _replaced(value, found.append)
    return found


def call_numpy(function: Any, args: Sequence[Any], options: Mapping[str, Any], error: UnsupportedError) -> Any:
    """Calls it with values in place of the traced arrays that have them. Raises `error` if none has."""
    arrays = {id(each): each for each in _arrays([*args, *options.values()])}
    known = {key: values for key, each in arrays.items() if (values := each.known_values()) is not None}
    if len(known) < len(arrays):  # What is written must stay traced, to take the values of the others.
        for target in _arrays([options.get("out"), args[0] if function in (operator.setitem, np.copyto) else None]):
            known.pop(id(target), None)
    if not known:
        raise error
    before = {key: values.tobytes() for key, values in known.items()}

    def swap(array: Any) -> Any:
        return known.get(id(array), array)

    result = function(*_replaced(list(args), swap), **{name: _replaced(each, swap) for name, each in options.items()})
    for key, values in known.items():
        if values.tobytes() != before[key]:
            arrays[key][...] = values
        if result is values:
            return arrays[key]
        for part in result if type(result) in (tuple, list) else [result]:
            if type(part) is np.ndarray and np.may_share_memory(part, values):
                arrays[key].lend(part)
    return result
