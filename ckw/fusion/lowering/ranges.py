"""What is known of the local sizes at each place among the steps, and how much room they can need."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ckw.fusion.graph import MicroOp
from ckw.fusion.graph.indices import Div, Index, Mod, Ramp
from ckw.fusion.graph.steps import Branch, External, Let, Repeat, Step
from ckw.ir import sizes
from ckw.ir.local_sizes import LocalSizes
from ckw.ir.sizes import Size, Symbol, example, proven

# What a size with no bound is taken to be, by heuristics.
_UNKNOWN = 64
# And one that comes from data, such as the length of a sparse row.
_FROM_DATA = 16


class UnboundedError(Exception):
    """An array's size is known only as the steps run, so a kernel can have no memory for it."""


def _known() -> LocalSizes:
    local = sizes.current().local
    assert local is not None
    return local


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """What is declared in this block is forgotten after it."""
    assumptions, inner = sizes.current(), LocalSizes()
    if (outer := assumptions.local) is not None:
        inner.most, inner.examples, inner.facts = dict(outer.most), dict(outer.examples), list(outer.facts)
    assumptions.local = inner
    try:
        yield
    finally:
        assumptions.local = outer


def _declare(symbol: Symbol, most: Size | None, usual: int) -> None:
    local = _known()
    local.most.pop(symbol, None)
    local.facts = [each for each in local.facts if symbol not in sizes.symbols([each])]
    local.declare(symbol, most, max(usual, symbol.lo))


def _middle(most: Size | None) -> int:
    return _UNKNOWN if most is None else (example(most) + 1) // 2


def value_of(index: Index, size: Callable[[Size], int] = example) -> int:
    """For one with no loop variable and no data, given the value of each size."""
    total = size(index.constant)
    for atom, factor in index.terms.items():
        assert isinstance(atom, Ramp | Div | Mod)
        inner = value_of(atom.inner, size)
        part = max(inner, 0) if isinstance(atom, Ramp) else divmod(inner, size(atom.by) or 1)[isinstance(atom, Mod)]
        total += part * size(factor)
    return total


def passed(step: Step) -> None:
    """Declares what holds from this step to the end of its block."""
    if isinstance(step, Let):
        known = 0 if step.value.data else value_of(step.value)
        _declare(step.symbol, step.most, max(known, min(_middle(step.most), _FROM_DATA)))
    for symbol in step.names if isinstance(step, External) else ():
        _declare(symbol, None, _middle(None))


def _facts(step: Step, number: int) -> list[Size]:
    if isinstance(step, Repeat):
        return [] if step.count is None else [step.count - 1]
    if not isinstance(step, Branch) or step.condition.op is not MicroOp.TEST:
        return []
    tests = step.condition.indices
    holding = [each.constant for each in tests if not each.terms]
    return holding if number == 0 else [-1 - each for each in holding if len(tests) == 1]


@contextlib.contextmanager
def inside(step: Step, number: int = 0) -> Iterator[None]:
    """For the step's block with this number."""
    with scope(), _known().given(_facts(step, number)):
        if isinstance(step, Repeat):
            _declare(step.counter, most := None if step.count is None else step.count - 1, _middle(most))
        yield


def capacity(length: Size) -> Size:
    """A length with no local symbol that this one never exceeds."""
    if not sizes.is_local(length):
        return length
    if (most := _known().ceiling(length)) is None:
        raise UnboundedError(repr(length))
    if proven(most) or all(each.lo >= 0 for each in sizes.symbols([most])):
        bound: Size = sizes.upper_bound(most)
        return bound
    return most if most >= 0 else 0
