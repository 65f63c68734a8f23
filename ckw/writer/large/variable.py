"""A variable that is a private array."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ckw.errors import Location
from ckw.ir import build, formulas
from ckw.ir.formulas import TileArray, coordinates, extent
from ckw.ir.node import Node
from ckw.ir.statements import Access, Load, Statement, Store
from ckw.ir.types import Type
from ckw.writer.large.arrays import load_all, store_all
from ckw.writer.large.tile import LargeTile, places, places_by_row
from ckw.writer.masking import Spot
from ckw.writer.operands import formula_as, rows_as
from ckw.writer.tile import Shape, Tile, check_shape
from ckw.writer.variable import Var

# A column is one scalar for each row, unless it is an array, whose vectors run down it.
MOST_SCALARS = 16


def suits_an_array(shape: Shape) -> bool:
    height, width = extent(shape)
    return formulas.is_large(shape) or (width == 1 and height > MOST_SCALARS and formulas.has_room(shape))


class LargeVar(LargeTile, Var):
    __slots__ = ("_snapshot", "array")

    def _declare(self, start: Tile, type: Type) -> None:
        value = formula_as(start, type, start.shape)
        Tile.__init__(self, [value], start.shape)
        self.array = TileArray.of("var", type, extent(start.shape))
        self._snapshot: tuple[Load, Node] | None = None
        self.recorder.emit(store_all(self.array, value, declares=True))

    __init__ = Var.__init__

    def suggest_name(self, name: str) -> None:
        self.named = True
        self.array.rename(name)
        if self.wide is not None:
            self.wide.suggest_name(name)

    def _check_scope(self) -> None:
        if self._scope is not None:
            self._scope.check()

    @property
    def formula(self) -> Node:
        self._check_scope()
        statements = self.recorder.frames[-1].statements
        # Reads with nothing between them are one snapshot, and so need at most one copy.
        if self._snapshot is None or not statements or statements[-1] is not self._snapshot[0]:
            self._snapshot = load_all(self.array, self.type)
            statements.append(self._snapshot[0])
        return self._snapshot[1]

    def _assign(self, tile: Tile) -> None:
        self._check_scope()
        self._write(store_all(self.array, formula_as(tile, self.type, self.shape)), *coordinates(self.shape))

    def _assign_part(self, positions: NDArray[np.intp], tile: Tile) -> None:
        self._check_scope()
        shape = check_shape(positions.shape)
        at = None if formulas.is_tiny(shape) else places(positions, self.width)
        if at is not None:
            access = formulas.TileAccess(self.array, self.array.offset(*at), 1, extent=extent(shape))
            self._write(Store(access, build.cast(formula_as(tile, self.type, shape), self.array.type)), *at)
            return
        for at, row in zip(places_by_row(positions, self.width), rows_as(tile, self.type, shape), strict=True):
            access_row = Access(self.array, self.array.offset(*at), extent(shape)[1])
            self._write(Store(access_row, build.cast(row, self.array.type)), *at)

    def _write(self, store: Statement, row: Node, column: Node) -> None:
        self.recorder.emit_spots({store: Spot(self.shape, row, column, Location.here())})
