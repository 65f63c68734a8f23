"""The operations that a node can perform."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any


class Op(IntEnum):
    """All are pure and total, with NumPy's meaning. A scalar operand of a vector operation is broadcast."""

    CONST = auto()  # arg: the value
    IOTA = auto()  # the lane numbers 0, 1, 2, ...
    PARAM = auto()  # known on the host at launch; arg: its Component
    SYMBOL = auto()  # defined on the device by a stage or a statement; arg: its default name

    NAMED = auto()  # its operand, under the name in arg
    HOISTED = auto()  # its operand, computed on the host and passed as the parameter named in arg
    SHUFFLE = auto()  # arg: for each lane, (operand, lane of that operand)
    REGROUP = auto()  # the same bytes as lanes of another size; arg: the operand's number of lanes

    ADD = auto()
    SUB = auto()
    MUL = auto()
    NEG = auto()
    MULADD = auto()  # a * b + c on floats, with one rounding or two, whichever is quicker
    DIV = auto()
    FLOORDIV = auto()  # integers; arg: PLAIN or None
    MOD = auto()  # likewise
    MIN = auto()
    MAX = auto()

    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()  # the count wraps, as in OpenCL
    SHR = auto()

    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    SELECT = auto()

    CAST = auto()  # arg: CHECKED or None
    BITCAST = auto()
    CALL = auto()  # arg: a Function
    ACROSS = auto()  # arg: an Across

    COMPLEX = auto()  # of its real and imaginary parts
    PART = auto()  # of a complex leaf; arg: 0 for the real one, 1 for the imaginary

    # Only in the formulas of large tiles. See `ckw.ir.formulas`.
    COORDINATE = auto()
    ELEMENT = auto()  # of an array, at a row and a column
    ARRAY = auto()  # holds the values of its operands; arg: a Recipe
    RESULT = auto()  # an array that is computed from its operands; arg: a Recipe


# A division proven to have a dividend >= 0 and a divisor > 0, so that C's operator gives NumPy's result.
PLAIN = "plain"
# A cast of a Python int, which must fit.
CHECKED = "checked"

COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
ARITHMETIC = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG})
ARRAYS = frozenset({Op.ARRAY, Op.RESULT})
ALIASES = frozenset({Op.NAMED, Op.HOISTED})
# On indices, these may be settled by what is known at one place in a program.
DECIDABLE = COMPARISONS | {Op.MIN, Op.MAX, Op.FLOORDIV, Op.MOD}


@dataclass(frozen=True)
class Function:
    """An OpenCL builtin or a helper template, and how the host computes it on NumPy scalars."""

    name: str
    evaluate: Callable[..., Any]


@dataclass(frozen=True)
class Across:
    """A helper template that takes whole vectors of 2, 4, 8 or 16 `lanes`, and how the host computes it on lists."""

    name: str
    lanes: int
    evaluate: Callable[..., Any]
