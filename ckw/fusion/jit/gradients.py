"""Reverse-mode gradients. The backward pass is more micro-ops, which are fused like any others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import Node, Op, inverse
from ckw.fusion.jit.fused import Fused
from ckw.fusion.lowering.calls import Call
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy.derivatives import DERIVATIVES, length, times_the_others
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.array import Storage, Traced, array, following, node_of
from ckw.fusion.tracing.numbers import is_number
from ckw.fusion.tracing.trace import active, current
from ckw.runtime.api import Constant
from ckw.runtime.caches import Cache
from ckw.runtime.launch.entry import to_host
from ckw.writer import api as tiles


def _sum_to(g: Traced, shape: graph.Shape) -> Node:
    """Undoes a broadcast."""
    extra = g.ndim - len(shape)
    over = [axis for axis in range(g.ndim) if axis < extra or shape[axis - extra] != g.shape[axis]]
    return graph.reshape(graph.reduce("sum", g.node, over), shape)


def _of_reduction(node: Node, g: Traced) -> Any:
    (kind, over), x = node.arg, array(node.args[0])
    g = np.expand_dims(g, over)  # type: ignore[assignment]
    if kind == "sum":
        return np.broadcast_to(g, x.shape)
    if kind == "prod":
        return times_the_others(g, x, over)
    won = x == np.expand_dims(array(node), over)
    return np.where(won, g / won.sum(over, x.dtype, keepdims=True), 0)


def _of_call(node: Node, g: Traced) -> list[tuple[Node, Any]]:
    call: Call = node.arg
    operands = call.spread(node.args[1:])
    inputs = [each and array(each) for each in operands]
    options = call.normalise(*inputs, **call.options) if call.normalise else call.options
    if call.gradient is None or (shares := call.gradient(g, *inputs, **options)) is None:
        return [(node.args[0], g)]
    return [(each, share) for each, share in zip(operands, shares, strict=True) if each]


def _of_map(node: Node, g: Traced, number: int) -> Any:
    function, name = node.arg.on_tiles, node.arg.name
    known = isinstance(function, np.ufunc) or function in (graph.astype, length, getattr(tiles, name, None))
    if not known or name not in DERIVATIVES:
        unsupported(f"the gradient of {name}", "write it with functions that have one")
    # float16 has no room for the steps of a rule.
    g, y, base, *rest = (array(graph.cast(each, graph.accumulator(each.dtype))) for each in (g.node, node, *node.args))
    if name == "power" and not number and node.args[1].op is Op.CONST:  # A small exponent must stay a constant.
        exponent = node.args[1].arg.astype(base.dtype)
        if abs(np.spacing(exponent)) <= 1:
            return g * exponent * base ** (exponent - 1) if exponent else None
    rule = DERIVATIVES[name][number]
    return rule and rule(g, y, base, *rest)


def _pull(node: Node, g: Traced, wanted: set[Node]) -> Iterator[tuple[Node, Any]]:
    """What each wanted operand gets of the node's gradient."""
    source = node.args[0]
    match node.op:
        case Op.MAP:
            yield from ((x, _of_map(node, g, number)) for number, x in enumerate(node.args) if x in wanted)
        case Op.SELECT:
            yield node.args[1], np.where(array(source), g, 0)
            yield node.args[2], np.where(array(source), 0, g)
        case Op.REINDEX:
            yield source, array(inverse.transpose(node, g.node))
        case Op.SCATTER:
            taken = array(graph.reindex(g.node, source.shape, node.indices))
            yield source, np.where(array(inverse.inside(node.shape, source.shape, node.indices)), taken, 0)
        case Op.REDUCE:
            yield source, _of_reduction(node, g)
        case Op.CALL:
            yield from _of_call(node, g)
        case _:
            yield source, g


def backward(seeds: Sequence[tuple[Node, Node]], leaves: Sequence[Node]) -> list[Node]:
    """The gradient of each leaf, given those of some nodes that follow from them."""
    order = graph.postorder([node for node, _ in seeds], set(leaves))
    wanted = set(leaves)
    for node in order:
        if node.dtype.kind == "f" and not wanted.isdisjoint(node.args):
            wanted.add(node)
    parts: dict[Node, list[Node]] = {}
    for node, g in seeds:
        parts.setdefault(node, []).append(g)
    for node in reversed(order):
        if node in wanted and node in parts:
            for operand, share in _pull(node, array(graph.combine("sum", parts.pop(node))), wanted):
                if operand in wanted and share is not None:
                    parts.setdefault(operand, []).append(graph.cast(_sum_to(share, operand.shape), operand.dtype))
    return [graph.combine("sum", parts.get(leaf) or [graph.const(0, leaf.dtype, leaf.shape)]) for leaf in leaves]


def _like(node: Node, model: Any) -> Traced:
    return Traced(
        Storage(node, following(node.shape, model)), is_scalar=is_number(model) or getattr(model, "is_scalar", False)
    )


def _traced_vjp(function: Callable[..., Any], primals: Sequence[Any]) -> tuple[Any, Callable[[Any], Any]]:
    """Each primal gets a mark of its own, so that its other uses do not count."""
    given = trees.leaves(primals)
    if others := [each for each in given if not trees.is_array(each) and not is_number(each)]:
        raise ArgumentError(f"a gradient is taken with respect to floats, but an argument holds {others[0]!r}")
    nodes = [node_of(each) for each in given]
    if wrong := [each.dtype for each in nodes if each.dtype.kind != "f"]:
        raise ArgumentError(f"a gradient is taken with respect to floats, but an argument is {wrong[0]}")
    marks = [graph.copy(node, next(current().marks)) for node in nodes]

    def like_primals(found: Sequence[Node]) -> Any:
        values = map(_like, found, given)
        return trees.transform(lambda _: next(values), tuple(primals))

    def unmarked(roots: Sequence[Node]) -> list[Node]:
        tags = {each.arg for each in marks}
        return graph.rewrite(roots, lambda node: node.args[0] if node.op is Op.COPY and node.arg in tags else node)

    returned = function(*like_primals(marks))
    outputs = [node_of(each) for each in trees.leaves(returned)]

    def pullback(cotangent: Any) -> Any:
        seeds = trees.leaves(cotangent)
        if (found := [node_of(each).shape for each in seeds]) != (shapes := [each.shape for each in outputs]):
            raise ArgumentError(f"the cotangent must have the result's shapes, {shapes}, but has {found}")
        pairs = [(node, node_of(g, node.dtype)) for node, g in zip(outputs, seeds, strict=True)]
        return like_primals(unmarked(backward(pairs, marks)))

    plain = iter(unmarked(outputs))
    return trees.transform(lambda each: _like(next(plain), each), returned), pullback


def value_and_grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Fused:
    """Like `grad`, but the new function returns the value as well, which shares work with the gradient.

    >>> value_and_grad(lambda x: (x * x).sum())(np.float32([1, 2]))
    (np.float32(5.0), array([2., 4.], dtype=float32))
    """
    return _differentiated(function, argnums, with_value=True)


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Fused:
    """A fused function that gives the gradient of one that returns a scalar, for one argument or a tuple of them.

    An argument may be a tuple, list, dict or dataclass of arrays, and its gradient is then one too.

    >>> grad(lambda w, x: ((w * x) ** 2).sum())(np.float32([1, 2]), np.float32([3, 4]))
    array([18., 64.], dtype=float32)
    """
    return _differentiated(function, argnums, with_value=False)


def _differentiated(function: Callable[..., Any], argnums: int | Sequence[int], with_value: bool) -> Fused:
    numbers: list[int] = np.ravel(argnums).tolist()

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **keywords: Any) -> Any:
        positions = {each % len(args) for each in numbers if -len(args) <= each < len(args)}
        if len(positions) < len(numbers):
            raise ArgumentError(f"argnums={argnums} must name distinct ones among the {len(args)} positional arguments")

        def of_chosen(*chosen: Any) -> Any:
            swapped = dict(zip((each % len(args) for each in numbers), chosen, strict=True))
            loss = function(*(swapped.get(at, each) for at, each in enumerate(args)), **keywords)
            if not (trees.is_array(loss) or is_number(loss)) or node_of(loss).shape or node_of(loss).dtype.kind != "f":
                raise ArgumentError(f"ckw.grad needs a function that returns one float, but got {loss!r}; use ckw.vjp")
            return loss

        value, pullback = _traced_vjp(of_chosen, [args[each] for each in numbers])
        found = pullback(1.0)
        found = found if np.ndim(argnums) else found[0]
        return (value, found) if with_value else found

    return Fused(gradient, f"grad_{Fused(function).__name__}")


_halves: Cache[object, tuple[Fused, Fused]] = Cache(64)


def vjp(function: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`function(*primals)`, and a function from a cotangent shaped like that to a tuple with one for each primal.

    >>> y, pullback = vjp(lambda x: x[::-1] * 3, np.float32([1, 2]))
    >>> y, pullback(np.float32([1, 0]))
    (array([6., 3.], dtype=float32), (array([0., 3.], dtype=float32),))
    """
    if active.get() is not None:
        return _traced_vjp(function, primals)

    def forward(*primals: Any) -> Any:  # The copies keep the pullback right if the caller changes the primals.
        return _traced_vjp(function, primals)[0], trees.transform(lambda each: _like(node_of(each), each), primals)

    def pullback(primals: Any, cotangent: Any) -> Any:
        return _traced_vjp(function, primals)[1](cotangent)

    there, back = _halves.get(function) or _halves.put(function, (Fused(forward), Fused(pullback)))
    value, saved = there(*primals)
    variant = there.bind(*primals).variant

    def contents() -> list[bytes]:
        arrays = [each for each in variant.captured().values() if not isinstance(each, Constant)]
        return [to_host(each).tobytes() for each in arrays]

    before = contents()

    def pull(cotangent: Any) -> Any:
        if variant.stale() or contents() != before:
            raise ArgumentError(
                "something that the function captures has changed since ckw.vjp; pass it as a primal, "
                "or call ckw.vjp inside a fused function"
            )
        return back(saved, cotangent)

    return value, pull
