"""Makes a loop's body one straight line: branches become selects, and private values go to where they are used."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, GraphNode, MapFunction, MicroOp, steps
from ckw.fusion.graph.indices import Data, Index, as_index
from ckw.fusion.graph.liveness import Live, is_whole, variables_in
from ckw.fusion.graph.steps import Assign, Block, Branch, Check, Leave, Let, Scope
from ckw.fusion.reordering.accesses import Fact, is_test, old, read, reads, write_of
from ckw.fusion.reordering.dependence import overlap
from ckw.fusion.reordering.site import Supply
from ckw.fusion.reordering.spelling import CannotError, as_node, mapped, replacing, translated, with_symbols
from ckw.ir.sizes import Symbol, example

# A reduction of up to this many elements is as cheap to repeat as to store.
_SHORT = 4
_SUMS = (MicroOp.REDUCE, MicroOp.CALL)


@dataclass(frozen=True)
class Line:
    """The step happens where all the `tests` are at least 0. If it is `optional`, it also has a select of its own."""

    step: Assign | Check
    tests: tuple[Index, ...] = ()
    optional: bool = False


def _without_leaves(block: Block, label: int) -> Block:
    """What follows a branch that may leave the scope moves into its sides."""
    for at, step in enumerate(block):
        if step == Leave(label):
            return block[:at]
        if isinstance(step, Branch) and Leave(label) in steps.walk((step,)):
            if not any(side[-1:] == (Leave(label),) for side in steps.blocks(step)):
                break
            sides = [_without_leaves((*side, *block[at + 1 :]), label) for side in steps.blocks(step)]
            return (*block[:at], steps.with_blocks(step, sides))
    return block


class Straightener:
    """`private` gains the variables that it makes."""

    def __init__(self, supply: Supply, private: Live) -> None:
        self._supply, self.private = supply, {*private}
        self._symbols: dict[Symbol, Index] = {}

    def _stored(self, value: GraphNode) -> Assign:
        self.private.add(variable := self._supply.variable(value.dtype, value.shape))
        return Assign(variable, value)

    def _index(self, index: Index) -> Index:
        data = {Data(each): as_index(Data(with_symbols(each, self._symbols))) for each in index.data}
        return translated(index, (), data, self._symbols)  # type: ignore[arg-type]

    def lines(self, block: Block, tests: tuple[Index, ...] = (), when: Sequence[GraphNode] = ()) -> Iterator[Line]:
        for step in block:
            match step:
                case Assign(target, values, at):
                    if write_of(step).at is None:
                        raise CannotError("an array changes its shape")
                    step = Assign(target, with_symbols(values, self._symbols), at and tuple(map(self._index, at)))
                    if when:
                        step = replace(step, values=graph.select(graph.combine("min", when), step.values, old(step)))
                    yield Line(step, tests, bool(when))
                case Check(wrong, number):
                    yield Line(Check(graph.combine("min", [*when, with_symbols(wrong, self._symbols)]), number), tests)
                case Let(symbol, value):
                    self._symbols[symbol] = value = self._index(value)
                    if value.data:
                        yield Line(stored := self._stored(as_node(value)))
                        self._symbols[symbol] = as_index(Data(stored.target))
                case Branch():
                    yield from self._branch(step, tests, when)
                case Scope(label, body):
                    yield from self.lines(_without_leaves(body, label), tests, when)
                case _:
                    raise CannotError(f"it has a {type(step).__name__}")

    def _branch(self, step: Branch, tests: tuple[Index, ...], when: Sequence[GraphNode]) -> Iterator[Line]:
        condition = with_symbols(step.condition, self._symbols)
        if is_test(condition) and (len(condition.indices) == 1 or not step.otherwise):
            yield from self.lines(step.then, (*tests, *condition.indices), when)
            yield from self.lines(step.otherwise, (*tests, -1 - condition.indices[0]), when)
            return
        yield Line(stored := self._stored(condition))
        opposite = graph.apply(MapFunction(np.logical_not), BOOL, stored.target)
        yield from self.lines(step.then, tests, (*when, stored.target))
        yield from self.lines(step.otherwise, tests, (*when, opposite))

    def _shared(self, lines: Sequence[Line]) -> list[Line]:
        """A dear value that several lines compute alike gets a private variable."""
        made, pending = list[Line](), [*lines]
        while pending:
            line, *later = pending
            dear = [
                x for x in graph.postorder(steps.graphs(line.step), (), _outside_sums) if x.op in _SUMS and _is_dear(x)
            ]
            node, users = next(((x, found) for x in dear if (found := _users(x, line, later))), (None, 0))
            if node is None:
                made.append(pending.pop(0))
                continue
            made.append(Line(stored := self._stored(node), line.tests))
            pending[: users + 1] = [_reading(each, {node: stored.target}) for each in pending[: users + 1]]
        return made

    def forwarded(self, lines: Sequence[Line], facts: Sequence[Fact]) -> list[Line]:
        """A private variable that is only ever written whole is stored only if it has to be, or is dear."""
        lines = self._shared(lines)
        parts = (x.step.target for x in lines if isinstance(x.step, Assign) and not is_whole(x.step))
        values = self.private - {*parts}
        needs = [read((each.step,)) for each in lines]
        held: dict[GraphNode, GraphNode] = {}
        made: list[Line] = []

        def store(variable: GraphNode) -> None:
            made.append(Line(stored := self._stored(held[variable])))
            held[variable] = stored.target

        for number, line in enumerate(lines):
            step, later = line.step, needs[number + 1 :]
            if isinstance(step, Assign) and step.target in values:
                held[step.target] = _held(line, step, held)
                if sum(step.target in each for each in later) > 1 and _is_dear(held[step.target]):
                    store(step.target)
                continue
            for variable, value in [*held.items()] if isinstance(step, Assign) else ():
                assert isinstance(step, Assign)
                if any(variable in each for each in later) and _is_overwritten(value, step, facts):
                    store(variable)
            made.append(_reading(line, held))
        return made


def _outside_sums(node: GraphNode) -> Sequence[GraphNode]:
    return () if node.op in _SUMS else node.args


def _users(node: GraphNode, line: Line, later: Sequence[Line]) -> int:
    """How many of the later lines there are up to the last that has the same value for the node."""
    found, reads_from = 0, variables_in([node])
    for number, (before, each) in enumerate(itertools.pairwise([line, *later]), 1):
        if not reads_from.isdisjoint(steps.targets(before.step)) or each.tests != line.tests:
            break
        found = number if node in graph.postorder(steps.graphs(each.step)) else found
    return found


def _reading(line: Line, values: Mapping[GraphNode, GraphNode]) -> Line:
    step = mapped(line.step, functools.partial(replacing, values=values))
    assert isinstance(step, Assign | Check)
    return replace(line, step=step)


def _held(line: Line, step: Assign, held: dict[GraphNode, GraphNode]) -> GraphNode:
    """What the target has after the line. If it had nothing yet, a line that does not happen may as well."""
    value = step.values
    if step.target not in held:
        chose = line.optional and value.op is MicroOp.SELECT and value.args[2] is step.target
        return replacing(graph.broadcast(value.args[1], value.shape) if chose else value, held)
    return graph.select(graph.test((), line.tests), replacing(value, held), held[step.target])


def _is_dear(value: GraphNode) -> bool:
    sums = (node for node in graph.postorder([value]) if node.op is MicroOp.REDUCE)
    return any(example(node.args[0].size) > _SHORT * example(node.size) for node in sums)


def _is_overwritten(value: GraphNode, step: Assign, facts: Sequence[Fact]) -> bool:
    if step.target not in variables_in([value]):
        return False
    return any(overlap(facts, each, write_of(step)) for each in reads([value]))
