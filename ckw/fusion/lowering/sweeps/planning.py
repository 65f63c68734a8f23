"""Decides which products are never stored. That takes a sweep for each of their consumers, and must be worth it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.lowering.nests import typical
from ckw.fusion.lowering.partition import MAX_SPELLED_OUT
from ckw.fusion.lowering.sweeps.calls import is_sweep
from ckw.fusion.lowering.sweeps.consumers import Found, may_normalise, sweep_for
from ckw.fusion.lowering.sweeps.formulas import depth_of, is_product, is_view
from ckw.fusion.lowering.sweeps.picks import picked
from ckw.ir.types import kind_of

# Elements of a product: the fewest worth one sweep, and worth computing again, and the most that may be stored.
_ONE_PASS, _SEVERAL_PASSES, _MOST_STORED = 2**16, 2**21, 2**26
# The most multiplications for each element that may be repeated, or taken from `matmul`, to save storing it.
_MOST_DEPTH = 512
_LEAST_ROWS = 24
# A sweep turns its rows, which `matmul` need not. With so many keys, that cost is small at any depth.
_ENOUGH_KEYS = 256
_LEAST_PICKED_FROM = 16
# The longest run of elementwise work that a formula is read from.
_MOST_STEPS = 80

# The nodes that do any work, each after its inputs.
Order = dict[GraphNode, None]


def _inputs(node: GraphNode) -> Sequence[GraphNode]:
    return node.args[1:] if node.op is MicroOp.CALL else node.args


def _is_elementwise(node: GraphNode) -> bool:
    return node.op in (MicroOp.MAP, MicroOp.SELECT, MicroOp.COPY) or is_view(node)


def _is_wide(node: GraphNode) -> bool:
    """Whether a sum is of all pairs, as only its being far larger than its sources shows."""
    sources = graph.postorder(node.args, children=lambda each: each.args if _is_elementwise(each) else ())
    largest = max(typical(each.size) for each in sources if not _is_elementwise(each))
    return typical(depth_of(node)) > MAX_SPELLED_OUT and typical(node.args[0].size) > 2 * largest


class _Attempt:
    """Replaces every consumer of these products that can be."""

    def __init__(self, roots: Sequence[GraphNode], order: Order, products: Collection[GraphNode]) -> None:
        self.replaced: dict[GraphNode, GraphNode] = {}
        self.sweeps: dict[GraphNode, list[Found]] = defaultdict(list)
        self._order, self._products, self._scores = order, products, _scores(order, products)
        self.live = {*roots}
        for node in reversed(order):
            if node in self.live:
                if node not in self.replaced:
                    self._replace(node)
                self._keep(node)

    def _keep(self, node: GraphNode) -> None:
        """A replacement is made of new nodes, behind which are old ones."""
        if node not in self.replaced:
            self.live.update(_inputs(node))
        else:
            self.live.update(graph.postorder([self.replaced[node]], (), self._new_inputs))

    def _new_inputs(self, node: GraphNode) -> Sequence[GraphNode]:
        return () if node in self._order else _inputs(node)

    def _replace(self, node: GraphNode) -> None:
        fed = [each for each in _inputs(node) if each in self._scores]
        if not fed and not may_normalise(node):
            return
        if node.op is MicroOp.REINDEX:
            is_few = typical(node.size) * _LEAST_PICKED_FROM <= typical(node.args[0].size)
            if is_few and fed == [node.args[0]] and not self._is_compared(node):
                new = picked(node, self._products, self._scores)
                self.replaced |= {} if new is node else {node: new}
        elif found := sweep_for(node, self._products):
            self.replaced = found.replaced | self.replaced
            for product in found.products:
                self.sweeps[product].append(found)

    def is_worth_sweeping(self, product: GraphNode) -> bool:
        calls = [each.call for each in self.sweeps[product]]
        if calls and all(each.arg.name == "attention" for each in calls):
            return True
        behind = graph.postorder(_inputs(product), (), lambda x: x.args if _is_elementwise(x) else ())
        is_in_the_way = any(x in self._products and typical(x.size) > typical(product.size) for x in behind)
        return not is_in_the_way and _pays(product, calls)

    def _is_compared(self, node: GraphNode) -> bool:
        """If it may be, it has to have the very bits that a sweep sees, and a sum of its own would not."""
        following = {node}
        for each in self._order:
            if not following.isdisjoint(each.args):
                following.add(each)
        return any(kind_of(each.dtype) != "f" for each in following)


def _scores(order: Order, products: Collection[GraphNode]) -> set[GraphNode]:
    """The products and what follows from them elementwise, unless that is by too long a way."""
    steps: dict[GraphNode, int] = {}
    found: set[GraphNode] = set()
    for node in order:
        steps[node] = 1 + max((steps.get(each, 0) for each in node.args), default=0) if _is_elementwise(node) else 0
        is_fed = _is_elementwise(node) and any(each in found for each in node.args)
        if node in products or (is_fed and steps[node] <= _MOST_STEPS):
            found.add(node)
    return found


def _pays(product: GraphNode, calls: Sequence[GraphNode]) -> bool:
    size = typical(product.size)
    if any(typical(each.shape[-2]) < _LEAST_ROWS for each in calls):
        return False
    features = max((typical(each.shape[-1]) for each in calls if each.arg.key.has_values), default=0)
    depth, keys = typical(depth_of(product)), min((typical(each.args[2].shape[-2]) for each in calls), default=size)
    if len(calls) <= 1 and not features:
        return size >= _ONE_PASS and (product.op is MicroOp.REDUCE or keys >= min(2 * depth, _ENOUGH_KEYS))
    operands = sum(typical(each.size) for each in calls[0].args[1:3])
    is_cheap = max((len(calls) - 1) * depth, depth + features) <= _MOST_DEPTH
    return size > 2 * operands and size >= (_SEVERAL_PASSES if is_cheap else _MOST_STORED)


def _rebuilt(roots: Sequence[GraphNode], replaced: Mapping[GraphNode, GraphNode]) -> list[GraphNode]:
    """A sweep's definition stays as it is, since it is in terms of what the sweep replaces."""

    def parts(node: GraphNode) -> Sequence[GraphNode]:
        return [replaced[node]] if node in replaced else node.args[1:] if is_sweep(node) else node.args

    new: dict[GraphNode, GraphNode] = {}
    for node in graph.postorder(roots, (), parts):
        if node in replaced:
            new[node] = new[replaced[node]]
        elif is_sweep(node):
            new[node] = graph.make(
                node.op, node.dtype, node.shape, (node.args[0], *(new[x] for x in node.args[1:])), node.arg
            )
        else:
            new[node] = graph.rebuild(node, new)
    return [new[root] for root in roots]


def with_sweeps(roots: Sequence[GraphNode]) -> list[GraphNode]:
    order = dict.fromkeys(graph.postorder(roots, (), _inputs))
    products = {x for x in order if is_product(x) and (x.op is MicroOp.CALL or _is_wide(x))}
    while products:
        attempt = _Attempt(roots, order, products)
        # Giving up on a product frees the one before it to feed it, so those that are in the way go first.
        stored = {each for each in products - attempt.live if not attempt.is_worth_sweeping(each)}
        if not (stored := stored or products & attempt.live):
            return _rebuilt(roots, attempt.replaced)
        products -= stored
    return [*roots]
