"""How a debugger sees a kernel being written, and marks the places that it wants to look at."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from ckw.ir.node import TRUE, Node
from ckw.ir.program import Program
from ckw.ir.statements import Comment


@dataclass(frozen=True, eq=False, kw_only=True)
class Probe(Comment):
    """To the writer it is a comment, so it changes nothing about what a kernel may do or means.

    `on` has the rows, or the formula, of a mask of shape `among`: the lanes that are on where they go their own ways.
    """

    text: str = ""
    on: tuple[Node, ...] = (TRUE,)
    among: tuple[int, ...] = ()
    is_formula: bool = False


class Listener(Protocol):
    def began(self, w: Any) -> bool:
        """Whether it wants to hear of this writer."""

    def accessed(self, tensor: Any, area: Any, wanted: Sequence[Node]) -> None:
        """Before a load, store or atomic of these lanes of a region."""

    def ended(self, program: Program, drafts: Sequence[Any]) -> None:
        """With the program as it was written, its large tiles still formulas, and the drafts of its stages."""


listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
