"""Makes a twin of a function, which does the same but tells an observer of everything that it does to an object.

    y = self.w * x[i]

becomes, with the same line numbers and the observer as `o`,

    y = o.operate("mul", o.attribute(self, "w"), o.item(x, i))
"""

from __future__ import annotations

import ast
import copy
import dis
import functools
import weakref
from collections.abc import Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

from ckw.runtime.guards import syntax

OBSERVER, ORIGINAL = "__observer__", "__original__"
_ADDED = ("__twin__", "__body__", "__otherwise__", "__test__")

# What a target unpacks: None for one that takes its value whole, `...` for a starred one, and else one for each part.
Pattern = Any

_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "lshift",
    ast.RShift: "rshift", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Lt: "lt", ast.LtE: "le",
    ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_RELATIONS = {ast.Is: "identical", ast.IsNot: "identical", ast.In: "within", ast.NotIn: "within"}
# Called with no arguments, they look at their caller's frame.
_NEED_THE_FRAME = ("locals", "globals", "vars", "dir", "eval", "exec")

_rewritten: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


class _CannotRewriteError(Exception):
    pass


def is_rewritten(code: CodeType) -> bool:
    """Whether it is a twin's, or that of a function written inside a twin."""
    return _rewritten.get(id(code)) is code


def twin(function: FunctionType, observer: CellType, rewriter: Any) -> FunctionType | None:
    """It shares the function's globals and cells. None if the function has no source."""
    original = function.__code__
    if (code := _rewrite(original, original.co_filename, rewriter)) is None:
        return None
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells |= {OBSERVER: observer, ORIGINAL: CellType(function)}
    closure = tuple([cells[name] for name in code.co_freevars])
    return FunctionType(code, function.__globals__, function.__name__, None, closure)


@functools.lru_cache(maxsize=4096)
def _rewrite(original: CodeType, file: str, rewriter: Any) -> CodeType | None:
    if (found := syntax.find(original)) is None or is_rewritten(original):
        return None
    tree = copy.deepcopy(found.tree)
    body = tree.body if isinstance(tree, ast.FunctionDef) else [ast.copy_location(ast.Return(tree.body), tree.body)]
    for argument in ast.walk(tree.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
    shell: Any = ast.parse(
        f"def outer({', '.join([*original.co_freevars, OBSERVER, ORIGINAL])}):\n"
        f"  class ____{found.owner or ''}:\n"
        f"    def __twin__(): pass"
    )
    inner = ast.copy_location(shell.body[0].body[0].body[0], tree)
    try:
        inner.args, inner.body = tree.args, rewriter(original, found.owner).function(tree.args, body)
    except _CannotRewriteError:
        return None
    compiled = compile(ast.fix_missing_locations(shell), file, "exec", found.flags, dont_inherit=True)
    code = next(each for each in syntax.with_nested(compiled) if each.co_name == "__twin__")
    code = _retitled(code, original.co_name).replace(co_qualname=original.co_qualname)
    _rewritten.update({id(each): each for each in syntax.with_nested(code)})
    return code


def _retitled(code: CodeType, outer: str) -> CodeType:
    """In a traceback, the functions that rewriting has added have the name of the author's round them."""
    name = outer if code.co_name in _ADDED else code.co_name
    inner = tuple(_retitled(each, name) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_name=name, co_consts=inner)


def _named(code: CodeType, *operations: str) -> set[str]:
    instructions = (each for part in syntax.with_nested(code) for each in dis.get_instructions(part))
    return {each.argval for each in instructions if each.opname in operations}


def pattern_of(target: ast.expr | None) -> Pattern:
    if isinstance(target, ast.Tuple | ast.List):
        return tuple(map(pattern_of, target.elts))
    return ... if isinstance(target, ast.Starred) else None


def hook(at: ast.AST, name: str, *arguments: Any) -> ast.Call:
    parts = [each if isinstance(each, ast.AST) else ast.Constant(each) for each in arguments]
    method = ast.Attribute(ast.Name(OBSERVER, ast.Load()), name, ast.Load())
    # The whole call has the position, so that an error's caret lies under the author's expression.
    place = {"lineno": at.lineno, "end_lineno": at.lineno}  # type: ignore[attr-defined]
    vars(method).update(place, col_offset=0, end_col_offset=0)
    return ast.copy_location(ast.Call(method, parts, []), at)  # type: ignore[arg-type]


class Rewriter(ast.NodeTransformer):
    def __init__(self, code: CodeType, owner: str | None) -> None:
        self._prefix = f"_{owner.lstrip('_')}" if owner and owner.strip("_") else ""
        self._outer = _named(code, "LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL") | set(code.co_freevars)
        # A name that is also local somewhere in the function cannot be replaced, since it may be either.
        self._local = {name for each in syntax.with_nested(code) for name in each.co_varnames + each.co_cellvars}

    def function(self, parameters: ast.arguments, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        """The body of one."""
        return self.block(statements)

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        holder = ast.Module(list(statements), [])
        self.generic_visit(holder)
        return holder.body

    def _private(self, name: str) -> str:
        return self._prefix + name if name.startswith("__") and not name.endswith("__") else name

    def _wrap(self, name: str, node: ast.expr, *more: Any) -> ast.expr:
        return node if isinstance(node, ast.Constant) else hook(node, name, node, *more)

    def _refuse(self, node: ast.AST) -> Any:
        raise _CannotRewriteError

    visit_ClassDef = visit_AsyncFunctionDef = visit_Await = _refuse

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self._require_local(node.name)
        returns, body, node.returns, node.body = node.returns, node.body, None, []
        self.generic_visit(node)
        node.body = self.function(node.args, body)
        node.returns, node.decorator_list = returns, [self._wrap("callable", each) for each in node.decorator_list]
        return node

    def _require_local(self, name: str | None) -> None:
        if name and self._private(name) in self._outer - self._local:
            raise _CannotRewriteError

    def visit_Name(self, node: ast.Name) -> ast.AST:
        name, original = self._private(node.id), ast.Name(ORIGINAL, ast.Load())
        if name not in self._outer:
            return node
        if isinstance(node.ctx, ast.Load):
            return hook(node, "variable", original, name, node, name not in self._local)
        if name in self._local:
            return node
        return ast.copy_location(ast.Subscript(hook(node, "variables", original), ast.Constant(name), node.ctx), node)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.AST:
        if any(self._private(name) in self._outer & self._local for name in node.names):
            raise _CannotRewriteError
        return node

    visit_Nonlocal = visit_Global

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.AST:
        self._require_local(node.target.id)
        node.value = self.visit(node.value)
        return node

    def visit_Import(self, node: ast.Import) -> ast.AST:
        for each in node.names:
            self._require_local(each.asname or each.name)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        statements: list[ast.stmt] = [node]
        for each in node.names:
            self._require_local(name := each.asname or each.name)
            module = "." * node.level + (node.module or "")
            value = hook(node, "imported", ast.Name(ORIGINAL, ast.Load()), module, each.name)
            statements.append(ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), node))
        return statements

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner, name = self.visit(node.value), self._private(node.attr)
        if isinstance(node.ctx, ast.Load):
            return hook(node, "attribute", owner, name)
        return ast.copy_location(ast.Subscript(hook(node, "attributes", owner), ast.Constant(name), node.ctx), node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        owner, key = self.visit(node.value), self.visit(node.slice)
        if isinstance(node.ctx, ast.Load):
            return hook(node, "item", owner, key)
        return ast.copy_location(ast.Subscript(hook(node, "items", owner), key, node.ctx), node)

    def visit_Slice(self, node: ast.Slice) -> ast.AST:
        parts = [each and self.visit(each) for each in (node.lower, node.upper, node.step)]
        return hook(node, "slice", *parts)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if name in _NEED_THE_FRAME and (name in ("eval", "exec") or not node.args):
            raise _CannotRewriteError
        if name == "super":
            return node
        self.generic_visit(node)
        call = hook(node, "call", node.func, *node.args)
        call.keywords = node.keywords
        for each in node.keywords:
            each.value = each.value if each.arg else self._wrap("mapping", each.value)
        return call

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return hook(node, "operate", _OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            node.operand = self._test(node.operand)
            return node
        if isinstance(node.operand, ast.Constant):
            return node
        return hook(node, "operate", _OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        left, *rights = map(self.visit, (node.left, *node.comparators))
        if len(rights) > 1:
            if any(type(each) in _RELATIONS for each in node.ops):  # They need the objects themselves.
                return self._chain(node, [left, *rights])
            node.left, *node.comparators = (self._wrap("use", each) for each in (left, *rights))
            return node
        return self._compare(node, node.ops[0], left, rights[0])

    def _compare(self, at: ast.AST, op: ast.cmpop, left: ast.expr, right: ast.expr) -> ast.expr:
        if type(op) not in _RELATIONS:
            return hook(at, "operate", _OPERATORS[type(op)], left, right)
        test = hook(at, _RELATIONS[type(op)], left, right)
        return test if isinstance(op, ast.Is | ast.In) else ast.copy_location(ast.UnaryOp(ast.Not(), test), at)

    def _chain(self, node: ast.Compare, operands: list[ast.expr]) -> ast.AST:
        if not all(isinstance(each, ast.Name | ast.Constant) for each in node.comparators[:-1]):
            raise _CannotRewriteError  # It would be evaluated twice.
        tests = [self._compare(node, *each) for each in zip(node.ops, operands, operands[1:], strict=False)]
        return ast.copy_location(ast.BoolOp(ast.And(), tests), node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        *tested, last = map(self.visit, node.values)
        node.values = [*(self._wrap("tested", each) for each in tested), last]
        return node

    def _test(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            node.values = [self._test(each) for each in node.values]
            return node
        return self._wrap("truth", self.visit(node))

    def visit_If(self, node: ast.If | ast.While | ast.IfExp | ast.Assert) -> ast.AST:
        test, node.test = node.test, ast.Constant(True)
        self.generic_visit(node)
        node.test = self._test(test)
        return node

    visit_While = visit_IfExp = visit_Assert = visit_If

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        tests, pattern = getattr(node, "ifs", []), pattern_of(node.target)
        if isinstance(node, ast.comprehension):
            node.ifs = []
        self.generic_visit(node)
        if isinstance(node, ast.comprehension):
            node.ifs = [self._test(each) for each in tests]
        node.iter = hook(node.iter, "iterate", node.iter, pattern)
        return node

    visit_comprehension = visit_For

    def visit_Starred(self, node: ast.Starred | ast.YieldFrom) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            node.value = self._wrap("iterate", node.value)
        return node

    visit_YieldFrom = visit_Starred

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        patterns = [pattern_of(each) for each in node.targets]
        self.generic_visit(node)
        if len(patterns) > 1 and any(patterns):  # Other targets may want the object itself.
            node.value = hook(node.value, "shared", node.value, tuple(patterns))
        elif patterns[0]:
            node.value = hook(node.value, "unpack", node.value, patterns[0])
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is None:
            return node
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        target, value = self.visit(node.target), self.visit(node.value)
        if isinstance(target, ast.Name):
            old = self.visit(ast.copy_location(ast.Name(target.id, ast.Load()), target))
            new = hook(node, "operate", f"i{_OPERATORS[type(node.op)]}", old, value)
            return ast.copy_location(ast.Assign([target], new), node)
        node.target, node.value = target, value  # A place hands out an operand that tells the observer.
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        pattern = pattern_of(node.optional_vars)
        self.generic_visit(node)
        node.context_expr = hook(node.context_expr, "manager", node.context_expr, pattern)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self._require_local(node.name)
        self.generic_visit(node)
        node.type = node.type and hook(node.type, "classes", node.type)
        node.body.insert(0, ast.copy_location(ast.Expr(hook(node, "caught")), node))
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        """Patterns must stay as they are, so what they name is read beforehand."""
        parts = [part for each in node.cases for part in ast.walk(each.pattern)]
        for part in parts:
            self._require_local(getattr(part, "name", None) or getattr(part, "rest", None))
        values = [self.visit(copy.deepcopy(part.value)) for part in parts if isinstance(part, ast.MatchValue)]
        classes = [self.visit(copy.deepcopy(part.cls)) for part in parts if isinstance(part, ast.MatchClass)]
        named = (ast.Tuple(each, ast.Load()) for each in (values, classes))
        node.subject = hook(node.subject, "subject", self.visit(node.subject), *named)
        for each in node.cases:
            each.guard, each.body = each.guard and self._test(each.guard), self.block(each.body)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        node.value = self._wrap("use", node.value)
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        self.generic_visit(node)
        pairs = zip(node.keys, node.values, strict=True)
        node.values = [value if key else self._wrap("mapping", value) for key, value in pairs]
        node.keys = [key and self._wrap("key", key) for key in node.keys]
        return node

    def visit_DictComp(self, node: ast.DictComp) -> ast.AST:
        self.generic_visit(node)
        node.key = self._wrap("key", node.key)
        return node

    def visit_Set(self, node: ast.Set) -> ast.AST:
        self.generic_visit(node)
        return hook(node, "make_set", ast.List(node.elts, ast.Load()))

    def visit_SetComp(self, node: ast.SetComp) -> ast.AST:
        self.generic_visit(node)
        node.elt = self._wrap("key", node.elt)
        return node
