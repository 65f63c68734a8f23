"""The functions that take reverse-mode gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, shapes
from ckw.fusion.jit.fused import Fused
from ckw.fusion.jit.witness import witness
from ckw.fusion.numpy.backward import backward
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.array import Storage, Traced, following, node_of
from ckw.fusion.tracing.numbers import is_number, static
from ckw.fusion.tracing.trace import active, current
from ckw.ir.types import kind_of
from ckw.runtime.jit.signatures import P, R


def _like(node: GraphNode, model: Any) -> Traced:
    return Traced(
        Storage(node, following(node.shape, model)), is_scalar=is_number(model) or getattr(model, "is_scalar", False)
    )


def _traced_vjp(function: Callable[..., Any], primals: Sequence[Any]) -> tuple[Any, Callable[[Any], Any]]:
    """Each primal gets a mark of its own, so that its other uses do not count."""
    seen = current().seen
    given = [seen.use(each) for each in trees.leaves(primals)]
    if others := [each for each in given if not trees.is_array(each) and not is_number(each)]:
        raise ArgumentError(f"a gradient is taken with respect to floats, but an argument holds {others[0]!r}")
    nodes = [node_of(each) for each in given]
    if wrong := [each.dtype for each in nodes if kind_of(each.dtype) != "f"]:
        raise ArgumentError(f"a gradient is taken with respect to real floats, but an argument is {wrong[0]}")
    marks = [graph.copy(node, next(current().marks)) for node in nodes]

    def like_primals(found: Sequence[GraphNode]) -> Any:
        values = map(_like, found, given)
        return trees.transform(lambda _: next(values), tuple(primals))

    def unmarked(roots: Sequence[GraphNode]) -> list[GraphNode]:
        tags = {each.arg for each in marks}
        return graph.rewrite(roots, lambda node: node.args[0] if node.op is MicroOp.COPY and node.arg in tags else node)

    current().differentiating += 1
    try:
        returned = trees.transform(seen.use, seen.call(function, *like_primals(marks)))
    finally:
        current().differentiating -= 1
    outputs = [node_of(each) for each in trees.leaves(returned)]

    def pullback(cotangent: Any) -> Any:
        seeds = [seen.use(each) for each in trees.leaves(cotangent)]
        found, wanted = [node_of(each).shape for each in seeds], [each.shape for each in outputs]
        if len(found) != len(wanted) or not all(map(shapes.same, found, wanted)):
            has, needs = ([shapes.examples(shape) for shape in each] for each in (found, wanted))
            raise ArgumentError(f"the cotangent must have the result's shapes, {needs}, but has {has}")
        pairs = [(x, graph.conform(node_of(g, x.dtype), x.shape)) for x, g in zip(outputs, seeds, strict=True)]
        return like_primals(unmarked(backward(pairs, marks)))

    plain = iter(unmarked(outputs))
    return trees.transform(lambda each: _like(next(plain), each), returned), pullback


def value_and_grad(function: Callable[P, R], argnums: int | Sequence[int] = 0) -> Fused[P, tuple[R, Any]]:
    """Like `grad`, but the new function returns the value as well, which shares work with the gradient.

    >>> value_and_grad(lambda x: (x * x).sum())(np.float32([1, 2]))
    (np.float32(5.0), array([2., 4.], dtype=float32))
    """
    return Gradient(function, argnums, with_value=True)


def grad(function: Callable[P, Any], argnums: int | Sequence[int] = 0) -> Fused[P, Any]:
    """A fused function that gives the gradient of one that returns a scalar, for one argument or a tuple of them.

    An argument may be a tuple, list, dict or dataclass of arrays, and its gradient is then one too.

    >>> grad(lambda w, x: ((w * x) ** 2).sum())(np.float32([1, 2]), np.float32([3, 4]))
    array([18., 64.], dtype=float32)
    """
    return Gradient(function, argnums, with_value=False)


class Gradient(Fused[P, Any]):
    def __init__(self, function: Callable[P, Any], argnums: int | Sequence[int], with_value: bool) -> None:
        super().__init__(function, f"grad_{Fused(function).__name__}")
        self._wanted = tuple(np.ravel(argnums).tolist()), bool(np.ndim(argnums)), with_value

    def _body(self, *args: Any, **keywords: Any) -> Any:
        seen = current().seen
        numbers, several, with_value = static(seen.use(seen.attribute(self, "_wanted")))
        positions = [each % len(args) for each in numbers if -len(args) <= each < len(args)]
        if len({*positions}) < len(numbers):
            shown = numbers if several else numbers[0]
            raise ArgumentError(f"argnums={shown} must name distinct ones among the {len(args)} positional arguments")

        def of_chosen(*chosen: Any) -> Any:
            swapped = dict(zip(positions, chosen, strict=True))
            loss = seen.use(Fused._body(self, *(swapped.get(at, each) for at, each in enumerate(args)), **keywords))
            if (
                not (trees.is_array(loss) or is_number(loss))
                or node_of(loss).shape
                or kind_of(node_of(loss).dtype) != "f"
            ):
                raise ArgumentError(f"ckw.grad needs a function that returns one float, but got {loss!r}; use ckw.vjp")
            return loss

        value, pullback = _traced_vjp(of_chosen, [args[each] for each in positions])
        found = pullback(1.0) if several else pullback(1.0)[0]
        return (value, found) if with_value else found


@Fused
def _forward(function: Callable[..., Any], primals: Any) -> Any:
    """The copies keep the pullback right if the caller changes the primals."""
    use = current().seen.use
    return _traced_vjp(function, primals)[0], trees.transform(lambda each: _like(node_of(use(each)), each), primals)


@Fused
def _pullback(function: Callable[..., Any], primals: Any, cotangent: Any) -> Any:
    return _traced_vjp(function, primals)[1](cotangent)


def vjp(function: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`function(*primals)`, and a function from a cotangent shaped like that to a tuple with one for each primal.

    >>> y, pullback = vjp(lambda x: x[::-1] * 3, np.float32([1, 2]))
    >>> y, pullback(np.float32([1, 0]))
    (array([6., 3.], dtype=float32), (array([0., 3.], dtype=float32),))
    """
    if active.get() is not None:
        return _traced_vjp(function, primals)
    value, saved = _forward(function, primals)
    holds = witness(_forward, (function, saved), {})

    def pull(cotangent: Any) -> Any:
        if not holds((function, saved), {}):
            raise ArgumentError(
                "something that the function captures has changed since ckw.vjp; pass it as a primal, "
                "or call ckw.vjp inside a fused function"
            )
        return _pullback(function, saved, cotangent)

    return value, pull
