"""Reduces stretches of an axis whose ends come from data, as `ufunc.reduceat` does."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.algorithms.lines import are_rows, as_lines, expected
from ckw.ir.powers import power_of_two_above
from ckw.writer import api as tiles

# The most steps of a sum in one run, which keeps a long float sum accurate.
_RUN = 1024
_TEAM = 32


def _reduced(w: Any, kind: str, start: Any, stop: Any, step: int, neutral: Any, load: Any) -> Any:
    total = w.var(neutral)
    with w.loop(start, stop, step * _RUN) as first:
        run = w.var(neutral)
        with w.loop(first, tiles.minimum(first + step * _RUN, stop), step) as at:
            run.set(graph.COMBINE[kind](run, load(at)))
        total.set(graph.COMBINE[kind](total, run))
    return total[...]


def segments(w: Any, x: Any, starts: Any, stops: Any, out: Any, axis: int, kind: str) -> None:
    lines, out, on_gpu = as_lines(x, axis), as_lines(out, axis), w.target.path == "gpu"
    fill, usual = graph.identity(kind, x.dtype).arg, expected(lines.dim(1)) // expected(out.dim(1))
    natural = 1 if on_gpu else w.target.vector_width(x.dtype)
    in_teams = on_gpu and are_rows(lines) and usual >= _TEAM // 2 and w.target.max_items >= _TEAM

    def ends(segment: Any) -> tuple[Any, Any]:
        """They are inside, even if a check has failed."""
        return tiles.clip(starts.load(segment), 0, lines.dim(1)), tiles.clip(stops.load(segment), 0, lines.dim(1))

    with w.stage("reduce"):
        if not are_rows(lines):
            width = min(natural, power_of_two_above(expected(lines.dim(2))))
            line, segment, column = w.grid(lines.dim(0), out.dim(1), tiles.cdiv(lines.dim(2), width))
            neutral, column = tiles.full(width, fill), column * width
            total = _reduced(w, kind, *ends(segment), 1, neutral, lambda at: lines.load((line, at, column), width))
            out.store(total, (line, segment, column))
            return
        line, segment = (w.groups if in_teams else w.grid)(lines.dim(0), out.dim(1))
        item, width = w.items(_TEAM) if in_teams else 0, natural * (2 if usual >= 16 * natural and not on_gpu else 1)
        start, stop = ends(segment)

        def load(at: Any) -> Any:
            wanted = at + item + tiles.arange(width) < stop
            return lines.load((line, at + item, 0), width, axes=1, where=wanted, fill=fill)

        total = _reduced(w, kind, start, stop, _TEAM if in_teams else width, tiles.full(width, fill), load)
        total = total.reduce(kind, None, np.dtype(x.dtype), False)
        out.store(w.group_reduce(kind, total) if in_teams else total, (line, segment, 0), where=item == 0)
