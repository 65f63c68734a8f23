"""Catches a Python `return`, `break` or `continue` that is meant for the device, by reading the author's source."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import re
import textwrap
from types import CodeType

from ckw.errors import Location, TraceError


def check_for_python_jumps(location: Location, kind: str) -> None:
    """Such a jump would cut the tracing short for every work-item, and the block could not tell from a normal end."""
    if (word := _python_jump(location.code, location.line)) is not None:
        raise TraceError(
            f"Python's `{word}` in this w.{kind} block would run while tracing, not on the device; write w.{word}_()"
        )


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


@functools.lru_cache(maxsize=1024)
def _python_jump(code: CodeType, line: int) -> str | None:
    first, *rest = linecache.getlines(code.co_filename)[line - 1 :] or [""]
    body = itertools.takewhile(lambda each: not each.strip() or _indent(each) > _indent(first), rest)
    text = textwrap.dedent("".join((first, *body)))
    try:
        statements = ast.parse(text).body if re.search(r"\b(return|break|continue)\b", text) else []
    except SyntaxError:  # The line is not the start of a statement.
        return None
    for each in (each for statement in statements if isinstance(statement, ast.With) for each in statement.body):
        if isinstance(each, ast.Break | ast.Continue) or (isinstance(each, ast.Return) and each.value is None):
            return type(each).__name__.lower()
    return None
