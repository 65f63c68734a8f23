"""Sizes as symbols. A size is an int, or a polynomial in the dimensions and integers that a call brings.

Arithmetic is exact, and gives an int wherever the symbols cancel. There are four ways to ask about a size:

- `==` and `proven` go by its form alone. They may miss what happens to be true, so use them where "no" is always safe.
- `example` is its value in the call that is being traced. It is for heuristics, which any answer leaves correct.
- `<`, `bool`, `equal` and `int` answer for that call too, and record a guard: the code then serves only calls that
  give the same answer.
- `prefer` records a guard only where failing it later is cheap, for code that is better but not needed.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ckw.errors import ArgumentError
from ckw.ir import build, poly
from ckw.ir.node import Node, index, postorder

if TYPE_CHECKING:
    from ckw.ir.local_sizes import LocalSizes

T = TypeVar("T")

_UNBOUNDED = 2**62


class NeedsSizeError(ArgumentError):
    """Python asked for the value of a size that is only described, and so has none."""


class UndecidedError(ArgumentError):
    """The answer to a question about a size changes within the call, as these local symbols do."""

    def __init__(self, message: str, symbols: Sequence[Symbol] = ()) -> None:
        super().__init__(message)
        self.symbols = symbols


@dataclass(frozen=True)
class Symbol:
    """An integer of at least `lo`."""

    name: str
    lo: int = 1

    @property
    def serial(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    """Rounded down. The denominator is positive."""

    numerator: Size
    denominator: Size

    @functools.cached_property
    def serial(self) -> str:
        return f"({self.numerator!r}) // ({self.denominator!r})"

    @functools.cached_property
    def lo(self) -> int:
        least = _least(_terms(self.numerator))
        if least is None or (least < 0 and not isinstance(self.denominator, int)):
            return -_UNBOUNDED
        return least // self.denominator if isinstance(self.denominator, int) else 0


Terms = poly.Terms[Symbol | Quotient]


class Symbolic:
    """A size that is not an int. Make one with `symbolic`, and the rest by arithmetic."""

    __slots__ = ("_hash", "terms")
    __array_ufunc__ = None  # NumPy's scalars then leave arithmetic to this class.

    def __init__(self, terms: Terms) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __repr__(self) -> str:
        ordered = sorted(self.terms.items(), key=lambda term: _rank(term[0]), reverse=True)
        parts = [
            " * ".join([*(atom.serial for atom in atoms), *[str(factor)] * (factor != 1 or not atoms)])
            for atoms, factor in ordered
        ]
        return " + ".join(parts).replace("+ -", "- ")

    def _arithmetic(self, function: Callable[[Size, Size], Size], a: Any, b: Any) -> Any:
        if type(a) in _PLAIN and type(b) in _PLAIN:
            return function(a, b)
        return function(plain(a), plain(b)) if _is_size(a) and _is_size(b) else NotImplemented

    def __add__(self, other: Size) -> Any:
        return self._arithmetic(_add, self, other)

    def __sub__(self, other: Size) -> Any:
        return self._arithmetic(_subtract, self, other)

    def __rsub__(self, other: int) -> Any:
        return self._arithmetic(_subtract, other, self)

    def __mul__(self, other: Size) -> Any:
        return self._arithmetic(_multiply, self, other)

    def __floordiv__(self, other: Size) -> Any:
        return self._arithmetic(_floor_divide, self, other)

    def __rfloordiv__(self, other: int) -> Any:
        return self._arithmetic(_floor_divide, other, self)

    def __mod__(self, other: Size) -> Any:
        return self._arithmetic(_remainder, self, other)

    def __rmod__(self, other: int) -> Any:
        return self._arithmetic(_remainder, other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def _at_least(self, a: Any, b: Any, gap: int) -> Any:
        if _is_size(a) and _is_size(b):
            return holds(plain(a) - plain(b) - gap)
        if isinstance(a, float):  # An integer compares with a fraction as it does with the integer beside it.
            return a > 0 if math.isinf(a) else self._at_least(math.ceil(a) if gap else math.floor(a), b, gap)
        if isinstance(b, float):
            return b < 0 if math.isinf(b) else self._at_least(a, math.floor(b) if gap else math.ceil(b), gap)
        return NotImplemented

    def __ge__(self, other: Size | float) -> Any:
        return self._at_least(self, other, 0)

    def __gt__(self, other: Size | float) -> Any:
        return self._at_least(self, other, 1)

    def __le__(self, other: Size | float) -> Any:
        return self._at_least(other, self, 0)

    def __lt__(self, other: Size | float) -> Any:
        return self._at_least(other, self, 1)

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __index__(self) -> int:
        return current().fix(plain(self))

    def as_node(self) -> Node:
        """As a number that the host computes for the kernel that is being written."""
        node: Node = evaluate(self, current().nodes, index, build.add, build.mul, build.floordiv)
        return node


Size = int | Symbolic
_PLAIN = (int, Symbolic)


def _is_size(value: object) -> bool:
    return isinstance(value, Symbolic | int) or (type(value).__module__ == "numpy" and hasattr(value, "__index__"))


def plain(value: Any) -> Any:
    """A size as a Python int or as a `Symbolic` of no subclass."""
    if isinstance(value, Symbolic):
        return value if type(value) is Symbolic else Symbolic(value.terms)
    return operator.index(value)


def symbolic(symbol: Symbol) -> Symbolic:
    return Symbolic({(symbol,): 1})


def as_symbol(size: Size) -> Symbol | None:
    """The symbol that it is, if it is just one."""
    (atoms, factor), *rest = size.terms.items() if isinstance(size, Symbolic) else [((), 0)]
    return atoms[0] if not rest and factor == 1 and len(atoms) == 1 and isinstance(atoms[0], Symbol) else None


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Symbolic) else {(): size} if size else {}


def from_terms(terms: Terms) -> Any:
    constant = poly.as_constant(terms)
    return Symbolic(terms) if constant is None else constant


@functools.lru_cache(maxsize=4096)
def _add(a: Size, b: Size) -> Any:
    return from_terms(poly.combine(_terms(a), _terms(b)))


@functools.lru_cache(maxsize=4096)
def _subtract(a: Size, b: Size) -> Any:
    return from_terms(poly.combine(_terms(a), _terms(b), -1))


@functools.lru_cache(maxsize=4096)
def _multiply(a: Size, b: Size) -> Any:
    return from_terms(poly.multiply(_terms(a), _terms(b)))


def _rank(atoms: tuple[Symbol | Quotient, ...]) -> tuple[int, list[str]]:
    return len(atoms), [atom.serial for atom in atoms]


def _floor_divide(a: Size, b: Size) -> Any:
    if b == 1:
        return a
    if b < 0:
        return _floor_divide(-a, -b)
    if b == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    divisor, whole, rest = _terms(b), Terms(), _terms(a)
    leading = max(divisor, key=_rank)
    while part := poly.divide(rest, leading, divisor[leading])[0]:
        whole, rest = poly.combine(whole, part), poly.combine(rest, poly.multiply(part, divisor), -1)
    left = from_terms(rest)
    if isinstance(b, int):
        carry = rest.get((), 0) // b
        whole, left = poly.shift(whole, carry), left - carry * b
        if isinstance(left, Symbolic) and all(factor < 0 for atoms, factor in left.terms.items() if atoms):
            return from_terms(whole) - (b - 1 - left) // b  # So that `-(-n // b)` is plainly `(n + b - 1) // b`.
    if left == 0 or (proven(left) and proven(b - 1 - left)):
        return from_terms(whole)
    if left == -1 or (proven(-1 - left) and proven(b + left)):
        return from_terms(whole) - 1
    return from_terms(whole) + Symbolic({(Quotient(left, b),): 1})


def _remainder(a: Size, b: Size) -> Any:
    return a - _floor_divide(a, b) * b


def gcd(a: Size, b: Size) -> Any:
    """A common factor that their forms show. Of ints, the greatest."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    for whole, part in ((a, b), (b, a)):
        if part != 0 and whole % part == 0:
            return abs(part)
    terms = [*_terms(a).items(), *_terms(b).items()]
    shared = [atom for atom in dict.fromkeys(terms[0][0]) if atom.lo >= 0 and all(atom in each for each, _ in terms)]
    return from_terms({tuple(shared): math.gcd(*(factor for _, factor in terms))})


def _least(terms: Terms) -> int | None:
    """The value with each atom at its least, if no atom can lower it by growing."""
    for atom in poly.atoms(terms):
        terms = poly.substitute(terms, atom, poly.shift({(atom,): 1}, atom.lo)) if atom.lo else terms
    return terms.get((), 0) if all(factor > 0 for atoms, factor in terms.items() if atoms) else None


def proven(size: Size) -> bool:
    """True only if it is at least 0 in every call."""
    return size >= 0 if isinstance(size, int) else _proven(size)


@functools.lru_cache(maxsize=4096)
def _proven(size: Symbolic) -> bool:
    if (least := _least(size.terms)) is not None and least >= 0:
        return True
    for atom in poly.atoms(size.terms):
        factor, rest = poly.divide(size.terms, (atom,))
        if isinstance(atom, Quotient) and isinstance(atom.denominator, int) and atom not in poly.atoms(factor):
            slope, lost = from_terms(factor), atom.denominator - 1
            if (rises := proven(slope)) or proven(-slope):
                return proven(slope * (atom.numerator - lost * rises) + from_terms(rest) * atom.denominator)
    return False


def upper_bound(size: Size) -> Any:
    """A size that is at least this one and at least 0."""
    if isinstance(size, int) or proven(size):
        return size if proven(size) else 0
    if any(atom.lo < 0 for atom in poly.atoms(size.terms)):
        return _UNBOUNDED
    return from_terms({atoms: factor for atoms, factor in size.terms.items() if factor > 0})


def evaluate(
    size: Size,
    values: Mapping[Symbol, Any],
    constant: Callable[[int], Any] = int,
    add: Callable[[Any, Any], Any] = operator.add,
    multiply: Callable[[Any, Any], Any] = operator.mul,
    divide: Callable[[Any, Any], Any] = operator.floordiv,
) -> Any:
    """Its value, in Python's arithmetic or in another."""

    def of_atom(atom: Symbol | Quotient) -> Any:
        return values[atom] if isinstance(atom, Symbol) else divide(of_size(atom.numerator), of_size(atom.denominator))

    def of_term(atoms: tuple[Symbol | Quotient, ...], factor: int) -> Any:
        return functools.reduce(multiply, [*map(of_atom, atoms), *[constant(factor)] * (factor != 1 or not atoms)])

    def of_size(each: Size) -> Any:
        terms = each.terms.items() if isinstance(each, Symbolic) else [((), each)]
        return functools.reduce(add, [of_term(*term) for term in terms])

    return of_size(size)


def symbols(sizes: Iterable[Size]) -> list[Symbol]:
    """Those that the sizes depend on, each once."""
    found: dict[Symbol, None] = {}
    for atom in (atom for size in sizes for atom in poly.atoms(_terms(size))):
        found |= dict.fromkeys([atom] if isinstance(atom, Symbol) else symbols([atom.numerator, atom.denominator]))
    return list(found)


@functools.lru_cache(maxsize=4096)
def magnitude(size: Size) -> int:
    """Orders sizes roughly by their absolute value, and alike in every call."""
    return abs(size if isinstance(size, int) else evaluate(size, dict.fromkeys(symbols([size]), 2**20)))


class Assumptions:
    """The symbols' values in one call, and the guards that the code made from it needs. `with` makes it current.

    If the sizes are only `described`, as for an export, the examples are made up and no other code will ever be made:
    each guard is then a requirement on the caller, and nothing may be fixed or preferred.
    """

    def __init__(self, examples: Mapping[Symbol, int] | None = None, described: bool = False) -> None:
        self.examples, self.described = dict(examples or {}), described
        self.guards: dict[Symbolic, None] = {}  # Each is at least 0.
        self.nodes: dict[Symbol, Node] = {}  # What each is, in the kernel that is being written.
        self.local: LocalSizes | None = None

    def __enter__(self) -> Assumptions:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)

    def declare(self, name: str, least: int, example: int) -> Symbol:
        """A new symbol, whose name is like this one."""
        while any(each.name == name for each in (*self.examples, *(self.local.most if self.local else ()))):
            name += "_"
        self.examples[symbol := Symbol(name, least)] = example
        return symbol

    def assume(self, size: Size) -> None:
        """That it is at least 0."""
        if is_local(size):
            if not prefer(size):
                raise _undecided("how two sizes compare, of which one changes within the call", size)
        elif isinstance(size, Symbolic) and not proven(size):
            self.guards[size] = None

    def adapt(self, gap: Symbolic) -> None:
        """Changes one made-up example so that `gap` is 0, if the guards so far allow that."""
        for symbol in reversed(symbols([gap])):
            for change in (evaluate(gap, self.examples), -evaluate(gap, self.examples)):
                tried = self.examples | {symbol: self.examples[symbol] + change}
                fine = tried[symbol] > 1 and all(evaluate(each, tried) >= 0 for each in self.guards)
                if fine and not evaluate(gap, tried):
                    self.examples.update(tried)
                    return

    def fix(self, size: Size) -> int:
        if is_local(size):
            raise _undecided("a size that changes within the call", size)
        if self.described:
            raise NeedsSizeError(f"Python needs the value of {size!r}, which is dynamic")
        value: int = evaluate(size, self.examples)
        self.assume(size - value)
        self.assume(value - size)
        return value


_current: ContextVar[Assumptions] = ContextVar("assumptions")


def current() -> Assumptions:
    return _current.get()


def is_local(size: Size) -> bool:
    """Whether it changes within a call. See `local_sizes`."""
    assumptions = _current.get(None) if isinstance(size, Symbolic) else None
    return bool(assumptions and assumptions.local and assumptions.local.among(size))


def _undecided(what: str, size: Size) -> UndecidedError:
    return UndecidedError(f"Python needs to know {what}", symbols([size]))


def implied(claims: Iterable[Symbolic], given: Collection[Size]) -> bool:
    """True only if the claims are at least 0 wherever all that are `given` are."""
    least: dict[Symbol, int] = {}
    for size in given:
        for symbol in symbols([size]):
            if isinstance(bound := symbolic(symbol) - size, int):
                least[symbol] = max(bound, least.get(symbol, symbol.lo))

    def follows(claim: Symbolic) -> bool:
        raised = {each: symbolic(each) + least.get(each, each.lo) - each.lo for each in symbols([claim])}
        return claim in given or proven(evaluate(claim, raised))

    return all(map(follows, list(claims)))


def requirements() -> frozenset[Symbolic]:
    """The guards so far, if the sizes are described."""
    assumptions = _current.get(None)
    return frozenset(assumptions.guards if assumptions and assumptions.described else ())


def example(size: Size) -> int:
    """A size's value in the call that a kernel is being written for. The kernel must be right for other values too.

    >>> example(3)
    3
    """
    if not isinstance(size, Symbolic):
        return size
    known, local = current().examples, current().local
    try:
        value: int = evaluate(size, known | local.examples if local else known)
    except KeyError:
        raise _undecided("a size outside the loop that names it", size) from None
    return value


def holds(size: Size) -> bool:
    """Whether it is at least 0, with a guard."""
    if isinstance(size, int):
        return size >= 0
    if (always := proven(size)) or proven(-1 - size):
        return always
    if is_local(size):
        if (always := prefer(size)) or prefer(-1 - size):
            return always
        raise _undecided("how two sizes compare, of which one changes within the call", size)
    outcome = example(size) >= 0
    current().assume(size if outcome else -1 - size)
    return outcome


def equal(a: Size, b: Size) -> bool:
    """Whether they have one value, with a guard."""
    gap = plain(a) - plain(b)
    if isinstance(gap, int):
        return not gap
    first, second = (gap, -gap) if example(gap) <= 0 else (-gap, gap)  # If they differ, one guard says so.
    return holds(first) and holds(second)


def matches(a: Size, b: Size) -> bool:
    """`equal`, where anything else is an error. Described sizes are therefore required to be equal, if they can be."""
    if is_local(gap := plain(a) - plain(b)) and (local := current().local) and local.device:
        if prefer(gap - 1) or prefer(-1 - gap):
            return False
        local.device.insist(gap)
        return True
    if isinstance(gap, Symbolic) and current().described:
        current().adapt(gap)
    return equal(a, b)


def larger(a: Size, b: Size) -> Size:
    """`max`, with a guard, or else as a new local size."""
    local = current().local if is_local(a - b) else None
    return local.device.larger(a, b) if local and local.device else a if holds(a - b) else b


def smaller(a: Size, b: Size) -> Size:
    local = current().local if is_local(a - b) else None
    return local.device.smaller(a, b) if local and local.device else a if holds(b - a) else b


def tentatively(function: Callable[[], T]) -> tuple[T, tuple[Symbolic, ...]]:
    """Its result, and the guards that it needs, which are left for the caller to `rely_on` if the result matters."""
    if (assumptions := _current.get(None)) is None:
        return function(), ()
    recorded, assumptions.guards = assumptions.guards, {}
    try:
        return function(), tuple(assumptions.guards)
    finally:
        assumptions.guards = recorded


def rely_on(guards: Iterable[Symbolic]) -> None:
    for each in guards:
        current().guards[each] = None


def prefer(size: Size) -> bool:
    """Whether code may take it to be at least 0. A yes has a guard, while code for a no must serve every call."""
    if proven(size := plain(size)) or isinstance(size, int):
        return proven(size)
    if (local := current().local) and local.among(size):
        return local.surely(size)
    return not current().described and example(size) >= 0 and holds(size)


def fix_nodes(roots: Sequence[Node]) -> dict[Node, int] | None:
    """Fixes the symbols behind these nodes, and gives their values. None if anything else is behind them too."""
    assumptions = _current.get(None)
    meaning = {node: symbol for symbol, node in assumptions.nodes.items()} if assumptions else {}
    behind = postorder(roots, children=lambda node: () if node in meaning else node.args)
    if any(node.flags and not node.args and node not in meaning for node in behind):
        return None
    return {node: current().fix(symbolic(meaning[node])) for node in behind if node in meaning}
