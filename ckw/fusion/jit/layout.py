"""Lays a computation out in memory, and writes its kernel."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ckw.cl.kernel import Kernel
from ckw.fusion.graph import DType, GraphNode, Shape, layouts, shapes
from ckw.fusion.graph.calls import DEFINITION
from ckw.fusion.graph.computation import Computation
from ckw.fusion.graph.indices import as_index
from ckw.fusion.graph.steps import Check, walk
from ckw.fusion.jit import program
from ckw.fusion.jit.program import Job, Pipeline
from ckw.fusion.lowering.nests import Allocation, Place
from ckw.ir import sizes
from ckw.ir.local_sizes import NO_LEAST
from ckw.ir.sizes import Assumptions, Symbol, proven
from ckw.runtime.api import Constant
from ckw.runtime.device import driver
from ckw.runtime.jit.definition import Declaration, Definition, Writer, positional_only
from ckw.runtime.tuning.choices import Config, Space, Wishes
from ckw.runtime.tuning.identity import digest
from ckw.runtime.values.forms import Form
from ckw.writer.api import KernelWriter, Target, Tile
from ckw.writer.operands import as_tile

_STATUS = np.dtype(np.int32)

# From the writer and a tile for each number that the kernel takes, to one for each scalar of the graph.
Scalars = Callable[[KernelWriter, Sequence[Tile]], Sequence[Tile]]


@dataclass(frozen=True)
class NewArray:
    """`shape` is in memory order, and `axes` turns that into the result's."""

    dtype: DType
    shape: Shape
    axes: tuple[int, ...] | None


@dataclass(frozen=True)
class Arrangement:
    """`forms` are those of the kernel's tensors: the inputs, and then the outputs, of which a status is the last."""

    job: Job
    outputs: Sequence[NewArray]
    forms: Sequence[Form]

    @property
    def is_idle(self) -> bool:
        return not self.job.roots and not self.job.steps

    def unbound(self, symbols: Sequence[Symbol]) -> list[Symbol]:
        """Those that are no dimension or stride of a tensor, and so have to be passed as numbers."""
        numbers = [size for form in self.forms for size in (*form.shape, *form.strides, *(-x for x in form.strides))]
        bound = {*map(sizes.as_symbol, numbers)}
        return [each for each in symbols if each not in bound]


def _place(name: str, slot: int, node: GraphNode, form: Form) -> Place:
    backwards = [stride != 0 and proven(-stride) for stride in form.strides]
    reach = [
        (size - 1) * (-x if back else x) for size, x, back in zip(node.shape, form.strides, backwards, strict=True)
    ]
    lead = sum(each for each, back in zip(reach, backwards, strict=True) if back)
    buffer = Allocation(name, node.dtype, 0 if 0 in node.shape else 1 + sum(reach), slot, lead, form.kind is Constant)
    return Place(buffer, node.shape, form.strides, lead)


def lay_out(work: Computation, in_c_order: bool = False) -> Arrangement:
    """Results on the host follow their operands' order in memory, unless they have to be `in_c_order`."""
    names, forms, outputs = work.names, list(work.forms), []
    inputs = {node: _place(names[at], at, node, forms[at]) for at, node in enumerate(work.inputs)}
    natural = layouts.infer(work.results, {})
    results = []
    for slot, node in enumerate(work.results, len(inputs)):
        usual = shapes.c_strides(node.shape)
        strides = usual if in_c_order or work.on_device or 0 in node.shape else layouts.dense(node.shape, natural[node])
        order = range(node.ndim) if strides == usual else layouts.order(strides)
        back = None if strides == usual else tuple(np.argsort(order).tolist())
        outputs.append(NewArray(node.dtype, tuple(node.shape[axis] for axis in order), back))
        kind = driver.Array if work.on_device else np.ndarray
        forms.append(Form(kind, node.dtype, node.shape, strides, dynamic_offset=work.on_device))
        if 0 not in node.shape:
            results.append((node, _place(names[slot], slot, node, forms[slot])))
    updates = []
    for update in work.updates:
        whole = inputs[work.inputs[update.position]]
        strides = tuple(stride * step for stride, step in zip(whole.strides, update.steps, strict=True))
        start = whole.address([*map(as_index, update.starts)]).constant
        updates.append((update.values, Place(whole.buffer, update.values.shape, strides, start)))
    names, status = names[: len(forms)], None
    if work.status is not None:
        status = inputs[work.status].buffer
    elif any(isinstance(step, Check) for step in walk(work.steps)):
        name = next(each for count in range(len(work.names) + 1) if (each := "failed" + "_" * count) not in work.names)
        names, status = (*names, name), Allocation(name, _STATUS, 1, len(forms))
        outputs.append(NewArray(_STATUS, (1,), None))
        kind = driver.Array if work.on_device else np.ndarray
        forms.append(Form(kind, _STATUS, (1,), (1,), dynamic_offset=work.on_device))
    job = Job(work.name, names, inputs, results, updates, work.contract, work.steps, status)
    return Arrangement(job, outputs, forms)


@dataclass(frozen=True, eq=False, repr=False)
class FusedKernel(Kernel):
    """`plan` has the loop nests that it was written from."""

    plan: Pipeline = None  # type: ignore[assignment]


class JobDefinition(Definition):
    """Its kernel takes the layout's tensors, then `numbers`, and then an int for each of `symbols`."""

    mixes_choices = True

    def __init__(
        self,
        layout: Arrangement,
        numbers: Sequence[str],
        symbols: Sequence[Symbol],
        assumptions: Assumptions,
        scalars: Scalars | None = None,
        workspace: float = math.inf,
    ) -> None:
        names = [*layout.job.tensors, *numbers]
        for symbol in symbols:
            wish = symbol.name if symbol.name.isidentifier() else "size"
            names.append(next(each for count in range(len(names) + 1) if (each := wish + "_" * count) not in names))
        super().__init__(layout.job.name, positional_only(names), ())
        self.names, self._layout, self._symbols, self.assumptions = names, layout, symbols, assumptions
        self._scalars, self._workspace = scalars, workspace

    def fingerprint(self) -> str:
        job = self._layout.job
        return digest([hashlib.sha256(job.digest.encode()).hexdigest(), (), *["contract"] * job.contract])

    def plainest(self, space: Space) -> Config:
        return {name: DEFINITION for name, values in space.items() if DEFINITION in values}

    def trace(
        self,
        target: Target,
        names: Sequence[str],
        declarations: Sequence[Declaration],
        config: Config,
        space: Space,
        wishes: Wishes,
    ) -> Kernel:
        job = self._layout.job
        w = Writer(self.name, target, config, space, wishes, job.contract)
        handles = list(map(w.declare, names, declarations))
        first, last = len(job.tensors), len(handles) - len(self._symbols)
        with self.assumptions as assumptions:
            assumptions.nodes = {each: tile.row(0) for each, tile in zip(self._symbols, handles[last:], strict=True)}
            derived = self._bind_symbols(handles[:first])
            for symbol in assumptions.nodes:  # This spares the kernel its tests for empty axes.
                if symbol.lo > NO_LEAST and symbol.lo:
                    w.require(as_tile(sizes.symbolic(symbol)) >= symbol.lo)
            scalars = self._scalars(w, handles[first:last]) if self._scalars else handles[first:last]
            plan = program.plan(job, target, w.choice, self._workspace, w.given)
            program.write(w, plan, handles[:first], scalars)
            for name, tile, size in derived:
                w.require(tile == as_tile(size), f"{name} must be {size!r}")
            for guard in assumptions.guards if assumptions.described else ():
                w.require(as_tile(guard) >= 0, f"'{self.name}' is written for sizes with {guard!r} >= 0")
        kernel = w.emit()
        return FusedKernel(**{each.name: getattr(kernel, each.name) for each in fields(kernel)}, plan=plan)

    def _bind_symbols(self, tensors: Sequence[Any]) -> list[tuple[str, Tile, Any]]:
        """Returns the dynamic dimensions that are not a symbol of their own, with what they must equal."""
        nodes, derived = sizes.current().nodes, []
        for tensor, form in zip(tensors, self._layout.forms, strict=True):
            for axis, size in enumerate(form.shape):
                if (symbol := sizes.as_symbol(size)) is not None:
                    nodes.setdefault(symbol, as_tile(tensor.dim(axis)).row(0))
                elif not isinstance(size, int):
                    derived.append((f"axis {axis} of '{tensor.name}'", tensor.dim(axis), size))
        for tensor, form in zip(tensors, self._layout.forms, strict=True):
            for axis, stride in enumerate(form.strides):
                for sign in (1, -1):
                    if (symbol := sizes.as_symbol(stride * sign)) is not None:
                        nodes.setdefault(symbol, as_tile(tensor.stride(axis) * sign).row(0))
        return derived
