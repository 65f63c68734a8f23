"""A key that is equal for two programs or expressions only if they do the same, though they share no nodes."""

from __future__ import annotations

import dataclasses
from typing import Any

from ckw.ir.node import Node, postorder
from ckw.ir.ops import Op
from ckw.ir.program import Program
from ckw.ir.statements import Buffer, Variable


def structure(root: Program | tuple[Node, ...]) -> tuple[object, ...]:
    numbers: dict[Any, int] = {}  # For what is known by its identity, in the order of first appearance.
    parts: list[object] = []

    def number(item: Any) -> int:
        if isinstance(item, Node):
            for node in postorder([item], numbers):
                arg = repr(node.arg) if node.op is Op.CONST else node.arg
                parts.append((node.op, node.type, node.lanes, arg, node.lo, node.hi, *map(numbers.get, node.args)))
                numbers[node] = len(numbers)
        elif item not in numbers:
            numbers[item] = len(numbers)
            parts.append(fields(item))
        return numbers[item]

    def fields(item: Any) -> object:
        return type(item), *(describe(getattr(item, each.name)) for each in dataclasses.fields(item))

    def describe(item: Any) -> object:
        if isinstance(item, Node | Buffer | Variable):
            return (number(item),)
        if isinstance(item, tuple | list):
            return len(item), *map(describe, item)
        if isinstance(item, frozenset):  # Its items have all appeared by then.
            return frozenset(map(describe, item))
        if isinstance(item, dict):
            return describe(list(item.items()))
        return fields(item) if dataclasses.is_dataclass(item) and not isinstance(item, type) else item

    return describe(root), *parts
