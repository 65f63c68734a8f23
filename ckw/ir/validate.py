"""Checks on a whole stage: where symbols are used, how images are, and that every work-item reaches each barrier."""

from __future__ import annotations

from ckw.errors import TraceError
from ckw.ir.formulas import TileArray
from ckw.ir.node import VARYING, Node, postorder
from ckw.ir.ops import Op
from ckw.ir.program import Stage
from ckw.ir.statements import (
    Atomic,
    Barrier,
    Block,
    Buffer,
    Forever,
    Intrinsic,
    Jump,
    Loop,
    Raw,
    Statement,
    Variable,
    blocks,
    defined,
    operands,
    reads,
    walk,
    writes,
)  # fmt: skip

DIVERGENT_BARRIER = (
    "only some work-items of a group would reach this barrier; move it out of any condition or loop, and ahead of any "
    "break or return, that depends on the work-item, and guard single accesses with where="
)


def validate(stage: Stage, parameters: set[Node]) -> None:
    _check_scopes(stage.body, parameters | {axis.symbol for axis in stage.axes})
    statements = list(walk(stage.body))
    written = {place for statement in statements for place in writes(statement)}
    for place in (place for statement in statements if not isinstance(statement, Raw) for place in reads(statement)):
        if isinstance(place, Buffer) and place.space == "image" and place in written:
            raise TraceError(f"image '{place.name}' is both read and written in one stage; write to another tensor")
        if isinstance(place, Buffer) and place.space in ("local", "private") and place not in written:
            raise TraceError(
                f"{place.space} tensor '{place.name}' is read in a stage that never writes it; "
                "only w.scratch outlives a stage"
            )
    shares = any(isinstance(place, Buffer) and place.space == "local" for place in written)
    waits = any(isinstance(statement, Barrier) for statement in statements)
    if stage.grid and (shares or waits):
        raise TraceError(
            "local memory and barriers need work-groups of a known size; use w.groups and w.items instead of w.grid"
        )
    if waits:
        _Divergence().settle(stage.body)


def _check_scopes(block: Block, visible: set[Node]) -> None:
    """Leaves `visible` with the expressions that stay valid after the block, so that each is looked at about once."""
    local: set[Node] = set()
    for statement in block:
        for node in postorder(operands(statement), visible):
            if node.op in (Op.SYMBOL, Op.PARAM):
                raise TraceError(
                    f"'{node!r}' is used outside the kernel, stage or block that made it; carry it out in a w.var()"
                )
            visible.add(node)
        if (symbol := defined(statement)) is not None:
            visible.add(symbol)
            local.add(symbol)
        for inner in blocks(statement):
            _check_scopes(inner, visible)
    visible -= local


class _Divergence:
    """Finds what may differ between the work-items of a group: symbols, variables, loops and the stage itself."""

    def __init__(self) -> None:
        self._varying: set[object] = set()
        self._memo: dict[Node, bool] = {}

    def settle(self, body: Block) -> None:
        before = -1
        while before != len(self._varying):
            before, self._memo = len(self._varying), {}
            self._visit(body, False, ())

    def _varies(self, roots: tuple[Node, ...]) -> bool:
        memo = self._memo
        for node in postorder(roots, memo):
            memo[node] = bool(node.flags & VARYING) or node in self._varying or any(memo[x] for x in node.args)
        return any(memo[root] for root in roots)

    def _visit(self, block: Block, divergent: bool, loops: tuple[Statement, ...]) -> bool:
        """Returns whether some work-items, and not others, may have returned."""
        returned = False
        for statement in block:
            divergent = divergent or returned
            own = any(place in self._varying or _is_private(place) for place in reads(statement))
            varies = divergent or own or isinstance(statement, Atomic | Raw) or self._varies(operands(statement))
            if isinstance(statement, Barrier) and divergent:
                raise TraceError(DIVERGENT_BARRIER, statement.location)
            varies = varies and not (isinstance(statement, Intrinsic) and statement.uniform)
            if isinstance(statement, Jump) and divergent:
                self._varying.update(loops if statement.kind == "return" else loops[-1:])
                returned = returned or statement.kind == "return"
            if varies:
                self._varying.update(place for place in writes(statement) if isinstance(place, Variable | TileArray))
                if (symbol := defined(statement)) is not None:
                    self._varying.add(symbol)
            inner_loops = (*loops, statement) if isinstance(statement, Loop | Forever) else loops
            for inner in blocks(statement):
                returned |= self._visit(inner, varies or statement in self._varying, inner_loops)
        return returned


def _is_private(place: object) -> bool:
    return isinstance(place, Buffer) and place.space == "private" and not isinstance(place, TileArray)
