"""Proves that polynomial constraints have no solution in integers, by eliminating one unknown after another.

Each product of unknowns counts as one more unknown, so the answer may be "not proven" where there is no solution.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from ckw.ir import poly, sizes
from ckw.ir.sizes import Symbol

Row = poly.Terms[Symbol]
_Unknown = tuple[Symbol, ...]

_MAX_ROWS = 300


def _scaled_sum(a: Row, a_times: int, b: Row, b_times: int) -> Row:
    return poly.combine(poly.scale(a, a_times), b, b_times)


def _common_factor(row: Row) -> int:
    return math.gcd(*(factor for unknown, factor in row.items() if unknown))


def _tightest(rows: Iterable[Row]) -> list[Row] | None:
    """Each rounded as integers allow, and only the strongest of those that are parallel. None if one is false."""
    best: dict[frozenset[tuple[_Unknown, int]], int] = {}
    for row in rows:
        if common := _common_factor(row):
            key = frozenset((unknown, factor // common) for unknown, factor in row.items() if unknown)
            constant = row.get((), 0) // common
            best[key] = min(best.get(key, constant), constant)
        elif row.get((), 0) < 0:
            return None
    return [poly.shift(dict(sorted(key, key=str)), constant) for key, constant in best.items()]


def _with_products(equal: Sequence[Row], at_least: Sequence[Row]) -> list[Row]:
    """Multiplies bounds by a length, which is what shows that `i * n + j` differs for each `i` if `0 <= j < n`."""
    found: list[Row] = []
    products = dict.fromkeys(unknown for row in equal for unknown in row if len(unknown) == 2)
    pairs = [pair for a, b in products for pair in ((a, b), (b, a))]
    for length in dict.fromkeys(a for a, _ in pairs if a.lo >= 0):
        partners = {(b,) for a, b in pairs if a == length}
        found += [poly.multiply(row, {(length,): 1}) for row in at_least if row.keys() - {()} <= partners]
    return [*at_least, *found]


def _substituted(equal: list[Row], at_least: list[Row], is_free: Callable[[_Unknown], bool]) -> list[Row] | None:
    """The inequalities, with each equation solved for a free unknown. None if one has no solution."""
    while equal:
        row = equal.pop()
        if row.get((), 0) % common if (common := _common_factor(row)) else row:
            return None
        if not (free := [unknown for unknown in row if is_free(unknown)]):
            at_least = [*at_least, row, poly.scale(row, -1)]
            continue
        unknown = min(free, key=lambda each: abs(row[each]))
        times, sign = abs(row[unknown]), 1 if row[unknown] > 0 else -1
        equal, at_least = (
            [_scaled_sum(each, times, row, -sign * each[unknown]) if unknown in each else each for each in rows]
            for rows in (equal, at_least)
        )
    return at_least


def _projected(rows: list[Row] | None, is_free: Callable[[_Unknown], bool]) -> list[Row] | None:
    """Inequalities with no free unknown, which any solution meets. None if there is no solution."""
    while rows is not None and (rows := _tightest(rows)) is not None:
        signs: dict[_Unknown, tuple[list[Row], list[Row]]] = {}
        for row in rows:
            for unknown in filter(is_free, row):
                signs.setdefault(unknown, ([], []))[row[unknown] < 0].append(row)
        if not signs:
            return rows
        unknown = min(signs, key=lambda each: len(signs[each][0]) * len(signs[each][1]))
        lower, upper = signs[unknown]
        rows = [row for row in rows if unknown not in row]
        if len(rows) + len(lower) * len(upper) <= _MAX_ROWS:
            rows += [_scaled_sum(a, -b[unknown], b, a[unknown]) for a in lower for b in upper]
    return None


def impossible(equal: Sequence[Row], at_least: Sequence[Row]) -> bool:
    """True only if no integers make the first rows 0 and the others at least 0. It may guard the call's sizes."""
    given = sizes.current().examples

    def is_free(unknown: _Unknown) -> bool:
        return any(each not in given for each in unknown)

    left = _projected(_substituted([*equal], _with_products(equal, at_least), is_free), is_free)
    if left is None or _projected(left, bool) is None:
        return True
    return any(sizes.prefer(-1 - sizes.from_terms(row)) for row in left)  # type: ignore[arg-type]
