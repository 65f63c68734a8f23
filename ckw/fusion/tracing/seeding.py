"""A random generator that the function makes from a seed draws the same numbers in every call, so they are a table."""

from __future__ import annotations

import sys
from types import BuiltinFunctionType, MethodType
from typing import Any

from ckw.fusion.tracing.array import Traced
from ckw.fusion.tracing.making import Making
from ckw.fusion.tracing.numbers import Number, static
from ckw.fusion.tracing.substitutes import flat
from ckw.fusion.tracing.trace import Setting

_MAKERS = ("default_rng", "RandomState")
# They write to an array, or take or give a generator's state.
_NOT_DRAWS = ("shuffle", "seed", "set_state", "get_state", "spawn")


class Seeding(Making):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._generators: dict[int, Any] = {}  # By id.

    def close(self) -> None:
        super().close()
        self._generators = {}

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if self.doubt is None and not self.trace.flow.is_tentative:
            if _makes_generator(function) and len(given := [*args, *keywords.values()]) == 1:
                if given[0].__class__ is int and self._are_steady(given):
                    made = function(*static(args), **{name: static(each) for name, each in keywords.items()})
                    return self._generators.setdefault(id(made), made)
            elif self._is_draw(function, keywords):
                used, named = self.use(args), self.use(keywords)
                if self._are_steady(flat([*used, *named.values()])):
                    return function(*static(used), **{name: static(each) for name, each in named.items()})
        return super().call(function, *args, **keywords)

    def attribute(self, owner: Any, name: str) -> Any:
        found = super().attribute(owner, name)
        if id(owner) in self._generators and not callable(found):
            self.cannot_prove("reaches into a random generator")
        return found

    def _is_draw(self, function: Any, keywords: dict[str, Any]) -> bool:
        is_own = type(function) in (BuiltinFunctionType, MethodType) and id(function.__self__) in self._generators
        return is_own and function.__name__ not in _NOT_DRAWS and "out" not in keywords

    def _are_steady(self, values: list[Any]) -> bool:
        """A table for each value of a number that varies would only fill memory."""
        varying = (each.on_device or self.trace.tape.varies(each.register) for each in values if type(each) is Number)
        return Traced not in map(type, values) and not any(varying)


def _makes_generator(function: Any) -> bool:
    module = sys.modules.get("numpy.random")  # NumPy imports it only on demand.
    return module is not None and any(function is getattr(module, name) for name in _MAKERS)
