"""Repeats a tape's arithmetic: in Python for later calls, and on the writer's tiles for a kernel that stands alone."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion.graph import DType
from ckw.fusion.tracing.tape import Computed, Failed, Given, Literal, Measured, OnDevice, Tape
from ckw.ir import sizes
from ckw.ir.types import INDEX, kind_of
from ckw.runtime.guards import Observer
from ckw.writer.api import KernelWriter, Tile
from ckw.writer.operands import as_tile
from ckw.writer.ufunc import cast


def _raises(error: type[Exception], function: Callable[..., Any], *operands: Any) -> bool:
    try:
        function(*operands)
    except Exception as raised:
        return type(raised) is error
    return False


def in_python(tape: Tape, seen: Observer, given: Mapping[int, str]) -> list[str]:
    """Adds the steps and their checks to a script, and returns an expression for each register."""
    script, symbols = seen.script, {register: symbol for symbol, register in tape.symbols.items()}
    registers: list[str] = []
    for register, entry in enumerate(tape.entries):
        match entry:
            case Given():
                value = given[register]
            case Literal(constant):
                value = script.name(constant)
            case Measured(size):
                value = script.size(size)
            case Computed(function, operands):
                value = script.let(script.call(function, *(registers[each] for each in operands)))
            case Failed(function, operands, error):
                names = script.name(error), script.name(function), *(registers[each] for each in operands)
                script.give_up(f"not {script.call(_raises, *names)}")
                value = "None"
            case OnDevice():
                value = "None"
        registers.append(value)
        if register in tape.fixed:
            script.give_up(seen.differs(value, tape.values[register]))
        if register in symbols:
            script.symbols[symbols[register]] = value
    return registers


def _weakly(function: Callable[..., Any], whole: bool = False) -> Callable[..., Any]:
    """One of Python's functions, whose result is a Python number again."""

    def on_tiles(*operands: Any) -> Tile:
        result = function(*operands)
        return Tile(cast(result, INDEX).rows if whole else result.rows, (), weak=True)

    return on_tiles


def _as_float(value: Tile) -> Tile:
    return value.astype(np.float64)


def _of_floats(ufunc: np.ufunc, whole: bool = False) -> Callable[..., Any]:
    return _weakly(lambda *operands: ufunc(*(_as_float(as_tile(each)) for each in operands)), whole)


_MATH = {"pow": "power", "asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2"}
_ON_TILES: dict[Any, Callable[..., Any]] = {
    **{
        function: _of_floats(getattr(np, _MATH.get(name, name)), name in ("floor", "ceil", "trunc"))
        for name, function in vars(math).items()
        if isinstance(getattr(np, _MATH.get(name, name), None), np.ufunc)
        and not name.startswith(("is", "gcd", "lcm", "re"))
    },
    float: _weakly(_as_float),
    int: _weakly(lambda value: value, whole=True),
    operator.index: _weakly(lambda value: value, whole=True),
    bool: lambda value: value != 0,
    abs: abs,
    np.real: np.real,
    np.imag: np.imag,
    pow: operator.pow,
    min: _weakly(np.minimum),
    max: _weakly(np.maximum),
}


class Arithmetic:
    """A kernel's scalars as functions of the numbers that its caller gives, with the guards as requirements.

    A number that no scalar depends on is a constant. One that is used just as it is keeps the dtype of that use.
    """

    def __init__(self, name: str, tape: Tape, scalars: Sequence[tuple[int, DType]], names: Sequence[str]) -> None:
        self._name, self._tape, self._scalars = name, tape, scalars
        derived = self._behind([at for at, _ in scalars if not isinstance(tape.entries[at], Given)])
        # By the register and dtype: a name, and a value of the parameter's type.
        self.parameters: dict[tuple[int, DType | None], tuple[str, Any]] = {}
        for (register, dtype), title in zip(scalars, names, strict=True):
            if isinstance(tape.entries[register], Given) and register not in derived:
                self.parameters[register, dtype] = title, dtype.type(tape.values[register])
        if derived:  # They then come in the order of the function's own arguments.
            self.parameters |= {(at, None): (tape.entries[at].name, tape.values[at]) for at in derived}  # type: ignore[union-attr]
            self.parameters = dict(sorted(self.parameters.items(), key=lambda item: item[0][0]))

    def _behind(self, registers: Sequence[int]) -> set[int]:
        """The given numbers that these follow from."""
        found, pending = set(), list(registers)
        while pending:
            if (register := pending.pop()) not in found:
                found.add(register)
                pending += getattr(self._tape.entries[register], "operands", ())
        return {each for each in found if isinstance(self._tape.entries[each], Given)}

    def write(self, w: KernelWriter, handles: Sequence[Tile]) -> list[Tile]:
        """Given a tile for each parameter, returns one for each scalar. The tape's own symbols get their nodes."""
        tape, symbols = self._tape, {register: symbol for symbol, register in self._tape.symbols.items()}
        direct = dict(zip(self.parameters, handles, strict=True))
        given = {
            at: tile if dtype is None else _as_given(tile, tape.values[at]) for (at, dtype), tile in direct.items()
        }
        values: list[Any] = []
        for register, entry in enumerate(tape.entries):
            value = given.get(register, tape.values[register])
            if isinstance(entry, Measured):
                value = as_tile(entry.size)
            elif isinstance(entry, Computed | Failed) and any(isinstance(values[at], Tile) for at in entry.operands):
                operands = [values[at] for at in entry.operands]
                value = self._step(entry, operands, value)
                for condition in _python_allows(entry.function, operands, value, tape.values[register]):
                    w.require(
                        condition, f"'{self._name}' applies {entry.function.__name__} to a number outside its range"
                    )
            values.append(value)
            if register in tape.fixed and isinstance(value, Tile):
                w.require(value == tape.values[register], f"'{self._name}' takes another branch for these numbers")
            if register in symbols:
                sizes.current().nodes[symbols[register]] = as_tile(value).row(0)
        return [
            direct[at, dtype] if (at, dtype) in direct else as_tile(values[at]).astype(dtype)
            for at, dtype in self._scalars
        ]

    def _step(self, entry: Computed | Failed, operands: list[Any], value: Any) -> Any:
        function: Any = entry.function
        if function is type:
            return value
        if isinstance(function, type) and issubclass(function, np.generic):
            return operands[0].astype(function)
        own = isinstance(function, np.ufunc) or getattr(function, "__module__", "") == "_operator"
        on_tiles = _ON_TILES.get(function, function if own else None)
        if (
            on_tiles is None
            or isinstance(entry, Failed)
            or (function in (min, max, math.log) and len(operands) != 1 + (function is not math.log))
        ):
            name = getattr(function, "__name__", "a function")
            raise ArgumentError(
                f"'{self._name}' applies {name} to a number or size in a way that C cannot; pass the result"
            )
        if isinstance(function, np.ufunc) and value.dtype == np.float64:  # NumPy's functions give its own float64.
            operands = [_as_float(as_tile(each)) for each in operands]
        return on_tiles(*operands)


def _python_allows(function: Any, operands: list[Any], result: Any, example: Any) -> Iterator[Any]:
    """The conditions without which Python would raise, or give an int of more than 64 bits."""
    if type(example) not in (int, float):  # NumPy's scalars do neither.
        return
    if function in (operator.truediv, operator.floordiv, operator.mod):
        yield operands[1] != 0
    elif type(example) is int:
        yield from (abs(each) < 2.0**63 for each in operands if isinstance(each, Tile) and kind_of(each.dtype) == "f")
    elif function in (pow, operator.pow) or getattr(function, "__module__", "") == "math":
        yield abs(result) <= sys.float_info.max


def _as_given(parameter: Tile, value: Any) -> Tile:
    """A parameter of an array's dtype, as the Python number that it stands for."""
    if type(value) not in (int, float, complex):
        return parameter
    if type(value) is complex:
        return Tile(parameter.astype(np.complex128).rows, (), weak=True)
    return _ON_TILES[float if parameter.type.is_inexact else int](parameter.real)  # type: ignore[no-any-return]
