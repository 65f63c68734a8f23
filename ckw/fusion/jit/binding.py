"""A fused function's work as an ordinary kernel function, for showing, tuning and exporting it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.fusion.jit.compile import allocate
from ckw.fusion.jit.layout import Arrangement, FusedKernel, JobDefinition, lay_out
from ckw.fusion.jit.setting import Folding
from ckw.fusion.tracing.outcome import Work
from ckw.fusion.tracing.replay import Arithmetic
from ckw.fusion.tracing.trace import Trace, restrided
from ckw.ir import sizes
from ckw.ir.sizes import Assumptions
from ckw.runtime.api import KernelFunction
from ckw.runtime.launch.entry import to_host
from ckw.writer.api import TensorInfo


@dataclass(frozen=True)
class Bound:
    """`function(*arguments)` does the work of one call. `outputs` are the new arrays among the arguments."""

    function: KernelFunction
    arguments: list[Any]
    outputs: list[Any]
    layout: Arrangement
    captured: Mapping[str, int]  # The positions of the arrays that a call does not bring, by name.

    def emit(self) -> FusedKernel:
        kernel = self.function.emit(*self.arguments)
        assert isinstance(kernel, FusedKernel)
        return kernel

    def data(self) -> dict[str, Any]:
        """The memory of the captured arrays, as the kernel reads it."""
        forms = self.layout.forms
        return {
            name: restrided(to_host(self.arguments[at]), forms[at].strides)[0] for name, at in self.captured.items()
        }


def _equal_names(assumptions: Assumptions) -> dict[str, str]:
    """For each symbol that is required to equal an earlier one, that one's name. A caller gives the size just once."""
    names: dict[str, str] = {}
    symbols = list(assumptions.examples)
    for at, later in enumerate(symbols):
        for earlier in symbols[:at]:
            gap = sizes.symbolic(later) - sizes.symbolic(earlier)
            if gap in assumptions.guards and -gap in assumptions.guards:
                names.setdefault(later.name, names.get(earlier.name, earlier.name))
    return names


def _renamed(info: TensorInfo, names: Mapping[Any, str]) -> TensorInfo:
    shape = [names.get(each, each) for each in info.shape]
    return TensorInfo(info.dtype, shape, strides=info.strides, dynamic_offset=info.dynamic_offset)


def bind(
    work: Work, trace: Trace, setting: Folding, pinned: Mapping[str, Any], alone: bool, workspace: float = math.inf
) -> Bound:
    """A kernel that stands `alone` does the arithmetic on its numbers itself, and has the guards as requirements."""
    computation, assumptions = work.computation, setting.assumptions
    with assumptions:
        layout, values = lay_out(computation, assumptions.described), work.values(trace)
    first = len(computation.inputs)
    arrays: Sequence[Any] = values[:first]
    if setting.context is None or any(type(each.value) is TensorInfo for each in trace.sources):
        names = _equal_names(assumptions)
        infos = [_renamed(form.info, names) for form in layout.forms]
        arrays = [info if type(x) is TensorInfo else x for x, info in zip(arrays, infos, strict=False)]
        outputs = infos[first:]
    else:
        outputs = [allocate(setting.context, x, computation.on_device, x.shape) for x in layout.outputs]  # type: ignore[arg-type]
    numbers = dict(zip(computation.names[first + len(computation.results) :], values[first:], strict=False))
    scalars = None
    if alone:
        pairs = list(zip(work.registers, computation.scalars, strict=True))
        arithmetic = Arithmetic(computation.name, trace.tape, pairs, list(numbers))
        numbers, scalars = _distinct(arithmetic.parameters.values(), layout.job.tensors), arithmetic.write
    unbound = layout.unbound([each for each in computation.symbols if each not in trace.tape.symbols])
    definition = JobDefinition(layout, list(numbers), unbound, assumptions, scalars, workspace)
    captured = {computation.names[at]: at for at, each in enumerate(work.sources) if not each.is_argument}
    arguments = [*arrays, *outputs, *numbers.values(), *[int] * len(unbound)]
    return Bound(KernelFunction(definition, True, pinned), arguments, outputs, layout, captured)


def _distinct(parameters: Any, taken: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in parameters:
        name = name if name.isidentifier() else "number"
        while name in found or name in taken:
            name += "_"
        found[name] = value
    return found
