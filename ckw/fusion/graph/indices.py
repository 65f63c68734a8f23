"""Index expressions: sums of loop variables, kept in one normal form together with their ranges.

Coefficients, divisors and bounds are sizes, so the polynomial arithmetic is the IR's. What an index adds is that it is
linear in its loop variables: it can cancel a reshape against its inverse, and be solved for a variable.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.fusion.graph.shapes import c_strides
from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbolic, UndecidedError, magnitude, proven

_UNBOUNDED = 2**62
_ANY = (-math.inf, math.inf)
_MAX_BENDS = 4


def _bracketed(size: Size) -> str:
    return f"({size!r})" if isinstance(size, Symbolic) else str(size)


def _rises(factor: Size) -> bool:
    """A guard is needed only if neither sign is proven."""
    return proven(factor) or (not proven(-factor) and factor >= 0)


@dataclass(frozen=True)
class LoopVar:
    """Runs over `range(size)`."""

    name: str
    size: Size

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Div:
    inner: Index
    by: Size

    def __str__(self) -> str:
        return f"({self.inner}) // {_bracketed(self.by)}"


@dataclass(frozen=True)
class Mod:
    inner: Index
    by: Size

    def __str__(self) -> str:
        return f"({self.inner}) % {_bracketed(self.by)}"


@dataclass(frozen=True)
class Ramp:
    """`max(inner, 0)`, from which minimum, maximum and abs are made."""

    inner: Index

    def __str__(self) -> str:
        return f"max({self.inner}, 0)"


@dataclass(frozen=True)
class Data:
    """An integer that is read from an array."""

    node: Any  # The graph's node for that array. Nodes hold indices, so their class comes later.

    def __str__(self) -> str:
        return f"data_{self.node.digest[:6]}"


Atom = LoopVar | Div | Mod | Ramp | Data


def _bounds(atom: Atom) -> tuple[Size, Size]:
    match atom:
        case LoopVar(_, size):
            return 0, size - 1
        case Div(inner, by):
            return inner.lo // by, inner.hi // by
        case Mod(_, by):
            return 0, by - 1
        case Ramp(inner):
            return 0, sizes.upper_bound(inner.hi)
    return -_UNBOUNDED, _UNBOUNDED


def _apply(atom: Div | Mod | Ramp, inner: Any, larger: Callable[[Any, int], Any]) -> Any:
    if isinstance(atom, Ramp):
        return larger(inner, 0)
    return inner // atom.by if isinstance(atom, Div) else inner % atom.by


def variables(atom: Atom) -> frozenset[LoopVar]:
    if isinstance(atom, LoopVar):
        return frozenset([atom])
    return frozenset(atom.node.vars) if isinstance(atom, Data) else atom.inner.vars


def _term_bounds(atom: Atom, factor: Size) -> tuple[Size, Size]:
    try:
        low, high = _bounds(atom)[:: 1 if _rises(factor) else -1]
    except UndecidedError:  # The factor changes its sign within the call.
        return -(2**63), 2**63
    return factor * low, factor * high


def _largest_first(term: tuple[Atom, Size]) -> tuple[int, str]:
    return -magnitude(term[1]), str(term[0])


class Index:
    """`constant + sum(coefficient * atom)`, which lies in `lo..hi`."""

    __slots__ = ("_hash", "constant", "data", "hi", "lo", "terms", "vars")

    def __init__(self, terms: Iterable[tuple[Atom, Size]] = (), constant: Size = 0) -> None:
        self.terms = dict(sorted([term for term in terms if term[1] != 0], key=_largest_first))
        self.constant = self.lo = self.hi = constant
        self.vars: frozenset[LoopVar] = frozenset()
        self.data: tuple[Any, ...] = ()  # The arrays that it reads.
        for atom, factor in self.terms.items():
            low, high = _term_bounds(atom, factor)
            self.lo += low
            self.hi += high
            self.vars |= variables(atom)
            if not isinstance(atom, LoopVar):
                self.data += (atom.node,) if isinstance(atom, Data) else atom.inner.data
        self._hash = hash((constant, *self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        # The bounds differ if a symbolic coefficient was guarded to have another sign.
        return isinstance(other, Index) and (self.constant, self.lo, self.terms) == (
            other.constant,
            other.lo,
            other.terms,
        )

    def __repr__(self) -> str:
        parts = [str(atom) if factor == 1 else f"{atom} * {_bracketed(factor)}" for atom, factor in self.terms.items()]
        return " + ".join([*parts, str(self.constant)] if self.constant != 0 or not parts else parts).replace(
            "+ -", "- "
        )

    def __add__(self, other: Index | Size) -> Index:
        return total([(self, 1), (as_index(other), 1)])

    def __sub__(self, other: Index | Size) -> Index:
        return total([(self, 1), (as_index(other), -1)])

    def __rsub__(self, other: Size) -> Index:
        return as_index(other) - self

    def __mul__(self, factor: Size) -> Index:
        return total([(self, factor)])

    def __neg__(self) -> Index:
        return self * -1

    __radd__, __rmul__ = __add__, __mul__

    def _divided(self, by: Size) -> tuple[Index, Index]:
        """(q, r) with self = q * by + r."""
        whole = [(atom, factor // by) for atom, factor in self.terms.items() if factor % by == 0]
        rest = [(atom, factor) for atom, factor in self.terms.items() if factor % by != 0]
        return Index(whole, self.constant // by), Index(rest, self.constant % by)

    def _digit(self, by: Size) -> tuple[Size, Index, Index] | None:
        """A factor f of `by` with self = q * f + r and 0 <= r < f."""
        for factor in sorted({sizes.gcd(each, by): 0 for each in self.terms.values()}, key=magnitude, reverse=True):
            high, low = self._divided(factor)
            if factor != 1 and proven(low.lo) and proven(factor - 1 - low.hi):
                return factor, high, low
        return None

    def __floordiv__(self, by: Size) -> Index:
        if not _rises(by):
            return -self // -by
        whole, rest = self._divided(by)
        if rest.lo // by == rest.hi // by:
            return whole + rest.lo // by
        if digit := rest._digit(by):
            return whole + digit[1] // (by // digit[0])
        for atom, factor in rest.terms.items():
            if isinstance(atom, Div) and factor == 1:
                return whole + ((rest - as_index(atom)) * atom.by + atom.inner) // (atom.by * by)
        return whole + as_index(Div(rest, by))

    def __mod__(self, by: Size) -> Index:
        if not _rises(by):
            return -(-self % -by)
        rest = self._divided(by)[1]
        if rest.lo // by == rest.hi // by:
            return rest - rest.lo // by * by
        if digit := rest._digit(by):
            return digit[1] % (by // digit[0]) * digit[0] + digit[2]
        return as_index(Mod(rest, by))

    def __abs__(self) -> Index:
        return maximum(self, -self)

    @property
    def linear(self) -> bool:
        return all(isinstance(atom, LoopVar) for atom in self.terms)

    @property
    def affine(self) -> bool:
        """Whether it is linear in the loop variables, whatever else is added to them."""
        return all(isinstance(atom, LoopVar) or not variables(atom) for atom in self.terms)

    def slope(self, var: LoopVar) -> Size | None:
        """How far this moves for each step of `var`, if that is always the same."""
        if any(not isinstance(atom, LoopVar) and var in variables(atom) for atom in self.terms):
            return None
        return self.terms.get(var, 0)

    def steps(self, var: LoopVar) -> tuple[float, float]:
        """The least and the most that this moves for one step of `var`."""
        bends = [*{atom for atom in self.atoms() if isinstance(atom, Ramp) and var in atom.inner.vars}]
        if len(bends) > _MAX_BENDS:
            return _ANY
        flats = (flat for count in range(len(bends) + 1) for flat in itertools.combinations(bends, count))
        least, most = zip(*(_steps(self, var, flat) for flat in flats), strict=True)
        return min(least), max(most)

    def atoms(self) -> Iterator[Atom]:
        """At every depth."""
        for atom in self.terms:
            yield atom
            if isinstance(atom, Div | Mod | Ramp):
                yield from atom.inner.atoms()

    def sizes(self) -> Iterator[Size]:
        """Its constants, coefficients and divisors, at every depth."""
        yield from (self.constant, *self.terms.values())
        for atom in self.terms:
            yield from () if isinstance(atom, LoopVar | Data) else (*atom.inner.sizes(), getattr(atom, "by", 0))

    def evaluate(
        self,
        leaf: Callable[[Any], Any],
        larger: Callable[[Any, int], Any],
        scale: Callable[[Any, Size], Any] = operator.mul,
        if_positive: Callable[[Any, Size], Any] = lambda value, height: (value > 0) * height,
    ) -> Any:
        """Computes it in any arithmetic. `leaf` gives the value of a LoopVar or Data, and `larger` is the maximum.

        Two ramps that are one apart make a step, as where a negative index wraps. `if_positive` gives its height or 0.
        """

        def inner(atom: Div | Mod | Ramp) -> Any:
            return atom.inner.evaluate(leaf, larger, scale, if_positive)

        def value(atom: Atom) -> Any:
            return leaf(atom) if isinstance(atom, LoopVar | Data) else _apply(atom, inner(atom), larger)

        terms, steps = dict(self.terms), []
        for atom in (each for each in self.terms if isinstance(each, Ramp) and len(self.terms) > 1):
            if atom in terms and terms.get(lower := Ramp(atom.inner - 1)) == -terms[atom]:
                steps.append(if_positive(inner(atom), terms[atom]))
                del terms[atom], terms[lower]
        parts = [value(atom) if factor == 1 else scale(value(atom), factor) for atom, factor in terms.items()] + steps
        return functools.reduce(operator.add, [*parts, self.constant] if self.constant != 0 or not parts else parts)

    def substitute(self, values: Mapping[Any, Index]) -> Index:
        def value(atom: Atom) -> Index:
            if isinstance(atom, LoopVar | Data):
                return values[atom] if atom in values else as_index(atom)
            result: Index = _apply(atom, atom.inner.substitute(values), maximum)
            return result

        return _recombined(total([(value(atom), factor) for atom, factor in self.terms.items()], self.constant))


def _steps(index: Index, var: LoopVar, flat: Sequence[Ramp]) -> tuple[float, float]:
    """On a stretch where just these ramps are at zero."""
    least = most = 0.0
    for atom, factor in index.terms.items():
        if var in variables(atom) and atom not in flat:
            if isinstance(factor, Symbolic):
                return _ANY
            low, high = (
                (1, 1)
                if isinstance(atom, LoopVar)
                else _ANY
                if isinstance(atom, Data)
                else _steps(atom.inner, var, flat)
            )
            if isinstance(atom, Div):
                low, high = min(low, 0), max(high, 0)
            elif isinstance(atom, Mod):
                low, high = (-math.inf, high) if low >= 0 else _ANY
            least, most = least + min(low * factor, high * factor), most + max(low * factor, high * factor)
    return least, most


def as_index(value: Index | Atom | Size) -> Index:
    if isinstance(value, Index):
        return value
    if isinstance(value, int | Symbolic):
        return Index((), value)
    return Index() if isinstance(value, LoopVar) and value.size == 1 else Index([(value, 1)])


def total(parts: Iterable[tuple[Index, Size]], constant: Size = 0) -> Index:
    terms: dict[Atom, Size] = {}
    for index, scale in parts:
        constant += index.constant * scale
        for atom, factor in index.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * scale
    return Index(terms.items(), constant)


def maximum(a: Index, b: Index | Size) -> Index:
    gap = a - b
    return a if proven(gap.lo) else as_index(b) if proven(-gap.hi) else as_index(Ramp(gap)) + b


def minimum(a: Index, b: Index | Size) -> Index:
    return -maximum(-a, -b)


def _recombined(index: Index) -> Index:
    """`x // n * n + x % n` is `x`, which is what makes a reshape free."""

    def weight(each: Index) -> int:
        return sum(not isinstance(atom, LoopVar) for atom in each.atoms())

    for atom, factor in index.terms.items():
        if isinstance(atom, Mod):
            spelled = total(
                [(index, 1), (as_index(atom), -factor), (atom.inner - atom.inner // atom.by * atom.by, factor)]
            )
            if weight(spelled) < weight(index):
                return _recombined(spelled)
    return index


@functools.lru_cache(maxsize=1024)
def axis_vars(shape: tuple[Size, ...], stem: str = "d") -> tuple[LoopVar, ...]:
    return tuple(LoopVar(f"{stem}{axis}", size) for axis, size in enumerate(shape))


@functools.lru_cache(maxsize=1024)
def axes(shape: tuple[Size, ...]) -> tuple[Index, ...]:
    """The coordinates of an element in an array of this shape."""
    return tuple(map(as_index, axis_vars(shape)))


def address(coordinates: Sequence[Index], strides: Sequence[Size], offset: Size = 0) -> Index:
    return _recombined(total(zip(coordinates, strides, strict=True), offset))


def unflatten(position: Index, shape: Sequence[Size]) -> tuple[Index, ...]:
    """The coordinates in C order. The first is not wrapped, as a position outside the shape is never used."""
    first = next((axis for axis, size in enumerate(shape) if size != 1), 0)
    digits = [position // stride for stride in c_strides(tuple(shape))]
    return tuple(
        digit if axis == first and size != 1 else digit % size
        for axis, (digit, size) in enumerate(zip(digits, shape, strict=True))
    )


def within(coordinates: Sequence[Index], shape: Sequence[Size]) -> list[Index]:
    """Expressions that are all at least 0 just where the coordinates are inside the shape."""
    return [test for at, size in zip(coordinates, shape, strict=True) for test in (at, size - 1 - at)]


def divisible_var(indices: Iterable[Index], among: Sequence[LoopVar]) -> tuple[LoopVar, Size] | None:
    """A variable, and a factor of its size, whose split into two digits gets rid of a division."""
    for index in indices:
        for atom in index.atoms():
            for var, factor in atom.inner.terms.items() if isinstance(atom, Div | Mod) else ():
                assert isinstance(atom, Div | Mod)
                low = atom.by // sizes.gcd(atom.by, factor)
                if isinstance(var, LoopVar) and var in among and low not in (1, var.size) and var.size % low == 0:
                    return var, low
    return None
