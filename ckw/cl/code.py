"""C expressions and statements whose spelling is decided, but not yet which values get a name, or where."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckw.errors import Location
from ckw.ir.types import Type

# How loosely an expression binds. In a form, "{0:2}" puts operand 0 in parentheses if it is looser than PRODUCT.
ATOM, UNARY, PRODUCT, SUM, COMPARISON, BITWISE, CONDITIONAL = range(7)


@dataclass(eq=False, slots=True)
class Expr:
    """`type` is the C type of a lane: a vector of booleans is a signed integer vector of 0 and -1.

    A leaf has no form, and gets its name when the statement that defines it is scheduled.
    """

    type: Type
    lanes: int
    form: str = ""
    args: tuple[Expr, ...] = ()
    level: int = ATOM
    hint: str | None = None  # The author's name for it, which also earns it a line of its own.
    stem: str = "t"  # The name to give it otherwise.
    trivial: bool = False  # Cheaper to repeat than to name.
    small: bool = False  # An index that is held in 64 bits, though 32 would do.
    traps: bool = False  # Must not move ahead of the condition that guards it.
    update: tuple[str, str] | None = None  # The operator and form of `operand 0 op= ...`.


@dataclass(eq=False, slots=True)
class Line:
    """A statement. `kind` picks its template, `defines` is the leaf it declares, `assigns` the variables it changes."""

    kind: str
    operands: Mapping[str, Expr] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    defines: Expr | None = None
    assigns: frozenset[Expr] = frozenset()
    blocks: tuple[list[Line], ...] = ()
    origin: Location | None = None
