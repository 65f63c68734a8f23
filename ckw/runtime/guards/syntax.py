"""Finds the syntax tree that a function was compiled from."""

from __future__ import annotations
import __future__

import ast
import contextlib
import functools
import linecache
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

Function = ast.FunctionDef | ast.Lambda

_FUTURE = __future__.annotations.compiler_flag


@dataclass(frozen=True)
class Syntax:
    """`owner` is the class that the function is written in, which changes names that start with two underscores."""

    tree: Function
    owner: str | None
    flags: int


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from with_nested(constant) if isinstance(constant, CodeType) else ()


def find(code: CodeType) -> Syntax | None:
    """None if there is no source, or if compiling it gives other code, as when the file has been edited since."""
    flags = code.co_flags & _FUTURE
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        module = _parse(_text(code.co_filename))
        for statement in module.body:
            if _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
                found = [Syntax(*each, flags) for each in _functions(statement, None) if _could_be(each[0], code)]
                if found and _compiles_to(module, statement, code, flags):
                    return found[-1]  # Of nested lambdas, the innermost.
    return None


def _text(file: str) -> str:
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)]
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    return ast.parse(text)


def _first_line(node: ast.stmt | ast.Lambda) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _functions(node: ast.AST, owner: str | None) -> Iterator[tuple[Function, str | None]]:
    if isinstance(node, Function):
        yield node, owner
    for child in ast.iter_child_nodes(node):
        yield from _functions(child, node.name if isinstance(node, ast.ClassDef) else owner)


def _could_be(tree: Function, code: CodeType) -> bool:
    if (getattr(tree, "name", "<lambda>"), _first_line(tree)) != (code.co_name, code.co_firstlineno):
        return False
    if isinstance(tree, ast.FunctionDef):
        return True
    start, end = (tree.body.lineno, tree.body.col_offset), (tree.body.end_lineno, tree.body.end_col_offset)
    spans = [((line, left), (last, right)) for line, last, left, right in code.co_positions() if right]
    return any(start <= first and final <= end for first, final in spans)


def _compiles_to(module: ast.Module, statement: ast.stmt, code: CodeType, flags: int) -> bool:
    if any("@pytest_ar" in each.co_names for each in with_nested(code)):  # pytest compiled it with other asserts.
        return True
    # Imports change how methods are called. A notebook compiles each statement without them.
    imports = [each for each in module.body if not isinstance(each, ast.FunctionDef | ast.ClassDef)]
    for body in (module.body if statement in imports else [*imports, statement], [statement]):
        if code in with_nested(compile(ast.Module(body, []), code.co_filename, "exec", flags, dont_inherit=True)):
            return True
    return False
