"""Python's arithmetic on the numbers of a call, recorded so that later calls can repeat it without the function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.fusion.graph import GraphNode
from ckw.fusion.tracing.draft.regions import Region
from ckw.ir import sizes
from ckw.ir.sizes import NeedsSizeError, Size, Symbol, Symbolic

_POLYNOMIAL = (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod)
_LARGEST = 2**48  # Beyond this, an int such as `sys.maxsize` stands for the end, and is a constant.
_OUTCOMES = (bool, type)  # Of tests, which an export can require to come out the same.


@dataclass(frozen=True)
class Given:
    """A number that the call brings. It `varies` if it has been seen with another value."""

    name: str
    varies: bool


@dataclass(frozen=True)
class Literal:
    value: Any


@dataclass(frozen=True)
class Measured:
    size: Symbolic


@dataclass(frozen=True)
class Computed:
    function: Callable[..., Any]
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Failed:
    """A step that raised, which the function may have caught."""

    function: Callable[..., Any]
    operands: tuple[int, ...]
    error: type[Exception]


@dataclass(frozen=True, eq=False)
class OnDevice:
    """A number that changes within the call, or follows from its data. Its register has just any of its type.

    An int may be a local `size`.
    """

    node: GraphNode
    region: Region
    size: Size | None = None


Entry = Given | Literal | Measured | Computed | Failed | OnDevice


class Tape:
    """Each entry fills one register. The trace holds for calls in which the `fixed` ones have the same values."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.values: list[Any] = []
        self.fixed: set[int] = set()
        self.symbols: dict[Symbol, int] = {}  # The registers that are sizes in their own right.
        self._varying: set[int] = set()
        self._sizes: dict[int, Size] = {}

    def add(self, entry: Entry, value: Any) -> int:
        register = len(self.entries)
        self.entries.append(entry)
        self.values.append(value)
        if (
            isinstance(entry, Measured)
            or (isinstance(entry, Given) and entry.varies)
            or (isinstance(entry, Computed) and not self._varying.isdisjoint(entry.operands))
        ):
            self._varying.add(register)
        return register

    def compute(self, function: Callable[..., Any], operands: Sequence[int]) -> int:
        try:
            value = function(*[self.values[each] for each in operands])
        except Exception as error:
            self.add(Failed(function, tuple(operands), type(error)), None)
            raise
        return self.add(Computed(function, tuple(operands)), value)

    def fix(self, register: int) -> Any:
        """Its value, on which the trace now depends."""
        if isinstance(entry := self.entries[register], Measured):
            return sizes.current().fix(entry.size)
        if sizes.current().described and self.varies(register) and type(self.values[register]) not in _OUTCOMES:
            raise NeedsSizeError("Python needs the value of a number that follows from a dynamic size")
        self.fixed.add(register)
        return self.values[register]

    def varies(self, register: int) -> bool:
        return register in self._varying

    def size(self, register: int) -> Size:
        """An integer as a length or an offset. It is symbolic if it varies, and is otherwise fixed."""
        if register not in self._sizes:
            self._sizes[register] = self._as_size(register)
        return self._sizes[register]

    def _is_below(self, register: int, limit: int) -> bool:
        return bool(self.fix(self.compute(operator.lt, [register, self.add(Literal(limit), limit)])))

    def _as_size(self, register: int) -> Size:
        entry, value = self.entries[register], operator.index(self.values[register])
        if not self.varies(register):
            return operator.index(self.fix(register))
        if isinstance(entry, Measured):
            return entry.size
        exact = all(type(self.values[each]) is int for each in getattr(entry, "operands", ()))  # NumPy's integers wrap.
        if isinstance(entry, Computed) and entry.function in _POLYNOMIAL and exact:
            size: Size = entry.function(*map(self.size, entry.operands))
            return size
        register = self.compute(operator.index, [register])
        if self._is_below(register, 0):
            register = self.compute(operator.neg, [register])
        if not sizes.current().described and not self._is_below(register, _LARGEST):
            self.fix(register)
            return value
        name = entry.name if isinstance(entry, Given) else f"size{len(self.symbols)}"
        self.symbols[symbol := sizes.current().declare(name, 0, abs(value))] = register
        return -sizes.symbolic(symbol) if value < 0 else sizes.symbolic(symbol)
