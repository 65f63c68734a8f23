"""Lowers a computation's steps to stages: parallel nests for its outermost `Assign`s, and serial ones for the rest."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckw.fusion import graph
from ckw.fusion.graph import INT64, GraphNode, MicroOp, liveness
from ckw.fusion.graph.evaluate import symbols_in
from ckw.fusion.graph.indices import Data, Index, as_index
from ckw.fusion.graph.steps import Assign, Block, Check, External, Let, Scope, Step, blocks, graphs, targets, walk
from ckw.fusion.lowering import ranges
from ckw.fusion.lowering.assigns import lower_assign, lower_new, lower_together
from ckw.fusion.lowering.blocks import BlockMaker
from ckw.fusion.lowering.chains.producers import LEAST_ELEMENTS
from ckw.fusion.lowering.code import Code, Control, Item, Swap, items
from ckw.fusion.lowering.independent import is_spread, work_of
from ckw.fusion.lowering.merge import drop_unused, merge
from ckw.fusion.lowering.nests import Allocation, Nest, Place, Write, typical
from ckw.fusion.lowering.schedule import Choose, worth_merging
from ckw.fusion.lowering.swaps import swappable
from ckw.fusion.lowering.variables import Variables, rooms
from ckw.ir.sizes import Symbol, symbols
from ckw.writer.api import Target

# So many operations take a serial stage no longer than another launch would.
_FEW = 2**17
_NEVER_LEFT = -(2**62)
_MAY_BE_STORED = (MicroOp.MAP, MicroOp.SELECT, MicroOp.REDUCE, MicroOp.SCATTER, MicroOp.PACK, MicroOp.CALL)


@dataclass(frozen=True, eq=False)
class Serial:
    """A stage whose code runs in order, on one work-item or in one group, unless it has a `grid`.

    That is an independent loop, which ends the code. Only `Let`s come before it. If it has `Shared` loops instead,
    it is for a team of so many `members`, and has about so much `work`.
    """

    code: Code
    grid: Control | None = None
    members: int = 1
    work: int = 0

    @functools.cached_property
    def items(self) -> list[Item]:
        return list(items(self.code))

    @functools.cached_property
    def swapped(self) -> list[Allocation]:
        """These exist only inside it, and have no fixed address."""
        return list(dict.fromkeys(each for item in self.items if isinstance(item, Swap) for each in item.reads))

    @functools.cached_property
    def reads(self) -> list[Allocation]:
        return list(dict.fromkeys(each for item in self.items for each in item.reads))

    @functools.cached_property
    def writes(self) -> list[Allocation]:
        return list(dict.fromkeys(each for item in self.items for each in item.writes))

    @property
    def largest(self) -> int:
        """The most elements that a nest has in the example."""
        with ranges.scope():
            return _largest(self.code)

    @property
    def checks(self) -> bool:
        return any(isinstance(item, Control) and isinstance(item.step, Check) for item in self.items)


def _largest(code: Code) -> int:
    found = [1]
    for item in code:
        if isinstance(item, Nest):
            found.append(item.height * item.length)
        elif isinstance(item, Control):
            for number, inner in enumerate(item.blocks):
                with ranges.inside(item.step, number):
                    found.append(_largest(inner))
            ranges.passed(item.step)
    return max(found)


def fits_in_kernel(block: Block) -> bool:
    """Whether these steps can all run inside one stage. Local sizes from outside them must be declared, or symbols."""

    def has_room(block: Block) -> None:
        with ranges.scope():
            for step in block:
                inner_nodes = (node for node in graph.postorder(graphs(step)) if node.op in _MAY_BE_STORED)
                for size in (size for node in (*graphs(step), *inner_nodes) for size in node.shape):
                    ranges.capacity(size)
                for number, inner in enumerate(blocks(step)):
                    with ranges.inside(step, number):
                        has_room(inner)
                ranges.passed(step)

    if any(isinstance(step, External) for step in walk(block)):
        return False
    try:
        rooms(block, {})
        has_room(block)
    except ranges.UnboundedError:
        return False
    return True


class StageMaker:
    """`finish(places)` gives the nests for the results and updates. `unmerged` counts the outermost nests."""

    def __init__(self, steps: Block, variables: Variables, target: Target, choose: Choose) -> None:
        self._steps, self._variables, self._target, self._choose = steps, variables, target, choose
        self._named = {step.symbol for step in steps if isinstance(step, Let)}
        self._numbers, self.unmerged = itertools.count(), 0

    def stages(self, finish: Callable[[Mapping[GraphNode, Place]], list[Nest]]) -> list[Nest | Serial]:
        code: list[Item] = []
        run: list[Nest] = []
        with ranges.scope():
            done = 0
            for number, step in enumerate(self._steps):
                if number < done:
                    continue
                if together := self._independent(number):
                    run += self._together(number, together)
                    done = number + len(together)
                    continue
                if isinstance(step, Assign):
                    run += () if number in self._variables.needless else self._assign(number, step)
                    continue
                nests, control = self._control(number, step)
                code += [*self._merged([*run, *nests]), control]
                run = []
                ranges.passed(step)
            last = len(self._steps)
            code += self._merged([*run, *finish(self._variables.places(last, self._variables.live[last]))])
        with ranges.scope():
            return list(self._grouped(_used(code)))

    def _merged(self, run: Sequence[Nest]) -> list[Nest]:
        self.unmerged += len(run)
        return merge(run, functools.partial(worth_merging, target=self._target))

    def _places(self, number: int, step: Step) -> dict[GraphNode, Place]:
        touched = (node for each in walk((step,)) for node in (*graphs(each), *targets(each)))
        return self._variables.places(number, liveness.variables_in(touched))

    def _independent(self, first: int) -> list[Assign]:
        """The steps from this one on that fill large arrays anew, and of which none reads what any writes."""
        found: list[Assign] = []
        for number, step in enumerate(self._steps[first:], first):
            if not isinstance(step, Assign) or not liveness.is_whole(step) or number in self._variables.needless:
                break
            if typical(step.values.size) < LEAST_ELEMENTS or not self._named.isdisjoint(symbols_in(step.values)):
                break
            written = [each.target for each in (*found, step)]
            read = liveness.variables_in(each.values for each in (*found, step))
            if not read.isdisjoint(written) or step.target in written[:-1]:
                break
            found.append(step)
        return found

    def _together(self, first: int, steps: Sequence[Assign]) -> list[Nest]:
        places = self._variables.places(first, liveness.variables_in(each.values for each in steps))
        wanted = []
        for number, step in enumerate(steps, first + 1):
            place = self._variables.places(number, frozenset([step.target]))[step.target]
            wanted.append((step.values, Place(place.buffer, step.values.shape, place.strides, place.offset)))
        return lower_together(wanted, places, f"t{next(self._numbers)}_", self._target, self._choose)

    def _assign(self, number: int, step: Assign) -> list[Nest]:
        places, stem = self._variables.places(number, liveness.variables_in(graphs(step))), f"t{next(self._numbers)}_"
        place = self._variables.places(number + 1, frozenset([step.target]))[step.target]
        if place is places.get(step.target) or not liveness.is_whole(step):
            return lower_assign(step, places | {step.target: place}, stem)
        if 0 in step.values.shape:
            return []
        return lower_new(step.values, Place(place.buffer, step.values.shape, place.strides), places, stem)

    def _control(self, number: int, step: Step) -> tuple[list[Nest], Control]:
        """Arrays that are swapped inside it are copied to memory of its own first, and back afterwards."""
        places, (earlier, later) = self._places(number, step), self._variables.live[number : number + 2]
        swapped = dict.fromkeys(swappable(step, later, {}))
        own = {node: Place.new(f"{places[node].buffer}_now", node.dtype, node.shape) for node in swapped}
        maker = BlockMaker(places | own, frozenset(own), self._target, self._numbers)
        nests, control = maker.step(step, later, {})
        assert isinstance(control, Control)
        if isinstance(step, Let):  # Later stages read it from memory.
            assert control.value is not None
            cell = Place.new(step.symbol.name, INT64, ())
            nests.append(Nest((), (), (Write(cell.buffer, Index(), control.value),)))
            return nests, Control(step, graph.make(MicroOp.INDEX, INT64, (), indices=[as_index(Data(cell.load(())))]))
        if not own:
            return nests, control
        first = [x for node in own if node in earlier for x in lower_new(node, own[node], places, "t")]
        last = [x for node in own if node in later for x in lower_new(node, places[node], own, "t")]
        return [], Control(Scope(_NEVER_LEFT, ()), None, ((*first, *nests, control, *last),))

    def _grouped(self, code: Sequence[Item]) -> Iterator[Nest | Serial]:
        """Small nests join each other and the serial stage beside them, and so do those that need a `Let`."""
        lets: list[Control] = []  # Those that later stages start with.
        named: set[Symbol] = set()
        group: list[Item] = []

        def needs_order(item: Item) -> bool:
            return not isinstance(item, Nest) or not named.isdisjoint(_symbols(item))

        def closed() -> Iterator[Nest | Serial]:
            if len(group) == 1 and isinstance(group[0], Nest) and not needs_order(group[0]):
                yield group[0]
            elif group:
                yield Serial((*lets, *group))
            lets.extend(each for each in group if isinstance(each, Control) and isinstance(each.step, Let))
            group.clear()

        for item in code:
            if isinstance(item, Control) and isinstance(item.step, Let):
                ranges.passed(item.step)
                named.add(item.step.symbol)
            if isinstance(item, Control) and is_spread(item, _FEW * (self._target.path != "gpu")):
                yield from closed()
                yield Serial((*lets, item), item)
            elif isinstance(item, Nest) and not needs_order(item) and not _is_small(item):
                yield from closed()
                yield item
            else:
                group.append(item)
        yield from closed()


def _is_small(nest: Nest) -> bool:
    return nest.is_plain and work_of(nest) <= _FEW


def _symbols(nest: Nest) -> set[Symbol]:
    given = nest.call.inputs if nest.call else ()
    numbers = [size for x in given if isinstance(x, Place) for size in (*x.shape, *x.strides, x.offset)]
    nodes = (*nest.roots, *(store.target for store in nest.stores))
    return {*symbols([*numbers, *(var.size for var in (*nest.rows, *nest.sweep))])}.union(*map(symbols_in, nodes))


def _used(code: Sequence[Item]) -> list[Item]:
    """Without the outermost stores that nothing reads."""
    read: set[Allocation] = set()
    kept: list[Item] = []
    for item in reversed(code):
        for each in drop_unused([item], read) if isinstance(item, Nest) else [item]:
            kept.append(each)
            read.update(buffer for inner in items([each]) for buffer in inner.reads)
    return kept[::-1]
