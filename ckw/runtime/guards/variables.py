"""What statements do with a function's local variables, as far as their syntax shows."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence

_SCOPES = (ast.FunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All but those inside the functions that are defined here."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def assigned(roots: Iterable[ast.AST]) -> set[str]:
    """The names that they bind or delete."""
    nodes = list(own_nodes(roots))
    targets = (part for each in nodes if isinstance(each, ast.comprehension) for part in ast.walk(each.target))
    private, names = {*map(id, targets)}, set[str | None]()
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) if id(node) not in private:
                names.add(name)
            case ast.alias(name, other):
                names.add(other or name.partition(".")[0])
            case ast.FunctionDef() | ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
                names.add(node.name)
            case ast.MatchMapping():
                names.add(node.rest)
    return {each for each in names if each}


def _reads(*roots: ast.AST) -> set[str]:
    nodes = [each for root in roots for each in ast.walk(root)]
    updated = {x.target.id for x in nodes if isinstance(x, ast.AugAssign) and isinstance(x.target, ast.Name)}
    return updated | {x.id for x in nodes if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Store)}


def read_by_closures(roots: Iterable[ast.AST]) -> set[str]:
    """The names that functions and generators defined here may read, whenever those come to run."""
    return _reads(*(each for each in own_nodes(roots) if isinstance(each, (*_SCOPES, ast.GeneratorExp))))


def exposed(statements: Sequence[ast.stmt], bound: set[str]) -> set[str]:
    """The names that they may read before they bind them. `bound` gains those that they surely bind."""
    found: set[str] = set()
    for each in statements:
        match each:
            case ast.If(test, body, orelse):
                sides = {*bound}, {*bound}
                found |= (_reads(test) - bound) | exposed(body, sides[0]) | exposed(orelse, sides[1])
                bound |= sides[0] & sides[1]
            case ast.For(target, source, body, orelse):
                found |= (_reads(source, target) - bound) | exposed(body, bound | assigned([target]))
                found |= exposed(orelse, {*bound})
            case ast.While(test, body, orelse):
                found |= (_reads(test) - bound) | exposed(body, {*bound}) | exposed(orelse, {*bound})
            case _:
                found |= _reads(each) - bound
                bound |= assigned(each.targets) if isinstance(each, ast.Assign) else set()
    return found


def always_jumps(statements: Sequence[ast.stmt]) -> bool:
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        return always_jumps(last.body) and always_jumps(last.orelse)
    return isinstance(last, ast.Return | ast.Continue)


def may_continue(node: ast.AST) -> bool:
    """Whether it has a `continue` for a loop round it. One in the `else` of an inner loop is such."""
    inside = node.orelse if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)
    return isinstance(node, ast.Continue) or any(map(may_continue, inside))


def surely_assigned(statements: Sequence[ast.stmt]) -> set[str]:
    """The names that a loop's body binds outright, before it may `continue` or bind them in any other way."""
    sure, maybe = set[str](), set[str]()
    for each in itertools.takewhile(lambda statement: not may_continue(statement), statements):
        sure |= assigned(each.targets) - maybe if isinstance(each, ast.Assign) else set()
        maybe |= assigned([each])
    return sure


def read_afterwards(statements: Sequence[ast.stmt], later: set[str]) -> Iterator[tuple[ast.stmt, set[str]]]:
    """Each statement at any depth, with the names that may be read after it, given those read after all of them."""
    for at, each in enumerate(statements):
        if (not isinstance(each, ast.FunctionDef) and hasattr(each, "body")) or isinstance(each, ast.Match):
            yield each, (after := later | exposed(statements[at + 1 :], set()))
            if isinstance(each, ast.For | ast.While):
                after = after | exposed([each], set())
            elif not isinstance(each, ast.If):
                after = after | _reads(each)
            parts = [each, *getattr(each, "handlers", ()), *getattr(each, "cases", ())]
            for block in (getattr(x, name, []) for x in parts for name in ("body", "orelse", "finalbody")):
                yield from read_afterwards(block, after)
