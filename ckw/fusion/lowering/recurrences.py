"""Keeps in registers the elements that a loop of scalars stores and soon reads again, as in `y[i] = a * y[i - 1]`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import Index, as_index
from ckw.fusion.graph.steps import Let, Repeat
from ckw.fusion.lowering.code import Code, Control, Item, Swap, items
from ckw.fusion.lowering.nests import Allocation, Nest, Write, load
from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbol, prefer

# The most iterations ago that an element was stored.
_FARTHEST = 4


def _at(size: Size, counter: Symbol, value: Size) -> Size:
    others = {each: sizes.symbolic(each) for each in sizes.symbols([size])}
    result: Size = sizes.evaluate(size, others | {counter: value})
    return result


def _is_scalar(item: Item) -> bool:
    if isinstance(item, Nest):
        return item.is_plain and not (item.rows or item.sweep)
    return not isinstance(item, Swap) and not isinstance(item.step, Repeat)


def _trails(counter: Symbol, body: Code) -> Iterator[tuple[Allocation, Size, Size]]:
    """Each buffer of which every iteration writes just one new element, with its address and the step to the next."""
    named = {x.step.symbol for x in items(body) if isinstance(x, Control) and isinstance(x.step, Let)}
    stores = [store for item in items(body) if isinstance(item, Nest) for store in item.stores]
    for buffer in dict.fromkeys(store.buffer for store in stores):
        at, *others = {store.address for store in stores if store.buffer is buffer}
        if others or at.terms or not named.isdisjoint(sizes.symbols([at.constant])):
            continue
        step = _at(at.constant, counter, sizes.symbolic(counter) + 1) - at.constant
        if counter not in sizes.symbols([step]) and (prefer(step - 1) or prefer(-1 - step)):
            yield buffer, at.constant, step


def _replaced(code: Code, values: Mapping[GraphNode, GraphNode]) -> Code:
    def replaced(item: Item) -> Item:
        if not isinstance(item, Control):
            return item.replacing(values) if isinstance(item, Nest) else item
        value = item.value and graph.rewrite([item.value], lambda node: values.get(node, node))[0]
        return replace(item, value=value, blocks=tuple(_replaced(inner, values) for inner in item.blocks))

    return tuple(map(replaced, code))


def _set(register: Allocation, value: GraphNode) -> Nest:
    return Nest((), (), (Write(register, Index(), value),))


def carried(loop: Repeat, body: Code) -> tuple[list[Nest], Code]:
    """The nests that fill the registers before the loop, and its new body."""
    if loop.private is not None or not all(map(_is_scalar, items(body))):
        return [], body
    roots = [node for item in items(body) if isinstance(item, Nest) for node in item.roots]
    roots += [item.value for item in items(body) if isinstance(item, Control) and item.value]
    loads = {node for node in graph.postorder(roots) if node.op is MicroOp.LOAD}
    first: list[Nest] = []
    last: list[Nest] = []
    values: dict[GraphNode, GraphNode] = {}
    for buffer, at, step in _trails(loop.counter, body):
        earlier = [load(buffer, as_index(at - step * ago)) for ago in range(_FARTHEST + 1)]
        farthest = max((ago for ago, node in enumerate(earlier) if node in loads), default=0)
        registers = {ago: Allocation(f"{buffer}_{ago}_ago", buffer.dtype, 1) for ago in range(farthest, 0, -1)}
        values |= {earlier[ago]: load(register, Index()) for ago, register in registers.items()}
        for ago, register in registers.items():
            first.append(_set(register, load(buffer, as_index(_at(at, loop.counter, 0) - step * ago))))
            last.append(_set(register, values.get(earlier[ago - 1], earlier[0])))
    return first, (*_replaced(body, values), *last) if values else body
