"""Variables: the only values that change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.errors import TraceError
from ckw.ir import build, formulas
from ckw.ir.node import LOADED, Node, symbol
from ckw.ir.statements import Assign, Read, Variable
from ckw.ir.types import F64, INDEX, Type
from ckw.writer import complexes
from ckw.writer.arithmetic import accumulate
from ckw.writer.large.tile import LargeTile
from ckw.writer.operands import as_tile, rows_as
from ckw.writer.recorder import Recorder
from ckw.writer.tile import UFUNCS, Tile, TileLike, check_shape

_KINDS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_STARTS = {1: "an int, as in w.var(0)", 2: "a float, as in w.var(0.0)", 3: "a complex, as in w.var(0j)"}


def _update(ufunc: np.ufunc) -> Callable[[Var, TileLike], Var]:
    def method(self: Var, other: TileLike) -> Var:
        result = (accumulate if ufunc is np.add else UFUNCS[ufunc])(self, other)
        self.check_kind(result)
        self.set(result)
        return self

    return method


class Var(Tile):
    """Made by `w.var`. It reads like a tile, each read being a snapshot; its shape and dtype never change."""

    __slots__ = ("recorder", "storage")
    wide: Var | None

    def __init__(self, recorder: Recorder, start: Tile, type: Type, guessed: bool = False) -> None:
        self.recorder = recorder
        wide = self.__class__(recorder, start, type.with_part(F64)) if guessed else None
        self._declare(start, type)
        self.wide = wide

    def _declare(self, start: Tile, type: Type) -> None:
        values = rows_as(start, type, start.shape)
        Tile.__init__(self, values, start.shape)
        self.storage = [Variable(type, self.width) for _ in values]
        self.recorder.emit(*(Assign(*pair, declares=True) for pair in zip(self.storage, values, strict=True)))

    def suggest_name(self, name: str) -> None:
        self.named = True
        for number, variable in enumerate(self.storage):
            variable.hint = f"{name}{number}" if len(self.storage) > 1 else name
        if self.wide is not None:
            self.wide.suggest_name(name)

    def _variable(self, number: int) -> Variable:
        if self._scope is not None:
            self._scope.check()
        return self.storage[number]

    def row(self, number: int) -> Node:
        snapshot = symbol(self.type, "value", self.width, flags=LOADED)
        self.recorder.frames[-1].statements.append(Read(snapshot, self._variable(number)))
        return snapshot

    @property
    def rows(self) -> tuple[Node, ...]:
        return tuple(map(self.row, range(len(self.storage))))

    def check_kind(self, value: Tile) -> None:
        if _KINDS[value.type.kind] > _KINDS[self.type.kind]:
            remedy = _STARTS[_KINDS[value.type.kind]]
            raise TraceError(f"this would put {value.dtype} into a variable of {self.dtype}; start it as {remedy}")

    def _accept(self, value: TileLike) -> Tile:
        """Assignment converts to a dtype that the author chose. One that nobody chose must not lose data."""
        tile = as_tile(value)
        if self.type is INDEX:
            self.check_kind(tile)
        if self.wide is not None and tile.type.part is F64 and not tile.weak:
            wide, zero = self.wide.type, self.dtype.type(0).item()
            raise TraceError(
                f"this would round {tile.type} into a {self.type} variable; "
                f"give its dtype, as in w.var({zero}, np.{wide}) or ckw.zeros(shape, x.dtype)"
            )
        return tile

    def set(self, value: TileLike) -> None:
        """Like `v[...] = value` in NumPy."""
        tile = self._accept(value)
        self._assign(tile)
        if self.wide is not None:
            self.wide.set(tile)

    def __setitem__(self, key: Any, value: TileLike) -> None:
        positions, tile = self.locate(key), self._accept(value)
        self._assign_part(positions, tile)
        if self.wide is not None:
            self.wide[key] = tile

    @property
    def real(self) -> Tile:
        return self._part(0)

    @real.setter
    def real(self, value: TileLike) -> None:
        self.set(complexes.complex(value, self.imag) if self.type.kind == "c" else value)

    @property
    def imag(self) -> Tile:
        return self._part(1)

    @imag.setter
    def imag(self, value: TileLike) -> None:
        if self.type.kind != "c":
            raise TraceError(f"a variable of {self.dtype} has no imaginary part to set; start it as {_STARTS[3]}")
        self.set(complexes.complex(self.real, value))

    def _assign(self, tile: Tile) -> None:
        if isinstance(tile, LargeTile) and self.width == 1:
            formulas.sizing().copied.add(self.size)
        rows = rows_as(tile, self.type, self.shape)
        self.recorder.emit_writes(self.shape, [(at, Assign(self._variable(at), row)) for at, row in enumerate(rows)])

    def _assign_part(self, positions: NDArray[np.intp], tile: Tile) -> None:
        shape = check_shape(positions.shape)
        lanes = [(row, lane) for row in rows_as(tile, self.type, shape) for lane in range(shape[-1] if shape else 1)]
        changes: dict[int, dict[int, tuple[Node, int]]] = {}
        for position, source in zip(positions.ravel().tolist(), lanes, strict=True):
            changes.setdefault(position // self.width, {})[position % self.width] = source
        for number, new in changes.items():
            if len(new) < self.width:
                old = self.row(number)
                new = {lane: (old, lane) for lane in range(self.width)} | new
            row = build.gather([new[lane] for lane in range(self.width)])
            self.recorder.emit_writes(self.shape, [(number, Assign(self._variable(number), row))])

    __iadd__, __isub__, __imul__ = _update(np.add), _update(np.subtract), _update(np.multiply)
    __itruediv__, __ifloordiv__, __imod__ = _update(np.divide), _update(np.floor_divide), _update(np.remainder)
    __iand__, __ior__, __ixor__ = _update(np.bitwise_and), _update(np.bitwise_or), _update(np.bitwise_xor)
    __ilshift__, __irshift__ = _update(np.left_shift), _update(np.right_shift)
    __ipow__, __imatmul__ = _update(np.power), _update(np.matmul)
