"""A tensor's dimensions and strides as nodes, and the address of an element."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ckw.ir import build
from ckw.ir.node import ONE, ZERO, Node


def product(nodes: Sequence[Node]) -> Node:
    return functools.reduce(build.mul, nodes, ONE)


def flatten(coordinates: Sequence[Node], sizes: Sequence[Node]) -> Node:
    total = ZERO
    for coordinate, size in zip(coordinates, sizes, strict=True):
        total = build.add(build.mul(total, size), coordinate)
    return total


def unflatten(position: Node, sizes: Sequence[Node]) -> list[Node]:
    """The inverse of `flatten`, for a position inside the sizes."""
    coordinates = []
    for size in sizes[:0:-1]:
        coordinates.append(build.mod(position, size))
        position = build.floordiv(position, size)
    return [position, *coordinates[::-1]]


@dataclass(frozen=True)
class Layout:
    """`strides` is None for C order. A view whose axes have no strides has `locate` to find its elements."""

    sizes: tuple[Node, ...]
    strides: tuple[Node, ...] | None = None
    offset: Node = ZERO
    locate: Callable[[Sequence[Node]], Node] | None = None

    def address(self, coordinates: Sequence[Node]) -> Node:
        if self.locate is not None:
            return self.locate(coordinates)
        if self.strides is None:
            return build.add(self.offset, flatten(coordinates, self.sizes))
        return functools.reduce(build.add, map(build.mul, coordinates, self.strides), self.offset)

    def merge(self, first: int, last: int, size: Node) -> Layout:
        """Axes `first` to `last` as one axis of this size."""
        merged = slice(first, last + 1)
        sizes = (*self.sizes[:first], size, *self.sizes[last + 1 :])
        if self.locate is None and self.strides is None:
            return Layout(sizes, None, self.offset)
        if self.locate is None and self.strides is not None:
            nested = map(build.mul, self.strides[merged][1:], self.sizes[merged][1:])
            if all(outer.poly == inner.poly for outer, inner in zip(self.strides[merged], nested, strict=False)):
                return Layout(sizes, (*self.strides[:first], *self.strides[last:]), self.offset)

        def locate(at: Sequence[Node]) -> Node:
            return self.address([*at[:first], *unflatten(at[first], self.sizes[merged]), *at[first + 1 :]])

        return Layout(sizes, None, self.offset, locate)
