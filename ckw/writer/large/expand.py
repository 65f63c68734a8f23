"""Turns the formulas of a stage into private arrays, and loops over vectors of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from ckw.cl.target import Target
from ckw.ir import build
from ckw.ir.dead import remove_dead
from ckw.ir.formulas import (
    ByRow,
    Joined,
    Product,
    Reduction,
    Scan,
    Table,
    TileAccess,
    TileArray,
    Whole,
    coordinates,
    element,
)
from ckw.ir.node import ARRAYED, FREE, LOADED, TRUE, Node, symbol
from ckw.ir.ops import Op
from ckw.ir.program import Program, Stage
from ckw.ir.statements import (
    Access,
    Atomic,
    Block,
    Forever,
    If,
    Load,
    Loop,
    Statement,
    Store,
    blocks,
    mapped,
    operands,
    walk,
    with_blocks,
)
from ckw.writer.large import fills
from ckw.writer.large.arrays import all_of
from ckw.writer.large.plan import make_plan, whole_access
from ckw.writer.large.points import Code, Point
from ckw.writer.large.products import multiplying
from ckw.writer.large.runs import lanes_for_pattern
from ckw.writer.large.sharing import share_arrays
from ckw.writer.large.sites import Pairs
from ckw.writer.large.unrolling import unroll_for_registers


def expand_all(program: Program, target: Target) -> Program:
    stages = {each.bindings.body: each for each in program.stages}
    bodies = {shared: expand(stage, program.in_place, target) for shared, stage in stages.items()}
    return replace(program, stages=tuple(replace(each, body=bodies[each.bindings.body]) for each in program.stages))


def expand(stage: Stage, in_place: Pairs, target: Target) -> Block:
    """`in_place` has the inputs and outputs that may be one array."""
    body = stage.body
    if not any(whole_access(each) or any(node.flags & ARRAYED for node in operands(each)) for each in walk(body)):
        return body
    body = remove_dead(_distinct(body), keeps_facts=True)  # What only dead code shares needs no array.
    body = _Expander(Code(make_plan(body, in_place)), target).block(body)
    copies = math.prod(axis.count.arg for axis in stage.items) if target.path == "cpu" else 1
    return unroll_for_registers(share_arrays(body, copies), target)


def _distinct(block: Block) -> Block:
    """The plan tells statements apart by identity."""
    return tuple(_with_blocks(statement, _distinct) for statement in block)


def _with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    return with_blocks(replace(statement), [*map(change, blocks(statement))])


class _Expander:
    def __init__(self, code: Code, target: Target) -> None:
        self._code, self._plan, self._target = code, code.plan, target

    def block(self, block: Block) -> Block:
        with self._code.block() as out:
            for statement in block:
                for node in self._plan.before.get(statement, ()):
                    self._compute(node)
                if (access := whole_access(statement)) is not None:
                    self._whole(statement, access)
                else:
                    out.append(self._plain(statement))
        return tuple(out)

    def _plain(self, statement: Statement) -> Statement:
        closed = self._code.closed
        match statement:
            case If(condition):
                statement = replace(statement, condition=closed(condition))
            case Loop(_, start, stop, step):
                statement = replace(statement, start=closed(start), stop=closed(stop), step=closed(step))
            case Forever():
                pass
            case _:
                statement = mapped(statement, closed)
        return _with_blocks(statement, self.block)

    def _allocate(self, node: Node, extent: tuple[int, int], stem: str) -> TileArray:
        return TileArray.of(self._plan.names.get(node, stem), node.type, extent)

    def _name_of(self, node: Node) -> str:
        """That of a tile, for those that are made from it."""
        load = self._plan.loads.get(node)
        if node not in self._plan.names and load is None and node.op is Op.ELEMENT:
            return self._name_of(node.args[0])
        return self._plan.names.get(node, load.access.buffer.name if load else "tile")

    def _compute(self, node: Node) -> None:
        code = self._code
        if node.flags & FREE:
            turned = node in self._plan.turned
            array = self._allocate(node, self._plan.stored[node], "tile")
            if turned:
                array.rename(node.hint or f"{self._name_of(node.args[0])}_T")
                fills.fill_turned(code, array, node, self._target)
            else:
                fills.fill_with(code, array, node)
            code.arrays[node] = array
        elif node.op is Op.ELEMENT:
            row, column = map(code.closed, node.args[1:])
            code.known[node] = Point(code, node, (row.hi + 1, column.hi + 1), row, column).element(node, row, column)
        else:
            code.arrays[node] = self._array(node)

    def _array(self, node: Node) -> TileArray:
        code, recipe = self._code, node.arg
        if isinstance(recipe, Whole):
            return code.arrays[node.args[0]]
        stem = f"{self._name_of(node.args[0])}_{recipe.kind}" if isinstance(recipe, Reduction | Scan) else None
        array = self._allocate(node, recipe.extent, stem or type(recipe).__name__.lower())
        match recipe:
            case Table():
                fills.fill_table(code, array, node)
            case ByRow():
                fills.fill_by_row(code, array, node)
            case Scan():
                fills.fill_scanned(code, array, node, recipe)
            case Joined():
                fills.fill_joined(code, array, node, recipe)
            case Reduction():
                fills.fill_reduced(code, array, node, recipe)
            case Product():
                with multiplying(code, node, node, self._target) as (point, _):
                    point.write(array, point(element(node, *coordinates(recipe.extent))))
        return array

    def _store(self, store: Store, whole: TileAccess, point: Point, wanted: Node) -> None:
        mask, array = build.all_of([point(whole.mask), wanted]), whole.buffer
        access = point.access(whole, point(whole.offset), mask, point.row, point.column, store.stream)
        if isinstance(array, TileArray) and (whole.offset, whole.extent) == (all_of(array).offset, array.extent):
            access = replace(access, mask=mask)  # The lanes beyond the edge are its padding.
        self._code.update(Store(access, point(store.value), store.stream))

    def _whole(self, statement: Statement, whole: TileAccess) -> None:
        code = self._code
        match statement:
            case Store() if statement in self._plan.finishing:
                with multiplying(code, self._plan.finishing[statement], statement, self._target) as (point, is_new):
                    self._store(statement, whole, point, is_new)
            case Store():
                with code.over(statement, whole.extent, lanes_for_pattern(statement.value, whole.extent[1])) as point:
                    self._store(statement, whole, point, TRUE)
            case Load(array) if array in self._plan.copied:
                is_variable = isinstance(whole.buffer, TileArray)
                copy = self._allocate(array, whole.extent, whole.buffer.name + "_before" * is_variable)
                fills.clear_padding(code, copy)
                with code.overlapping(statement, whole.extent) as point:
                    at = point(whole.offset), point(whole.mask), point.row, point.column
                    point.write(copy, point.load(statement, *at))
                code.arrays[array] = copy
            case Atomic(array):
                olds = code.arrays[array] = self._allocate(array, whole.extent, "old")
                with code.over(statement, whole.extent, lanes=1) as point:
                    access = Access(whole.buffer, whole.offset, 1, whole.mask, location=whole.location)
                    old = symbol(array.type, "old", flags=LOADED)
                    code.out.append(mapped(replace(statement, symbol=old, access=access), point))
                    point.write(olds, old)
