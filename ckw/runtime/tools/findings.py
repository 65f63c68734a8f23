"""What `debug` returns, and how it prints."""

from __future__ import annotations

import html
import linecache
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.runtime.tools.lines import SourceLine

_CODE_WIDTH = 72  # After longer lines, values start on the next.
_FIRST_VISITS, _FIRST_RUNS = 3, 3
_MOST_ELEMENTS, _MOST_ROWS = 16, 4  # Of a tile that prints whole.
_MOST_LABELS = 12  # On one line of the source.


@dataclass(frozen=True)
class WorkItem:
    """Its coordinates among work-items of this shape."""

    at: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Value:
    """One value, as the work-item had it on one visit to a line. `stage` is None for what Python computed.

    `access` has the method and the tensor if it was loaded or stored, at the coordinates `at`. For an array of
    a fused function, the method is "array". Where only some lanes were on or wanted,
    `on` says which. `skipped` counts the visits just before this one that were not kept.
    """

    line: SourceLine | None
    stage: str | None
    names: tuple[str, ...]
    value: Any
    access: tuple[str, str] | None = None
    at: tuple[Any, ...] = ()
    on: NDArray[np.bool_] | None = None
    skipped: int = 0

    def __str__(self) -> str:
        lanes, place, names = "", "", self.names
        try:
            on = None if self.on is None else np.broadcast_to(self.on, np.shape(self.value))
        except ValueError:
            on, lanes = None, f"  (on: {_text(np.asarray(self.on, int))})"
        if self.access is not None:
            method, tensor = self.access
            at = ", ".join(each if isinstance(each, str) else _text(each) for each in self.at)
            place, names = f"{tensor}[{at}] " if at else f"{tensor} ", () if method == "array" else names
            place += (
                "<- packed "
                if method == "store_packed"
                else "<- "
                if method.startswith("store")
                else "was "
                if method == "atomic"
                else "= "
            )
        text = "".join(f"{name} = " for name in names) + place
        return text + _text(self.value, on).replace("\n", "\n" + " " * len(text.rpartition("\n")[2])) + lanes


@dataclass(frozen=True)
class BadAccess:
    """`count` elements in all. `item` is the first work-item to meet one, and `at` is that element's coordinates."""

    line: SourceLine | None
    stage: str
    method: str
    tensor: str
    shape: tuple[int, ...]
    count: int
    item: tuple[int, ...]
    at: tuple[int, ...] | None

    def describe(self, what: str) -> str:
        first = f"{self.tensor}{list(self.at)} " if self.at is not None else ""
        stage = f" of stage {self.stage}" if self.stage else ""
        text = f"{self.method} of {_elements(self.count)} {what}; the first is {first}in work-item {self.item}{stage}"
        if self.line is None:
            return text
        return f"{text}\n  {os.path.basename(self.line.file)}:{self.line.number}: {_code(self.line).strip()}".rstrip()


@dataclass(frozen=True, eq=False)
class Unwritten:
    """`mask` has the tensor's shape, and marks the elements that no store reached."""

    tensor: str
    mask: NDArray[np.bool_]

    @property
    def count(self) -> int:
        return int(self.mask.sum())

    def __str__(self) -> str:
        places = _places(self.tensor, np.argwhere(self.mask))
        return f"{self.count} of {_elements(self.mask.size)} of '{self.tensor}' never written: {places}"


@dataclass(frozen=True, repr=False, eq=False)
class Debug:
    """It prints as the source with the values beside it, and then the faults of the whole launch.

    `items` has the chosen work-item of each stage, `seen` its values in order, and `wrote` the indices of what it left
    in each argument. `outside` has the accesses that fell outside a tensor, `undefined` the reads of scratch, local or
    private elements that nothing had written, and `unwritten` the outputs with elements that no store reached.
    `races` has the accesses to local memory that no barrier parts from another work-item's, where one is a store.
    `unchecked` names the tensors whose writes could not be followed, each with the reason. `errors` has what a call
    of a fused function would raise, as for an index that is out of range.
    """

    kernel: str
    items: Mapping[str, WorkItem]
    seen: tuple[Value, ...]
    traced: tuple[SourceLine, ...]  # Those that Python ran.
    probed: frozenset[SourceLine]  # Those that have a value if the work-item reaches them.
    outside: tuple[BadAccess, ...]
    undefined: tuple[BadAccess, ...]
    races: tuple[BadAccess, ...]
    unwritten: tuple[Unwritten, ...]
    wrote: Mapping[str, NDArray[np.intp]]
    unchecked: Mapping[str, str]
    errors: tuple[str, ...] = ()

    def values(self, name: str) -> list[Any]:
        """What a variable held, in order, as NumPy values. Of a long loop, the first iterations and the last."""
        return [each.value for each in self.seen if name in each.names]

    def __repr__(self) -> str:
        items = (f"work-item {x.at} of {x.shape}{name and f' in stage {name}'}" for name, x in self.items.items())
        parts = [f"{self.kernel}: {'; '.join(items) or 'nothing runs'}", *self._listings(), "\n".join(self._faults())]
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def _listings(self) -> Iterator[str]:
        by_line: dict[SourceLine | None, list[Value]] = {}
        for each in self.seen:
            by_line.setdefault(each.line, []).append(each)
        unlisted = {*self.probed, *(x.line for x in self.seen if x.line and x.access)}
        functions: dict[tuple[str, str, int], list[int]] = {}
        for line in self.traced:
            functions.setdefault((line.file, line.function, line.start), []).append(line.number)
        for (file, name, _), numbers in functions.items():
            lines = [SourceLine(file, number) for number in range(min(numbers), max(numbers) + 1)]
            if not unlisted.isdisjoint(lines):  # A function inside another has been listed with it.
                unlisted.difference_update(lines)
                notes = [_notes(by_line[x]) if x in by_line else ["(not reached)"] * (x in self.probed) for x in lines]
                yield "\n".join([f"{name}, in {os.path.basename(file)}", *_beside(lines, notes)])
        for stage in self.items:
            if accesses := _notes([each for each in by_line.get(None, ()) if each.stage == stage]):
                yield "\n".join([f"generated stage {stage}", *(f"  {each}" for each in accesses)])

    def _faults(self) -> Iterator[str]:
        yield from (f"this work-item wrote {_places(name, indices)}" for name, indices in self.wrote.items())
        yield from (x.describe(f"outside '{x.tensor}', which has shape {x.shape}") for x in self.outside)
        yield from (x.describe(f"of '{x.tensor}' that nothing had written") for x in self.undefined)
        for each in self.races:
            verb = {"load": "stores", "store": "loads"}.get(each.method, "loads or stores")
            yield each.describe(f"of '{each.tensor}' that another work-item {verb}, with no barrier between")
        yield from map(str, self.unwritten)
        yield from (f"writes to '{name}' were not followed, as {why}" for name, why in self.unchecked.items())
        yield from (f"a call would raise: {each}" for each in self.errors)
        if not (self.outside or self.undefined or self.races or self.unwritten or self.errors):
            yield "no faults: no access fell outside, read what was unwritten, or left output unwritten"


def _code(line: SourceLine) -> str:
    return linecache.getline(line.file, line.number).rstrip()


def _elements(count: int) -> str:
    return f"{count} element{'s' * (count != 1)}"


def _beside(lines: Sequence[SourceLine], notes: Sequence[list[str]]) -> Iterator[str]:
    codes = textwrap.dedent("\n".join(map(_code, lines)) + "\n").split("\n")
    width = max((len(code) for code, x in zip(codes, notes, strict=False) if x and len(code) <= _CODE_WIDTH), default=0)
    for line, code, beside in zip(lines, codes, notes, strict=False):
        margins = [f"{line.number:5}  {code:{width}}", *[" " * (7 + width)] * len(beside)]
        if len(code) > width or not beside:
            yield margins.pop(0).rstrip()
        yield from (f"{margin}  | {note}" for margin, note in zip(margins, beside, strict=False))


def _notes(values: Sequence[Value]) -> list[str]:
    """For each thing on a line, its first visits and its last."""
    labelled: dict[object, list[Value]] = {}
    for each in values:
        labelled.setdefault((each.names, each.access), []).append(each)
    texts, plain = list[str](), list[str]()
    for visits in list(labelled.values())[:_MOST_LABELS]:
        most = 1 if np.ndim(visits[0].value) == 2 else _FIRST_VISITS
        first = visits[:-1] if len(visits) <= most + 2 else visits[:most]
        hidden = len(visits) + sum(each.skipped for each in visits) - len(first) - 1
        shown = [*map(str, first), *[f"... {hidden} more"] * (hidden > 0), str(visits[-1])]
        if all(np.ndim(each.value) == 0 and not each.access and each.on is None for each in visits):
            plain.append(", ".join([shown[0], *(each.rpartition(" = ")[2] for each in shown[1:])]))
        else:
            texts += shown
    texts += ["; ".join(plain)] if plain else []
    texts += [f"... {len(labelled) - _MOST_LABELS} more values"] * (len(labelled) > _MOST_LABELS)
    return [row for text in texts for row in text.split("\n")]


def _number(value: Any) -> str:
    number = np.asarray(value).item()
    if not isinstance(number, float | complex):
        return str(number)
    text = f"{number:.6g}"
    return f"{text}.0" if text.lstrip("-").isdecimal() else text


def _text(value: Any, on: NDArray[np.bool_] | None = None) -> str:
    """A lane that is off shows as a dash."""
    if isinstance(value, tuple | list):
        return repr(value)
    if np.ndim(value) == 0:
        return _number(value) if on is None or on else "-"
    count, is_flat = len(value), np.size(value) == len(value)
    most = _MOST_ELEMENTS if is_flat else _MOST_ROWS
    places = range(count) if count <= most else [*range(most // 2), None, *range(count - most // 4, count)]
    parts = ["..." if at is None else _text(value[at], None if on is None else on[at]) for at in places]
    return "[" + (" " if is_flat else "\n ").join(parts) + "]"


def _places(name: str, indices: NDArray[np.intp]) -> str:
    """As one slice if they fill a box, and else as runs along the last axis."""

    def box(low: NDArray[np.intp], high: NDArray[np.intp]) -> str:
        at = ", ".join(str(a) if a == b else f"{a}:{b + 1}" for a, b in zip(low, high, strict=True))
        return f"{name}[{at}]" if at else name

    low, high = indices.min(axis=0), indices.max(axis=0)
    if np.prod(high - low + 1) == len(indices):
        return box(low, high)
    steps = np.diff(indices, axis=0)
    ends = [*np.flatnonzero(steps[:, :-1].any(axis=1) | (steps[:, -1] != 1)), len(indices) - 1]
    runs = zip([0, *(end + 1 for end in ends[: _FIRST_RUNS - 1])], ends, strict=False)
    more = f" and {len(ends) - _FIRST_RUNS} more runs" * (len(ends) > _FIRST_RUNS)
    return ", ".join(box(indices[start], indices[end]) for start, end in runs) + more
