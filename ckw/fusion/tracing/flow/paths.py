"""The paths through a function: which Python state each changes, where it leaves to, and how they meet again."""

from __future__ import annotations

import copy
import dis
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckw.errors import Error, TraceError
from ckw.fusion.graph import BOOL, GraphNode, const
from ckw.fusion.graph.steps import Leave, Scope
from ckw.fusion.mistakes import MISTAKES, UnsupportedError, line_of, unsupported
from ckw.fusion.tracing.draft.recorder import Flow
from ckw.fusion.tracing.draft.regions import Draft, Gap, Region
from ckw.fusion.tracing.flow import joins, slots
from ckw.fusion.tracing.flow.joins import AnyArray, Plan, Sight, sight
from ckw.fusion.tracing.flow.slots import Length, Slot
from ckw.fusion.tracing.flow.state import UNBOUND, Cell, Holder, Lost
from ckw.ir.sizes import UndecidedError
from ckw.runtime.guards import rewrite
from ckw.runtime.guards.control import Jump

# Every path through the body has left by a jump that is recorded already.
GONE = Jump("gone")
# A loop has come to its own end, so that its `else` runs. The function's `break` has False.
FINISHED = Jump("break", True)
ONE_FORM = "make it a number, or an array of one dtype and shape, on every path"


@dataclass(eq=False)
class Edge:
    """The end of one path, with the state there by its holder's key, and the value that it brings."""

    gap: Gap
    state: dict[int, Sight]
    value: Sight


@dataclass(eq=False)
class Target:
    """Where one `kind` of jump goes. From the first such jump on a traced condition, the trace is in its `scope`."""

    kind: str
    cells: Sequence[Cell]
    base: Region
    label: int
    catching: int
    edges: list[Edge] = field(default_factory=list)
    scope: Region | None = None
    result: Cell | None = None  # If a loop's exit has one, a `return` comes here too, and leaves `(value,)` in it.


def is_the_programs(error: Exception) -> bool:
    """Whether the undecorated function would raise it too, had it come this way."""
    if isinstance(error, Error):
        return isinstance(error, TraceError) and isinstance(error, (*MISTAKES, ArithmeticError))
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is not None and rewrite.is_rewritten(code := last.tb_frame.f_code):
        return dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return isinstance(error, ArithmeticError | IndexError)


class Paths:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.targets: list[Target] = []
        self.weighed: set[GraphNode] = set()  # Values that an earlier branch has needed, whichever way it went.
        self._labels = itertools.count()

    def touch(self, holder: Holder) -> None:
        """Notes that it is about to change."""
        for region in self.flow.region.outwards()[:-1]:
            if holder.key not in region.touched:
                region.touched[holder.key] = holder, holder.get()

    def edge(self, cells: Sequence[Cell], base: Region, value: Any = None) -> Edge:
        """Ends a path here that began in `base`."""
        inner = itertools.takewhile(lambda each: each is not base.actual, self.flow.region.outwards())
        holders = [*cells, *(holder for region in inner for holder, _ in region.touched.values())]
        made = Edge(Gap(), {each.key: sight(each.get()) for each in holders}, sight(value))
        self.flow.add(made.gap)
        return made

    def restore(self, region: Region) -> None:
        for holder, value in region.touched.values():
            holder.set(value)

    def attempt(self, region: Region) -> Callable[[], None]:
        """Opens a region, and gives a function that takes back all that has happened since."""
        targets, forget_steps = [(each, len(each.edges)) for each in self.targets], self.flow.checkpoint()
        self.flow.open(region)

        def take_back() -> None:
            if region.is_open:
                self.flow.shut(region)
            self.restore(region)
            forget_steps()
            self.targets[:] = [each for each, _ in targets]
            for target, edges in targets:
                del target.edges[edges:]

        return take_back

    # Jumps

    def target(self, kind: str, cells: Sequence[Cell] = (), base: Region | None = None) -> Target:
        self.targets.append(Target(kind, cells, base or self.flow.region, next(self._labels), len(self.flow.catching)))
        return self.targets[-1]

    def towards(self, kind: str, cells: Sequence[Cell], run: Callable[[], Jump | None]) -> Jump | None:
        """Runs a block, at whose end the jumps of this kind arrive. Returns the jump that ends it, with its value."""
        target = self.target(kind, cells)
        try:
            try:
                jump = run()
            except Exception as error:
                if not target.edges or self.flow.region is not target.scope or not is_the_programs(error):
                    raise
                self.fail(error)  # Only the calls that have not jumped come to it.
                jump = GONE
            return self._arrive(target, jump)
        finally:
            self.targets[:] = [each for each in self.targets if each is not target]

    def fail(self, error: Exception, wrong: GraphNode | None = None) -> None:
        """The call raises this if it comes here."""
        self.flow.check(wrong or const(True, BOOL), functools.partial(copy.copy, error.with_traceback(None)))

    def leave(self, jump: Jump) -> None:
        """Records a jump that only some calls will take."""
        target = next(x for x in reversed(self.targets) if x.kind == jump.kind or (x.result and jump.kind == "return"))
        if any(has_finally for has_finally, _ in self.flow.catching[target.catching :]):
            unsupported(f"a traced `{jump.kind}` out of a `try` with a `finally`", "move it after the `try`")
        if target.result and jump.kind == "return":
            target.result.set((jump.value,))
            target.edges.append(self.edge(target.cells, target.base, False))
            target.result.set(None)
        else:
            target.edges.append(self.edge(target.cells, target.base, jump.value))
        self.flow.add(Leave(target.label))

    def add(self, *steps: Draft) -> None:
        """Steps that may have a `Leave` inside. What follows them is then skipped in some calls."""
        flow = self.flow
        for at, target in enumerate(self.targets):
            if target.edges and target.scope is None and target.base.actual is flow.region:
                outer, target.scope = flow.region, flow.open(Region())
                for inner in self.targets[at + 1 :]:
                    inner.base = target.scope if inner.base.actual is outer else inner.base
        flow.add(*steps)

    def _arrive(self, target: Target, jump: Jump | None) -> Jump | None:
        is_here = jump is None or jump.kind == target.kind
        if not target.edges:
            return jump
        assert target.scope is not None
        if is_here:
            target.edges.append(self.edge(target.cells, target.base, jump and jump.value))
        elif jump is not GONE and jump is not None:
            self.leave(jump)
        self.targets.remove(target)
        self.flow.shut(scope := target.scope)
        self.add(Scope(target.label, scope.steps), *self.flow.after(scope))  # type: ignore[arg-type]
        return Jump(target.kind, self.meet(target.edges, target.cells, [scope]))

    # Meeting

    def holders(self, cells: Sequence[Cell], regions: Sequence[Region]) -> dict[Holder, Sight]:
        """Those that may differ, each with what it holds on a path that did not get as far as changing it."""
        found = {each.key: (each, UNBOUND) for each in cells}
        for region in regions:
            found = region.touched | found
        return {holder: sight(before) for holder, before in found.values()}

    def plans(
        self, edges: Sequence[Edge], holders: dict[Holder, Sight]
    ) -> list[tuple[Holder | None, Plan, list[Sight]]]:
        """For each holder, and with None, for the paths' own value."""
        found: list[tuple[Holder | None, list[Sight]]] = [(None, [each.value for each in edges])]
        found += [(x, [each.state.get(x.key, before) for each in edges]) for x, before in holders.items()]
        return [(holder, joins.covering(sights), sights) for holder, sights in found]

    def meet(
        self,
        edges: Sequence[Edge],
        cells: Sequence[Cell],
        regions: Sequence[Region],
        select: GraphNode | None = None,
        origin: object = None,
        arrays: Sequence[tuple[Any, Sequence[Sight]]] = (),
    ) -> Any:
        """Sets the state after the edges, and returns their value. Two may be joined by a `select` on the first.

        `arrays` are others that have met here, each with what it was on each edge.
        """
        result, arrays = None, [*arrays]
        length = functools.cache(lambda on_paths: Length(slots.bound(on_paths)))
        for holder, plan, sights in self.plans(edges, self.holders(cells, regions)):
            if (reason := joins.conflict_in(plan)) and not isinstance(holder, Cell):
                what = f"a {holder.name} that holds" if holder else "a result that is"
                unsupported(f"{what} {reason}", ONE_FORM)
            values = []
            for leaf, parts in joins.leaves(plan, *sights):
                if select is None:
                    slot = Slot(leaf, {axis: length(x) for axis, x in slots.lengths_on_paths(leaf, parts).items()})
                    for edge, part in zip(edges, parts, strict=True):
                        slot.fill(edge.gap, part)
                values.append(slot.arrive(origin) if select is None else joins.picked(leaf, parts, select))
                arrays += [(values[-1].storage, parts)] if isinstance(leaf, AnyArray) else []
            if holder is None:
                result = joins.assembled(plan, iter(values))
            else:
                holder.set(joins.assembled(plan, iter(values)))
        joins.entangle(arrays)
        return result

    def explained(self, error: Exception, kind: type[UnsupportedError] = UnsupportedError) -> Exception:
        """An error that comes of tracing loops and branches, as one of ours. A lost variable's is of this kind."""
        if isinstance(error, UndecidedError):
            return UnsupportedError(f"{error}, and that is not supported inside @ckw.fuse", line_of(error))
        for cell, value in reversed(self.flow.lost.values()) if isinstance(error, NameError) else ():
            if type(value) is Lost and f"variable '{cell.name}'" in str(error):
                return kind(f"'{cell.name}' is {value.reason}; {ONE_FORM}", line_of(error))
        return error
