"""Writes graphs and steps again, with other operands or with other values for symbols."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import INT64, GraphNode, MapFunction, MicroOp, Shape
from ckw.fusion.graph.indices import Atom, Data, Div, Index, LoopVar, Ramp, as_index, axes, axis_vars, maximum
from ckw.fusion.graph.steps import (
    Block,
    Step,
    blocks,
    graphs,
    with_blocks,
    with_graphs,
)
from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbol

ELEMENTWISE = (MicroOp.MAP, MicroOp.SELECT, MicroOp.COPY)
INDEXED = (MicroOp.REINDEX, MicroOp.TEST, MicroOp.INDEX)


class CannotError(Exception):
    """A rewrite does not apply, for this reason. The steps stay as they are."""


def mentions(things: Sequence[Size | Index], symbols: Collection[Symbol]) -> bool:
    """Not counting what their `Data` reads."""
    flat = [size for each in things for size in (each.sizes() if isinstance(each, Index) else [each])]
    return any(each in symbols for each in sizes.symbols(flat))


def as_node(index: Index, shape: Shape = ()) -> GraphNode:
    return graph.make(MicroOp.INDEX, INT64, shape, indices=[index])


def translated(index: Index, shape: Shape, atoms: Mapping[Atom, Index], symbols: Mapping[Symbol, Index]) -> Index:
    """With values, over this shape, for some loop variables, data and symbols. What is not linear becomes data."""

    def computed(function: np.ufunc, a: Index, b: Index) -> Index:
        return as_index(Data(graph.apply(MapFunction(function), INT64, as_node(a, shape), as_node(b, shape))))

    def times(a: Index, b: Index) -> Index:
        for first, second in ((a, b), (b, a)):
            if not second.terms and (not first.terms or sizes.proven(second.lo) or sizes.proven(-second.lo)):
                return first * second.constant
        return computed(np.multiply, a, b)

    def over(a: Index, b: Index) -> Index:
        return computed(np.floor_divide, a, b) if b.terms else a // b.constant

    def of_size(size: Size) -> Index:
        if not mentions([size], symbols):
            return as_index(size)
        values = {each: symbols.get(each, as_index(sizes.symbolic(each))) for each in sizes.symbols([size])}
        found: Index = sizes.evaluate(size, values, as_index, Index.__add__, times, over)
        return found

    def of_atom(atom: Atom) -> Index:
        if isinstance(atom, LoopVar | Data):
            return atoms.get(atom, as_index(atom))
        if isinstance(atom, Ramp):
            return maximum(of_index(atom.inner), 0)
        inner, by = of_index(atom.inner), of_size(atom.by)
        if isinstance(atom, Div):
            return over(inner, by)
        return computed(np.remainder, inner, by) if by.terms else inner % by.constant

    def of_index(each: Index) -> Index:
        return sum((times(of_atom(x), of_size(factor)) for x, factor in each.terms.items()), of_size(each.constant))

    return of_index(index) if mentions([index], symbols) else index.substitute(atoms)


def data_of(node: GraphNode) -> tuple[GraphNode, ...]:
    """The operands that its indices read."""
    return tuple(dict.fromkeys(each for index in node.indices for each in index.data))


def moved(
    node: GraphNode,
    shape: Shape,
    at: Sequence[Index],
    data: Callable[[GraphNode], GraphNode],
    symbols: Mapping[Symbol, Index],
) -> list[Index]:
    """A node's indices over another shape, in which its own axes are `at`."""
    atoms: dict[Atom, Index] = dict(zip(axis_vars(node.shape), at, strict=True))
    atoms |= {Data(each): as_index(Data(data(each))) for each in data_of(node)}
    return [translated(each, shape, atoms, symbols) for each in node.indices]


def indexed(node: GraphNode, shape: Shape, indices: Sequence[Index], source: GraphNode | None = None) -> GraphNode:
    """A REINDEX, TEST or INDEX like this one."""
    if node.op is MicroOp.TEST:
        return graph.broadcast(graph.test(shape, indices), shape)
    if source is None:
        return graph.make(node.op, node.dtype, shape, indices=indices)
    return graph.reindex(source, shape, indices)


def elementwise(node: GraphNode, shape: Shape, operands: Sequence[GraphNode]) -> GraphNode:
    """A MAP, SELECT or COPY like this one."""
    if node.op is MicroOp.SELECT:
        return graph.broadcast(graph.select(operands[0], operands[1], operands[2], node.arg), shape)
    return graph.broadcast(
        operands[0] if node.op is MicroOp.COPY else graph.apply(node.arg, node.dtype, *operands), shape
    )


def definition(node: GraphNode) -> GraphNode:
    """That of a matrix product, which `products` can find again. Other operators are better left to themselves."""
    if node.arg.name != "matmul" or node.arg.forced:
        raise CannotError(f"it calls {node.arg.name}")
    return node.args[0]


def replacing(root: GraphNode, values: Mapping[GraphNode, GraphNode]) -> GraphNode:
    """With other nodes in place of some."""
    new = dict(values)
    for node in graph.postorder([root], values):
        new[node] = graph.rebuild(node, new)
    return new[root]


def with_symbols(root: GraphNode, symbols: Mapping[Symbol, Index]) -> GraphNode:
    """With a value for each of these symbols, which must be in no shape."""
    new: dict[GraphNode, GraphNode] = {}
    for node in graph.postorder([root]):
        if mentions(node.shape, symbols):
            raise CannotError("a length is not known beforehand")
        if not mentions(node.indices, symbols):
            new[node] = graph.rebuild(node, new)
        elif node.op in INDEXED:
            indices = moved(node, node.shape, axes(node.shape), new.__getitem__, symbols)
            new[node] = indexed(node, node.shape, indices, new[node.args[0]] if node.op is MicroOp.REINDEX else None)
        else:
            raise CannotError(f"it has a {node.op}")
    return new[root]


def mapped(step: Step, change: Callable[[GraphNode], GraphNode]) -> Step:
    """With each of its own graphs changed, to one of the same shape."""
    return with_graphs(step, [*map(change, graphs(step))])


def everywhere(block: Block, change: Callable[[Step], Step]) -> Block:
    """With each step at every depth changed."""
    return tuple(change(with_blocks(step, [everywhere(each, change) for each in blocks(step)])) for step in block)
