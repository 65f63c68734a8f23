"""Simplification with context: it drops the checks that facts settle, and loads and reads that repeat."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ckw.errors import TraceError
from ckw.ir import build, poly
from ckw.ir.facts import Facts
from ckw.ir.node import FALSE, ONE, TRUE, UNDECIDED, ZERO, Node, const, index, twin
from ckw.ir.ops import COMPARISONS, DECIDABLE, PLAIN, Op
from ckw.ir.program import Axis, Requirement, Stage
from ckw.ir.statements import (
    Access,
    Alias,
    Assign,
    Assume,
    Atomic,
    Block,
    Forever,
    If,
    Jump,
    Load,
    Loop,
    Place,
    Prefetch,
    Print,
    Raw,
    Read,
    Statement,
    Store,
    breaks,
    synchronises,
    walk,
    writes,
)  # fmt: skip
from ckw.ir.types import BOOL, INDEX


@dataclass(eq=False)
class _Scope:
    """A stretch of the program with one set of facts. What is derived in it is valid until it closes."""

    facts: Facts
    depth: int
    open: bool = True


def simplify(stage: Stage, requirements: Iterable[Requirement]) -> Stage:
    """The result defines fresh symbols, so `stage` may contain the same block several times."""
    simplifier = _Simplifier()
    for requirement in requirements:
        simplifier.require(requirement.condition)
    grid, groups = (
        tuple(Axis(axis.symbol, simplifier.expression(axis.count)) for axis in axes)
        for axes in (stage.grid, stage.groups)
    )
    tests = [test for x in grid + groups for test in (build.less(ZERO, x.count), build.less(x.symbol, x.count))]
    simplifier.assume(build.all_of(tests))
    return Stage(stage.name, simplifier.block(stage.body), grid, groups, stage.items)


class _Simplifier:
    def __init__(self) -> None:
        self._root = self._scope = _Scope(Facts(), 0)
        self._scopes = [self._root]
        # old node -> (new node, the scope it is valid in, the scope it was derived in)
        self._results: dict[Node, tuple[Node, _Scope, _Scope | None]] = {}
        self._loaded: dict[object, tuple[Node, _Scope]] = {}
        self._versions: Counter[Place | None] = Counter()  # None counts barriers.
        self._aliases: dict[Alias, Node] = {}

    def require(self, condition: Node) -> None:
        for test in build.conjuncts(condition):
            test = self.expression(test)
            if test.op is Op.EQ and test.args[0].type is INDEX:
                kept, dropped = sorted(test.args, key=poly.age)
                if dropped.op is Op.PARAM and kept.op is Op.PARAM:
                    aliases = {old: new for old, (new, *_) in self._results.items() if old.op is Op.PARAM}
                    aliases[dropped] = kept
                    self._results = {
                        old: (kept if new is dropped else new, self._root, None) for old, new in aliases.items()
                    }
            self.assume(test)

    def assume(self, condition: Node, holds: bool = True) -> None:
        self._enter().facts.assume(condition, holds)

    def _enter(self) -> _Scope:
        self._scope = _Scope(Facts(self._scope.facts), len(self._scopes))
        self._scopes.append(self._scope)
        return self._scope

    def _leave(self, depth: int) -> None:
        while len(self._scopes) > depth:
            self._scopes.pop().open = False
        self._scope = self._scopes[-1]

    def _define(self, old: Node, new: Node) -> Node:
        self._results[old] = (new, self._scope, None)
        return new

    def _known(self, node: Node) -> bool:
        """Indices and conditions are looked at again under new facts; data is not, which keeps the pass linear."""
        found = self._results.get(node)
        return found is not None and found[1].open and (found[2] is None or found[2] is self._scope)

    def expression(self, root: Node) -> Node:
        if not root.flags:
            return root
        results, stack = self._results, [root]
        while stack:
            node = stack[-1]
            if self._known(node):
                stack.pop()
            elif waiting := [operand for operand in node.args if operand.flags and not self._known(operand)]:
                stack += waiting
            else:
                self._derive(stack.pop())
        return results[root][0]

    def _derive(self, node: Node) -> None:
        scope, args = self._root, []
        for operand in node.args:
            if operand.flags:
                operand, valid_in, _ = self._results[operand]
                if valid_in.depth > scope.depth:
                    scope = valid_in
            args.append(operand)
        new = node
        if node.arg == PLAIN and node.op in DECIDABLE:  # The code may have moved since that was proven.
            new = build.make(node.op, node.type, tuple(args))
        elif tuple(args) != node.args:
            new = build.rebuild(node, tuple(args))
        if new.flags and (settled := self._settle(new)) is not new:
            new, scope = settled, self._scope
        if new.hint is None and new.flags and new.args:
            new.hint = node.hint
        again = node.type in (INDEX, BOOL) and (node.flags & UNDECIDED or node.depth < 8)
        self._results[node] = (new, scope, self._scope if again else None)

    def _settle(self, node: Node) -> Node:
        """What the facts make of a node whose operands are already simple."""
        facts = self._scope.facts
        if node.type is BOOL and node in facts.truths:
            return TRUE if facts.truths[node] else FALSE
        if (known := facts.ranges.get(node)) and known[0] == known[1]:
            return index(known[0])
        if not node.args and node.lo == node.hi:
            return const(node.type, node.lo)
        if node.op not in DECIDABLE or node.args[0].type is not INDEX:
            return node
        if node.op in COMPARISONS:
            outcome = facts.decide(node)
            return node if outcome is None else TRUE if outcome else FALSE
        if node.op in (Op.FLOORDIV, Op.MOD):
            return self._divide(node)
        for low, high in (node.args, node.args[::-1]):
            if facts.nonnegative(poly.combine(high.poly, low.poly, -1)):
                return low if node.op is Op.MIN else high
        return node

    def _divide(self, node: Node) -> Node:
        facts, (a, b) = self._scope.facts, node.args
        if not facts.nonnegative(poly.shift(b.poly, -1)):
            return node
        if b.op is Op.CONST:
            residue = poly.as_constant(facts.residue(a.poly, b.arg))
            if residue is not None and node.op is Op.MOD:
                return index(residue % b.arg)
            if residue is not None and residue % b.arg and a.poly.get(()):  # (k + 3) // 4 is k // 4 if 4 divides k.
                return self._settle(build.floordiv(build.sub(a, index(residue % b.arg)), b))
        splits: list[tuple[poly.Poly, poly.Poly]] = [({}, a.poly)]
        if len(b.poly) == 1 and (split := poly.divide(a.poly, *next(iter(b.poly.items()))))[0]:
            splits.append(split)
        for whole, rest in splits:
            if facts.nonnegative(poly.shift(poly.combine(b.poly, rest, -1), -1)) and facts.nonnegative(rest):
                return build.from_poly(whole) if node.op is Op.FLOORDIV else build.from_poly(rest) if whole else a
        return build.make(node.op, INDEX, node.args, PLAIN) if facts.nonnegative(a.poly) else node

    def _holds(self, condition: Node) -> bool:
        return self._settle(condition) is TRUE

    def block(self, block: Block) -> Block:
        """Simplifies a block, in a scope that the caller closes."""
        out: list[Statement] = []
        for statement in block:
            out += self._statement(statement)
            if out and isinstance(out[-1], Jump):
                break
        return tuple(out)

    def _nested(self, block: Block, condition: Node = TRUE, holds: bool = True) -> Block:
        depth = len(self._scopes)
        self.assume(condition, holds)
        block = self.block(block)
        self._leave(depth)
        return block

    def _statement(self, statement: Statement) -> Block:
        simple = self.expression
        match statement:
            case Load(symbol, access, fill):
                access = self._access(access)
                fill = const(fill.type, 0) if access.mask is TRUE else simple(fill)
                if access.mask is FALSE:
                    self._define(symbol, fill)
                    return ()
                key = (access.offset, access.lanes, access.mask, fill, self._versions[None])
                new = self._fetch(symbol, access.buffer, key)
                return (Load(new, access, fill),) if new else ()
            case Assign(Alias() as alias, value):
                self._aliases[alias] = simple(value)
                return ()
            case Read(symbol, Alias() as alias):
                self._define(symbol, self._aliases[alias])
                return ()
            case Read(symbol, variable):
                new = self._fetch(symbol, variable, ())
                return (Read(new, variable),) if new else ()
            case Jump(kind):
                return (Jump(kind),)  # Later passes tell statements apart by identity.
            case If():
                return self._if(statement)
            case Loop():
                return self._loop(statement)
            case Forever(body):
                self._repeats(body)
                return (Forever(self._nested(body)),)
            case Assume(condition, complaint):
                if complaint and simple(condition) is not TRUE:
                    raise TraceError(*complaint)
                if (condition := simple(condition)) is TRUE:
                    return ()
                self.assume(condition)
                return (Assume(condition),)
            case Store(access, value, stream):
                if (access := self._access(access)).mask is FALSE:
                    return ()
                statement = Store(access, simple(value), stream)
            case Atomic(symbol, kind, access, value):
                if (access := self._access(access)).mask is FALSE:
                    self._define(symbol, const(symbol.type, 0))
                    return ()
                statement = Atomic(self._define(symbol, twin(symbol)), kind, access, simple(value))
            case Assign(variable, value, declares):
                value = simple(value)
                if not declares and self._loaded.get((variable, self._versions[variable], ()), (None,))[0] is value:
                    return ()
                statement = Assign(variable, value, declares)
            case Prefetch() | Print() | Raw():
                statement = statement.map(simple)
        self._changes(statement)
        return (statement,)

    def _access(self, access: Access) -> Access:
        offset, mask, interior = map(self.expression, (access.offset, access.mask, access.interior))
        return replace(access, offset=offset, mask=mask, interior=TRUE if interior is FALSE else interior)

    def _fetch(self, symbol: Node, place: Place, details: object) -> Node | None:
        """A new symbol for this read, or None if an earlier one still has the value."""
        key = (place, self._versions[place], details)
        earlier = self._loaded.get(key)
        if earlier and earlier[1].open:
            self._define(symbol, earlier[0])
            return None
        new = self._define(symbol, twin(symbol))
        self._loaded[key] = (new, self._scope)
        return new

    def _changes(self, statement: Statement) -> None:
        for place in writes(statement):
            self._versions[place] += 1
        if synchronises(statement):
            self._versions[None] += 1

    def _repeats(self, body: Block) -> None:
        for statement in walk(body):
            self._changes(statement)

    def _if(self, statement: If) -> Block:
        condition = self.expression(statement.condition)
        if condition.op is Op.CONST:
            return self.block(statement.then if condition is TRUE else statement.otherwise)
        then = self._nested(statement.then, condition)
        otherwise = self._nested(statement.otherwise, condition, False) if statement.otherwise else ()
        for arm, holds in ((then, False), (otherwise, True)):
            if arm and isinstance(arm[-1], Jump):
                self.assume(condition, holds)
        return (If(condition, then, otherwise),)

    def _loop(self, loop: Loop) -> Block:
        start, stop, step = map(self.expression, (loop.start, loop.stop, loop.step))
        if self._holds(build.less_equal(stop, start)):
            return ()
        once = self._holds(build.less_equal(stop, build.add(start, step))) and self._holds(build.less(start, stop))
        once = once and not breaks(loop.body, ("break", "continue"))
        depth = len(self._scopes)
        facts = self._enter().facts
        if once:
            self._define(loop.symbol, start)
            body = self.block(loop.body)
            self._leave(depth)
            return body
        self._repeats(loop.body)
        counter = self._define(loop.symbol, twin(loop.symbol, within=(start.lo, max(start.lo, stop.hi - 1))))
        if step.op is Op.CONST and step is not ONE:
            facts.assume_steps(counter, start, step.arg, (0, (counter.hi - start.lo) // step.arg))
        facts.assume(build.all_of([build.less_equal(start, counter), build.less(counter, stop)]))
        body = self.block(loop.body)
        self._leave(depth)
        return (Loop(counter, start, stop, step, body, loop.unroll, loop.peel),)
