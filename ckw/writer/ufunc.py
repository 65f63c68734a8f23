"""How an elementwise function is defined: NumPy's dtypes around an implementation on tiles of those dtypes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.errors import TraceError
from ckw.ir import build
from ckw.ir.node import DEVICE
from ckw.ir.ops import Function, Op
from ckw.ir.types import BOOL, F32, F64, I64, INDEX, Type
from ckw.writer import promotion
from ckw.writer.large.tile import needs_loops
from ckw.writer.operands import as_tile, converted, elementwise, guess, in_both_widths, in_loops
from ckw.writer.tile import UFUNCS, Tile, TileLike

TileFunction = Callable[..., Tile]
# The functions that take complex tiles, by name. `ckw.writer.complexes` has them.
ON_COMPLEX: dict[str, TileFunction | None] = {}


def cast(tile: Tile, type: Type) -> Tile:
    """A strongly typed tile."""
    return tile if tile.type is type and not tile.weak else converted(tile, type)


def widened(tile: Tile) -> Tile:
    """In the type that it is computed in."""
    return cast(tile, tile.type.computed) if tile.type.is_narrow else tile


def is_guess(like: np.ufunc, tiles: Sequence[Tile]) -> bool:
    """Whether a float32 result stands for NumPy's float64. No operand then has a float dtype of its own."""
    if any(tile.type.is_inexact and not tile.weak and tile.wide is None for tile in tiles):
        return False
    kinds = tuple(((tile if tile.wide is None else tile.wide).type, tile.weak) for tile in tiles)
    return any(type.part is F64 for type in promotion.resolve(like, kinds, narrow=False))


def settle(tile: Tile, type: Type, guessed: bool) -> Tile:
    """An operand in the type of its operation, with a `wide` only if that is a `guessed` float32."""
    if type.part is F32 and guessed:
        return guess(tile, type)
    return cast(tile, type) if tile.wide is None else converted(tile, type)


def promote(like: np.ufunc, tiles: Sequence[Tile]) -> list[Tile]:
    types = promotion.resolve(like, tuple([(tile.type, tile.weak) for tile in tiles]))
    for tile, type in zip(tiles, types, strict=True):
        if (
            type is INDEX
            and tile.weak
            and not INDEX.lo <= tile.row(0).lo <= INDEX.hi
            and not all(x.weak for x in tiles)
        ):
            raise TraceError(
                f"the integer {tile.row(0)} does not fit in int64; convert the index with .astype(np.uint64)"
            )
    guessed = any(type.part is F32 for type in types) and is_guess(like, tiles)
    return [settle(tile, type, guessed) for tile, type in zip(tiles, types, strict=True)]


def like_operands(result: Tile, operands: Sequence[Tile]) -> Tile:
    """Python scalars give a Python scalar."""
    if (
        all(tile.weak for tile in operands)
        and result.type.part in (BOOL, INDEX, F64)
        and not result.row(0).flags & DEVICE
    ):
        return Tile(result.rows, (), weak=True)
    return result


def _on_complex(name: str) -> TileFunction | None:
    if name not in ON_COMPLEX:
        raise TraceError(f"{name} is not defined for complex numbers; apply it to their .real and .imag")
    return ON_COMPLEX[name]


def define(
    ufunc: np.ufunc, implementation: Callable[..., Any], name: str | None = None, in_float32: bool = True
) -> Callable[..., Any]:
    """The public function for `ufunc`, or with a `name`, for a function that NumPy lacks and that has the same dtypes.

    The implementation gets a 16-bit float as float32, and its result is rounded back, as NumPy's is.
    """

    def function(*values: TileLike) -> Any:
        if len(values) != ufunc.nin:
            raise TraceError(
                f"{function.__name__} takes {ufunc.nin} values, not {len(values)}; there is no `out` on tiles"
            )
        operands = [as_tile(value) for value in values]
        if needs_loops(operands):
            return in_loops(function, *operands)
        tiles = promote(ufunc, operands)
        narrow = tiles[0].type if in_float32 and tiles[0].type.is_narrow else None
        chosen = _on_complex(function.__name__) if tiles[0].type.kind == "c" else None
        results = in_both_widths(chosen or implementation, [*map(widened, tiles)] if narrow else tiles)
        finished = tuple(
            like_operands(cast(result, narrow) if narrow and result.type is F32 else result, operands)
            for result in (results if ufunc.nout > 1 else (results,))
        )
        return finished if ufunc.nout > 1 else finished[0]

    return publish(ufunc, function, name)


def publish(ufunc: np.ufunc, function: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    """Names and documents a function. Without a `name` of its own, it is what `ufunc` does to tiles."""
    function.__name__ = function.__qualname__ = name or ufunc.__name__
    function.__doc__ = f"`{name}` of each element." if name else f"`numpy.{ufunc.__name__}` on tiles."
    if name is None:
        UFUNCS[ufunc] = function
    return function


def primitive(op: Op, on_bools: Op | None = None) -> TileFunction:
    def implementation(*tiles: Tile) -> Tile:
        chosen = on_bools if on_bools is not None and tiles[0].type is BOOL else op
        if len(tiles) == 2:
            return elementwise(functools.partial(build.binary, chosen), *tiles)
        return elementwise(lambda node: build.make(chosen, node.type, (node,)), *tiles)

    return implementation


def builtin(name: str, evaluate: Callable[..., Any]) -> TileFunction:
    """A call of OpenCL's function `name`, or of the template of that name."""
    function = Function(name, evaluate)

    def implementation(*tiles: Tile) -> Tile:
        if tiles[0].type is INDEX:
            return implementation(*(cast(tile, I64) for tile in tiles))
        return elementwise(lambda *nodes: build.make(Op.CALL, nodes[0].type, nodes, function), *tiles)

    return implementation


def native(ufunc: np.ufunc, name: str | None = None) -> TileFunction:
    """A float function that OpenCL has, under NumPy's name unless another is given. Integer loops are the identity."""
    call = builtin(name or ufunc.__name__, ufunc)
    return define(ufunc, lambda *tiles: call(*tiles) if tiles[0].type.kind == "f" else tiles[0])
