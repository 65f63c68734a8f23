"""A fused function as traced for one kind of call: its job, and how a call's values go to the kernel and back."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import DType, Node, Shape, layouts
from ckw.fusion.graph.indices import as_index, axes
from ckw.fusion.jit.crowding import TwoLaunchers
from ckw.fusion.jit.kernels import Launcher
from ckw.fusion.jit.program import Job
from ckw.fusion.lowering.nests import Allocation, Place
from ckw.fusion.mistakes import BadNumberError, unsupported
from ckw.fusion.numpy import HANDLERS
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.array import Storage, Traced, node_of
from ckw.fusion.tracing.arraylikes import plain
from ckw.fusion.tracing.capture import Capture
from ckw.fusion.tracing.numbers import Number, is_number
from ckw.fusion.tracing.sharing import Member
from ckw.fusion.tracing.tape import Computed, Given, Literal
from ckw.fusion.tracing.trace import Source, Trace, active
from ckw.runtime.api import Constant, Context
from ckw.runtime.device import driver
from ckw.runtime.guards.watch import Watch
from ckw.runtime.values.arguments import View, c_strides
from ckw.writer.api import TensorInfo

_FLAG = np.dtype(np.int32)


@dataclass(frozen=True)
class Output:
    """`shape` is in memory order, and `axes` turns that into the result's."""

    dtype: DType
    shape: Shape
    axes: tuple[int, ...] | None
    is_scalar: bool


class Returned:
    """A leaf of the result: one of the outputs, of the call's arrays, or of the registers."""

    def __init__(self, kind: int, position: int) -> None:
        self.kind, self.position = kind, position


def _on_device(value: Any) -> bool:
    return not value.from_host if isinstance(value, Constant) else driver.is_device_array(value)


def _place(name: str, slot: int, node: Node, strides: Shape, constant: bool = False) -> Place:
    view = View(node.shape, strides)
    return Place(Allocation(name, node.dtype, view.span, slot, view.lead, constant), node.shape, strides, view.lead)


class Variant:
    """Traces `run(function, values)`, where `values` are the call's arrays and numbers."""

    def __init__(
        self,
        name: str,
        roots: Any,
        run: Callable[[Any, list[Any]], Any],
        names: Sequence[str],
        values: Sequence[Any],
        shares_host_memory: bool,
    ) -> None:
        self.name = name
        self._numbers = [at for at, value in enumerate(values) if is_number(value)]
        self._snapshots: list[tuple[Any, bytes]] = []
        for substitute in (True, False):
            trace = Trace(HANDLERS, shares_host_memory)
            token = active.set(trace)
            try:
                self._trace(trace, roots, run, names, values, substitute)
                break
            except Exception:
                # The function may need a captured array's values. NumPy then gets the array, and each call checks it.
                self._capture.undo()
                if not substitute or not self._capture.replaced:
                    raise
            finally:
                active.reset(token)
        self._capture.commit()
        self.writers = Watch(trace.functions)
        self.launcher: Launcher | TwoLaunchers | None = None  # Until it is called.

    def _trace(
        self,
        trace: Trace,
        roots: Any,
        run: Callable[..., Any],
        names: Sequence[str],
        values: Sequence[Any],
        substitute: bool,
    ) -> None:
        wrapped: list[tuple[Source, Traced]] = []

        def wrap(name: str, value: Any, position: int | None = None) -> Traced:
            source = trace.source(name, value, position)
            writeable = value.flags.writeable if isinstance(value, np.ndarray) else not isinstance(value, Constant)
            wrapped.append((source, Traced(Storage(source.node, source.node.arg.strides), writeable=writeable)))
            trace.sharing.add(wrapped[-1][1].storage, Member(name, value, position))
            return wrapped[-1][1]

        self._capture = Capture((lambda name, value: wrap(name, plain(value, name))) if substitute else None)
        arguments = [
            Number(trace, trace.tape.add(Given(name, False), value)) if at in self._numbers else wrap(name, value, at)
            for at, (name, value) in enumerate(zip(names, values, strict=True))
        ]
        roots = self._capture.walk(roots)
        self._watch = Watch(self._capture.functions)
        self._snapshots = [(x, x.tobytes()) for x in self._capture.frozen.values() if isinstance(x, np.ndarray)]
        returned = run(roots, arguments)
        results: dict[int, tuple[Any, Node]] = {}

        def leaf(value: Any) -> Any:
            if type(value) is Number:
                return Returned(2, value.register)
            if not trees.is_array(value):
                if trees.holds_traced(value):
                    unsupported(f"returning arrays in a {type(value).__name__}", "use a tuple, dict or dataclass")
                return value
            for source, array in wrapped:
                if array is value and source.argument is not None:
                    return Returned(1, source.argument)
            results.setdefault(id(value), (value, node_of(value)))
            return Returned(0, [*results].index(id(value)))

        self._result = trees.transform(leaf, returned)
        scalars = [getattr(value, "is_scalar", False) for value, _ in results.values()]
        nodes = [node for _, node in results.values()]
        updates = [(source, array.storage) for source, array in wrapped if array.storage.written]
        self._checks = [error for _, error in trace.checks]
        failed = graph.const(0, _FLAG)
        for number, (wrong, _) in reversed([*enumerate(trace.checks, 1)]):
            failed = graph.select(wrong, graph.const(number, _FLAG), failed)
        if trace.checks:
            nodes, scalars = [*nodes, failed], [*scalars, False]
        trace.finish()
        self.placement = trace.sharing.finish(self._capture.unfollowed())
        self._bind(trace, nodes, scalars, updates, graph.cast(failed, graph.BOOL), names, values)

    def _bind(
        self,
        trace: Trace,
        nodes: list[Node],
        scalars: list[bool],
        updates: list[tuple[Source, Storage]],
        failed: Node,
        names: Sequence[str],
        values: Sequence[Any],
    ) -> None:
        """The kernel takes the arrays that are used, then the outputs, then the numbers."""
        changes = []
        for source, storage, box in ((*each, box) for each in updates for box in each[1].boxes()):
            shape = tuple(side.count for side in box)
            at = [each * side.step + side.start for each, side in zip(axes(shape), box, strict=True)]
            # A call that raises leaves its arguments as they were.
            changes.append((source, graph.reindex(graph.select(failed, source.node, storage.node), shape, at), box))
        used = {*graph.postorder([*nodes, *(node for _, node, _ in changes)]), *(x.node for x, _ in updates)}
        self._sources = [each for each in trace.sources if each.node in used]
        self.on_device = any(map(_on_device, [*values, *(each.value for each in self._sources)]))
        self._tape, self._scalars = trace.tape, [(register, dtype.type) for register, dtype in trace.scalars]
        outputs = [f"out{number}" if len(nodes) > 1 + bool(self._checks) else "out" for number in range(len(nodes))]
        outputs[-1:] = ["failed"] if self._checks else outputs[-1:]
        numbers = [names[self._numbers[at]] if at < len(self._numbers) else "number" for at, _ in self._scalars]
        self._names = _identifiers([*(x.name for x in self._sources), *outputs, *numbers])
        inputs = {
            each.node: _place(self._names[slot], slot, each.node, each.node.arg.strides, each.node.arg.constant)
            for slot, each in enumerate(self._sources)
        }
        results, self.outputs = [], []
        for slot, (node, is_scalar) in enumerate(zip(nodes, scalars, strict=True), len(inputs)):
            strides = (
                c_strides(node.shape)
                if self.on_device or not node.size
                else layouts.dense(node.shape, trace.strides(node))
            )
            order = layouts.order(strides) if strides != c_strides(node.shape) else range(node.ndim)
            back = tuple(np.argsort(order).tolist()) if isinstance(order, list) else None
            self.outputs.append(
                Output(node.dtype, tuple(node.shape[axis] for axis in order), back, is_scalar and not self.on_device)
            )
            if node.size:
                results.append((node, _place(self._names[slot], slot, node, strides)))
        boxes = []
        for source, node, box in changes:
            whole = inputs[source.node]
            strides = tuple(stride * side.step for stride, side in zip(whole.strides, box, strict=True))
            start = whole.address([as_index(side.start) for side in box]).constant
            boxes.append((node, Place(whole.buffer, node.shape, strides, start)))
        self.job = Job(self.name, tuple(self._names), len(inputs) + len(nodes), inputs, results, boxes)
        self.idle = not results and not boxes

    def captured(self) -> dict[str, Any]:
        """The arrays that the kernel takes and a call does not bring, by the kernel's names for them."""
        return {name: x.value for name, x in zip(self._names, self._sources, strict=False) if x.argument is None}

    @property
    def computes_on_host(self) -> bool:
        return any(register >= len(self._numbers) for register, _ in self._scalars)

    def stale(self) -> bool:
        """Whether something that the function reached while it was traced has changed since."""
        if self._watch.changed() or self.writers.changed() or self._capture.changed():
            return True
        return bool(self._snapshots) and any(array.tobytes() != seen for array, seen in self._snapshots)

    def registers(self, values: Sequence[Any]) -> list[Any] | None:
        """None if these numbers take the function another way, or if these arrays share memory in another way."""
        if self.placement and not self.placement.holds(values):
            return None
        if not self._numbers:
            return []
        registers = [values[at] for at in self._numbers]
        for at, entry in list(enumerate(self._tape.entries))[len(registers) :]:
            if not isinstance(entry, Literal | Computed):
                return None
            registers.append(
                entry.value if isinstance(entry, Literal) else entry.function(*[registers[x] for x in entry.operands])
            )
        return registers if all(repr(registers[at]) == repr(self._tape.values[at]) for at in self._tape.fixed) else None

    def allocate(self, current: Context | None) -> list[Any]:
        """The outputs, or with no context, their descriptions."""
        if current is None:
            steps = [c_strides(x.shape) for x in self.outputs]
            return [
                TensorInfo(x.dtype, [x.shape[at] for at in x.axes], strides=[own[at] for at in x.axes])
                if x.axes
                else TensorInfo(x.dtype, x.shape)
                for x, own in zip(self.outputs, steps, strict=True)
            ]
        empty = current.pool.empty_device if self.on_device else current.pool.empty_host
        return [
            empty(x.shape, x.dtype) if x.axes is None else empty(x.shape, x.dtype).transpose(x.axes)
            for x in self.outputs
        ]

    def arguments(self, values: Sequence[Any], outputs: list[Any], registers: list[Any]) -> list[Any]:
        arguments = [x.value if x.argument is None else values[x.argument] for x in self._sources] + outputs
        try:
            for register, convert in self._scalars:
                arguments.append(convert(registers[register]))
        except OverflowError as error:
            raise BadNumberError(f"{self.name}: {error}") from None
        return arguments

    def result(self, values: Sequence[Any], outputs: list[Any], registers: list[Any]) -> Any:
        if self._checks and (failed := int(outputs[-1].get() if self.on_device else outputs[-1])):
            raise self._checks[failed - 1]()

        def leaf(each: Any) -> Any:
            if type(each) is not Returned:
                return each
            value = (outputs, values, registers)[each.kind][each.position]
            return value[()] if not each.kind and self.outputs[each.position].is_scalar else value

        return leaf(self._result) if type(self._result) is Returned else trees.transform(leaf, self._result)


def _identifiers(names: Sequence[str]) -> list[str]:
    taken = {"w": None}
    for name in names:
        name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
        name = name if name.isidentifier() and not keyword.iskeyword(name) else f"x{name}"
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count()))
        taken[next(each for each in candidates if each not in taken)] = None
    return [*taken][1:]
