"""Turns the statements of one stage into C lines."""

from __future__ import annotations

from ckw.cl import pieces
from ckw.cl.alignment import Alignments, moves_as_words
from ckw.cl.code import ATOM, BITWISE, COMPARISON, SUM, UNARY, Expr, Line
from ckw.cl.expressions import Speller, call, conditional, constant, infix, splat
from ckw.cl.fences import global_fences, needs_proxy_fences
from ckw.cl.helpers import Helpers
from ckw.cl.inlining import plain_reads
from ckw.cl.narrow import Widths
from ckw.cl.split import split_mask
from ckw.cl.syntax import comment_lines, format_text
from ckw.cl.target import Target
from ckw.cl.values import Values, storage
from ckw.ir import build
from ckw.ir.formulas import TileArray
from ckw.ir.node import IN_TILE, TRUE, ZERO, Node
from ckw.ir.ops import Op
from ckw.ir.program import Axis, Stage
from ckw.ir.statements import (
    Access,
    Assign,
    Atomic,
    Barrier,
    Block,
    Buffer,
    Comment,
    Forever,
    If,
    Intrinsic,
    Jump,
    Load,
    Loop,
    Pointer,
    Prefetch,
    Print,
    Raw,
    Read,
    Statement,
    Store,
    Value,
    Variable,
    walk,
)  # fmt: skip
from ckw.ir.types import BOOL, F32, I32, I64, Type

_PRINT_FORMATS = {"f4": "%g", "f8": "%g", "i4": "%d", "u4": "%u", "i8": "%ld", "u8": "%lu"}


def _closed(body: Block) -> Block:
    """With one more barrier at its end, if a whole group may return before the others.

    Else PoCL takes the branches after the last barrier as the group's first work-item does, for all of them.
    """
    returns = [at for at, each in enumerate(walk(body)) if isinstance(each, Jump) and each.kind == "return"]
    barriers = [(at, each) for at, each in enumerate(walk(body)) if isinstance(each, Barrier) and each.waits]
    if not returns or not barriers or returns[-1] > barriers[-1][0]:
        return body
    return (*body, Barrier(barriers[-1][1].location))


class Lowering:
    def __init__(
        self, target: Target, speller: Speller, helpers: Helpers, widths: Widths, alignments: Alignments
    ) -> None:
        self._alignments = alignments
        self.target, self._helpers, self._widths = target, helpers, widths
        self._speller = speller
        self._variables: dict[Variable, Expr] = {}
        self._counters: list[Node] = []
        self._plain_reads: set[Statement] = set()
        self._global_fences: set[Barrier] = set()
        self._proxy_fences = self._is_alone = False
        self.values = Values(self._speller, widths)
        self.buffers: dict[Buffer, Expr] = {}
        self.offsets: pieces.Offsets = None

    def stage(self, stage: Stage, used: set[Node]) -> list[Line]:
        """`used` has the nodes of the body. A grid's ids are always needed, to turn away the padding."""
        self._global_fences = global_fences(stage.body)
        self._proxy_fences = needs_proxy_fences(stage.body)
        self._is_alone = all(axis.count.arg == 1 for axis in stage.items)
        counts, leaves = {}, {}
        for axis in stage.axes:
            if axis in stage.grid:
                counts[axis] = self.values(axis.count)
            if axis in stage.grid or axis.symbol in used:
                leaves[axis] = self.values.define(axis.symbol, self._widths.work_item(axis.symbol, axis.count))
        has_long_ids = any(leaves[axis].type is I64 for axis in stage.grid)
        self.offsets = pieces.offsets_of(stage, has_long_ids)
        lines = [
            Line("define", {"value": self._id(stage, axis, leaf.type, has_long_ids)}, defines=leaf)
            for axis, leaf in leaves.items()
        ]
        if outside := [infix(">=", COMPARISON, BOOL, leaves[axis], count) for axis, count in counts.items()]:
            test = outside[0]
            for other in outside[1:]:
                test = infix("||", BITWISE, BOOL, test, other)
            lines.append(Line("if", {"condition": test}, blocks=([Line("return")], [])))
        return lines + self._block(_closed(stage.body) if self.target.faulty_barriers else stage.body)

    def _id(self, stage: Stage, axis: Axis, type: Type, has_long_ids: bool) -> Expr:
        """The builtin serves along an axis that is too short ever to be cut."""
        axes = next(each for each in (stage.grid, stage.groups, stage.items) if axis in each)
        number = axes[::-1].index(axis)
        if axes is stage.grid:
            kind, in_runs = "global_id", has_long_ids and axis.count.hi > pieces.RUN
        elif axes is stage.groups:
            items = stage.items[-1].count.arg if stage.items else 1
            kind, in_runs = "group_id", axis.count.hi > pieces.most_groups(number, items)
        else:
            kind, in_runs = "local_id", False
        return Expr(type, 1, f"{self._helpers.use(kind, type, 1) if in_runs else f'get_{kind}'}({number})")

    def _block(self, block: Block) -> list[Line]:
        if self._is_alone:  # It has none to wait for, and PoCL 7 may run what comes before a barrier twice.
            block = tuple(each for each in block if not isinstance(each, Barrier))
        lines = []
        for statement in block:
            if isinstance(statement, Load) and statement in self._plain_reads:
                self.values.stand_for(statement.symbol, self._load(statement.access, statement.fill))
                continue
            lines.append(line := self._statement(statement))
            if isinstance(statement, Load | Store | Atomic):  # A store may be inside its guard.
                (line.blocks[0][0] if line.blocks else line).origin = statement.access.location
            elif isinstance(statement, Raw):
                line.origin = statement.location
        return lines

    def _closed(self, body: Block) -> Block:
        """A loop's body. PoCL may abort if one that has barriers ends in a branch, so there it ends in one more."""
        if not self.target.faulty_barriers:
            return body
        at = max((at for at, each in enumerate(body) if isinstance(each, Barrier)), default=len(body))
        return (*body, body[at]) if any(isinstance(each, If) for each in body[at:]) else body

    def _while(self, body: Block) -> list[Line]:
        """An exit at the top is spelled as the condition to go on, which the template may put in the loop's head."""
        at = next((at for at, statement in enumerate(body) if not isinstance(statement, Read)), 0)
        match body[at : at + 1]:
            case (If(condition, (Jump("break"),), ()),):
                head = self._block(body[:at])
                return [
                    *head,
                    Line("go_on", {"condition": self.values(build.invert(condition))}),
                    *self._block(body[at + 1 :]),
                ]
        return self._block(body)

    def _typed(self, node: Node, type: Type, lanes: int) -> Expr:
        value = self.values(node)
        if node.type is BOOL and lanes > 1:
            return splat(self._speller.mask(value, type), lanes)
        return splat(self._speller.convert(value, type), lanes)

    def _statement(self, statement: Statement) -> Line:
        values = self.values
        match statement:
            case Load(symbol, access, fill):
                return Line("define", {"value": self._load(access, fill)}, defines=values.define(symbol))
            case Store(access, value, stream):
                return self._store(access, value, stream)
            case Prefetch(buffer, offset):
                form = "__builtin_prefetch((const void *)(size_t){0:0})"
                return Line("call", {"value": Expr(buffer.type, 1, form, (self._address(buffer, offset),))})
            case Atomic(symbol, kind, access, value):
                type, space = access.buffer.type, access.buffer.space
                function = self._helpers.use(f"atomic_{kind}", type, 1, space)
                operand = splat(values(value), 2 if kind == "compare_exchange" else 1)
                old = call(function, type, 1, self._address(access.buffer, access.offset), operand)
                if access.mask is not TRUE:
                    old = _guarded(values(access.mask), old, constant(type, type.dtype.type(0).item()))
                return Line("effect", {"value": old}, defines=values.define(symbol))
            case Read(symbol, variable):
                source = self._variables[variable]
                return Line("snapshot", {"value": source}, defines=values.define(symbol))
            case Assign(variable, value, declares):
                type = storage(variable.type, variable.lanes)
                operands = {"value": self._typed(value, type, variable.lanes)}
                if declares:
                    values.types.add(type)
                    self._variables[variable] = Expr(type, variable.lanes, hint=variable.hint, stem="var", trivial=True)
                    return Line("variable", operands, defines=self._variables[variable])
                place = self._variables[variable]
                return Line("assign", {"place": place, **operands}, assigns=frozenset({place}))
            case If(condition, then, otherwise):
                return _compound("if", {"condition": values(condition)}, self._block(then), self._block(otherwise))
            case Loop(symbol, start, stop, step, body, unroll):
                operands = {"start": values(start), "stop": values(stop), "step": values(step)}
                needed = self._widths.counter(symbol, start, stop, step)
                in_tile = bool(symbol.flags & IN_TILE)
                self._plain_reads |= plain_reads(body) if in_tile else set()
                counter = values.define(symbol, I64 if self.target.long_counters and not in_tile else needed)
                counter.small = needed is I32
                self._counters.append(symbol)
                self._alignments.counter(symbol, start, step)
                line = _compound("for", operands, self._block(self._closed(body)))
                self._counters.pop()
                if self.target.bunches_prefetches and any(isinstance(each, Prefetch) for each in body):
                    unroll = unroll or 1
                line.defines, line.details = counter, {"unroll": unroll, "in_tile": in_tile}
                return line
            case Forever(body):
                return _compound("forever", {}, self._while(body))
            case Jump(kind):
                return Line(kind)
            case Barrier():
                return Line(
                    "barrier", details={"global": statement in self._global_fences, "proxy": self._proxy_fences}
                )
            case Comment(text):
                return Line("comment", details={"lines": comment_lines(text)})
            case Print(parts):
                return self._print(parts)
            case Intrinsic(parts, _, helper, type, lanes):
                pointers = (part for part in parts if isinstance(part, Pointer))
                if helper == "copy_async" and all(self._alignments.proves(x.buffer, x.node, lanes) for x in pointers):
                    helper = "aligned_copy_async"
                arguments = ", ".join(f"{'&' * isinstance(part, Variable)}{{{at}}}" for at, part in enumerate(parts))
                function = self._helpers.use(helper, type, lanes, folder=statement.folder, variant=statement.variant)
                return self._raw(statement, f"{function}({arguments});")
            case Raw():
                return self._raw(statement)
        raise AssertionError(f"{statement} should have been simplified away")

    def _pointer(self, buffer: Buffer) -> Expr:
        self.values.types.add(buffer.type)
        return self.buffers.setdefault(buffer, Expr(buffer.type, 1, trivial=True))

    def _address(self, buffer: Buffer, offset: Node) -> Expr:
        """Trivial, like the other expressions that are not plain values, because it must never become a temporary."""
        if offset is ZERO:
            return self._pointer(buffer)
        return Expr(buffer.type, 1, "{0} + {1:2}", (self._pointer(buffer), self.values(offset)), SUM, trivial=True)

    def _place(self, access: Access, qualifier: str) -> Expr | None:
        """The accessed memory as an lvalue, if it can be one."""
        buffer, lanes = access.buffer, access.lanes
        if lanes == 1 and self._counters and self.target.long_counters and buffer.space == "global":
            # LLVM would add the counter to several offsets as one vector, and then take it apart again.
            rest = _without(access.offset, self._counters[-1])
            if rest is not None:
                parts = self._address(buffer, rest), self.values(self._counters[-1])
                return Expr(buffer.type, 1, "{0:0}[{1}]", parts, trivial=True)
        if lanes == 1:
            return Expr(buffer.type, 1, "{0}[{1}]", (self._pointer(buffer), self.values(access.offset)), trivial=True)
        if isinstance(buffer, TileArray) and (
            self.target.clang_vectors or self._alignments.proves(buffer, access.offset, lanes)
        ):
            form = f"{self._helpers.use('at', buffer.type, lanes)}({{0}}[{{1}}])"
            return Expr(buffer.type, lanes, form, (self._pointer(buffer), self.values(access.offset)), trivial=True)
        aligned = self._needs_alignment(access) and self._alignments.proves(access.buffer, access.offset, access.lanes)
        if not aligned and not self.target.clang_vectors:
            return None
        vector = self._helpers.use("aligned" if aligned else "unaligned", buffer.type, lanes)
        form = f"*({buffer.space} {qualifier}{vector} *){{0:0}}"
        return Expr(buffer.type, lanes, form, (self._address(buffer, access.offset),), UNARY, trivial=True)

    def _needs_alignment(self, access: Access) -> bool:
        return self.target.path == "gpu" and access.lanes > 1 and access.buffer.space != "private"

    def _mover(self, verb: str, access: Access) -> str | None:
        """The helper that a GPU needs to move a whole vector in one piece, if any."""
        if not self._needs_alignment(access):
            return None
        if not self._alignments.proves(access.buffer, access.offset, access.lanes):
            return verb
        return f"{verb}_words" if moves_as_words(access.buffer.type, access.lanes) else None

    def _by_lanes(self, verbs: tuple[str, str], access: Access, mask: Node, value: Node) -> Expr:
        """A call of the helper for a masked vector, or of the one that goes lane by lane."""
        buffer, lanes = access.buffer, access.lanes
        verb, offset = verbs[not access.contiguous], self.values(access.offset)
        if not access.contiguous:
            verb, offset = f"{verb}_far" if offset.type is I64 else verb, splat(offset, lanes)
        function = self._helpers.use(verb, buffer.type, lanes, buffer.space)
        operands = (self._typed(mask, buffer.type, lanes), self._typed(value, buffer.type, lanes))
        return call(function, buffer.type, lanes, self._pointer(buffer), offset, *operands)

    def _load(self, access: Access, fill: Node) -> Expr:
        buffer, lanes = access.buffer, access.lanes
        shared, each = split_mask(access.mask)
        if buffer.space == "image":
            value = call("read_imagef", F32, 4, self._pointer(buffer), self._typed(access.offset, I32, 2))
        elif each is not TRUE:
            value = self._by_lanes(("load_masked", "gather"), access, each, fill)
        elif helper := self._mover("load", access):
            function = self._helpers.use(helper, buffer.type, lanes, buffer.space)
            value = call(function, buffer.type, lanes, self._address(buffer, access.offset))
        else:
            value = self._place(access, "const ") or Expr(
                buffer.type, lanes, f"vload{lanes}(0, {{0}})", (self._address(buffer, access.offset),), ATOM
            )
        return value if shared is TRUE else _guarded(self.values(shared), value, self._typed(fill, value.type, lanes))

    def _store(self, access: Access, node: Node, stream: bool) -> Line:
        buffer, lanes = access.buffer, access.lanes
        shared, each = split_mask(access.mask)
        streams = stream and self.target.x86 and buffer.space == "global" and lanes * buffer.type.size >= 16
        if buffer.space == "image":
            at = self._typed(access.offset, I32, 2)
            line = Line(
                "call", {"value": call("write_imagef", F32, 4, self._pointer(buffer), at, self._typed(node, F32, 4))}
            )
        elif each is not TRUE:
            line = Line("call", {"value": self._by_lanes(("store_masked", "scatter"), access, each, node)})
        elif helper := "stream" if streams else self._mover("store", access):
            operands = (self._address(buffer, access.offset), self._typed(node, buffer.type, lanes))
            function = self._helpers.use(helper, buffer.type, lanes, buffer.space)
            line = Line("call", {"value": call(function, buffer.type, lanes, *operands)})
        elif (place := self._place(access, "")) is not None:
            line = Line("assign", {"place": place, "value": self._typed(node, buffer.type, lanes)})
        else:
            operands = (self._typed(node, buffer.type, lanes), self._address(buffer, access.offset))
            line = Line("call", {"value": Expr(buffer.type, lanes, f"vstore{lanes}({{0}}, 0, {{1}})", operands)})
        return line if shared is TRUE else _compound("if", {"condition": self.values(shared)}, [line], [])

    def _print(self, parts: tuple[str | Node, ...]) -> Line:
        text, operands = "", []
        for part in parts:
            if isinstance(part, str):
                text += format_text(part)
            else:
                operands.append(self.values(part))
                text += _PRINT_FORMATS.get(f"{operands[-1].type.kind}{operands[-1].type.size}", "%d")
        return Line("print", {str(number): value for number, value in enumerate(operands)}, {"format": text})

    def _raw(self, raw: Raw, whole: str = "") -> Line:
        form, operands = "", []
        for part in raw.parts:
            match part:
                case str():
                    form += part.replace("{", "{{").replace("}", "}}")
                    continue
                case Value(node, lanes):
                    operands.append(self._typed(node, storage(node.type, lanes), lanes))
                case Pointer(buffer, node):
                    operands.append(self._address(buffer, node))
                case Variable():
                    operands.append(self._variables[part])
            form += f"{{{len(operands) - 1}:0}}"
        changed = frozenset(self._variables[part] for part in raw.parts if isinstance(part, Variable))
        return Line("raw", {"value": Expr(I32, 1, whole or form, tuple(operands), trivial=True)}, assigns=changed)


def _without(total: Node, term: Node) -> Node | None:
    """The rest of a sum, if `term` is one of its terms."""
    if total is term:
        return ZERO
    for at in {Op.ADD: (0, 1), Op.SUB: (0,)}.get(total.op, ()) if total.depth < 16 else ():
        if (rest := _without(total.args[at], term)) is not None:
            return build.rebuild(total, (rest, total.args[1]) if at == 0 else (total.args[0], rest))
    return None


def _guarded(condition: Expr, access: Expr, otherwise: Expr) -> Expr:
    """A scalar condition evaluates only one side, so the access has to stay inside it."""
    access.trivial = True
    return conditional(condition, access, otherwise)


def _compound(kind: str, operands: dict[str, Expr], *blocks: list[Line]) -> Line:
    assigns = frozenset(variable for block in blocks for line in block for variable in line.assigns)
    return Line(kind, operands, assigns=assigns, blocks=blocks)
