"""The observer of a fused function, which hands out stand-ins for arrays and numbers. Other objects stay themselves."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ckw.fusion.graph import GraphNode
from ckw.fusion.mistakes import UnsupportedError, unsupported
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.array import Storage, Traced
from ckw.fusion.tracing.arraylikes import check_plain, has_own_arithmetic, plain
from ckw.fusion.tracing.numbers import Number, compute, is_number, static
from ckw.fusion.tracing.sharing import Member
from ckw.fusion.tracing.tape import Given
from ckw.fusion.tracing.trace import Setting, Source, Trace, restrided
from ckw.runtime.guards import Observer, purity
from ckw.runtime.guards.objects import MISSING, class_member
from ckw.runtime.guards.reads import Path
from ckw.runtime.values import forms
from ckw.runtime.values.arguments import SCALAR_TYPES, View, is_array_type
from ckw.writer.api import TensorInfo

_CALL = object()  # The owner of a call's own arguments.
_NUMBERS = (SCALAR_TYPES | {int}) - {bool, type(None)}
_OF_MEMORY = frozenset({"flags", "strides", "base", "data", "ctypes", "__array_interface__"})
_MAX_DEPTH = 4  # A list may hold itself.
_CONVERTERS = (np.asarray, np.asanyarray, np.array, np.ascontiguousarray)


@dataclass
class Held:
    """An array that the function has a stand-in for. `given` is the user's object, and `variable` finds it."""

    given: Any
    variable: str
    source: Source
    stand_in: Traced


class Watcher(Observer):
    """An argument's arrays are stand-ins from the start. A captured one is itself until it is computed with."""

    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.trace = Trace(setting, self)
        self.held: dict[int, Held] = {}  # By the stand-in's id.
        self.registers: dict[int, str] = {}  # The variables of the numbers that later calls bring.
        self._captured: dict[int, Held] = {}  # By the array's id.
        self._containers: set[int] = set()  # Those among the arguments.
        self._labels: collections.Counter[str] = collections.Counter()

    def argument(self, variable: str, value: Any, name: str) -> Any:
        given = self.read(variable, value, name, owner=_CALL)
        self._read_arrays(given, set())
        return given

    def _read_arrays(self, value: Any, done: set[int]) -> None:
        """So that they are numbered in their own order, and not in that of their use."""
        if id(value) in self._containers and id(value) not in done:
            done.add(id(value))
            for key in (key for key in trees.keys(value) if trees.holds(trees.raw(value, key), _is_numeric_array)):
                read = self.stored_item if isinstance(value, tuple | list | dict) else self.attribute
                self._read_arrays(read(value, key), done)

    def _replaced(self, expression: str, value: Any, label: str, owner: Any) -> Any:
        is_argument = owner is _CALL or id(owner) in self._containers
        if type(value) in _NUMBERS:
            self._labels[label] += 1
            varies = self.trace.setting.has_varied((label, self._labels[label]), value)
            # The ints of a shape or among axes are constants until they vary.
            travels = is_argument and not (type(value) is int and isinstance(owner, tuple | list))
            return self._number(expression, value, label, varies) if travels or varies else None
        if is_argument and isinstance(owner, tuple | list | dict):
            check_plain(value, label)
        if is_argument and (trees.is_array(value) if owner is _CALL else _is_numeric_array(value)):
            return self._hold(self.script.let(expression), value, label, None).stand_in
        if is_argument and trees.is_container(value):
            self._containers.add(id(value))
        return None

    def _number(self, expression: str, value: Any, label: str, varies: bool) -> Number:
        register = self.trace.tape.add(Given(label, varies), value)
        variable = self.registers[register] = self.script.let(expression)
        self.script.give_up(f"type({variable}) is not {self.script.name(type(value))}")
        return Number(self.trace, register)

    def _hold(self, variable: str, given: Any, label: str, path: Path | None) -> Held:
        array = given if type(given) is TensorInfo else plain(given, label)
        source = self.trace.source(label, array)
        source.path, source.is_argument, source.variable = path, path is None, variable
        if self.proving and type(given) is not TensorInfo:
            source.variable = forms.check(
                self.script, variable, given, source.form, functools.partial(plain, name=label)
            )
        storage = Storage(source.node, source.form.strides)
        pairs = zip(source.form.shape, source.form.strides, strict=True)
        writeable = source.form.writeable and (
            0 in source.form.shape or not any(step == 0 and size not in (0, 1) for size, step in pairs)
        )
        self.trace.sharing.add(storage, Member(label, array, source.node.arg.slot))
        held = Held(given, variable, source, Traced(storage, writeable=writeable))
        self.held[id(held.stand_in)] = held
        return held

    def all_plain(self, owner: Any, form: str, values: Iterable[Any]) -> bool:
        values = tuple(values)
        has_floats = id(owner) in self._containers and not all(type(each) in (int, str, bool) for each in values)
        return not (has_floats and form != "tuple({})") and super().all_plain(owner, form, values)

    def is_array(self, kind: type) -> bool:
        return is_array_type(kind) or (issubclass(kind, np.ndarray) and not has_own_arithmetic(kind))

    def array(self, path: Path) -> Any:
        if not _is_numeric_array(path.value):
            return super().array(path)
        if id(path.value) not in self._captured:
            self._captured[id(path.value)] = self._hold(path.variable, path.value, path.label, path)
        return self._captured[id(path.value)].stand_in

    def original(self, value: Any) -> Any:
        return held.given if (held := self.held.get(id(value))) is not None else value

    def place_of(self, value: Any) -> str | None:
        return held.variable if (held := self.held.get(id(value))) is not None else super().place_of(value)

    def class_of(self, value: Any) -> type:
        return value.dtype.type if type(value) is Traced and value.is_scalar else super().class_of(value)

    def attribute(self, owner: Any, name: str) -> Any:
        if type(owner) in (Traced, Number) and class_member(kind := self.class_of(owner), name) is MISSING:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        if name in _OF_MEMORY and self.is_array(type(owner)) and (path := self.path(owner)) is not None:
            self.unseen(f"reads '{path.label}.{name}'", owner)
            return getattr(owner, name)
        return super().attribute(owner, name)

    def settled(self, value: Any) -> Any:
        return static(value) if type(value) is Number else value

    def len(self, value: Any) -> Any:
        array = self.use(value) if self.is_array(type(value)) else value
        return array.length() if type(array) is Traced else super().len(array)

    def operate(self, name: str, *operands: Any) -> Any:
        if type(operands[-1]) is Traced and not is_number(first := operands[0]) and type(first) is not Traced:
            check_plain(first, path.label if (path := self.path(first)) else "operand")
        return super().operate(name, *operands)

    def trusts(self, function: FunctionType) -> bool:
        return purity.module_of(function).startswith("ckw.fusion.jit") or super().trusts(function)

    def pure(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        args, keywords = tuple([self.use(x) for x in args]), {name: self.use(x) for name, x in keywords.items()}
        if not purity.module_of(function).startswith("ckw."):
            if function in _CONVERTERS and args and type(args[0]) is Traced:
                return self.trace.setting.makers.call(function, args, keywords)
            has_numbers = any(type(each) is Number for each in _flat((args, tuple(keywords.values()))))
            if has_numbers and (result := self._of_numbers(function, args, keywords)) is not None:
                return result
        return function(*args, **keywords)

    def _of_numbers(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A result for which the numbers need not be fixed, or None."""
        makers, numbers = self.trace.setting.makers, _flat(args)
        if function in makers.table and function not in _CONVERTERS:
            if any(type(each) is Number and self.trace.tape.varies(each.register) for each in numbers):
                try:
                    return makers.call(function, args, keywords)
                except UnsupportedError:
                    return None
            return None
        if keywords or not all(map(is_number, numbers)) or function in (range, slice, str, repr, format, divmod):
            return None
        if function is int and args[0].__class__ is int:
            return args[0]
        flat = (
            function if len(numbers) == len(args) and all(map(is_number, args)) else _Nested(function, _nesting(args))
        )
        result = compute(flat, numbers)
        return result if is_number(result.value) else None

    def kept(self, value: Any, place: str) -> Any:
        if not trees.holds(value, trees.is_stand_in):
            return value

        def keep(leaf: Any) -> Any:
            if (given := self.settled(self.original(leaf))) is not leaf or not trees.holds(leaf, trees.is_stand_in):
                return given
            if type(leaf) is not Traced or (values := self.trace.values(leaf.node)) is None or leaf.views:
                unsupported(f"keeping a traced value in '{place}'", "return it, or assign to an array's [...]")
            return values[()] if leaf.is_scalar else values.copy()

        return trees.transform(keep, value)

    def unseen(self, reason: str, *values: Any) -> None:
        super().unseen(reason)
        reached = list(_flat(values))
        everything = any(map(_may_reach_anything, reached))
        arrays = [each for each in map(self.original, reached) if isinstance(each, np.ndarray)]
        self._expose([each for each in self._captured.values() if everything or _shares(each.given, arrays)])

    def _expose(self, arrays: list[Held]) -> None:
        """Other code may read or write these. They get their new values, and the graph keeps the old."""
        written = [each for each in arrays if each.stand_in.storage.written]
        nodes: list[GraphNode] = [each.stand_in.node for each in written]
        pending = dict(zip(map(id, written), self.trace.setting.run(self.trace, nodes) if nodes else (), strict=True))
        for held in arrays:
            old, array, storage = held.source, held.source.value, held.stand_in.storage
            if not isinstance(array, np.ndarray):
                if storage.written:
                    unsupported("calling code that cannot be followed, after writing a captured device array")
                continue
            held.source = self.trace.source(old.name, array, old.form)
            held.source.path, held.source.variable = old.path, old.variable
            view = View.of(array) if array.size and not old.form.own else None
            old.value, old.path = restrided(array, view.strides)[1] if view else array.copy(), None
            storage.node, storage.written = held.source.node, {}
            if id(held) in pending:
                array[...] = pending[id(held)]

    def opaque(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        is_users = _may_reach_anything(function)
        copies: list[tuple[Any, list[Any]]] = []
        reveal = functools.partial(self._reveal, is_users=is_users, copies=copies)
        args, keywords = tuple(map(reveal, args)), {name: reveal(each) for name, each in keywords.items()}
        self.trace.blind += is_users
        try:
            result = super().opaque(function, args, keywords)
        finally:
            self.trace.blind -= is_users
        if any([*map(id, trees.leaves(copy))] != [*map(id, before)] for copy, before in copies):
            unsupported("replacing an item of an argument", "return the new one, or assign to an array's [...]")
        return result

    def _reveal(self, value: Any, is_users: bool, copies: list[tuple[Any, list[Any]]]) -> Any:
        """What unwatched code gets: captured arrays themselves, and stand-ins for the arguments' arrays."""
        if id(value) in self._containers and trees.holds(value, _is_numeric_array):
            copy = trees.transform(lambda each: each, value)
            copies.append((copy, trees.leaves(copy)))
            return copy
        if (held := self.held.get(id(value))) is not None and not held.source.is_argument:
            return held.given
        if type(value) is tuple and self.path(value) is None:
            return tuple(self._reveal(each, is_users, copies) for each in value)
        return value if is_users else self.settled(value)


def _is_numeric_array(value: Any) -> bool:
    if not trees.is_array(value) or type(value) is Traced or has_own_arithmetic(type(value)):
        return False
    return not isinstance(value, np.ndarray) or value.dtype.kind in "biuf"


def _shares(array: Any, others: list[Any]) -> bool:
    return isinstance(array, np.ndarray) and any(np.may_share_memory(array, each) for each in others)


def _flat(values: Any, depth: int = _MAX_DEPTH) -> list[Any]:
    """The leaves of nested tuples and lists."""
    nested = (tuple, list) if depth else ()
    return [leaf for each in values for leaf in (_flat(each, depth - 1) if type(each) in nested else [each])]


def _nesting(value: Any) -> Any:
    return type(value)(map(_nesting, value)) if type(value) in (tuple, list) else None


@dataclass(frozen=True)
class _Nested:
    """A function of numbers in tuples and lists, as one of the numbers themselves."""

    function: Callable[..., Any]
    nesting: Any

    def __call__(self, *numbers: Any) -> Any:
        remaining = iter(numbers)
        return self.function(*trees.transform(lambda _: next(remaining), self.nesting))


def _may_reach_anything(value: Any) -> bool:
    """Whether code that is given this could get from it to any of the user's state."""
    if type(value) is MethodType:
        return _may_reach_anything(value.__func__) or _may_reach_anything(value.__self__)
    if type(value) is functools.partial:
        return any(map(_may_reach_anything, _flat([value.func, value.args, *value.keywords.values()])))
    if isinstance(value, purity.CONTAINERS):
        parts = _flat(value.values() if isinstance(value, dict) else value)
        return any(isinstance(each, purity.CONTAINERS) or _may_reach_anything(each) for each in parts)
    named = isinstance(value, FunctionType | type)
    module = (
        value.__name__ if type(value) is ModuleType else purity.module_of(value) if named else type(value).__module__
    )
    return not purity.is_library(module) or purity.is_iterator(type(value)) or hasattr(type(value), "cache_info")
