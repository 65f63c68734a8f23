"""Spells each IR operation in OpenCL C, keeping NumPy's meaning where C's differs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ckw.cl.code import ATOM, BITWISE, COMPARISON, CONDITIONAL, PRODUCT, SUM, UNARY, Expr
from ckw.cl.helpers import Helpers, conversion
from ckw.cl.split import chunks
from ckw.cl.syntax import NARROW_NAMES, literal, type_name
from ckw.cl.target import MAX_LANES, Target
from ckw.ir.node import Node
from ckw.ir.ops import ARITHMETIC, COMPARISONS, PLAIN, Op
from ckw.ir.types import BOOL, F32, F64, I32, I64, INDEX, SIGNED, U32, UNSIGNED, Type

_OPERATORS = {
    Op.ADD: ("+", SUM), Op.SUB: ("-", SUM), Op.MUL: ("*", PRODUCT), Op.DIV: ("/", PRODUCT),
    Op.FLOORDIV: ("/", PRODUCT), Op.MOD: ("%", PRODUCT),
    Op.AND: ("&", BITWISE), Op.OR: ("|", BITWISE), Op.XOR: ("^", BITWISE),
    Op.SHL: ("<<", BITWISE), Op.SHR: (">>", BITWISE),
    Op.LT: ("<", COMPARISON), Op.LE: ("<=", COMPARISON), Op.EQ: ("==", COMPARISON), Op.NE: ("!=", COMPARISON),
}  # fmt: skip
_MIRRORED = {"<": ">", "<=": ">="}
_LOGICAL = {Op.AND: "&&", Op.OR: "||", Op.XOR: "!="}
# Of `Target.faulty_builtins`. A huge angle spoils the other lanes; with AVX-512, pow overflows and fmod can hang.
# Besides these, every float2 is padded with undefined lanes, which the optimiser lets spoil the real ones.
_WRONG_FROM_LANES = {("sin", F32): 2, ("cos", F32): 2, ("tan", F32): 2, ("pow", F64): 8, ("fmod", F64): 8}
_MENDED = {"tanh": "saturating_tanh", "log1p": "signed_log1p"}


def constant(type: Type, value: object) -> Expr:
    text = literal(type, value)
    return Expr(type, 1, text, level=UNARY if text[0] in "-(" else ATOM, trivial=True)


def call(function: str, type: Type, lanes: int, *args: Expr) -> Expr:
    return Expr(type, lanes, f"{function}({', '.join(f'{{{number}}}' for number in range(len(args)))})", args)


def splat(value: Expr, lanes: int) -> Expr:
    if value.lanes == lanes:
        return value
    return Expr(value.type, lanes, f"({type_name(value.type, lanes)})({{0}})", (value,), UNARY, trivial=True)


def bitcast(value: Expr, type: Type, lanes: int | None = None) -> Expr:
    lanes = lanes or value.lanes
    if type is value.type:
        return value
    if value.form.startswith("as_") and value.args[0].type is type and value.hint is None:
        return value.args[0]
    return Expr(type, lanes, f"as_{type_name(type, lanes)}({{0}})", (value,), trivial=True)


def infix(operator: str, level: int, type: Type, a: Expr, b: Expr) -> Expr:
    """Compilers warn about mixed bitwise and logical operators without parentheses, so those always get them."""
    loosest = {COMPARISON: SUM, BITWISE: COMPARISON if type is BOOL else UNARY}.get(level)
    left, right = (level, level - 1) if loosest is None else (loosest, loosest)
    if level == BITWISE and f"}} {operator} {{" in a.form and a.level == BITWISE:
        left = BITWISE
    update = (f"{operator}=", "{1}") if level != COMPARISON and type is not BOOL else None
    return Expr(type, max(a.lanes, b.lanes), f"{{0:{left}}} {operator} {{1:{right}}}", (a, b), level, update=update)


def conditional(condition: Expr, a: Expr, b: Expr) -> Expr:
    return _unpromoted(Expr(a.type, a.lanes, "{0:4} ? {1:5} : {2:5}", (condition, a, b), CONDITIONAL))


def _unpromoted(value: Expr) -> Expr:
    """C computes scalar chars and shorts as ints; this makes the result its own type again."""
    if value.lanes > 1 or value.type.size >= 4 or value.type is BOOL:
        return value
    return Expr(value.type, 1, f"({type_name(value.type)})({value.form})", value.args, UNARY, traps=value.traps)


class Speller:
    """`contracts` says whether the source leaves the driver free to fuse what is written with operators."""

    def __init__(self, target: Target, helpers: Helpers, contracts: bool) -> None:
        self._target, self._helpers, self._contracts = target, helpers, contracts
        self._converted: dict[tuple[Expr, Type], Expr] = {}

    def convert(self, value: Expr, type: Type) -> Expr:
        """A numeric conversion, or a change of a mask's width."""
        if value.type is type:
            return value
        if (
            value.trivial
            and value.lanes == 1
            and value.form.lstrip("-").isdigit()
            and type.size == 8
            and type.kind == "i"
        ):
            return constant(type, int(value.form))
        if (value, type) not in self._converted:
            form = conversion(self._target, type, value.lanes)
            scalar = value.lanes == 1
            self._converted[value, type] = Expr(
                type, value.lanes, form, (value,), UNARY if scalar else ATOM, trivial=scalar
            )
        return self._converted[value, type]

    def mask(self, condition: Expr, type: Type) -> Expr:
        """A boolean as 0 or -1 in a signed integer as wide as `type`."""
        signed = SIGNED[type.size]
        if condition.type is not BOOL:
            return self.convert(condition, signed)
        if condition.form in ("true", "false"):
            return constant(signed, -(condition.form == "true"))
        return _unpromoted(Expr(signed, 1, "-{0:1}", (self.convert(condition, signed),), UNARY))

    def operation(self, node: Node, type: Type, args: Sequence[Expr]) -> Expr:
        """`type` is the C type that `node` must have, unless it is a boolean."""
        if node.op is Op.CAST:
            return self._cast(node, type, args[0])
        if node.op in (Op.BITCAST, Op.REGROUP):
            source = self.convert(args[0], SIGNED[8]) if node.args[0].type is INDEX else args[0]
            return bitcast(splat(source, node.arg or node.lanes), type, node.lanes)
        if node.op is Op.ACROSS:
            return self._across(node, type, *args)
        if any(operand.type is INDEX for operand in node.args):
            return self._on_indices(node, type, args)
        return self._same_width(node, type, args)

    def _across(self, node: Node, type: Type, condition: Expr, *values: Expr) -> Expr:
        """The helper is for the type of the values, or else of the mask."""
        lanes, element = node.arg.lanes, values[0].type if values else self._masks([condition])[0].type
        args = (splat(each, lanes) for each in (self.mask(condition, element), *values))
        return call(self._helpers.use(node.arg.name, element, lanes), type, node.lanes, *args)

    def _on_indices(self, node: Node, type: Type, args: Sequence[Expr]) -> Expr:
        """Computes in the width of the widest operand or the result."""
        indices = [arg for arg, operand in zip(args, node.args, strict=True) if operand.type is INDEX]
        needed = {I32 if arg.small else arg.type for arg in indices} | ({type} if node.type is INDEX else set())
        width = I64 if I64 in needed else I32
        promotes = (
            node.lanes == 1
            and node.op in ARITHMETIC | COMPARISONS
            and any(arg.type is I64 and bool(arg.args or not arg.form) for arg in indices)
        )
        if promotes:  # C widens the other operand by itself.
            result = self._same_width(node, I64, args)
            result.small = node.type is INDEX and type is I32
            return result
        result = self._same_width(node, width, [self.convert(arg, width) if arg in indices else arg for arg in args])
        return result if node.type is BOOL else self.convert(result, type)

    def _same_width(self, node: Node, type: Type, args: Sequence[Expr]) -> Expr:
        op, lanes = node.op, node.lanes
        if op is Op.SHUFFLE:
            return self._shuffle(node, args)
        if op is Op.NAMED:
            return Expr(args[0].type, lanes, "{0}", (args[0],), args[0].level, hint=node.arg)
        if op is Op.SELECT:
            return self._select(node, *args)
        if op in COMPARISONS:
            return self._compare(node, args)
        if node.type is BOOL:
            return self._logic(op, lanes, args)
        if op is Op.CALL:
            return self._call(node.arg.name, type, lanes, args)
        if op is Op.MULADD:
            return self._multiply_add(*args)
        if op in (Op.MIN, Op.MAX):
            return self._extreme(node, *args)
        if op in (Op.FLOORDIV, Op.MOD):
            return self._divide(node, type, *args)
        if op in ARITHMETIC and node.type is not INDEX and type.is_integer and (node.lo, node.hi) == (type.lo, type.hi):
            if lanes == 1 and type.size < 4:  # The product of two ushorts can overflow an int.
                args = [self.convert(args[0], U32) if op is Op.MUL else args[0], *args[1:]]
            elif type.kind == "i":  # Signed overflow is undefined.
                unsigned = UNSIGNED[type.size]
                operands = [
                    constant(unsigned, x.arg % (unsigned.hi + 1)) if x.op is Op.CONST else bitcast(arg, unsigned)
                    for x, arg in zip(node.args, args, strict=True)
                ]
                return bitcast(_arithmetic(op, unsigned, lanes, operands), type)
        if op is Op.ADD and node.args[1].op is Op.CONST and type.lo < node.args[1].arg < 0:
            return _arithmetic(Op.SUB, type, lanes, [args[0], constant(type, -node.args[1].arg)])
        return _arithmetic(op, type, lanes, args)

    def _cast(self, node: Node, type: Type, value: Expr) -> Expr:
        source, lanes = node.args[0].type, node.lanes
        if source.is_narrow:
            return call(self._helpers.use(f"from_{NARROW_NAMES[source]}", F32, lanes), F32, lanes, value)
        if type.is_narrow:
            value = call(self._helpers.use("to_odd", F64, lanes), F32, lanes, value) if source is F64 else value
            return call(self._helpers.use(f"to_{NARROW_NAMES[type]}", F32, lanes), type, lanes, value)
        if source is BOOL and lanes > 1:
            one, zero = (splat(constant(type, type.dtype.type(number).item()), lanes) for number in (1, 0))
            return conditional(self.mask(value, type), one, zero)
        return self.convert(value, type)

    def _compare(self, node: Node, args: Sequence[Expr]) -> Expr:
        a, b = args
        operator = _OPERATORS[node.op][0]
        if not node.args[0].flags and operator in _MIRRORED:
            a, b, operator = b, a, _MIRRORED[operator]
        return infix(operator, COMPARISON, SIGNED[a.type.size] if node.lanes > 1 else BOOL, a, b)

    def _masks(self, conditions: Sequence[Expr]) -> list[Expr]:
        widest = next((condition.type for condition in conditions if condition.lanes > 1), I32)
        return [self.mask(condition, widest) for condition in conditions]

    def _logic(self, op: Op, lanes: int, args: Sequence[Expr]) -> Expr:
        if op is Op.NOT:
            return Expr(args[0].type, lanes, "~{0:0}" if lanes > 1 else "!{0:0}", (args[0],), UNARY)
        if lanes == 1:
            return infix(_LOGICAL[op], COMPARISON if op is Op.XOR else BITWISE, BOOL, *args)
        a, b = self._masks(args)
        return infix(_OPERATORS[op][0], BITWISE, a.type, a, b)

    def _select(self, node: Node, condition: Expr, a: Expr, b: Expr) -> Expr:
        if node.type is BOOL and node.lanes > 1:
            a, b = self._masks((a, b))
        if condition.lanes > 1:
            condition = self.mask(condition, a.type)
        return conditional(condition, splat(a, node.lanes), splat(b, node.lanes))

    def _extreme(self, node: Node, a: Expr, b: Expr) -> Expr:
        type, lanes = a.type, node.lanes
        name = "min" if node.op is Op.MIN else "max"
        if type.is_integer and not self._target.clang_vectors:
            return call(name, type, lanes, splat(a, lanes), splat(b, lanes))
        limit = node.args[1]
        # A NaN in `a` fails the test and stays.
        if type.is_integer or (limit.op is Op.CONST and limit.arg == limit.arg):
            test = infix(">" if node.op is Op.MIN else "<", COMPARISON, SIGNED[type.size] if lanes > 1 else BOOL, a, b)
            return conditional(test, splat(b, lanes), splat(a, lanes))
        return call(self._helpers.use(f"{name}imum", type, lanes), type, lanes, splat(a, lanes), splat(b, lanes))

    def _divide(self, node: Node, type: Type, a: Expr, b: Expr) -> Expr:
        dividend, divisor = node.args
        if node.arg == PLAIN or (dividend.lo >= 0 and divisor.lo > 0):
            result = _arithmetic(node.op, type, node.lanes, (a, b))
            result.traps = divisor.lo <= 0
            return result
        if divisor.op is Op.CONST and divisor.arg > 0 and divisor.arg.bit_count() == 1:
            op, operand = (
                (Op.SHR, divisor.arg.bit_length() - 1) if node.op is Op.FLOORDIV else (Op.AND, divisor.arg - 1)
            )
            return _arithmetic(op, type, node.lanes, (a, constant(type, operand)))
        function = self._helpers.use("floor_divide" if node.op is Op.FLOORDIV else "remainder_int", type, node.lanes)
        return call(function, type, node.lanes, splat(a, node.lanes), splat(b, node.lanes))

    def _multiply_add(self, a: Expr, b: Expr, c: Expr) -> Expr:
        lanes = max(a.lanes, b.lanes, c.lanes)
        if self._contracts:
            return Expr(a.type, lanes, "{0:3} + {1:1} * {2:1}", (c, a, b), SUM, update=("+=", "{1:1} * {2:1}"))
        return self._call("fma" if self._target.nvidia else "mad", a.type, lanes, (a, b, c))

    def _call(self, name: str, type: Type, lanes: int, args: Sequence[Expr]) -> Expr:
        if name == "fma" and "fma" in self._target.x86:  # It always contracts there, and the builtin may be slow.
            name = "mad"
        function = self._helpers.own(name, args[0].type, lanes)
        if function is None and self._target.faulty_builtins:
            if (type, lanes) == (F32, 2) or lanes >= _WRONG_FROM_LANES.get((name, type), math.inf):
                each = [self._call(name, type, 1, [_swizzle(arg, [lane]) for arg in args]) for lane in range(lanes)]
                return _vector(type, lanes, each)
            function = self._helpers.use(_MENDED[name], type, lanes) if name in _MENDED else None
        return call(function or name, type, lanes, *(splat(arg, lanes) for arg in args))

    def _shuffle(self, node: Node, args: Sequence[Expr]) -> Expr:
        if node.type is BOOL:
            args = self._masks(args)
        type, lanes = args[0].type, node.lanes
        runs = [
            (args[source], [lane for _, lane in run])
            for source, run in itertools.groupby(node.arg, lambda pick: pick[0])
        ]
        if len(runs) == 1:
            picked = _swizzle(*runs[0])
            return Expr(BOOL, 1, "{0:3} != 0", (picked,), COMPARISON) if node.type is BOOL and lanes == 1 else picked
        # For a list of single bytes, LLVM picks `insertq` on AMD's processors, where that is very slow beside AVX.
        has_no_literal = lanes > MAX_LANES or ("avx2" in self._target.x86 and type.size <= 2 and len(runs) > len(args))
        if len(args) > 2 and has_no_literal and {each.lanes for each in args} == {lanes}:
            return _shuffle_in_turn(args, node.arg)
        is_pair = len(args) == 2 and args[0].lanes == args[1].lanes > 1
        # LLVM makes slow horizontal additions of a sum of `.even` and `.odd` halves.
        has_gaps = len(runs) > 2 or any(run[-1] - run[0] >= len(run) for _, run in runs)
        if self._target.clang_vectors and is_pair and (has_gaps or args[0].lanes > MAX_LANES):
            return _shuffle_pair(args[0], args[1], [source * args[0].lanes + lane for source, lane in node.arg])
        if not node.args[node.arg[0][0]].flags:  # Clang crashes if a constant vector comes first and a swizzle follows.
            runs[:1] = [(runs[0][0], runs[0][1][:1]), (runs[0][0], runs[0][1][1:])]
        pieces = [_swizzle(source, run[chunk.start : chunk.stop]) for source, run in runs for chunk in chunks(len(run))]
        if not node.flags:
            pieces = [args[source] for source, _ in node.arg]
        return _vector(type, lanes, pieces)


def _vector(type: Type, lanes: int, pieces: Sequence[Expr]) -> Expr:
    result = call(f"({type_name(type, lanes)})", type, lanes, *pieces)
    result.level = UNARY
    return result


def _shuffle_pair(a: Expr, b: Expr, lanes: list[int]) -> Expr:
    return Expr(a.type, len(lanes), f"__builtin_shufflevector({{0}}, {{1}}, {', '.join(map(str, lanes))})", (a, b))


def _shuffle_in_turn(sources: Sequence[Expr], picks: Sequence[tuple[int, int]]) -> Expr:
    """Each further source adds its lanes. Until then they are -1, which is any."""
    made, lanes = sources[0], [lane if source == 0 else -1 for source, lane in picks]
    for number, each in enumerate(sources[1:], 1):
        lanes = [
            len(picks) + lane if source == number else old for (source, lane), old in zip(picks, lanes, strict=True)
        ]
        made, lanes = _shuffle_pair(made, each, lanes), [at if old >= 0 else -1 for at, old in enumerate(lanes)]
    return made


def _swizzle(source: Expr, lanes: list[int]) -> Expr:
    if source.lanes == 1:
        return splat(source, len(lanes))
    whole = list(range(source.lanes))
    if lanes == whole:
        return source
    half = source.lanes // 2
    named = {"lo": whole[:half], "hi": whole[half:], "even": whole[::2], "odd": whole[1::2]} if half > 1 else {}
    if source.lanes > MAX_LANES and len(lanes) == 1:
        return Expr(source.type, 1, f"{{0:0}}[{lanes[0]}]", (source,), trivial=True)
    if max(source.lanes, len(lanes)) > MAX_LANES and lanes not in named.values():
        return _shuffle_pair(source, source, lanes)
    suffix = next(
        (name for name, picks in named.items() if picks == lanes), "s" + "".join(f"{lane:x}" for lane in lanes)
    )
    return Expr(source.type, len(lanes), f"{{0:0}}.{suffix}", (source,), trivial=True)


def _arithmetic(op: Op, type: Type, lanes: int, args: Sequence[Expr]) -> Expr:
    if len(args) == 1:
        return _unpromoted(Expr(type, lanes, "-{0:0}" if op is Op.NEG else "~{0:0}", (args[0],), UNARY))
    operator, level = _OPERATORS[op]
    return _unpromoted(
        infix(operator, level, type, splat(args[0], lanes) if op in (Op.SHL, Op.SHR) else args[0], args[1])
    )
