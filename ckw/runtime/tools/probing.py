"""Writes a kernel again, with a probe after each value that its author names and before each access to memory."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from ckw.errors import author_frame
from ckw.ir import build, formulas
from ckw.ir.formulas import TileAccess
from ckw.ir.node import LOADED, Node, symbol
from ckw.ir.program import Program
from ckw.ir.statements import Access, Block, Buffer
from ckw.ir.types import F32, F64, INDEX
from ckw.runtime.tools.lines import PACKAGE, Follower, SourceLine, Tracer, is_users
from ckw.writer import probes
from ckw.writer.api import KernelWriter, Tensor, Tile
from ckw.writer.operands import as_tile
from ckw.writer.probes import Probe
from ckw.writer.recorder import Frame, StageDraft
from ckw.writer.region import Region
from ckw.writer.variable import Var

_WRITER = os.path.join(PACKAGE, "writer", "")
_ACCESSES = ("load", "store", "store_packed", "atomic")
# A probe keeps as many of its values as fit in this many elements, within these bounds.
_ELEMENTS, _LEAST_KEPT, _MOST_KEPT = 2**12, 3, 64


@dataclass(eq=False)
class Sight:
    """One place where tiles are logged: a value and, for an `access` to a tensor, its `where` and coordinates.

    The value has the author's `names`. `kept` is how many of its visits are: the first ones, and the last.
    """

    line: SourceLine | None
    names: list[str]
    access: tuple[str, str] | None  # The method, and the tensor's name.
    kept: int
    forms: list[tuple[np.dtype[Any], tuple[int, ...]]] = field(default_factory=list)
    logs: list[Buffer] = field(default_factory=list)


@dataclass(frozen=True, eq=False, kw_only=True)
class ValueProbe(Probe):
    """`stores` put the tiles into row `slot` of their logs."""

    sight: Sight
    slot: Node
    stores: Block


@dataclass(frozen=True)
class AccessSite:
    line: SourceLine | None
    method: str
    tensor: str


@dataclass(frozen=True, eq=False, kw_only=True)
class AccessProbe(Probe):
    """Row number `row` of a tile of `shape`, or all of a large one.

    `outside` has the lanes that are wanted and are not in the tensor.
    """

    site: AccessSite
    access: Access
    outside: Node
    coordinates: tuple[Node, ...]
    sizes: tuple[Node, ...]
    shape: tuple[int, ...]
    row: int


@dataclass(frozen=True)
class Probed:
    """`ids` has each stage's counts of work-items, as its author gave them. `constants` are Python's own values."""

    program: Program
    ids: Sequence[tuple[Node, ...]]
    visited: Sequence[SourceLine]
    constants: Sequence[tuple[SourceLine, str, Any]]


class _EndedError(Exception):
    """There is no need to compile what has been written."""


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, list):
        return 0 < len(value) <= 8 and all(map(_is_constant, value))
    return issubclass(type(value), int | float | np.number)


class _Prober(Follower):
    def __init__(self) -> None:
        super().__init__()
        self.probed: Probed | None = None
        self._w: KernelWriter | None = None
        self._constants: list[tuple[SourceLine, str, Any]] = []
        self._changes = collections.Counter[int]()  # Of each variable, by its id.
        self._loaded: dict[int, tuple[Tile, Sight]] = {}  # By id, until they get a name.
        self._site: AccessSite | None = None
        self._other: Any = None  # The frame that is writing another kernel, to be thrown away.

    def began(self, w: KernelWriter) -> bool:
        """Any writer after the first lasts until the function that made it returns."""
        self._w, maker = self._w or w, author_frame()
        if self._w is not w and self._other is None:
            self._other = maker
        return self._w is w

    def ended(self, program: Program, drafts: Sequence[StageDraft]) -> None:
        ids = [sum((x.counts.get(kind, ()) for kind in ("grid", "groups", "items")), ()) for x in drafts]
        bound = [tuple(map(draft.bindings.value, counts)) for draft, counts in zip(drafts, ids, strict=True)]
        self.probed = Probed(program, bound, list(self.visited), self._constants)
        raise _EndedError

    def follows(self, frame: FrameType) -> bool:
        return is_users(frame.f_code) and self._is_ours()

    def _is_ours(self) -> bool:
        if self._other is not None and all(
            frame is not self._other for frame, _ in traceback.walk_stack(sys._getframe())
        ):
            self._other = None
        return self._w is not None and self._other is None

    def state(self, value: Any) -> object:
        if issubclass(type(value), Tile):
            return id(value), self._changes[id(value)]
        return repr(value) if _is_constant(value) else None

    def assigned(self, line: SourceLine, name: str, value: Any) -> None:
        if not issubclass(type(value), Tile):
            self._constants.append((line, name, value))
        elif (loaded := self._loaded.pop(id(value), None)) and loaded[1].line == line:
            loaded[1].names.append(name)
        elif value.in_scope:
            self._log(line, [name], None, [value])

    def called(self, frame: FrameType) -> Tracer | None:
        name = frame.f_code.co_name
        if name not in ("set", "__setitem__", "if_", "elif_", *_ACCESSES) or not self._is_ours():
            return None
        owner, line = frame.f_locals.get("self"), self.frame and SourceLine.of(self.frame)
        by_author = frame.f_back is not None and not frame.f_back.f_code.co_filename.startswith(_WRITER)
        if issubclass(type(owner), Var):
            self._changes[id(owner)] += 1
        elif isinstance(owner, KernelWriter) and by_author and author_frame() is self.frame:
            self._log(line, ["condition"], None, [as_tile(frame.f_locals["condition"]).astype(bool)])
        elif isinstance(owner, Tensor) and name in _ACCESSES and self._site is None:
            self._site, frame.f_trace_lines = AccessSite(line, name, owner.name), False
            return functools.partial(self._returning, by_author, dict(frame.f_locals))
        return None

    def _returning(self, by_author: bool, given: dict[str, Any], frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and (site := self._site) is not None:
            self._site, at, where = None, given["at"], given.get("where")
            value = given.get("tile") if site.method.startswith("store") else result
            if by_author and value is not None:
                tiles = [
                    as_tile(each)
                    for each in (
                        value,
                        True if where is None else where,
                        *(at if isinstance(at, tuple | list) else (at,)),
                    )
                ]
                if site.method.startswith("store"):
                    tiles[0] = tiles[0].astype(given["self"].dtype)
                self._loaded[id(tiles[0])] = tiles[0], self._log(site.line, [], (site.method, site.tensor), tiles)

    def _log(self, line: SourceLine | None, names: list[str], access: Any, tiles: Sequence[Tile]) -> Sight:
        assert self._w is not None
        sight = Sight(line, names, access, min(max(_ELEMENTS // tiles[0].size, _LEAST_KEPT), _MOST_KEPT))
        w, recorder, slot = self._w, self._w._recorder, symbol(INDEX, "slot", within=(0, sight.kept - 1), flags=LOADED)
        recorder.frames.append(frame := Frame("probe"))
        for tile in tiles:
            type = tile.type.with_part(F32) if tile.type.part is F64 and not w.target.float64 else tile.type
            sight.forms.append((type.dtype, tile.shape))
            if type.kind == "c":  # The host could not read complex scratch, whose parts lie apart.
                tile = tile.astype(type.dtype).reshape(tile.shape or 1).view(type.part.dtype)
            log = w.scratch(type.part.dtype, (sight.kept, *tile.shape), "log")
            log.store(tile, (Tile([slot], ()), *[0] * tile.ndim))
            sight.logs.append(recorder.scratch.pop())
        recorder.frames.pop()
        recorder.frames[-1].statements.append(ValueProbe(sight=sight, slot=slot, stores=tuple(frame.statements)))
        return sight

    def accessed(self, tensor: Tensor, area: Region, wanted: Sequence[Node]) -> None:
        assert self._w is not None
        for number, (row, lanes) in enumerate(zip(area.rows, wanted, strict=True)) if self._site else ():
            assert self._site is not None
            offset, mask = tensor.layout.address(row.coordinates), build.all_of([row.mask, lanes])
            access = Access(tensor.buffer, offset, 1 if area.is_large else area.width, mask)
            probe = AccessProbe(
                site=self._site,
                access=TileAccess(**vars(access), extent=formulas.extent(area.shape)) if area.is_large else access,
                outside=build.all_of([build.invert(row.mask), lanes]),
                coordinates=tuple(row.coordinates),
                sizes=tensor.layout.sizes,
                shape=area.shape,
                row=number,
            )
            self._w._recorder.frames[-1].statements.append(probe)


def probe(write: Callable[[], object]) -> Probed:
    """`write` traces one kernel."""
    prober = _Prober()
    token = probes.listener.set(prober)
    try:
        with contextlib.suppress(_EndedError), prober.following():
            write()
    finally:
        probes.listener.reset(token)
    assert prober.probed is not None
    return prober.probed
