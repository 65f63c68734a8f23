"""A program as text, for people."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ckw.ir.node import TRUE, Node, postorder
from ckw.ir.ops import Across, Function, Op
from ckw.ir.program import Program
from ckw.ir.statements import Block, Comment, Jump, Load, Statement, Store, blocks, defined, operands, reads, writes


def dump(program: Program) -> str:
    return "\n".join(_Dumper().program(program))


class _Dumper:
    def __init__(self) -> None:
        self._names: dict[Node, str] = {}
        self._numbers = itertools.count()

    def _name(self, node: Node) -> str:
        name = self._names[node] = f"%{node.hint or ''}{next(self._numbers)}"
        return f"{name}: {node.type}{f'x{node.lanes}' if node.lanes > 1 else ''}"

    def _define(self, roots: tuple[Node, ...], pad: str) -> Iterator[str]:
        for node in postorder(roots, self._names):
            if not node.args:
                self._names[node] = repr(node)
                continue
            details = [self._names[operand] for operand in node.args]
            if node.op is Op.SHUFFLE:
                details.append(" ".join(f"{operand}.{lane}" for operand, lane in node.arg))
            operation = node.arg.name if isinstance(node.arg, Function | Across) else node.op.name.lower()
            yield f"{pad}{self._name(node)} = {operation}({', '.join(details)})"

    def program(self, program: Program) -> Iterator[str]:
        for requirement in program.requirements:
            yield from self._define((requirement.condition,), "")
            yield f"require {self._names[requirement.condition]}"
        first: dict[object, str] = {}
        for stage in program.stages:
            yield f"stage {stage.name or program.name}:"
            yield from (f"  {old.name} is {new.name}" for old, new in stage.bindings.buffers.items())
            yield from (f"  {old!r} is {new!r}" for old, new in stage.bindings.numbers.items())
            if first.setdefault(stage.bindings.body, stage.name) != stage.name:
                yield f"  as in stage {first[stage.bindings.body]}"
                continue
            for kind, axes in (("grid", stage.grid), ("groups", stage.groups), ("items", stage.items)):
                for axis in axes:
                    yield from self._define((axis.count,), "  ")
                    yield f"  {self._name(axis.symbol)} = {kind}({self._names[axis.count]})"
            yield from self._block(stage.body, "  ")

    def _block(self, block: Block, pad: str) -> Iterator[str]:
        before = len(self._names)
        for statement in block:
            yield from self._define(operands(statement), pad)
            yield pad + self._heading(statement)
            for number, inner in enumerate(filter(None, blocks(statement))):
                yield from [f"{pad}else"] * number
                yield from self._block(inner, pad + "  ")
        while len(self._names) > before:
            self._names.popitem()

    def _heading(self, statement: Statement) -> str:
        if isinstance(statement, Comment | Jump):
            return statement.kind if isinstance(statement, Jump) else f"# {statement.text!r}"
        places = [
            getattr(place, "name", None) or getattr(place, "hint", "var")
            for place in (*reads(statement), *writes(statement))
        ]
        values = [self._names[node] for node in operands(statement)]
        if isinstance(statement, Load | Store) and statement.access.mask is TRUE:
            del values[1 : 2 + isinstance(statement, Load)]
        text = f"{type(statement).__name__.lower()} {', '.join([*map(str, dict.fromkeys(places)), *values])}".rstrip()
        symbol = defined(statement)
        return text if symbol is None else f"{self._name(symbol)} = {text}"
