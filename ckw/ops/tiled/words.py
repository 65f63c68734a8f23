"""Operands as 32-bit words that each hold several steps of the depth, which one instruction multiplies at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckw.ops.tiled.extents import always
from ckw.ops.tiled.product import Factors, Index, Shape
from ckw.writer import api as ckw
from ckw.writer.packed import interleaved

WORD = np.dtype(np.int32)


def as_words(source: Factors, element: np.dtype[Any]) -> Factors:
    """Matrices in which each word holds the elements of neighbouring rows, converted to `element`."""
    each = WORD.itemsize // element.itemsize

    def read(batch: Index, row: Index, column: Index, shape: Shape, flipped: bool) -> ckw.Tile:
        rows = source.read(batch, each * row, column, (each * shape[0], shape[1]), flipped).astype(element)
        return rows.view(WORD) if flipped else interleaved(rows)

    return replace(source, read=read, rows=ckw.cdiv(source.rows, each), dtype=WORD)


@dataclass(frozen=True)
class Survey:
    """A reduction down each column, of an int32 `term` of each word. `kind` is "sum" or "min"."""

    kind: str
    term: Callable[[ckw.Tile], ckw.Tile]


def surveyed(
    w: ckw.KernelWriter, words: Factors, survey: Survey, name: str, keep: bool, flip: int = 0
) -> tuple[Factors, ckw.Tensor]:
    """A stage that surveys each column. With `keep`, it also saves `words ^ flip`, each column's side by side."""
    lanes = w.target.vector_width(WORD)
    combine, start = (np.add, 0) if survey.kind == "sum" else (np.minimum, np.iinfo(WORD).max)
    found = w.scratch(WORD, (words.count, words.columns), name=f"{name}_{survey.kind}s")
    kept = w.scratch(WORD, (words.count, words.columns, words.rows), name=f"{name}_words") if keep else None
    down = words.column_major or always(words.columns, 1)
    shape = (lanes, 1) if down else (min(lanes, 8) if keep else 1, lanes * (1 if keep else 4))
    with w.stage(f"{survey.kind}_{name}"):
        batch, j = w.grid(words.count, ckw.cdiv(words.columns, shape[1]))
        total = w.var(ckw.full(shape[::-1] if down else shape[1], start, WORD))
        with w.loop(0, words.rows, shape[0]) as k:
            tile = words.read(batch, k, j * shape[1], shape, down)
            if kept:
                kept.store((tile if down else tile.T) ^ flip, (batch, j * shape[1], k))
            terms = survey.term(tile)
            total.set(combine(total, terms if down else terms.reduce(survey.kind, 0, WORD, False)))
        found.store(total.reduce(survey.kind, 1, WORD, False) if down else total, (batch, j * shape[1]))
    return Factors.of(kept).T if kept else words, found
