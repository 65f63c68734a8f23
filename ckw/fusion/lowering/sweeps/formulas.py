"""Reads an array of scores as a *formula*: one scalar node for any row and key, in products and operands."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, Shape
from ckw.fusion.graph.indices import Div, Index, LoopVar, as_index, axes, axis_vars, variables, within
from ckw.fusion.lowering.partition import Coordinates, bind
from ckw.ir.sizes import Size, proven
from ckw.ir.types import kind_of

_COMPUTED = (MicroOp.MAP, MicroOp.SELECT)
_COUNTED = (*_COMPUTED, MicroOp.REINDEX, MicroOp.INDEX, MicroOp.TEST, MicroOp.CONST, MicroOp.SCALAR)
# By the comparison of a with b: the sign of a - b, and what it must be at least.
_COMPARISONS: dict[object, tuple[int, int]] = {
    np.greater_equal: (1, 0),
    np.greater: (1, 1),
    np.less_equal: (-1, 0),
    np.less: (-1, 1),
}


@dataclass(frozen=True)
class Element:
    """Of an array, at some coordinates. It is the `arg` of a SCALAR in a formula."""

    node: GraphNode
    at: Coordinates

    @property
    def vars(self) -> frozenset[LoopVar]:
        return frozenset[LoopVar]().union(*(each.vars for each in self.at))

    @property
    def resolved(self) -> Element:
        """The same one in the array behind any views."""
        node, at = self.node, self.at
        while node.op is MicroOp.COPY or is_view(node):
            if node.op is MicroOp.REINDEX:
                at = tuple(each.substitute(bind(node, at)) for each in node.indices)
            node = node.args[0]
        return Element(node, at)


@dataclass(frozen=True)
class Contraction:
    """`node` sums a term of two elements over a `depth`, by default their product. It is the `arg` of a RESULT."""

    node: GraphNode
    left: Element
    right: Element
    depth: LoopVar
    term: GraphNode | None = None  # A formula in the SCALARs 0 and 1.


def is_view(node: GraphNode) -> bool:
    """Whether it is a reindex that reads no data, and stays inside its source."""
    if node.op is not MicroOp.REINDEX or len(node.args) > 1:
        return False
    return node.arg is not None or all(proven(each.lo) for each in within(node.indices, node.args[0].shape))


def is_matmul(node: GraphNode) -> bool:
    return node.op is MicroOp.CALL and node.arg.name == "matmul" and node.arg.forced is None and len(node.args) == 3


def is_product(node: GraphNode) -> bool:
    """Whether it is a product of matrices, or a sum that may prove to be like one."""
    if node.ndim < 2 or kind_of(node.dtype) != "f":
        return False
    if is_matmul(node):
        return all(each.ndim > 1 and each.dtype == node.dtype for each in node.args[1:])
    is_sum = node.op is MicroOp.REDUCE and node.arg[0] == "sum" and len(node.arg[1]) == 1
    return is_sum and node.args[0].op is MicroOp.MAP


def depth_of(node: GraphNode) -> Size:
    return node.args[1].shape[-1] if node.op is MicroOp.CALL else node.args[0].shape[node.arg[1][0]]


def summed(element: Element, along: Index) -> Element:
    """The element that a reduction over one axis takes at this step."""
    node, (axis,) = element.node, element.node.arg[1]
    return Element(node.args[0], (*element.at[:axis], along, *element.at[axis:]))


def factors(product: Element, along: Index) -> list[Element]:
    """The operands of a product's term at this step."""
    node, at = product.node, product.at
    if node.op is not MicroOp.CALL:
        return [Element(each, summed(product, along).at if each.shape else ()) for each in node.args[0].args]

    def stack(x: GraphNode) -> list[Index]:
        return [Index() if size == 1 else each for size, each in zip(x.shape[:-2], at[-x.ndim : -2], strict=True)]

    a, b = node.args[1:]
    return [Element(a, (*stack(a), at[-2], along)), Element(b, (*stack(b), along, at[-1]))]


def leaf(dtype: graph.DType, arg: object, op: MicroOp = MicroOp.SCALAR) -> GraphNode:
    return graph.make(op, dtype, (), arg=arg)


def leaves(formula: GraphNode, op: MicroOp) -> list[GraphNode]:
    return [each for each in graph.postorder([formula]) if each.op is op]


def operands(formula: GraphNode, function: object) -> Sequence[GraphNode]:
    """Its own, if it applies this function."""
    return formula.args if formula.op is MicroOp.MAP and formula.arg.on_tiles is function else ()


def _as_index(formula: GraphNode) -> Index | None:
    if formula.dtype != graph.INT64:
        return None
    if formula.op in (MicroOp.INDEX, MicroOp.CONST):
        return formula.indices[0] if formula.indices else as_index(int(formula.arg))
    for function, sign in ((np.add, 1), (np.subtract, -1)):
        if (sides := operands(formula, function)) and (a := _as_index(sides[0])) and (b := _as_index(sides[1])):
            return (
                a + b * sign if max(abs(x.constant) if type(x.constant) is int else 0 for x in (a, b)) < 2**31 else None
            )
    return None


def _applied(node: GraphNode, args: Sequence[GraphNode]) -> GraphNode:
    """A comparison of positions becomes a test."""
    if node.op is MicroOp.SELECT:
        return graph.select(*args[:3])  # type: ignore[arg-type]
    order = _COMPARISONS.get(node.arg.on_tiles)
    if order and (a := _as_index(args[0])) and (b := _as_index(args[1])) and a.vars and b.vars:
        return graph.test((), [(a - b) * order[0] - order[1]])
    return graph.apply(node.arg, node.dtype, *args)


class Space:
    """All the scores of a sweep, whose `shape` ends with the rows and the keys. It sees into only these `products`."""

    def __init__(self, shape: Shape, products: Collection[GraphNode]) -> None:
        self.shape, self.vars, self._products = shape, axis_vars(shape, "sweep"), products
        *self.stack, self.row, self.key = self.vars
        self._read: dict[Element, GraphNode] = {}

    def formula(self, element: Element) -> GraphNode:
        if element not in self._read:
            self._read[element] = self._formula(element.resolved)
        return self._read[element]

    def _formula(self, element: Element) -> GraphNode:
        node, spans = element.node, self._spans(element)
        if node.op is MicroOp.CONST:
            return node
        if node.op in (MicroOp.INDEX, MicroOp.TEST) and not node.args:
            at = [each.substitute(bind(node, element.at)) for each in node.indices]
            return graph.test((), at) if node.op is MicroOp.TEST else graph.make(node.op, node.dtype, (), indices=at)
        if node.op in _COMPUTED and (spans or _is_counted(node)):
            return self.opened(element)
        if spans and node in self._products and (found := self._contraction(element)):
            return leaf(node.dtype, found, MicroOp.RESULT)
        return leaf(node.dtype, element)

    def _spans(self, element: Element) -> bool:
        return self.key in element.vars and (self.row in element.vars or self.row.size == 1)

    def opened(self, element: Element) -> GraphNode:
        """An elementwise array, in terms of its operands."""
        node = element.node
        return _applied(node, [self.formula(Element(each, element.at if each.shape else ())) for each in node.args])

    def _contraction(self, element: Element) -> Contraction | None:
        node, depth, term = element.node, LoopVar("depth", depth_of(element.node)), None
        if node.op is MicroOp.CALL or operands(node.args[0], np.multiply):
            sides = [each.resolved for each in factors(element, as_index(depth))]
        if node.op is not MicroOp.CALL and (not operands(node.args[0], np.multiply) or self._sides(sides) is None):
            term = Space(self.shape, ()).opened(summed(element, as_index(depth)))
            sides = [each.arg for each in leaves(term, MicroOp.SCALAR)]
            if any(each.indices for each in graph.postorder([term])):
                return None
        if (pair := self._sides(sides)) is None or any(x.node.dtype != node.dtype or not x.at for x in pair):
            return None
        if term is not None:
            numbered = {leaf(node.dtype, each): leaf(node.dtype, at) for at, each in enumerate(pair)}
            (term,) = graph.rewrite([term], lambda each: numbered.get(each, each))
        return Contraction(node, *pair, depth, term)

    def _sides(self, sides: Sequence[Element]) -> tuple[Element, Element] | None:
        """The rows' side and then the keys'."""
        for left, right in (sides, sides[::-1]) if len(sides) == 2 else ():
            if self.key not in left.vars and self.row not in right.vars:
                return left, right
        return None

    def array(self, element: Element, last: Sequence[LoopVar], whole: bool = True) -> GraphNode:
        """The array of this element over the stack and two `last` axes, with no repeats along the stack.

        Unless it is to be `whole`, it has none along the last axes either.
        """
        if not element.at:
            return element.node
        over = (*self.stack, *last)
        steps = [_shared_by(element, var) if var in self.stack else 1 for var in over]
        kept = [var in element.vars or (whole and var in last) for var in over]
        shape = tuple(var.size // step if keep else 1 for var, step, keep in zip(over, steps, kept, strict=True))
        values = {var: at * step for var, at, step in zip(over, axes(shape), steps, strict=True)}
        return graph.reindex(element.node, shape, [each.substitute(values) for each in element.at])


def _is_counted(node: GraphNode) -> bool:
    """Whether it follows from a few positions and numbers."""
    behind = graph.postorder([node], children=lambda each: each.args if each.op in _COUNTED else ())
    return len(behind) < 32 and all(each.op in _COUNTED for each in behind)


def _shared_by(element: Element, var: LoopVar) -> Size:
    """How many neighbours along an axis have the same element, as after `np.repeat`."""
    match [*{atom for index in element.at for atom in index.terms if var in variables(atom)}]:
        case [Div(inner, by)] if inner == as_index(var) and var.size % by == 0:
            return by
    return 1
