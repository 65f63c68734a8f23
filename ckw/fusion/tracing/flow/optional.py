"""Values that are None on some paths. Testing for None asks the device, and any other use makes sure that it is not."""

from __future__ import annotations

from typing import Any

from ckw.fusion.graph import BOOL
from ckw.fusion.mistakes import BadTypeError, unsupported
from ckw.fusion.tracing.array import Traced, node_of
from ckw.fusion.tracing.flow.builtins import Builtins
from ckw.fusion.tracing.flow.state import Maybe


class Optionals(Builtins):
    def _sure(self, value: Any) -> Any:
        if type(value) is not Maybe:
            return value
        self.trace.raise_if(node_of(self.negate(value.present), BOOL), BadTypeError, "this value is None")
        return value.value

    def identical(self, a: Any, b: Any) -> Any:
        for one, other in ((a, b), (b, a)):
            if type(one) is Maybe and other is None:
                return self.negate(one.present)
        a, b = (self.trace.stand_in(self._sure(each)) for each in (a, b))
        if type(a) is type(b) is Traced and a is not b and b.storage in a.storage.twins:
            unsupported("`is` between arrays that a loop or a traced branch may have made one", "copy without testing")
        return super().identical(a, b)

    def _decided(self, value: Any) -> Any:
        if type(value) is Maybe:
            value = self.either(False, value.present, lambda: self.condition(value.value))
        return super()._decided(value)

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        is_builtin = getattr(function, "__module__", None) == "builtins" and function is not bool
        return super().call(function, *(map(self._sure, args) if is_builtin else args), **keywords)

    def use(self, value: Any) -> Any:
        return super().use(self._sure(value))

    def attribute(self, owner: Any, name: str) -> Any:
        return super().attribute(self._sure(owner), name)

    def item(self, owner: Any, key: Any) -> Any:
        return super().item(self._sure(owner), self._sure(key))

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        super().set_item(self._sure(owner), self._sure(key), value)

    def operate(self, name: str, *operands: Any) -> Any:
        return super().operate(name, *map(self._sure, operands))

    def _iterable(self, value: Any) -> Any:
        return super()._iterable(self._sure(value))
