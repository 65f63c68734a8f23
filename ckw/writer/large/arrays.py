"""The statements that read and write the whole array of a large variable."""

from __future__ import annotations

from dataclasses import dataclass

from ckw.ir import build
from ckw.ir.formulas import TileAccess, TileArray, array_symbol, coordinates, element
from ckw.ir.node import Node, const
from ckw.ir.statements import Load, Store
from ckw.ir.types import Type


@dataclass(frozen=True, eq=False)
class Declaration(Store):
    """Gives an array its first value."""


def all_of(array: TileArray) -> TileAccess:
    return TileAccess(array, array.offset(*coordinates(array.extent)), 1, extent=array.extent)


def load_all(array: TileArray, type: Type) -> tuple[Load, Node]:
    """A snapshot, and the formula that reads it."""
    snapshot = array_symbol(array.type, array.name)
    load = Load(snapshot, all_of(array), const(array.type, 0))
    return load, build.cast(element(snapshot, *coordinates(array.extent)), type)


def store_all(array: TileArray, value: Node, declares: bool = False) -> Store:
    return (Declaration if declares else Store)(all_of(array), build.cast(value, array.type))
