"""Hands a fused function stand-ins for its arrays and numbers. Other objects stay themselves."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from ckw.fusion.mistakes import UnsupportedError
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.array import Storage, Traced
from ckw.fusion.tracing.arraylikes import check_plain, has_own_arithmetic, plain
from ckw.fusion.tracing.numbers import Number, compute, is_number, is_on_device, static
from ckw.fusion.tracing.quantized import values_of
from ckw.fusion.tracing.sharing import Member
from ckw.fusion.tracing.tape import Given
from ckw.fusion.tracing.trace import Setting, Source, Trace
from ckw.ir.types import kind_of
from ckw.runtime.guards import Observer, purity
from ckw.runtime.guards.objects import MISSING, class_member
from ckw.runtime.guards.operators import NATIVE
from ckw.runtime.guards.reads import Path
from ckw.runtime.values import forms
from ckw.runtime.values.arguments import is_array_type, is_scalar_type
from ckw.runtime.values.forms import Form
from ckw.runtime.values.quantized import Quantized
from ckw.writer.api import TensorInfo

_CALL = object()  # The owner of a call's own arguments.
_COMPUTING = frozenset({Traced, Number, int, float, complex})
_OF_MEMORY = frozenset({"flags", "strides", "base", "data", "ctypes", "__array_interface__"})
_MAX_DEPTH = 4  # A list may hold itself.
_CONVERTERS = (np.asarray, np.asanyarray, np.array, np.ascontiguousarray, np.asfortranarray)


@dataclass
class Held:
    """An array that the function has a stand-in for. `given` is the user's object, and `variable` finds it."""

    given: Any
    variable: str
    source: Source
    stand_in: Traced


class Substitutes(Observer):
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
            for key in (key for key in trees.keys(value) if trees.holds(trees.raw(value, key), is_numeric_array)):
                read = self.stored_item if isinstance(value, tuple | list | dict) else self.attribute
                self._read_arrays(read(value, key), done)

    def _replaced(self, expression: str, value: Any, label: str, owner: Any) -> Any:
        is_argument = owner is _CALL or id(owner) in self._containers
        if type(value) is int or (is_scalar_type(type(value)) and type(value) not in (bool, type(None))):
            self._labels[label] += 1
            varies = self.trace.setting.has_varied((label, self._labels[label]), value)
            # The ints of a shape or among axes are constants until they vary.
            travels = is_argument and not (type(value) is int and isinstance(owner, tuple | list))
            return self._number(expression, value, label, varies) if travels or varies else None
        if is_argument and isinstance(owner, tuple | list | dict):
            check_plain(value, label)
        if is_argument and (trees.is_array(value) if owner is _CALL else is_numeric_array(value)):
            return self._hold(self.script.let(expression), value, label, None).stand_in
        if is_argument and trees.is_container(value):
            self._containers.add(id(value))
        return None

    def _number(self, expression: str, value: Any, label: str, varies: bool) -> Number:
        register = self.trace.tape.add(Given(label, varies), value)
        variable = self.registers[register] = self.script.let(expression)
        self.script.give_up(f"type({variable}) is not {self.script.name(type(value))}")
        return Number(self.trace, register)

    def _hold(self, variable: str, given: Any, label: str, path: Path | None, form: Form | None = None) -> Held:
        if type(given) is Quantized:
            return self._hold_quantized(variable, given, label, path)
        array = given if type(given) is TensorInfo else plain(given, label)
        source = self.trace.source(label, array, form)
        source.path, source.is_argument, source.variable = path, path is None, variable
        if self.proving and type(given) is not TensorInfo:
            source.variable = forms.check(
                self.script, variable, given, source.form, functools.partial(plain, name=label)
            )
        storage = Storage(source.node, source.form.strides)
        storage.rehouse(source.node)
        writeable = source.form.writeable and not source.form.repeats
        self.trace.sharing.add(storage, Member(label, array, source.node.arg.slot))
        held = Held(given, variable, source, Traced(storage, writeable=writeable))
        self.held[id(held.stand_in)] = held
        return held

    def _hold_quantized(self, variable: str, given: Quantized, label: str, path: Path | None) -> Held:
        def hold(name: str) -> Held:
            part, own = getattr(given, name), f"{label}_{name}"
            self.read(f"{variable}.{name}", part, own, replace=False)
            found = self._paths[id(part)]
            return self._hold(found.variable, part, own, path and found, forms.folded(part, own))

        kind, layout = self.script.name(Quantized), self.script.name(given.layout)
        self.script.give_up(f"type({variable}) is not {kind} or {variable}.layout != {layout}")
        codes, scales = hold("codes"), hold("scales")
        held = Held(given, variable, codes.source, values_of(given, codes.stand_in, scales.stand_in))
        self.held[id(held.stand_in)] = held
        return held

    def all_plain(self, owner: Any, form: str, values: Iterable[Any]) -> bool:
        values = tuple(values)
        has_floats = id(owner) in self._containers and not all(type(each) in (int, str, bool) for each in values)
        return not (has_floats and form != "tuple({})") and super().all_plain(owner, form, values)

    def is_array(self, kind: type) -> bool:
        is_plain = issubclass(kind, np.ndarray) and not has_own_arithmetic(kind)
        return is_plain or is_array_type(kind) or kind is Quantized

    def special(self, value: Any, name: str) -> Any:
        return None if type(value) is Quantized else super().special(value, name)  # Its stand-in's will run.

    def array(self, path: Path) -> Any:
        if not is_numeric_array(path.value):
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
        if type(value) is Traced and value.is_scalar and (known := value.known_values()) is not None:
            return known
        return static(value) if type(value) is Number else value

    def len(self, value: Any) -> Any:
        array = self.use(value) if self.is_array(type(value)) else value
        return array.length() if type(array) is Traced else super().len(array)

    def operate(self, name: str, *operands: Any) -> Any:
        if type(operands[0]) in _COMPUTING and type(operands[-1]) in _COMPUTING:
            return NATIVE[name](*operands)
        if type(operands[-1]) is Traced and not is_number(first := operands[0]) and type(first) is not Traced:
            check_plain(first, path.label if (path := self.path(first)) else "operand")
        return super().operate(name, *operands)

    def trusts(self, function: FunctionType) -> bool:
        return purity.module_of(function).startswith("ckw.fusion.jit") or super().trusts(function)

    def pure(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        args, keywords = tuple([self.use(x) for x in args]), {name: self.use(x) for name, x in keywords.items()}
        return self._computed(function, args, keywords)

    def _computed(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A pure function of arguments that have been read."""
        if isinstance(function, type) and issubclass(function, BaseException):
            return function(*static(args), **keywords)
        is_array_work = type(function) is np.ufunc and Traced in map(type, args)
        if not is_array_work and not purity.module_of(function).startswith("ckw."):
            if function in _CONVERTERS and args and type(args[0]) is Traced:
                return self.trace.setting.makers.call(function, args, keywords)
            if (result := self._on_device(function, args, keywords)) is not NotImplemented:
                return result
            has_numbers = any(type(each) is Number for each in flat((args, tuple(keywords.values()))))
            if has_numbers and (result := self._of_numbers(function, args, keywords)) is not None:
                return result
        return function(*args, **keywords)

    def _on_device(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """One of Python's functions of numbers, such as `int` or `math.sqrt`, of which some only the device has."""
        scalars = [each for each in args if type(each) is Traced and not each.sizes]
        if keywords or not all(is_number(each) for each in args if not any(each is x for x in scalars)):
            return NotImplemented
        if not any(map(is_on_device, args)) and all(each.known_values() is not None for each in scalars):
            return NotImplemented
        return self.trace.handlers.call(Number, (function, args), {})

    def _of_numbers(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A result for which the numbers need not be fixed, or None."""
        makers, numbers = self.trace.setting.makers, flat(args)
        if function in makers.table and function not in _CONVERTERS:
            if any(type(x) is Number and (x.on_device or self.trace.tape.varies(x.register)) for x in numbers):
                try:
                    return makers.call(function, args, keywords)
                except UnsupportedError:
                    return None
            return None
        if keywords or not all(map(is_number, numbers)) or function in (range, slice, str, repr, format, divmod):
            return None
        if any(map(is_on_device, numbers)):  # The function may get by with their operators.
            return None
        if function is int and args[0].__class__ is int:
            return args[0]
        of_numbers = (
            function if len(numbers) == len(args) and all(map(is_number, args)) else _Nested(function, _nesting(args))
        )
        result = compute(of_numbers, numbers)
        return result if is_number(result.value) else None


def is_numeric_array(value: Any) -> bool:
    if not trees.is_array(value) or type(value) is Traced or has_own_arithmetic(type(value)):
        return False
    return not isinstance(value, np.ndarray) or kind_of(value.dtype) in "biufc"


def flat(values: Any, depth: int = _MAX_DEPTH) -> list[Any]:
    """The leaves of nested tuples and lists."""
    nested = (tuple, list) if depth else ()
    return [leaf for each in values for leaf in (flat(each, depth - 1) if type(each) in nested else [each])]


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
