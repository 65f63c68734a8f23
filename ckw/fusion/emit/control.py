"""Writes the loops, branches and jumps of a serial stage. A crew does the nests between them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckw.fusion.emit.crews import Crew
from ckw.fusion.graph import GraphNode
from ckw.fusion.graph.steps import Branch, Check, Leave, Let, Repeat, Scope
from ckw.fusion.lowering import ranges
from ckw.fusion.lowering.code import Code, Control, Swap, left_scopes
from ckw.fusion.lowering.nests import Nest
from ckw.ir import sizes
from ckw.ir.local_sizes import NO_LEAST
from ckw.ir.sizes import Symbol
from ckw.writer import api as tiles
from ckw.writer.operands import as_index, as_tile

# The labels of the scopes that end where a block does. None stands for an iteration of the innermost loop.
Ends = frozenset[int | None]


@dataclass
class _Loop:
    """The scopes that `break` and `continue` leave. For each one further out, a flag says that it is being left."""

    breaks: Ends
    flags: dict[int, Any]
    continues: set[int] = field(default_factory=set)


def _is_left_last(label: int, code: Code) -> bool:
    """Whether the scope is left only where nothing comes after, but for more iterations of a loop."""
    if label in left_scopes(code[:-1]):
        return False
    last = code[-1] if code else None
    if not isinstance(last, Control) or isinstance(last.step, Repeat):
        return True
    return all(_is_left_last(label, inner) for inner in last.blocks)


class ControlWriter:
    def __init__(self, crew: Crew) -> None:
        self.crew, self.w = crew, crew.w
        self._loops: list[_Loop] = []

    def block(self, code: Code, ends: Ends = frozenset()) -> None:
        assumptions = sizes.current()
        outer, assumptions.nodes = assumptions.nodes, dict(assumptions.nodes)
        with ranges.scope():
            for item in code:
                if isinstance(item, Nest):
                    self.crew.run(item)
                elif isinstance(item, Swap):
                    self.crew.swap(item)
                else:
                    self._control(item, ends if item is code[-1] else frozenset())
        assumptions.nodes = outer

    def _control(self, item: Control, ends: Ends) -> None:
        match step := item.step:
            case Let():
                assert item.value is not None
                self._let(step, item.value)
            case Branch():
                self._branch(item, ends)
            case Repeat():
                for crew in self.crew.for_loop(item):
                    (self if crew is self.crew else ControlWriter(crew))._repeat(step, item.blocks[0], ends)
            case Scope(label):
                self._scope(label, item.blocks[0], ends)
            case Leave(label):
                self._leave(label, ends)
            case Check(_, number):
                with self.w.if_(self.crew.value(item.value)):
                    self.crew.fail(number)

    def name(self, symbol: Symbol, value: Any) -> None:
        sizes.current().nodes[symbol] = as_index(value, "a local size").row(0)

    def _let(self, step: Let, value: GraphNode) -> None:
        number = as_index(self.crew.index(value), "a local size")
        if step.value.data and step.most is not None and step.symbol.lo > NO_LEAST:
            # This changes nothing, but shows the check for overflow how large a number from data can be.
            number = tiles.minimum(tiles.maximum(number, step.symbol.lo), as_tile(step.most))
        self.crew.trust(number, step.symbol.lo, step.most)
        self.name(step.symbol, number)
        ranges.passed(step)

    def _arm(self, item: Control, number: int, ends: Ends) -> None:
        with ranges.inside(item.step, number), self.crew.apart():
            self.block(item.blocks[number], ends)

    def _branch(self, item: Control, ends: Ends) -> None:
        condition, (then, otherwise) = self.crew.value(item.value), item.blocks
        self.crew.meet()
        with self.w.if_(condition if then else tiles.logical_not(condition)):
            self._arm(item, 0 if then else 1, ends)
        if then and otherwise:
            with self.w.else_():
                self._arm(item, 1, ends)

    @contextlib.contextmanager
    def _loop(self, count: Any, body: Code, ends: Ends) -> Iterator[Any]:
        """Gives the counter. Afterwards it goes on leaving any scope that was left from inside."""
        w = self.w
        loop = _Loop(ends - {None}, {label: self.crew.flag() for label in sorted(left_scopes(body) - ends)})
        self.crew.meet()
        self._loops.append(loop)
        with self.crew.loop(count) as k, self.crew.apart():
            yield k
        self._loops.pop()
        for label, leaving in loop.flags.items():
            with w.if_(leaving):
                self._leave(label, frozenset())

    def _repeat(self, step: Repeat, body: Code, ends: Ends) -> None:
        with self._loop(step.count, body, ends) as counter, ranges.inside(step):
            self.name(step.counter, counter)
            self.block(body, frozenset([None]))

    def _scope(self, label: int, body: Code, ends: Ends) -> None:
        if None in ends:
            self._loops[-1].continues.add(label)
        if None in ends or _is_left_last(label, body):
            self.block(body, ends | {label})
        else:
            with self._loop(1, body, ends | {label}):
                self.block(body, frozenset([label]))

    def _leave(self, label: int, ends: Ends) -> None:
        if label in ends:
            return
        loop = self._loops[-1]
        self.crew.meet()
        if label in loop.continues:
            self.w.continue_()
            return
        if label not in loop.breaks:
            loop.flags[label].set(True)
        self.w.break_()
