"""A count that all work-items add to. Not every device has 64-bit atomics, so it takes two words."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.ir import build
from ckw.ir.node import LOADED, Node, const, index, symbol
from ckw.ir.statements import Access, Atomic, Buffer, If, Statement
from ckw.ir.types import U32


def atomic(kind: str, words: Buffer, at: int, value: Node) -> Atomic:
    return Atomic(symbol(U32, "old", flags=LOADED), kind, Access(words, index(at), 1), value)


def add(words: Buffer, at: int, amount: Node, then: tuple[Statement, ...] = ()) -> If:
    """Unless the amount is 0, adds it and does the rest."""
    low, carry = atomic("add", words, at, amount), atomic("add", words, at + 1, const(U32, 1))
    wraps = If(build.less(build.add(low.symbol, amount), amount), (carry,))
    return If(build.less(const(U32, 0), amount), (low, wraps, *then))


def total(words: NDArray[Any], at: int) -> int:
    low, high = np.asarray(words[at : at + 2]).tolist()
    return int(low + (high << 32))
