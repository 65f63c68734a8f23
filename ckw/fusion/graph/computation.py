"""A whole graph with its inputs and results: what a front end makes, and all that compiling needs."""

from __future__ import annotations

from dataclasses import dataclass

from ckw.fusion.graph.nodes import DType, GraphNode, Shape
from ckw.fusion.graph.steps import Block
from ckw.ir.sizes import Symbol
from ckw.runtime.values.forms import Form


@dataclass(frozen=True)
class Update:
    """New values for part of the input at `position`. They go to every `steps` elements from `starts` on."""

    position: int
    values: GraphNode
    starts: Shape
    steps: Shape


@dataclass(frozen=True)
class Computation:
    """A call brings an array for each input, then a number for each scalar, then an int for each symbol.

    `names` has one for each input, result and scalar. With `contract`, any product may fuse with a sum. The `steps` run
    first, and may write the inputs and the `variables`. The results and updates then read what those hold.

    A part of a larger one may have a `status`, an input of one int32. Its kernel does nothing unless that is 0, and a
    `Check` that fails puts 1 more than its number there.
    """

    name: str
    names: tuple[str, ...]
    inputs: tuple[GraphNode, ...]
    forms: tuple[Form, ...]
    results: tuple[GraphNode, ...]
    updates: tuple[Update, ...] = ()
    scalars: tuple[DType, ...] = ()
    symbols: tuple[Symbol, ...] = ()
    on_device: bool = False
    contract: bool = False
    steps: Block = ()
    variables: tuple[GraphNode, ...] = ()
    status: GraphNode | None = None
