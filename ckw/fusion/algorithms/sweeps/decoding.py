"""Attention for a few rows, whose time goes into reading the keys and values once. Vectors run along their lines."""

from __future__ import annotations

import math

from ckw.fusion.algorithms.sweeps.folds import Softmax
from ckw.fusion.algorithms.sweeps.results import Results
from ckw.fusion.algorithms.sweeps.sweep import Sweep, multiply_add
from ckw.ir.sizes import example, plain, prefer, proven
from ckw.writer import api as ckw

_MOST_ROWS = 4
# The fewest elements of the keys that are worth a part on a CPU, and the fewest keys that are on a GPU.
_CORE_ELEMENTS = 2**15
_ITEM_KEYS = 16
# A GPU hides the wait for memory with about this many items on each compute unit.
_RESIDENT_ITEMS = 1024


def suits(rows: int) -> bool:
    """A length that changes and is more than one is that of a prompt, and the next may be long."""
    spare = _MOST_ROWS - plain(rows)
    return prefer(spare) if example(rows) == 1 else proven(spare)


def write(w: ckw.KernelWriter, sweep: Sweep) -> None:
    (pair,), fold, values, on_cpu = sweep.pairs, sweep.fold, sweep.values, w.target.path == "cpu"
    assert values is not None
    assert isinstance(fold, Softmax)
    lanes = w.target.vector_width(pair.dtype)
    # An item keeps so many features in registers. Further ones go to other items.
    width = min(ckw.round_up(example(sweep.features), lanes), (8 if on_cpu else 4) * lanes)
    counts, keys = (*sweep.stack, sweep.rows, ckw.cdiv(sweep.features, width)), example(sweep.keys)
    items = example(math.prod(counts))
    if on_cpu:  # A cache that grows is shaped for its future.
        expected = keys if type(sweep.keys) is int else 8 * keys
        wanted = min(4 * w.target.compute_units / items, expected * example(pair.depth) / _CORE_ELEMENTS)
    else:
        wanted = min(_RESIDENT_ITEMS * w.target.compute_units / items, keys / _ITEM_KEYS)
    results = Results(w, sweep, wanted, lanes)
    with w.stage("decode"):
        part, *stack, row, strip = (w.groups if on_cpu else w.grid)(results.parts, *counts)
        if on_cpu:
            w.items(1)
        start, stop = results.keys(part)
        peak, totals = w.var(ckw.full(1, fold.neutral, fold.dtype)), w.var(ckw.zeros(lanes, fold.dtype))
        sums = w.var(ckw.zeros((1, width), results.dtype))
        with w.loop(start, stop, lanes) as key:
            acc = w.var(ckw.zeros((lanes, lanes), pair.dtype))
            with w.loop(0, pair.depth, lanes) as k:
                query = sweep.read(pair.left, stack, row, k, (1, lanes)).astype(pair.dtype)
                lines = sweep.read(pair.right, stack, key, k, (lanes, lanes)).astype(pair.dtype)
                acc.set(multiply_add(acc, query, lines))
            products = acc.T.sum(axis=0)
            scores = sweep.scores(sweep.point([products[:, None]], stack, row, key))[:, 0]
            scores = ckw.where(key + ckw.arange(lanes) < stop, scores, fold.neutral)
            highest = ckw.maximum(peak, scores.max())
            fade, weights = fold.weight(peak, highest), fold.weight(scores, highest)
            peak.set(highest)
            totals.set(totals * fade + weights)
            block = ckw.zeros_like(sums)
            for at, weight in enumerate(weights.astype(sums.dtype)):
                line = sweep.read(values, stack, key + at, strip * width, (1, width))
                block = multiply_add(block, weight, line.astype(sums.dtype))
            sums.set(multiply_add(block, sums, fade.astype(sums.dtype)))
        state = peak.copy(), totals.sum(keepdims=True)
        with w.if_(strip == 0):
            results.keep_state(stack, part, row, state)
        results.keep_sums(stack, part, row, strip * width, sums, state)
    results.merge()
