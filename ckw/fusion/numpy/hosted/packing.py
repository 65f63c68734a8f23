"""Takes a call apart while it is traced, into a template and the traced values that go into its holes."""

from __future__ import annotations

import functools
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

from ckw.fusion.graph import GraphNode
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy.hosted import templates
from ckw.fusion.numpy.hosted.templates import Built, Hole, Template, itself
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.array import Traced, node_of
from ckw.fusion.tracing.numbers import Number
from ckw.fusion.tracing.substitutes import is_numeric_array
from ckw.fusion.tracing.trace import current
from ckw.runtime.guards import purity, rewrite
from ckw.runtime.guards.calls import AFTERWARDS


class Packing:
    """`new` is the type of an object in it, if any, that the trace made and that no template can make again."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.nodes: list[GraphNode] = []
        self.new: type | None = None
        self._seen: Any = current().seen
        self._open: set[int] = set()

    def hole(self, value: Any) -> Hole:
        """For an array or a number. One that is met twice is one object for the function too."""
        at = next((at for at, each in enumerate(self.values) if each is value), len(self.values))
        if at == len(self.values):
            self.values.append(value)
            self.nodes.append(node_of(value))
        if type(value) is Number:
            return Hole(at, value.__class__)
        return Hole(at, value.dtype.type if type(value) is Traced and value.is_scalar else None)

    def pack(self, value: Any) -> Template:
        seen = self._seen
        if type(value) in (Traced, Number) or is_numeric_array(value):
            return self.hole(seen.use(value))
        if purity.is_plain(type(value)):
            return templates.plain(value)
        if id(value) in self._open:
            unsupported("giving the host a new function or container that refers to itself", "define it outside")
        self._open.add(id(value))
        try:
            return self._object(value)
        finally:
            self._open.remove(id(value))

    def _object(self, value: Any) -> Template:
        seen, kind = self._seen, type(value)
        is_new = seen.path(value) is None and not purity.is_constant(value)
        if templates.is_container(value) and (is_new or self._is_by_value(value)):
            return templates.container(value, {key: self.pack(each) for key, each in trees.children(value).items()})
        if kind in (MethodType, BuiltinFunctionType) and not purity.is_constant(value):
            owner = self.pack(seen.attribute(value, "__self__"))
            if kind is MethodType and type(value.__self__) is not Traced:
                return Built(MethodType, (self.pack(seen.attribute(value, "__func__")), owner))
            return Built(getattr, (owner, templates.plain(value.__name__)))
        if kind is functools.partial and is_new:
            return Built(templates.partial, tuple(map(self.pack, (value.func, value.args, value.keywords))))
        if kind is FunctionType and is_new:
            return templates.closure(
                value, self.pack(value.__defaults__), self.pack(value.__kwdefaults__), self._cells(value)
            )
        if is_new and trees.holds(value, trees.is_stand_in):
            unsupported(f"giving the host traced values in a {kind.__name__}", "pass them as arguments of their own")
        self.new = self.new or (kind if is_new else None)
        seen.same_object(value)
        return itself(value)

    def _is_by_value(self, value: Any) -> bool:
        """The user's own list or dict is passed as it is, so that it can be added to, unless that would be stale."""
        if isinstance(value, tuple):
            return True
        arrays = {id(each) for each in (value.values() if type(value) is dict else value) if is_numeric_array(each)}
        held = (each.stand_in.storage for each in self._seen.held.values() if id(each.given) in arrays)
        return bool(arrays) and (type(value) is dict or any(each.written or each.is_in_memory for each in held))

    def _cells(self, function: FunctionType) -> list[Template]:
        """Those that it shares with the function that the user wrote stay shared."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        original = cells[rewrite.ORIGINAL].cell_contents if rewrite.ORIGINAL in cells else None
        self._seen.same_object(original)

        def packed(name: str, cell: CellType) -> Template:
            if name in (rewrite.OBSERVER, rewrite.ORIGINAL):
                return Built(CellType, (itself(AFTERWARDS if name == rewrite.OBSERVER else original),))
            if original is not None and any(cell is each for each in original.__closure__ or ()):
                return itself(cell)
            return Built(CellType, (self.pack(cell.cell_contents),) if templates.is_filled(cell) else ())

        return [*map(packed, cells, cells.values())]
