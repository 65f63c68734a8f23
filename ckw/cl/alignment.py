"""Proves that a vector access is aligned, which a GPU needs to move it in one piece.

Local arrays and scratch start on a boundary. An argument is taken to, with its offset, and the launch checks that: a
call in which one does not gets the wide build, which assumes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ckw.cl.target import Target
from ckw.ir.node import Node
from ckw.ir.ops import Op
from ckw.ir.program import Bindings
from ckw.ir.statements import Buffer
from ckw.ir.types import Type

BOUNDARY = 16


def vector_alignment(type: Type, lanes: int) -> int:
    """A boundary, or the vector's own size if that is less."""
    return min(BOUNDARY, type.size * lanes)


def moves_as_words(type: Type, lanes: int) -> bool:
    """Whether an aligned vector has too many small lanes for a GPU to move it in one piece as it is."""
    return type.size < 4 and lanes > 4


def array_extent(array: Buffer, target: Target) -> dict[str, int]:
    """The size and alignment to declare.

    PoCL 3.0 may lay the work-items' copies of a private array end to end, and still take each to be aligned.
    """
    size, alignment = max(1, array.size.arg if array.size else 1), max(array.alignment, target.vector_bytes)
    if array.space == "private":
        size += -size % (BOUNDARY // array.type.size)
        alignment = math.gcd(alignment, size * array.type.size)
    return {"size": size, "alignment": alignment}


class Alignments:
    """For one function. What it proves holds for each of the stages that have these `bindings`."""

    def __init__(self, wide: bool, bindings: Sequence[Bindings]) -> None:
        self.assumed: set[Buffer] = set()
        self._wide, self._bindings = wide, bindings
        self._counters: dict[Node, tuple[Node, Node]] = {}
        self._divisors: dict[tuple[Node, Buffer], int] = {}

    def counter(self, symbol: Node, start: Node, step: Node) -> None:
        self._counters[symbol] = start, step

    def proves(self, buffer: Buffer, offset: Node, lanes: int) -> bool:
        """Whether a vector starts on a multiple of its `vector_alignment`."""
        if self._divisor(offset, buffer) * buffer.type.size % vector_alignment(buffer.type, lanes):
            return False
        arguments = [real for each in self._bindings if (real := each.buffer(buffer)).argument is not None]
        if not self._wide:
            self.assumed.update(arguments)
        return not (arguments and self._wide)

    def _divisor(self, node: Node, buffer: Buffer) -> int:
        """A number that always divides this index, or 0 if the index is 0."""
        if (node, buffer) not in self._divisors:
            terms = (factor * math.prod(self._of_atom(x, buffer) for x in term) for term, factor in node.poly.items())
            self._divisors[node, buffer] = math.gcd(*terms)
        return self._divisors[node, buffer]

    def _of_atom(self, atom: Node, buffer: Buffer) -> int:
        if atom in self._bindings[0].numbers:
            if (atom, buffer) not in self._divisors:
                each = (self._divisor(x.numbers[atom], x.buffer(buffer)) for x in self._bindings)
                self._divisors[atom, buffer] = math.gcd(*each)
            return self._divisors[atom, buffer]
        if atom.op is Op.PARAM and atom.arg.kind == "offset":
            own = all(each.buffer(buffer).argument == atom.arg.argument for each in self._bindings)
            return BOUNDARY // (buffer.type.size * buffer.parts) if own else 1
        # A remainder is the dividend less a multiple of the divisor.
        parts = atom.args if atom.op in (Op.MOD, Op.MIN, Op.MAX) and atom.depth < 64 else self._counters.get(atom)
        return math.gcd(*(self._divisor(each, buffer) for each in parts)) if parts else 1
