"""Finds and calls what a NumPy function does to traced arrays."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ckw.fusion.mistakes import ELSEWHERE, MISTAKES, blamed, unsupported

# By function. The key for a method of all ufuncs is `(np.ufunc, method)`, and its handler takes the ufunc first.
Table = Mapping[Any, Callable[..., Any]]


def _name(function: Any, method: str = "__call__") -> str:
    if type(function) is tuple:
        return ".".join(function)
    if isinstance(function, np.ufunc):
        return f"np.{function.__name__}{'' if method == '__call__' else f'.{method}'}"
    special = {"getitem": "indexing", "setitem": "assignment", "Number": "arithmetic"}.get(function.__name__)
    return special or f"{getattr(function, '__module__', 'numpy.ndarray')}.{function.__name__}".replace(
        "numpy", "np", 1
    )


def _explain(error: Exception, name: str, handler: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Exception:
    if isinstance(error, TypeError):
        try:
            inspect.signature(handler).bind(*args, **options)
        except TypeError as mismatch:
            unsupported(f"{name} with these arguments ({mismatch})", ELSEWHERE)
    return blamed(name, error)


class Handlers:
    def __init__(self, table: Table) -> None:
        self.table = table

    def call(self, function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        if (handler := self.table.get(function)) is None:
            unsupported(_name(function), ELSEWHERE)
        try:
            return handler(*args, **options)
        except MISTAKES as error:
            raise _explain(error, _name(function), handler, args, options) from None

    def call_ufunc(self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
        if method == "__call__" and ufunc in self.table:
            return self.call(ufunc, inputs, options)
        if (handler := self.table.get((np.ufunc, method))) is None:
            unsupported(_name(ufunc, method), ELSEWHERE)
        try:
            return handler(ufunc, *inputs, **options)
        except MISTAKES as error:
            raise _explain(error, _name(ufunc, method), handler, (ufunc, *inputs), options) from None
