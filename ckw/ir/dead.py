"""Dead code: keeps only the statements that something observable depends on."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ckw.ir import build
from ckw.ir.node import Node, postorder
from ckw.ir.statements import (
    Assign,
    Assume,
    Atomic,
    Barrier,
    Block,
    Comment,
    Forever,
    If,
    Jump,
    Loop,
    Prefetch,
    Print,
    Raw,
    Statement,
    Store,
    advice,
    blocks,
    defined,
    operands,
    reads,
)  # fmt: skip


def remove_dead(body: Block, keeps_facts: bool = False) -> Block:
    """With `keeps_facts`, what only the simplifier needs is alive too."""
    # For a symbol, a variable, a group's or item's own memory, or a loop: the statements it needs.
    suppliers: dict[object, list[Statement]] = defaultdict(list)
    parents: dict[Statement, Statement] = {}
    pending: list[Statement] = []

    def survey(block: Block, parent: Statement | None, loop: Statement | None) -> None:
        for statement in block:
            if parent is not None:
                parents[statement] = parent
            if (symbol := defined(statement)) is not None:
                suppliers[symbol].append(statement)
            match statement:
                case Assign(variable):
                    suppliers[variable].append(statement)
                case Store(access) if access.buffer.space in ("local", "private"):
                    suppliers[access.buffer].append(statement)
                case Assume() if keeps_facts:
                    pending.append(statement)
                case Barrier(_, False) if not keeps_facts:
                    pass
                case Jump("break" | "continue"):
                    suppliers[loop].append(statement)
                case Store() | Prefetch() | Atomic() | Print() | Raw() | Barrier() | Jump():
                    pending.append(statement)
            for inner in blocks(statement):
                survey(inner, statement, statement if isinstance(statement, Loop | Forever) else loop)

    survey(body, None, None)
    live: set[Statement] = set()
    seen: set[Node] = set()
    while pending:
        statement = pending.pop()
        if statement not in live:
            live.add(statement)
            nodes = postorder(operands(statement) + (advice(statement) if keeps_facts else ()), seen)
            seen.update(nodes)
            for needed in (statement, *nodes, *reads(statement)):
                pending += suppliers.pop(needed, ())
            if statement in parents:
                pending.append(parents[statement])
    return _sweep(body, live)


def _sweep(block: Block, live: set[Statement]) -> Block:
    kept: list[Statement] = []
    for statement in block:
        if statement not in live and not isinstance(statement, Comment):
            continue
        if isinstance(statement, If):
            then, otherwise = _sweep(statement.then, live), _sweep(statement.otherwise, live)
            statement = (
                If(statement.condition, then, otherwise) if then else If(build.invert(statement.condition), otherwise)
            )
        elif isinstance(statement, Loop | Forever):
            statement = replace(statement, body=_sweep(statement.body, live))
        kept.append(statement)
    return tuple(kept)
