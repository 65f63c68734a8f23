"""What the form of a scalar's graph shows about its value."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ckw.fusion.graph.nodes import GraphNode, MicroOp
from ckw.ir import sizes
from ckw.ir.sizes import Size, prefer

ANY = (-(2**63), 2**63 - 1)
_DEPTH = 12
_MODEST = 2**56


def is_modest(size: Size) -> bool:
    """Whether a size is far from the limits of 64 bits. One that is linear in counters is, as no loop runs so long."""
    terms = size.terms.items() if isinstance(size, sizes.Symbolic) else [((), size)]
    local = sizes.current().local
    named = local.among(size) if local else []
    if all(len(atoms) < 2 and abs(factor) < 2**20 for atoms, factor in terms if atoms) and all(
        x.lo >= 0 for x in named
    ):
        return True
    return prefer(_MODEST - size) and prefer(_MODEST + size)


def of(node: GraphNode, depth: int = _DEPTH) -> tuple[int, int]:
    """The least and the most that an integer or a bool can be."""
    if node.dtype.kind not in "iub":
        return ANY
    full = (0, 1) if node.dtype.kind == "b" else (int(np.iinfo(node.dtype).min), int(np.iinfo(node.dtype).max))
    found = _from_operands(node, depth) if depth else None
    return found if found and full[0] <= found[0] and found[1] <= full[1] else full


def _from_operands(node: GraphNode, depth: int) -> tuple[int, int] | None:
    if node.op is MicroOp.CONST:
        return int(node.arg), int(node.arg)
    if node.op is MicroOp.INDEX and not node.args:
        low, high = node.indices[0].lo, node.indices[0].hi
        fits = prefer(2**31 - 1 - high) and (prefer(low) or prefer(2**31 + low))
        return (0 if prefer(low) else -(2**31), 2**31 - 1) if fits else None
    if node.op not in (MicroOp.MAP, MicroOp.SELECT) or any(x.dtype.kind not in "iub" for x in node.args):
        return None
    *_, a, b = (None, *(of(each, depth - 1) for each in node.args))
    assert b is not None
    name = node.arg.name if node.op is MicroOp.MAP else "select"
    if a is None:
        return b if name == "astype" else (-b[1], -b[0]) if name == "negative" else None
    products = [x * y for x, y in itertools.product(a, b)]
    masks = [each[1] for each in (a, b) if each[0] >= 0]
    return {
        "select": (min(a[0], b[0]), max(a[1], b[1])),
        "add": (a[0] + b[0], a[1] + b[1]),
        "subtract": (a[0] - b[1], a[1] - b[0]),
        "multiply": (min(products), max(products)),
        "remainder": (0, b[1] - 1) if b[0] > 0 else None,
        "bitwise_and": (0, min(masks)) if masks else None,
        "bitwise_or": (0, 2 ** max(masks).bit_length() - 1) if len(masks) == 2 else None,
        "bitwise_xor": (0, 2 ** max(masks).bit_length() - 1) if len(masks) == 2 else None,
        "floor_divide": (min(a[0], 0), max(a[1], 0)) if b[0] > 0 else None,
        "right_shift": (min(a[0], 0), max(a[1], 0)) if b[0] >= 0 else None,
    }.get(name)


def is_positive(node: GraphNode, or_zero: bool = False, depth: int = _DEPTH) -> bool:
    """True only if a real number is, unless it is NaN."""
    if node.op is MicroOp.CONST:
        return node.dtype.kind != "c" and bool(node.arg > 0 or (or_zero and node.arg == 0) or math.isnan(node.arg))
    if node.dtype.kind in "iub":
        return of(node)[0] >= (not or_zero)
    if node.op is not MicroOp.MAP or not depth or node.dtype.kind == "c":
        return False
    name, args = node.arg.name, node.args
    rest = [is_positive(each, True, depth - 1) for each in args]
    if name == "add":
        return all(rest) and (or_zero or any(is_positive(each, False, depth - 1) for each in args))
    if name == "astype":
        return (
            rest[0]
            if or_zero
            else node.dtype.itemsize >= args[0].dtype.itemsize and is_positive(args[0], False, depth - 1)
        )
    is_square = (name == "multiply" and args[0] is args[1]) or (name == "power" and args[1].arg == 2)
    return or_zero and (
        is_square or name in ("absolute", "exp", "square", "sqrt") or (name in ("multiply", "divide") and all(rest))
    )
