"""Runs two nested loops that each carry a dependence, as in an alignment or Gauss-Seidel, one diagonal at a time.

The cells of a diagonal are independent. Their arrays are stored skewed meanwhile, so that they are neighbours too.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, steps
from ckw.fusion.graph.computation import Computation
from ckw.fusion.graph.indices import Index, as_index, axes, maximum, minimum, within
from ckw.fusion.graph.steps import Assign, Block, Check, External, Let, Repeat, Step
from ckw.fusion.reordering.accesses import Access, Coordinates, accesses, place, read, write_of, written
from ckw.fusion.reordering.dependence import Iterations
from ckw.fusion.reordering.independence import is_independent, totals_of
from ckw.fusion.reordering.site import Site, attempt, inside_out, rewritten
from ckw.fusion.reordering.slicing import one_slice
from ckw.fusion.reordering.spelling import CannotError, everywhere, mapped, mentions, replacing
from ckw.fusion.reordering.widening import widened
from ckw.fusion.reordering.work import work_of
from ckw.ir import sizes
from ckw.ir.sizes import Size, example, prefer, symbolic

_LEAST_SIDE, _MOST_WASTE = 32, 6
# How many columns each row may lag behind the one above. A stencil with corners needs 2.
_LAGS = (1, 2)


@dataclass(frozen=True)
class _Skew:
    """Row r and column c of the `plain` array are at `[lag * r + c, r]`, each counted from its end if it `flips`."""

    plain: GraphNode
    skewed: GraphNode
    lag: int
    flips: tuple[bool, ...]

    def _flipped(self, at: Coordinates) -> list[Index]:
        return [n - 1 - x if flips else x for x, n, flips in zip(at, self.plain.shape, self.flips, strict=True)]

    def place(self, at: Coordinates) -> Coordinates:
        row, column = self._flipped(at)
        return row * self.lag + column, row

    @property
    def view(self) -> GraphNode:
        return graph.reindex(self.skewed, self.plain.shape, self.place(axes(self.plain.shape)))

    def spread(self, values: GraphNode, spare: GraphNode) -> GraphNode:
        """Values of the plain shape, in the skewed one."""
        shape = self.skewed.shape
        front, row = axes(shape)
        at = self._flipped((row, front - row * self.lag))
        return graph.select(graph.test(shape, within(at, values.shape)), graph.reindex(values, shape, at), spare)

    def reading(self, root: GraphNode) -> GraphNode:
        """With the view in place of the plain array. A reduction of all of it reads the skewed one in order."""

        def in_order(node: GraphNode) -> GraphNode:
            if node.op is not MicroOp.REDUCE or node.shape or node.args[0] is not self.view:
                return node
            return graph.reduce(kind := node.arg[0], self.spread(self.view, graph.identity(kind, node.dtype)), (0, 1))

        return graph.rewrite([replacing(root, {self.plain: self.view})], in_order)[0]

    def step(self, step: Step) -> Step:
        step = mapped(step, self.reading)
        if isinstance(step, Assign) and step.target is self.plain:
            return Assign(self.skewed, step.values, self.place(place(step)))
        return step


def _count_loops(block: Block) -> int:
    return sum(isinstance(each, Repeat) for each in steps.walk(block))


def _joined(row: Assign, inner: Repeat, site: Site) -> Repeat:
    """The loop, with one element of the step before it at the start of each iteration."""
    with site.inside(inner):
        own = one_slice(row, (symbolic(inner.counter),))
        joined = replace(inner, body=(own, *inner.body))
        earlier = [write_of(own), *accesses(inner.body)]
        if Iterations(joined, site.facts).conflict(earlier, [*accesses((own,))]):
            raise CannotError("a row needs all of its old values")
    return joined


def _inner(outer: Repeat, site: Site) -> Repeat:
    """The loop that ends its body, with the numbers and rows that are worked out before that moved inside."""
    *before, inner = outer.body
    assert isinstance(inner, Repeat)
    for count in (outer.count, inner.count):
        if count is None or not {*sizes.symbols([count])} <= sizes.current().examples.keys():
            raise CannotError("its sides vary")
        if not prefer(count - _LEAST_SIDE):
            raise CannotError("it is narrow")
    if is_independent(outer, site, private := site.private(outer)):
        raise CannotError("it has no need of diagonals")
    with site.inside(outer) as inside:
        while before and isinstance(row := before[-1], Assign) and row.values.shape == (inner.count,) and row.at:
            inner, before = _joined(row, inner, inside), before[:-1]
    rest = tuple(before)
    is_light = all(isinstance(x, Check) or (isinstance(x, Assign) and not x.target.shape) for x in rest)
    if not is_light or not written(rest) <= private or written((inner,)) & (written(rest) | read(rest)):
        raise CannotError("its outer loop has work of its own")
    return replace(inner, body=(*rest, *inner.body))


def _flips(touched: list[Access], counters: tuple[Size, Size]) -> tuple[bool, ...] | None:
    """If each access is to a neighbour of the cell that the counters name, which of them count from the end."""
    own = sizes.symbols(counters)
    for flips in ((False, False), (True, True), (True, False), (False, True)):
        cell = [-counter if flip else counter for counter, flip in zip(counters, flips, strict=True)]
        gaps = [
            x - at for each in touched if each.at and len(each.at) == 2 for x, at in zip(each.at, cell, strict=True)
        ]
        if len(gaps) == 2 * len(touched) and not any(gap.terms for gap in gaps) and not mentions(gaps, own):
            return flips
    return None


def _by_diagonals(outer: Repeat, site: Site) -> tuple[Block, list[_Skew]]:
    inner, supply = _inner(outer, site), site.supply
    nest, (i, j) = replace(outer, body=(inner,)), (symbolic(each.counter) for each in (outer, inner))
    rows, columns = outer.count, inner.count
    assert rows is not None and columns is not None
    with site.inside(nest) as within_nest:
        private = within_nest.private(inner)
        touched = [x for x in accesses(nest.body) if x.variable not in private.union(totals_of(nest, private))]
        iterations = Iterations(nest, site.facts)
        lag = next((x for x in _LAGS if not iterations.conflict(touched, touched, unless_later=i * x + j)), None)
    if lag is None:
        raise CannotError("its diagonals are not independent")
    skews = []
    for variable in dict.fromkeys(each.variable for each in touched):
        own = [each for each in touched if each.variable is variable]
        if (flips := _flips(own, (i, j))) is not None:
            shape = (lag * (variable.shape[0] - 1) + variable.shape[1], variable.shape[0])
            if not {*sizes.symbols(shape)} <= sizes.current().examples.keys() or not supply.has_room(shape):
                raise CannotError("it would take too much memory")
            skews.append(_Skew(variable, supply.variable(variable.dtype, shape), lag, flips))
        elif any(each.writes for each in own):
            raise CannotError("it writes elsewhere than at its cells")
    front, first, length, cell = map(supply.symbol, ("front", "first", "length", "cell"))
    t, row = as_index(symbolic(front)), symbolic(first) + symbolic(cell)
    body: Block = (Let(outer.counter, as_index(row)), Let(inner.counter, t - row * lag), *inner.body)
    for skew in skews:
        body = everywhere(body, skew.step)
    diagonal: Block = (
        Let(first, maximum(t - columns + lag, 0) // lag, rows - 1),
        Let(length, minimum(t // lag, rows - 1) - symbolic(first) + 1, rows - symbolic(first)),
        Repeat(cell, symbolic(length), body),
    )
    loop = Repeat(front, lag * (rows - 1) + columns, diagonal, outer.name)
    made = inside_out(widened)((loop,), replace(site, live=site.live.union(each.skewed for each in skews)))
    if not skews or _count_loops(made) != 1:
        raise CannotError("a diagonal is not one step")
    if work_of(made) > _MOST_WASTE * work_of([outer]):
        raise CannotError("each cell would repeat its row's work")
    return made, skews


def _with_sweeps(step: Step, site: Site) -> tuple[Block, list[_Skew]]:
    """The step may be loops round the nest, if they do little else."""
    if not isinstance(step, Repeat | steps.Scope) or not step.body:
        raise CannotError("it is no loop")
    if isinstance(step, Repeat) and isinstance(step.body[-1], Repeat) and _count_loops(step.body) == 1:
        return _by_diagonals(step, site)
    with site.inside(step) as inside:
        placed = [*inside.along(step.body)]
        nests = [at for at, (x, _) in enumerate(placed) if _count_loops((x,))]
        if len(nests) != 1 or any(isinstance(each, External | Let) for each in step.body):
            raise CannotError("it has more than one nest")
        (made, skews), before, after = _with_sweeps(*placed[nests[0]]), step.body[: nests[0]], step.body[nests[0] + 1 :]
        for skew in skews:
            users = [x for x in (*before, *after) if skew.plain in read((x,)) | written((x,))]
            if 4 * work_of(users) > example(skew.plain.size) or any(
                isinstance(x, External) for x in steps.walk(tuple(users))
            ):
                raise CannotError("other steps would be slow on the skewed array")
            before, after = everywhere(before, skew.step), everywhere(after, skew.step)
    return (replace(step, body=(*before, *made, *after)),), skews


def _start(skew: _Skew, made: list[Step], is_own: bool) -> Step:
    """Fills the skewed array. If the plain one has just been filled and is never needed, that step is taken out."""
    values, last = skew.plain, made[-1] if made and is_own else None
    if isinstance(last, Assign) and (last.target, last.at, last.values.shape) == (values, None, values.shape):
        values = steps.graphs(made.pop())[0]
    return Assign(skew.skewed, skew.spread(values, graph.const(0, values.dtype)))


def by_wavefronts(work: Computation) -> Computation:
    """An array that nothing writes afterwards stays skewed, and is read through a view."""
    staying: list[_Skew] = []

    def change(block: Block, site: Site) -> Block:
        made: list[Step] = []
        for at, (step, here) in enumerate(site.along(block)):
            own, skews = (None if staying else attempt(_with_sweeps, step, here)) or ((step,), [])
            for skew in staying:
                own = everywhere(own, skew.step)
            last = []
            for skew in skews:
                is_changed = skew.plain in written((step,))
                stays = is_changed and skew.plain not in written(block[at + 1 :]).union(work.inputs)
                made.append(_start(skew, made, stays))
                staying.extend([skew] * stays)
                last += [Assign(skew.plain, skew.view)] * (is_changed and not stays)
            made += (*own, *last)
        return tuple(made)

    new = rewritten(work, change)
    for skew in staying:
        updates = tuple(replace(each, values=skew.reading(each.values)) for each in new.updates)
        new = replace(new, results=tuple(map(skew.reading, new.results)), updates=updates)
    return new
