"""From a draft to steps: drops those that nothing needs, and decides which values get variables, and where.

A value is stored if what it reads is overwritten before its use, or if it is dear and would else be computed again, by
another step or in each round of a loop.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, Input, MicroOp, evaluate, steps
from ckw.fusion.graph.prices import own_cost
from ckw.fusion.graph.steps import Assign, Block, Branch, Check, External, Leave, Let, Repeat, Scope
from ckw.fusion.tracing.draft.recorder import Flow, ended, resolved
from ckw.fusion.tracing.draft.regions import Draft, Mark, flattened
from ckw.ir import sizes
from ckw.ir.sizes import Symbol

Need = GraphNode | Symbol  # A version, or a local symbol.
_FREE = (MicroOp.INPUT, MicroOp.SCALAR, MicroOp.CONST, MicroOp.INDEX, MicroOp.TEST, MicroOp.REINDEX, MicroOp.COPY)
_ELEMENTWISE = (MicroOp.MAP, MicroOp.SELECT)
_MAX_RECOMPUTED, _MAX_CHECKED = 3, 16


@dataclass(frozen=True)
class Finished:
    """`roots` are the values that the call ends with. `errors` has one for each `Check`, by its number from 1."""

    steps: Block
    variables: tuple[GraphNode, ...]
    roots: list[GraphNode]
    errors: list[Callable[[], BaseException]]


def finish(flow: Flow, roots: Sequence[GraphNode], draft: Sequence[Draft], checked: bool = True) -> Finished:
    """Unless it is `checked`, only the steps that the roots need are kept."""
    if not draft:
        return Finished((), (), list(roots), [])
    known: dict[GraphNode, GraphNode] = {}
    block = flattened([*draft, External(finish, tuple(roots), (), (), True)])
    block = _mapped(block, lambda nodes: resolved(nodes, flow.same, known)) if flow.same else block
    needs = _Needs(flow)
    block = _needed(block, needs, checked)
    if not all(isinstance(each, Check | Mark) for each in block[:-1]):
        block = _Placer(flow, needs, block).block(_hoisted(block, needs), None)
    elif any(isinstance(each, Symbol) or each.arg.slot < 0 for root in roots for each in needs.of(root)):
        raise ended("a result")
    return _numbered(flow, block)


def _mapped(block: Any, swap: Callable[[Sequence[GraphNode]], list[GraphNode]]) -> Block:
    found = (steps.with_blocks(step, [_mapped(each, swap) for each in steps.blocks(step)]) for step in block)
    return tuple(steps.with_graphs(each, swap(steps.graphs(each))) for each in found)


class _Needs:
    """The versions and local symbols behind each node, and how many operations."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._found: dict[GraphNode, frozenset[Need]] = {}

    def variable(self, version: GraphNode) -> GraphNode:
        return self._flow.variables.get(version, version)

    def of(self, root: GraphNode) -> frozenset[Need]:
        for node in graph.postorder([root], self._found):
            own: list[Need] = [*self.among(evaluate.sizes_of(node)), *[node] * (node.op is MicroOp.INPUT)]
            self._found[node] = frozenset(own).union(*(self._found[each] for each in node.args))
        return self._found[root]

    def among(self, values: Any) -> list[Symbol]:
        return self._flow.local.among(*values) if self._flow.local.most else []

    def of_step(self, step: Any) -> set[Need]:
        """With variables in place of versions."""
        found = {each for node in steps.graphs(step) for each in self.of(node)} | {*self.among(steps.sizes_of(step))}
        return {each if isinstance(each, Symbol) else self.variable(each) for each in found}


def _needed(block: Block, needs: _Needs, checked: bool) -> Block:
    wanted: set[object] = set()

    def is_wanted(step: Any) -> bool:
        match step:
            case Assign(target):
                return target in wanted or (checked and target.arg.slot >= 0)
            case Let(symbol):
                return symbol in wanted
            case External():
                return (step.has_effects and (checked or step is block[-1])) or not wanted.isdisjoint(
                    (*step.results, *step.names)
                )
            case Leave(label):
                return label in wanted
        return isinstance(step, Check) and (checked or bool(wanted & {"loop"}))

    def pruned(inside: Block) -> Block:
        kept: list[Any] = []
        for step in reversed(inside):
            inner = [pruned(each) for each in steps.blocks(step)]
            if is_wanted(step) or any(not isinstance(each, Mark) for part in inner for each in part):
                wanted.update(needs.of_step(step), [step.label] if isinstance(step, Scope) else ())
                wanted.update(["loop"] if isinstance(step, Repeat) else ())
                kept.append(steps.with_blocks(step, inner))
            elif isinstance(step, Mark):
                kept.append(step)
        return tuple(reversed(kept))

    count = -1
    while count != len(wanted):
        count, result = len(wanted), pruned(block)
    return result


def _hoisted(block: Block, needs: _Needs) -> Block:
    """Lets and checks that are the same in every round go before their loop, if that surely comes to them."""
    made: list[Any] = []
    for step in block:
        loop = step = steps.with_blocks(step, [_hoisted(each, needs) for each in steps.blocks(step)])
        if isinstance(loop, Repeat) and (loop.count is None or sizes.prefer(loop.count - 1)):
            changing: set[Need] = {loop.counter, *_written(loop.body)}
            kept = list(loop.body)
            for each in itertools.takewhile(lambda x: not steps.blocks(x) and not isinstance(x, Leave), loop.body):
                if isinstance(each, Let | Check) and changing.isdisjoint(needs.of_step(each)):
                    made.append(kept.pop(kept.index(each)))
                else:
                    changing |= {each.symbol} if isinstance(each, Let) else {*getattr(each, "names", ())}
            step = replace(loop, body=tuple(kept))
        made.append(step)
    return tuple(made)


@dataclass(eq=False)
class _Point:
    """Just before a step. `stores` are those that are put there. It is the first of its block if it `enters` one."""

    before: _Point | None
    versions: dict[GraphNode, GraphNode | None]  # By variable, except for inputs that are as they came.
    symbols: frozenset[Symbol]
    enters: Any = None
    stores: list[Assign] = field(default_factory=list)
    stored: dict[GraphNode, GraphNode] = field(default_factory=dict)  # The version that has each value.

    def backwards(self) -> Iterator[_Point]:
        """Those that every way here has passed."""
        point: _Point | None = self
        while point:
            yield point
            point = point.before


def _written(block: Block) -> list[GraphNode]:
    return [each for step in steps.walk(block) for each in steps.targets(step)]


def _is_idle(step: Any) -> bool:
    return isinstance(step, Assign) and step.values is step.target and step.at is None


def _goes_on(block: Block) -> bool:
    return not any(isinstance(each, Leave) for each in block)


class _Placer:
    def __init__(self, flow: Flow, needs: _Needs, block: Block) -> None:
        self._flow, self._needs = flow, needs
        self._roots = [node for step in steps.walk(block) for node in steps.graphs(step)]
        self._holders: dict[GraphNode, list[tuple[GraphNode, _Point | None]]] = collections.defaultdict(list)
        self._besides: dict[GraphNode, set[GraphNode]] = {}  # What is needed other than through each stored value.
        self._work: dict[GraphNode, int] = {}
        self._users = collections.Counter(node for step in steps.walk(block) for node in self._used_by(step))

    def _used_by(self, step: Any) -> list[GraphNode]:
        """A check's light work on arrays, as on indices, later joins the pass that uses them."""
        nodes = graph.postorder(steps.graphs(step))
        return [x for x in nodes if not (isinstance(step, Check) and x.shape and self._cost(x) < _MAX_CHECKED)]

    def block(self, block: Block, outer: _Point | None, construct: Any = None) -> Block:
        versions, symbols = (dict(outer.versions), outer.symbols) if outer else ({}, frozenset())
        if isinstance(construct, Repeat):
            versions |= dict.fromkeys(_written(block))
            symbols |= {construct.counter}
        placed: list[tuple[_Point, Any]] = []
        whole: GraphNode | None = None
        for step in block:
            if isinstance(step, Mark):
                versions[self._needs.variable(step.version)] = step.version
                if whole is not None and whole.shape == step.version.shape:
                    self._holders[whole].append((step.version, None))
                whole = None
                continue
            point = _Point(placed[-1][0] if placed else outer, dict(versions), symbols, None if placed else construct)
            whole = step.values if isinstance(step, Assign) and step.at is None and step.values.args else None
            made = steps.with_graphs(step, self._values(steps.graphs(step), point))
            placed.append((point, steps.with_blocks(made, [self.block(x, point, step) for x in steps.blocks(step)])))
            inner = [each for each in steps.blocks(step) if _goes_on(each) or not isinstance(step, Branch)]
            versions |= dict.fromkeys([*steps.targets(step), *(each for part in inner for each in _written(part))])
            symbols |= {step.symbol} if isinstance(step, Let) else {*getattr(step, "names", ())}
        return tuple(each for point, step in placed for each in (*point.stores, step) if not _is_idle(each))

    def _has(self, point: _Point, node: GraphNode) -> bool:
        """Whether it can be computed there."""
        return all(
            each in point.symbols
            if isinstance(each, Symbol)
            else point.versions.get(variable := self._needs.variable(each), variable) is each
            for each in self._needs.of(node)
        )

    def _cost(self, root: GraphNode) -> int:
        """A division counts as one operation, as an addition does, but an `exp` alone is too dear to compute again."""
        for node in graph.postorder([root], self._work):
            own = 0 if node.op in _FREE else max(own_cost(node) * 2 // 5, 1) if node.op in _ELEMENTWISE else 100
            self._work[node] = min(own + sum(self._work[each] for each in {*node.args}), 100)
        return self._work[root]

    def _holder(self, node: GraphNode, point: _Point) -> GraphNode | None:
        for version, where in self._holders.get(node, ()):
            if self._has(point, version) if where is None else where in point.backwards():
                return self._needs.variable(version)
        return None

    def _is_shared(self, node: GraphNode, own: GraphNode | None) -> bool:
        """Whether it is needed by another step, or other than through the value that is being stored."""
        if self._users[node] > (self._users[own] if own else 1):
            return True
        if own is None or (node.op in _ELEMENTWISE and (self._users[node] < 2 or not node.shape)):
            return False
        if own not in self._besides:
            self._besides[own] = {*graph.postorder(self._roots, {own})}
        return node in self._besides[own]

    def _home(self, node: GraphNode, point: _Point, own: GraphNode | None) -> _Point | None:
        """Where to store it, or None to compute it here, perhaps as part of a value that is being stored."""
        if node in self._flow.unstored:
            return None
        is_view = node.op is MicroOp.REINDEX and (
            bool(self._cost(node.args[0])) or sizes.magnitude(node.size) > sizes.magnitude(node.args[0].size)
        )
        if not self._has(point, node):
            if node.op is not MicroOp.INPUT and not all(sizes.prefer(each) for each in node.shape):
                return None
            if is_view and (self._users[node.args[0]] > self._users[node] or node.ndim > node.args[0].ndim):
                return None
            return next((each for each in point.backwards() if self._has(each, node)), None)
        is_mask = node.dtype == graph.BOOL and node.ndim  # It is far less to load than what it compares.
        if node.op in _FREE or self._cost(node) <= (1 if is_mask else _MAX_RECOMPUTED):
            return None
        home = point if self._is_shared(node, own) else None
        for each in point.backwards():
            if isinstance(each.enters, Branch) or not self._has(each, node):
                break
            if isinstance(each.enters, Repeat) and each.before and self._has(each.before, node):
                home = each.before
        return home

    def _values(self, roots: Sequence[GraphNode], point: _Point, own: GraphNode | None = None) -> list[GraphNode]:
        """In terms of variables. The node that is being stored here is its `own`."""
        new: dict[GraphNode, GraphNode] = {}
        whole = roots[0] if len(roots) == 1 and roots[0].shape else None

        def operands(node: GraphNode) -> Sequence[GraphNode]:
            if node is not own and (holder := self._holder(node, point)) is not None:
                new[node] = holder
            elif node is not own and (home := self._home(node, point, own)) and not (node is whole and home is point):
                new[node] = self._store(node, home)
            return () if node in new else node.args[1:] if node.op is MicroOp.CALL else node.args

        for node in graph.postorder(roots, children=operands):
            if node.op is MicroOp.CALL and node not in new:
                new[node.args[0]] = self._definition(node, new, point)
            if node not in new:
                if not self._has(point, node) and (
                    not node.args or not point.symbols >= {*self._needs.among(evaluate.sizes_of(node))}
                ):
                    raise ended("a value")
                new[node] = self._needs.variable(node) if node.op is MicroOp.INPUT else graph.rebuild(node, new)
        return [new[each] for each in roots]

    def _definition(self, call: GraphNode, operands: dict[GraphNode, GraphNode], point: _Point) -> GraphNode:
        """That of an operator, over its operands as they have been placed. Nothing is stored for its sake."""
        new = {each: operands[each] for each in call.args[1:]}
        for node in graph.postorder(call.args[:1], new):
            new[node] = self._values([node], point)[0] if node.op is MicroOp.INPUT else graph.rebuild(node, new)
        return new[call.args[0]]

    def _store(self, node: GraphNode, point: _Point) -> GraphNode:
        [values], variable = self._values([node], point, node), self._flow.variable(node.dtype, node.shape)
        point.stores.append(Assign(variable, values))
        self._holders[node].append((variable, point))
        return variable


def _numbered(flow: Flow, block: Block) -> Finished:
    """Variables and checks get numbers in the order of the text, so that equal programs have equal steps."""
    new: dict[GraphNode, GraphNode] = {}
    read = graph.postorder(node for step in steps.walk(block) for node in steps.graphs(step))
    named = [
        *(x for step in steps.walk(block) for x in steps.targets(step)),
        *(x for x in read if x.op is MicroOp.INPUT),
    ]
    for variable in dict.fromkeys(each for each in named if each.arg.slot < 0):
        new[variable] = graph.make(
            MicroOp.INPUT, variable.dtype, variable.shape, arg=Input(-1 - len(new), variable.arg.strides)
        )
    variables, errors = tuple(new.values()), []

    def numbered(step: Any) -> Any:
        step = steps.with_graphs(step, resolved(steps.graphs(step), {}, new)) if variables else step
        match step:
            case Assign(target):
                return replace(step, target=new.get(target, target))
            case External():
                return replace(step, results=tuple(new[each] for each in step.results))
            case Check(_, number):
                errors.append(flow.errors[number - 1])
                return replace(step, number=len(errors))
        inner = [tuple(numbered(x) for x in each if not isinstance(x, Mark)) for each in steps.blocks(step)]
        return steps.with_blocks(step, inner)

    *before, last = (numbered(each) for each in block if not isinstance(each, Mark))
    return Finished(tuple(before), variables, list(last.operands), errors)
