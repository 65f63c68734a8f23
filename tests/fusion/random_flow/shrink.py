"""Makes a failing case smaller, for as long as it fails in the same way."""

import ast
import copy
from dataclasses import replace

from tests.fusion.random_flow.cases import is_fit
from tests.fusion.random_flow.trial import judge


def _places(node):
    """Each list or field below it that holds a statement or an expression, outermost first."""
    for parent in ast.walk(node):
        for name, held in ast.iter_fields(parent):
            if isinstance(held, list):
                yield from ((held, at) for at, each in enumerate(held) if isinstance(each, ast.stmt | ast.expr))
            elif isinstance(held, ast.expr) and name != "func":
                yield vars(parent), name


def _smaller(node, is_listed):
    """What may stand in its place, each as a list."""
    if isinstance(node, ast.stmt):
        yield from [] if getattr(node, "name", "") == "f" else [[]]
        if isinstance(node, ast.For | ast.While | ast.If):
            yield from filter(None, (node.body, node.orelse))
    elif not isinstance(getattr(node, "ctx", None), ast.Store):
        yield from [[]] * is_listed
        if not isinstance(node, ast.Name | ast.Constant):
            yield [ast.Slice() if isinstance(node, ast.Slice) else ast.Constant(1)]
            inner = [node.func.value] if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else []
            yield from ([each] for each in (*inner, *ast.iter_child_nodes(node)) if isinstance(each, ast.expr))


def _sources(source, first):
    """Shorter texts, with the number of the place that was changed, from that place on."""
    tree = ast.parse(source)
    for number, (holder, key) in list(enumerate(_places(tree)))[first:]:
        kept, is_listed = copy.copy(holder), isinstance(holder, list)
        for nodes in _smaller(holder[key], is_listed):
            holder[slice(key, key + 1) if is_listed else key] = nodes if is_listed else nodes[0]
            try:
                text = ast.unparse(ast.parse(ast.unparse(tree)))
            except (SyntaxError, ValueError):
                text = source
            holder[slice(None) if is_listed else key] = kept if is_listed else kept[key]
            if len(text) < len(source):
                yield number, text


def _calls(calls):
    yield from (calls[:at] + calls[at + 1 :] for at in range(len(calls)) if len(calls) > 1)
    yield tuple(replace(each, layout=0) for each in calls)


def shrunk(case, verdict, tries=600):
    """The smallest case that so many trials find, and its verdict."""

    def adopt(other):
        nonlocal case, verdict, tries
        if tries <= 0 or other == case or not all(is_fit(other.source, call, other.fuel) for call in other.calls):
            return False
        tries -= 1
        if (found := judge(other)).cause == verdict.cause:
            case, verdict = other, found
        return case is other

    case, before = replace(case, source=ast.unparse(ast.parse(case.source))), None
    while case != before:
        before, place = case, 0
        any(adopt(replace(case, calls=calls)) for calls in _calls(case.calls))
        while place is not None:
            place = next((at for at, text in _sources(case.source, place) if adopt(replace(case, source=text))), None)
    return case, verdict
