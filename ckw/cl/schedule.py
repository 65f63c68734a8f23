"""Decides which expressions get a name and where, and writes out the text of each.

A value is declared just before its first use, in the innermost block that holds all its uses, if it is used more than
once, has a name from the author, or would make a line too long. The rest are written in place.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckw.cl.code import ATOM, Expr, Line
from ckw.cl.names import Names
from ckw.cl.origins import Origins
from ckw.cl.syntax import type_name

_LONG = 64

Item = dict[str, Any]


class _Text(NamedTuple):
    text: str
    level: int

    def __format__(self, loosest: str) -> str:
        return f"({self.text})" if loosest and self.level > int(loosest) else self.text


def _operands(line: Line) -> Iterator[Expr]:
    stack = [line]
    while stack:
        line = stack.pop()
        yield from line.operands.values()
        for block in line.blocks:
            stack += block


class Scheduler:
    def __init__(self, names: Names, named: dict[Expr, str], origins: Origins) -> None:
        self._names, self._origins = names, origins
        self._bound = {leaf: _Text(name, ATOM) for leaf, name in named.items()}

    def block(self, lines: list[Line]) -> list[Item]:
        """The items that the statement template renders."""
        shared, hoisted, last_use = self._survey(lines)
        assigned: dict[Expr, list[int]] = defaultdict(list)
        for number, line in enumerate(lines):
            for variable in line.assigns:
                assigned[variable].append(number)
        out: list[Item] = []
        before = len(self._bound)
        with self._names.scope():
            for number, line in enumerate(lines):
                for expr in hoisted.get(number, ()):
                    self._text(expr, shared, out)
                if line.kind == "snapshot" and line.defines is not None:
                    variable, last = line.operands["value"], last_use.get(line.defines, number)
                    changes = assigned[variable]
                    at = bisect.bisect(changes, number)
                    change = changes[at] if at < len(changes) else len(lines)
                    if change > last or (change == last and lines[last].kind == "assign"):
                        self._bound[line.defines] = self._bound[
                            variable
                        ]  # It still has the value whenever that is used.
                        continue
                    line.defines.stem = f"{self._bound[variable].text}_before"
                self._line(line, shared, line.defines in last_use, out)
        while len(self._bound) > before:
            self._bound.popitem()
        return out

    def _survey(self, lines: list[Line]) -> tuple[set[Expr], dict[int, list[Expr]], dict[Expr, int]]:
        """What this block names, which of those a nested block is first to use, and the last line to use each leaf."""
        first: dict[Expr, int] = {}
        shared: dict[Expr, None] = {}
        last_use: dict[Expr, int] = {}
        for number, line in enumerate(lines):
            stack = list(_operands(line))
            while stack:
                expr = stack.pop()
                if not expr.form:
                    last_use[expr] = number
                elif expr in self._bound:
                    pass
                elif expr.trivial and not expr.hint:
                    stack += expr.args
                elif expr not in first or (expr.traps and first[expr] != number and lines[first[expr]].blocks):
                    first[expr] = number
                    stack += expr.args
                elif first[expr] != number or not line.blocks:
                    shared[expr] = None
            if line.blocks:
                shared.update(self._repeated(list(line.operands.values())))
        hoisted = defaultdict(list)
        for expr in shared:
            if lines[first[expr]].blocks:
                hoisted[first[expr]].append(expr)
        return set(shared), hoisted, last_use

    def _repeated(self, stack: list[Expr]) -> Iterator[tuple[Expr, None]]:
        seen = set()
        while stack:
            expr = stack.pop()
            if expr in seen:
                yield expr, None
            elif expr not in self._bound:
                if not expr.trivial:
                    seen.add(expr)
                stack += expr.args

    def _line(self, line: Line, shared: set[Expr], used: bool, out: list[Item]) -> None:
        item: Item = {"kind": line.kind, **line.details}
        operands = dict(line.operands)
        if line.kind == "assign":
            item["operator"], value = "=", operands["value"]
            if value.update and value not in shared and value not in self._bound and not value.hint:
                place = self._bound.get(operands["place"])
                if place is not None and self._bound.get(value.args[0]) == place:
                    item["operator"] = value.update[0]
                    operands["value"] = Expr(value.type, value.lanes, value.update[1], value.args)
        item["operands"] = {role: self._text(expr, shared, out, whole=True) for role, expr in operands.items()}
        if line.origin is not None:
            value = item["operands"]["value"]
            item["operands"]["value"] = value._replace(text=self._origins.mark(value.text, line.origin))
        if line.kind == "for" and line.defines is not None:
            with self._names.scope():
                item |= self._declare(line.defines) | {"blocks": [self.block(block) for block in line.blocks]}
        elif line.kind == "effect" and not used:
            item["kind"] = "discard"
        elif line.defines is not None:
            item |= self._declare(line.defines)
        else:
            item["blocks"] = [self.block(block) for block in line.blocks]
        out.append(item)

    def _declare(self, expr: Expr) -> Item:
        name = self._names.take(expr.hint or expr.stem)
        self._bound[expr] = _Text(name, ATOM)
        return {"name": name, "type": type_name(expr.type, expr.lanes)}

    def _text(self, root: Expr, shared: set[Expr], out: list[Item], whole: bool = False) -> _Text:
        """Appends the declarations that `root` needs. A `whole` one has a line to itself, however long it is."""
        bound = self._bound
        texts: list[_Text] = []
        stack = [(root, False)]
        while stack:
            expr, ready = stack.pop()
            if expr in bound:
                texts.append(bound[expr])
            elif not ready and expr.args:
                stack.append((expr, True))
                stack += [(arg, False) for arg in expr.args[::-1]]
            else:
                start = len(texts) - len(expr.args)
                text = _Text(expr.form.format(*texts[start:]), expr.level)
                del texts[start:]
                long = len(text.text) > _LONG and not expr.trivial and not (whole and expr is root)
                if expr in shared or expr.hint or long:
                    out.append({"kind": "define", "operands": {"value": text}, **self._declare(expr)})
                    text = bound[expr]
                texts.append(text)
        return texts[0]
