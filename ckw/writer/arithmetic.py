"""The functions behind a tile's operators, and selection."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, overload

import numpy as np

from ckw.errors import TraceError
from ckw.ir import build, poly
from ckw.ir.arguments import MAX_EXTENT
from ckw.ir.node import DEVICE, LOADED
from ckw.ir.ops import Function, Op
from ckw.ir.types import BOOL, F64, I64, INDEX, U64, UNSIGNED
from ckw.writer import rows
from ckw.writer.arrays import full
from ckw.writer.operands import as_tile, elementwise, guess, in_both_widths, in_loops, rows_as
from ckw.writer.standins import as_python_would
from ckw.writer.tile import FUNCTIONS, Tile, TileLike
from ckw.writer.ufunc import (
    TileFunction,
    builtin,
    cast,
    define,
    like_operands,
    primitive,
    promote,
    publish,
    settle,
    widened,
)

_MAX_UNROLLED_POWER = 8
_MAX_PYTHON_EXPONENT = 4096

_fabs, _fmod, _floor = builtin("fabs", np.fabs), builtin("fmod", np.fmod), builtin("floor", np.floor)
_copysign, _sqrt, _pow = builtin("copysign", np.copysign), builtin("sqrt", np.sqrt), builtin("pow", np.power)


def static_value(tile: Tile) -> Any:
    """The Python value of a constant scalar, else None."""
    return tile.row(0).arg if not tile.shape and tile.row(0).op is Op.CONST else None


def where(condition: TileLike, a: TileLike, b: TileLike) -> Tile:
    """`numpy.where`. Both sides are computed, so guard a load with its own `where=`."""
    test, *values = as_tile(condition), as_tile(a), as_tile(b)
    if not test.weak and all(value.weak for value in values) and any(value.type.is_inexact for value in values):
        values = [guess(value) for value in values]
    choose = functools.partial(elementwise, build.select, cast(test, BOOL))
    return like_operands(in_both_widths(choose, promote(np.maximum, values)), (test, *values))


def _comparison(ufunc: np.ufunc, op: Op, swapped: bool = False) -> TileFunction:
    """Integers compare by value whatever their types, as in NumPy, which takes more than a common dtype."""
    compare = primitive(op)

    def function(first: TileLike, second: TileLike) -> Tile:
        operands = (as_tile(second), as_tile(first)) if swapped else (as_tile(first), as_tile(second))
        return like_operands(in_loops(exact, *operands), operands)

    def exact(a: Tile, b: Tile) -> Tile:
        if a.type.is_inexact or b.type.is_inexact:
            floats = [widened(x) for x in promote(np.less, (a, b))]
            result: Tile = in_both_widths(compare, floats)
            return result
        for this, other in ((a, b), (b, a)):
            value = static_value(this) if this.weak else None
            if value is not None and not other.type.lo <= value <= other.type.hi:
                outcome = ufunc(*((value > 0, 0.5) if (this is a) != swapped else (0.5, value > 0)))
                return full(other.shape, bool(outcome))
            if value is not None and other.type is not BOOL:
                return compare(cast(a, other.type), cast(b, other.type))
        if U64 in (a.type, b.type) and "i" in (a.type.kind, b.type.kind):
            signed = a if b.type is U64 else b
            if_negative = op is Op.NE or (op is not Op.EQ and signed is a)
            return where(signed < 0, if_negative, compare(a.astype(np.uint64), b.astype(np.uint64)))
        if INDEX in (a.type, b.type):
            return compare(cast(a, INDEX), cast(b, INDEX))
        return compare(*(x.astype(np.uint8) if x.type is BOOL else x for x in promote(np.less, (a, b))))

    return publish(ufunc, function)


def _on_host(*tiles: Tile) -> bool:
    return all(tile.type is INDEX and not tile.shape and not tile.row(0).flags & DEVICE for tile in tiles)


def _likely_magnitude(tile: Tile) -> int:
    """A launch checks what sizes and scalars make of an index, so those count as modest. Data may be anything."""
    atoms = [atom for row in tile.rows for atom in poly.atoms(row.poly)]
    modest = {atom: (0, 2**16) for atom in atoms if not atom.flags & LOADED and max(-atom.lo, atom.hi) > 2**40}
    return max(builtins.abs(end) for row in tile.rows for end in poly.bounds(row.poly, modest))


def _multiply(a: Tile, b: Tile) -> Tile:
    """A product of indices that may well overflow, as in a hash, is an int64, of which nothing is taken on trust."""
    if a.type is INDEX and not _on_host(a, b) and _likely_magnitude(a) * _likely_magnitude(b) > INDEX.hi:
        a, b = cast(a, I64), cast(b, I64)
    return primitive(Op.MUL, on_bools=Op.AND)(a, b)


def _sum(op: Op) -> TileFunction:
    """Indices that may both be vast, such as two variables, add as int64s, which wrap."""
    combine = primitive(op, on_bools=Op.OR)

    def implementation(a: Tile, b: Tile) -> Tile:
        has_data = a.type is INDEX and any(row.flags & LOADED for row in (*a.rows, *b.rows))
        if has_data and min(_likely_magnitude(a), _likely_magnitude(b)) > MAX_EXTENT:
            a, b = cast(a, I64), cast(b, I64)
        return combine(a, b)

    return implementation


def _accumulate(total: Tile, term: Tile) -> Tile:
    return elementwise(rows.accumulate, total, term) if total.type.is_inexact else _sum(Op.ADD)(total, term)


def _in_python(ufunc: np.ufunc, function: Callable[[int, int], int], a: Tile, b: Tile) -> Tile:
    """Python's own power or shift of two of its ints, computed on the host."""

    def evaluate(first: int, second: int) -> int:
        if not 0 <= second <= _MAX_PYTHON_EXPONENT:
            raise ArithmeticError(
                f"an int's exponent or shift is {second}, not from 0 to {_MAX_PYTHON_EXPONENT}; use a float base"
            )
        return function(first, second)

    try:
        node = build.make(Op.CALL, INDEX, (a.row(0), b.row(0)), Function(ufunc.__name__, evaluate))
    except ArithmeticError as error:
        raise TraceError(str(error)) from None
    return Tile([build.make(Op.HOISTED, INDEX, (node,), ufunc.__name__)], ())


def _float_divmod(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    rest = _fmod(a, b)
    crosses = (rest != 0) & ((b < 0) != (rest < 0))
    quotient = (a - rest) / b - crosses
    whole = _floor(quotient)
    whole = where(quotient == 0, _copysign(quotient, a / b), whole + (quotient - whole > 0.5))
    return where(b == 0, a / b, whole), where(crosses, rest + b, where(rest == 0, _copysign(rest, b), rest))


def _divmod(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    return _float_divmod(a, b) if a.type.kind == "f" else (primitive(Op.FLOORDIV)(a, b), primitive(Op.MOD)(a, b))


def _truncated_remainder(a: Tile, b: Tile) -> Tile:
    if a.type.kind == "f":
        return _fmod(a, b)
    rest = a % b
    return where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _integer_power(base: Any, exponent: Any) -> Any:
    return np.power(base, exponent) if exponent >= 0 else np.power(base, exponent % 2) * (abs(int(base)) == 1)


def _power_by_root(base: Tile, exponent: float) -> Any:
    """For one such as -1.5. No step leaves the range of floats unless the result does."""
    size, whole = builtins.abs(base), cast(as_tile(int(builtins.abs(exponent))), base.type)
    result = _power(size, whole) * _sqrt(size) if exponent > 0 else _power(1 / size, whole) / _sqrt(size)
    return where((base < 0) & (base > -np.inf), np.nan, result)


def _power(base: Tile, exponent: Tile) -> Any:
    value = static_value(exponent)
    if _on_host(base, exponent) and value not in range(_MAX_UNROLLED_POWER + 1):
        if exponent.row(0).hi <= 0:
            return _pow(cast(base, F64), cast(exponent, F64))
        return _in_python(np.power, operator.pow, base, exponent)
    if value is not None and value < 0 and base.type.kind != "f":
        raise TraceError("an integer to a negative power is not defined; convert the base with .astype(np.float32)")
    if value == 0:
        return Tile(rows_as(as_tile(1), base.type, base.shape), base.shape)
    if value in range(1, _MAX_UNROLLED_POWER + 1):
        half = _power(base, cast(as_tile(int(value) // 2), base.type))
        return base if value == 1 else half * half * base if value % 2 else half * half
    if base.type.kind != "f":
        return builtin("power_int", _integer_power)(base, exponent)
    if value in (1.5, 2.5, -0.5, -1.5, -2.5):
        return _power_by_root(base, value)
    return _sqrt(base) if value == 0.5 else 1 / base if value == -1 else _pow(base, exponent)


def _as_index_if_bounded(tile: Tile) -> Tile:
    return cast(tile, INDEX) if all(row.lo > INDEX.lo for row in tile.rows) else tile


def _shift(op: Op) -> TileFunction:
    def implementation(value: Tile, count: Tile) -> Any:
        bits, amount = 8 * value.type.size, static_value(count)
        if value.type is INDEX:
            if amount is not None and 0 <= amount < 32:
                return value * 2**amount if op is Op.SHL else value // 2**amount
            if _on_host(value, count):
                if op is Op.SHL:
                    return _in_python(np.left_shift, operator.lshift, value, count)
                return _in_python(np.right_shift, operator.rshift, value, count)
            return _as_index_if_bounded(implementation(cast(value, I64), cast(count, I64)))
        within = count.astype(UNSIGNED[value.type.size].dtype) < bits
        if op is Op.SHR and value.type.kind == "i":
            return primitive(op)(value, where(within, count, bits - 1))
        return where(within, primitive(op)(value, count), 0)

    return implementation


def _absolute(x: Tile) -> Any:
    return _fabs(x) if x.type.kind == "f" else maximum(x, -x) if x.type.kind == "i" else x


def _logical(ufunc: np.ufunc, combine: Callable[..., Tile]) -> TileFunction:
    def function(*values: TileLike) -> Tile:
        tiles = [as_tile(value) for value in values]
        return like_operands(combine(*(cast(tile, BOOL) for tile in tiles)), tiles)

    return publish(ufunc, function)


add = define(np.add, _sum(Op.ADD))
# `total + term` as a step in a sum: a term that is a product may fuse with it.
accumulate: TileFunction = define(np.add, _accumulate, name="add")
subtract = define(np.subtract, _sum(Op.SUB))
multiply = define(np.multiply, _multiply)
divide = true_divide = define(np.divide, primitive(Op.DIV))
divmod = define(np.divmod, _divmod)
floor_divide = define(
    np.floor_divide, lambda a, b: _float_divmod(a, b)[0] if a.type.kind == "f" else primitive(Op.FLOORDIV)(a, b)
)
remainder = mod = define(
    np.remainder, lambda a, b: _float_divmod(a, b)[1] if a.type.kind == "f" else primitive(Op.MOD)(a, b)
)
fmod = define(np.fmod, _truncated_remainder)
power = pow = define(np.power, _power)
float_power = define(np.float_power, _power)
negative = define(np.negative, primitive(Op.NEG))
positive = define(np.positive, lambda x: x)
absolute = abs = define(np.absolute, _absolute)
maximum = define(np.maximum, primitive(Op.MAX, on_bools=Op.OR))
minimum = define(np.minimum, primitive(Op.MIN, on_bools=Op.AND))

bitwise_and = define(np.bitwise_and, primitive(Op.AND))
bitwise_or = define(np.bitwise_or, primitive(Op.OR))
bitwise_xor = define(np.bitwise_xor, primitive(Op.XOR))
invert = bitwise_not = bitwise_invert = define(np.invert, primitive(Op.NOT))
left_shift = bitwise_left_shift = define(np.left_shift, _shift(Op.SHL))
right_shift = bitwise_right_shift = define(np.right_shift, _shift(Op.SHR))
logical_and = _logical(np.logical_and, operator.and_)
logical_or = _logical(np.logical_or, operator.or_)
logical_xor = _logical(np.logical_xor, operator.xor)
logical_not = _logical(np.logical_not, operator.invert)

less = _comparison(np.less, Op.LT)
less_equal = _comparison(np.less_equal, Op.LE)
greater = _comparison(np.greater, Op.LT, swapped=True)
greater_equal = _comparison(np.greater_equal, Op.LE, swapped=True)
equal = _comparison(np.equal, Op.EQ)
not_equal = _comparison(np.not_equal, Op.NE)


def clip(x: TileLike, min: TileLike = None, max: TileLike = None) -> Tile:
    """`numpy.clip`. A bound may be None, and NaN passes through."""
    tile = as_tile(x)
    for limit, apply, end in ((min, maximum, tile.type.lo), (max, minimum, tile.type.hi)):
        if limit is not None:
            bound = as_tile(limit)
            is_int = bound.weak and bound.type is INDEX and tile.type.is_integer and not tile.weak
            tile = apply(tile, apply(bound, end) if is_int else bound)  # An int may lie beyond the dtype's range.
    return tile


def fma(a: TileLike, b: TileLike, c: TileLike) -> Tile:
    """`a * b + c`, with one rounding if they are floats."""
    tiles = [as_tile(value) for value in (a, b, c)]
    plain: Tile = tiles[0] * tiles[1] + tiles[2]
    if plain.type.kind != "f":
        return plain
    typed = [settle(tile, plain.type, plain.wide is not None) for tile in tiles]
    working = [widened(tile) for tile in typed]
    return like_operands(cast(in_both_widths(builtin("fma", _fused), working), plain.type), tiles)


def _fused(a: Any, b: Any, c: Any) -> Any:
    if not math.isfinite(plain := a * b + c):
        return plain
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    return float(exact) if exact else plain


@overload
def cdiv(a: int, b: int) -> int: ...
@overload
def cdiv(a: TileLike, b: TileLike) -> Any: ...
def cdiv(a: TileLike, b: TileLike) -> Any:
    """`a / b` rounded up. Python ints give a Python int.

    >>> cdiv(10, 4)
    3
    """
    return as_python_would(lambda a, b: -(-a // b), _cdiv, a, b)


def _cdiv(first: TileLike, second: TileLike) -> Tile:
    a, b = as_tile(first), as_tile(second)
    if a.type is INDEX and b.type is INDEX and all(row.lo >= 0 for row in b.rows):
        return (a + (b - 1)) // b
    return a // b + (a % b != 0)


def round_up(value: TileLike, multiple: TileLike) -> Any:
    """The least multiple of `multiple` that is not below `value`.

    >>> round_up(10, 4)
    12
    """
    return cdiv(value, multiple) * multiple


FUNCTIONS[np.where], FUNCTIONS[np.clip] = where, clip
