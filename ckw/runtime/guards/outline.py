"""Makes twins whose loops and branches the observer runs, so that it may go through a body once, or down both sides.

    for i in range(n):
        total = total + x[i]

becomes, with `o` as the observer and each expression rewritten as usual,

    def body(item):
        nonlocal i, total
        i = item
        total = total + x[i]
    o.loop(o.iterable(range, n), body, None, names)

A body gives None if it reaches its end, and else the `Jump` that it took.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckw.runtime.guards import variables
from ckw.runtime.guards.models import LEVELS
from ckw.runtime.guards.rewrite import OBSERVER, Rewriter, hook, pattern_of

_BODY, _OTHERWISE, _TEST, _ITEM, _JUMP = "__body__", "__otherwise__", "__test__", "__item__", "__jump__"
_OWN = {_BODY, _OTHERWISE, _TEST, _ITEM, _JUMP}
_CONTROL = (ast.If, ast.For, ast.While)
_GATHERING = ("sum", "min", "max", "any", "all")


@dataclass
class _Function:
    """The one being rewritten. A generator's statements stay as they are, since a body could not yield for it."""

    first: str | None
    is_generator: bool
    jumps_back: bool  # Whether a `return` lies inside a loop or a branch.
    read_anywhere: set[str]
    read_after: dict[ast.stmt, set[str]]
    names: set[str] = field(default_factory=set)  # Those that its bodies assign.


def _has(roots: Iterable[ast.AST], *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in variables.own_nodes(roots))


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(each) for each in names], None, [], [], None, [])


def _later(value: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(_parameters(), value), value)


def _structured(statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    """What follows an `if` that ends in `return` or `continue` becomes its other side."""
    for at, each in enumerate(statements[:-1]):
        if isinstance(each, ast.If) and variables.always_jumps(each.body) != variables.always_jumps(each.orelse):
            (each.orelse if variables.always_jumps(each.body) else each.body).extend(statements[at + 1 :])
            return [*statements[:at], each]
    return list(statements)


def _without_last_continue(statements: list[ast.stmt]) -> list[ast.stmt]:
    if not statements:
        return []
    *rest, last = _structured(statements)
    if isinstance(last, ast.If):
        last.body, last.orelse = _without_last_continue(last.body), _without_last_continue(last.orelse)
    return rest if isinstance(last, ast.Continue) else [*rest, last]


class Outliner(Rewriter):
    _function: _Function

    def function(self, parameters: ast.arguments, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        outer, nodes = getattr(self, "_function", None), list(variables.own_nodes(statements))
        given = [each.arg for each in ast.walk(parameters) if isinstance(each, ast.arg)]
        is_generator = _has(statements, ast.Yield, ast.YieldFrom)
        jumps_back = not is_generator and _has((each for each in nodes if isinstance(each, _CONTROL)), ast.Return)
        first = next((each.arg for each in (*parameters.posonlyargs, *parameters.args)), None)
        declared = [each for each in nodes if isinstance(each, ast.Global | ast.Nonlocal)]
        foreign = {name for each in declared for name in each.names}
        anywhere = variables.read_by_closures(statements) | foreign
        after = dict(variables.read_afterwards(statements, anywhere))
        own = self._function = _Function(first, is_generator, jumps_back, anywhere, after)
        body = self.block(statements)
        if jumps_back:
            at = statements[0]
            body = [self._body(at, _BODY, body), ast.copy_location(ast.Return(hook(at, "function", _load(_BODY))), at)]
        heading: list[ast.stmt] = [*declared]
        for name in sorted(own.names - {*given, *foreign}):  # This makes it a local, and leaves it unbound.
            heading.append(ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1))
        for each in declared:
            if isinstance(each, ast.Nonlocal) and (names := [x for x in each.names if self._private(x) in self._local]):
                cells = _later(ast.copy_location(ast.Tuple([*map(_load, names)], ast.Load()), each))
                heading.append(ast.Expr(hook(each, "rebinding", cells)))
        self._function = outer or own
        return [*(ast.copy_location(each, statements[0]) for each in heading), *body]

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        return super().block(statements if self._function.is_generator else _structured(statements))

    def _body(self, at: ast.AST, name: str, statements: list[ast.stmt], *parameters: str) -> ast.stmt:
        """A function that runs these statements, which have been rewritten, on the enclosing one's variables."""
        names = self._assigned(statements)
        self._function.names |= {*names}
        heading: list[ast.stmt] = [ast.Nonlocal([*names])] if names else []
        made = ast.parse(f"def {name}(): pass").body[0]
        vars(made).update(args=_parameters(*parameters), body=[*heading, *statements] or [ast.Pass()])
        vars(made).update(lineno=at.lineno, end_lineno=at.lineno, col_offset=0, end_col_offset=0)  # type: ignore[attr-defined]
        return made

    def _assigned(self, statements: Sequence[ast.stmt]) -> tuple[str, ...]:
        inner = (x for x in variables.own_nodes(statements) if isinstance(x, ast.FunctionDef) and x.name in _OWN)
        passed_on = (name for x in inner if isinstance(x.body[0], ast.Nonlocal) for name in x.body[0].names)
        return tuple(sorted({*variables.assigned(statements), *passed_on} - _OWN))

    def _run(self, node: ast.stmt, bodies: Sequence[ast.stmt], call: ast.expr, jumps: bool) -> list[ast.stmt]:
        if not jumps:
            return [*bodies, ast.copy_location(ast.Expr(call), call)]
        taken = ast.NamedExpr(ast.Name(_JUMP, ast.Store()), call)
        return [*bodies, ast.copy_location(ast.If(taken, [ast.Return(_load(_JUMP))], []), call)]

    def _variables(self, node: ast.stmt, bodies: Sequence[ast.stmt], carried: set[str]) -> tuple[tuple[str, ...], ...]:
        names = {*self._assigned(bodies)}
        groups = names, names & carried, names & self._function.read_after[node]
        return tuple(tuple(sorted(map(self._private, each))) for each in groups)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.AST:
        super().visit_Global(node)
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return super().visit_AnnAssign(node) if node.value else ast.copy_location(ast.Pass(), node)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        self.generic_visit(node)
        if self._function.jumps_back:
            node.value = hook(node, "jump", "return", node.value)
        return node

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.AST:
        if self._function.is_generator:
            return node
        return ast.copy_location(
            ast.Return(hook(node, "jump", type(node).__name__.lower(), False if isinstance(node, ast.Break) else None)),
            node,
        )

    visit_Continue = visit_Break

    def visit_If(self, node: Any) -> Any:
        if self._function.is_generator:
            return super().visit_If(node)
        jumps = self._leaves(node)
        test, sides = self._condition(node.test), (self.block(node.body), self.block(node.orelse))
        bodies = [self._body(node, name, side) for name, side in zip((_BODY, _OTHERWISE), sides, strict=True)]
        names = self._variables(node, bodies, set())
        return self._run(node, bodies, hook(node.test, "branch", test, _load(_BODY), _load(_OTHERWISE), names), jumps)

    def _leaves(self, node: ast.AST, in_loop: bool = False) -> bool:
        """Whether a jump inside it goes beyond it."""
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop):
            return True
        if isinstance(node, ast.FunctionDef | ast.expr):
            return False
        inner = node.body if isinstance(node, ast.For | ast.While) else []
        return any(self._leaves(each, in_loop or each in inner) for each in ast.iter_child_nodes(node))

    def visit_Assert(self, node: Any) -> Any:
        if self._function.is_generator:
            return super().visit_If(node)
        failure = ast.copy_location(ast.Assert(ast.Constant(False), node.msg and self._worded(node.msg)), node)
        bodies = [self._body(node, _BODY, []), self._body(node, _OTHERWISE, [failure])]
        call = hook(node.test, "branch", self._condition(node.test), _load(_BODY), _load(_OTHERWISE), ((), (), ()))
        return ast.copy_location(ast.If(_load("__debug__"), self._run(node, bodies, call, False), []), node)

    def visit_For(self, node: Any) -> Any:
        if self._function.is_generator:
            return super().visit_For(node)
        jumps = self._leaves(node)
        start = ast.copy_location(ast.Assign([node.target], ast.copy_location(_load(_ITEM), node.target)), node.target)
        statements = [start, *_without_last_continue(node.body)]
        read = self._carried(node, statements) - variables.assigned([node.target])
        source = self._iterable(node.iter)
        return self._loop(node, "loop", source, [self._body(node, _BODY, self.block(statements), _ITEM)], read, jumps)

    def visit_While(self, node: Any) -> Any:
        if self._function.is_generator:
            return super().visit_If(node)
        jumps, statements = self._leaves(node), _without_last_continue(node.body)
        after = [] if _has(statements, ast.Continue) else statements
        read = self._carried(node, statements) | variables.exposed([*after, ast.Expr(node.test)], set())
        test = ast.copy_location(ast.Return(self._condition(node.test)), node.test)
        bodies = [self._body(node, _TEST, [test]), self._body(node, _BODY, self.block(statements))]
        return self._loop(node, "repeat", _load(_TEST), bodies, read, jumps)

    def _carried(self, node: ast.For | ast.While, statements: Sequence[ast.stmt]) -> set[str]:
        """The names whose value from one round may be read in another, or be the one that the loop leaves."""
        after = self._function.read_after[node] = self._function.read_after[node] | variables.exposed(
            node.orelse, set()
        )
        kept = after - variables.surely_assigned(statements)
        return variables.exposed(statements, set()) | self._function.read_anywhere | kept

    def _loop(
        self, node: Any, name: str, source: ast.expr, bodies: list[ast.stmt], read: set[str], jumps: bool
    ) -> list[ast.stmt]:
        bodies += [self._body(node, _OTHERWISE, self.block(node.orelse))] if node.orelse else []
        otherwise, names = _load(_OTHERWISE) if node.orelse else None, self._variables(node, bodies, read)
        at = node.iter if isinstance(node, ast.For) else node.test
        return self._run(node, bodies, hook(at, name, source, _load(_BODY), otherwise, names), jumps)

    def _iterable(self, node: ast.expr) -> ast.expr:
        """A call whose result only a loop will see."""
        if not isinstance(node, ast.Call) or getattr(node.func, "id", "") == "super":
            return self.visit(node)  # type: ignore[no-any-return]
        node.args, arguments = [], [*map(self._iterable, node.args)]
        call = self.visit(node)
        call.func.attr, call.args = "iterable", [*call.args, *arguments]
        return call  # type: ignore[no-any-return]

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        if self._function.is_generator:
            return node
        manager = ast.withitem(hook(node, "catching", bool(node.finalbody), bool(node.handlers)))
        node.body = [ast.copy_location(ast.With([manager], node.body), node)]
        return node

    def _worded(self, node: ast.expr) -> ast.expr:
        return hook(node, "worded", _later(self.visit(node))) if self._can_wait(node) else self.visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        node.exc, node.cause = node.exc and self._worded(node.exc), node.cause and self.visit(node.cause)
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        called = getattr(node.value, "func", None)
        is_report = getattr(called, "id", "") == "print" or getattr(called, "attr", "") in (*LEVELS, "warn")
        if called is None or not is_report or _has([called], ast.Call) or not self._can_wait(node.value):
            return self.generic_visit(node)
        node.value = hook(node, "report", self.visit(copy.deepcopy(called)), _later(self.visit(node.value)))
        return node

    def _can_wait(self, *parts: ast.expr) -> bool:
        """Whether they mean the same inside a lambda."""
        return not _has(parts, ast.NamedExpr, ast.Yield, ast.YieldFrom)

    def _condition(self, node: ast.expr) -> ast.expr:
        """Its truth, as a bool or a stand-in for one."""
        if isinstance(node, ast.BoolOp) and self._can_wait(*node.values):
            return self._short_circuit(node, [*map(self._condition, node.values)])
        return hook(node, "condition", self.visit(node))

    def _short_circuit(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        first, *rest = values
        if not rest:
            return first
        return hook(node, "either", isinstance(node.op, ast.Or), first, _later(self._short_circuit(node, rest)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not self._can_wait(*node.values):
            return super().visit_BoolOp(node)
        return self._short_circuit(node, [*map(self.visit, node.values)])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return hook(node, "negate", self._condition(node.operand))
        return super().visit_UnaryOp(node)

    def visit_IfExp(self, node: Any) -> Any:
        if not self._can_wait(node.body, node.orelse):
            return super().visit_If(node)
        sides = (_later(self.visit(each)) for each in (node.body, node.orelse))
        return hook(node, "choose", self._condition(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`a < b < c` is `a < b and b < c`, with `b` computed once."""
        if len(node.ops) == 1 or not self._can_wait(*node.comparators):
            return super().visit_Compare(node)
        middle = ast.copy_location(_load(_ITEM), node.comparators[0])
        first = self._compare(node, node.ops[0], _load(_TEST), middle)
        rest = self.visit(ast.copy_location(ast.Compare(middle, node.ops[1:], node.comparators[1:]), node))
        both = ast.Lambda(_parameters(_TEST, _ITEM), hook(node, "either", False, first, _later(rest)))
        return ast.copy_location(ast.Call(both, [self.visit(node.left), self.visit(node.comparators[0])], []), node)

    def _compare(self, at: ast.AST, op: ast.cmpop, left: ast.expr, right: ast.expr) -> ast.expr:
        if isinstance(op, ast.NotIn | ast.IsNot):
            plain = ast.In() if isinstance(op, ast.NotIn) else ast.Is()
            return hook(at, "negate", super()._compare(at, plain, left, right))
        return super()._compare(at, op, left, right)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name, first = getattr(node.func, "id", None), self._function.first
        if name == "super" and not node.args and first:  # A body has no `self` of its own.
            node.args = [_load("__class__"), _load(first)]
        if name in _GATHERING and len(node.args) == 1 and not node.keywords and self._is_one_loop(node.args[0]):
            return self._gathered(node, self.visit(node.func), node.args[0])
        return super().visit_Call(node)

    def visit_List(self, node: ast.List) -> ast.AST:
        self.generic_visit(node)
        return hook(node, "listed", node) if isinstance(node.ctx, ast.Load) else node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        if self._is_one_loop(node):
            return self._gathered(node, None, node)
        return hook(node, "listed", self.generic_visit(node))

    def _is_one_loop(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.GeneratorExp | ast.ListComp) or len(node.generators) > 1:
            return False
        target = node.generators[0].target
        parts = target.elts if isinstance(target, ast.Tuple) else [target]
        names = {each.id for each in parts if isinstance(each, ast.Name)}
        # Its variables are shared by the closures that it makes, and would not be a lambda's.
        return len(names) == len(parts) and self._can_wait(node) and not names & variables.read_by_closures([node.elt])

    def _gathered(self, node: ast.expr, function: ast.expr | None, items: Any) -> ast.expr:
        """`sum(f(i) for i in r)` and its like are loops too."""
        (clause,) = items.generators
        names = [each.id for each in (clause.target.elts if pattern_of(clause.target) else [clause.target])]
        wanted = ast.copy_location(ast.BoolOp(ast.And(), [ast.Constant(True), *clause.ifs]), node)
        for each in ast.walk(wanted):
            ast.copy_location(each, each if hasattr(each, "lineno") else node)
        test, term = (ast.Lambda(_parameters(*names), x) for x in (self._condition(wanted), self.visit(items.elt)))
        parts = function, self._iterable(clause.iter), pattern_of(clause.target), test, term
        return hook(node, "gathered", *parts, isinstance(items, ast.ListComp))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node if node.id in (*_OWN, OBSERVER) else super().visit_Name(node)
