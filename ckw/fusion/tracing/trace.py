"""What one run of a function on traced arrays has met."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.errors import ArgumentError, TraceError
from ckw.fusion import graph
from ckw.fusion.graph import DType, Input, Node, Op, Shape, layouts
from ckw.fusion.mistakes import users_line
from ckw.fusion.tracing.handlers import Handlers
from ckw.fusion.tracing.sharing import Member, Sharing
from ckw.fusion.tracing.tape import Tape
from ckw.runtime.api import Constant
from ckw.runtime.jit.specialise import declare
from ckw.runtime.values.arguments import View, c_strides, normalise
from ckw.runtime.values.staging import laid_out
from ckw.writer.api import TensorInfo

# Larger arrays that a function makes for itself are taken not to change while it is traced.
_MAX_COMPARED_BYTES = 2**24


@dataclass
class Source:
    """An array that the kernel may get: a captured `value`, or the call's array number `argument`."""

    name: str
    node: Node
    value: Any = None
    argument: int | None = None
    seen: bytes | None = None


class Trace:
    def __init__(self, handlers: Handlers, shares_host_memory: bool) -> None:
        self.tape, self.handlers = Tape(), handlers
        self.sources: list[Source] = []
        self.scalars: dict[tuple[int, DType], Node] = {}  # By register.
        self.checks: list[tuple[Node, Callable[[], TraceError]]] = []
        self.defining: list[str] = []  # The operators whose definitions are being traced.
        self.functions: list[Any] = []  # Those that will write parts of the kernel.
        self.marks = itertools.count()  # Tags for the values that gradients are taken with respect to.
        self.sharing = Sharing()
        self._shares = shares_host_memory
        self._captured: dict[int, tuple[Any, Source, Member]] = {}
        self._strides: dict[Node, Shape] = {}

    def source(self, name: str, value: Any, argument: int | None = None) -> Source:
        info = declare(value, name, self._shares)
        assert isinstance(info, TensorInfo)
        shape: Any = info.shape
        strides: Any = info.strides or None
        if None in (strides or ()):
            raise ArgumentError(f"'{name}' has a dynamic stride, and a fused function is written for static ones")
        place = Input(len(self.sources), strides or c_strides(shape), isinstance(value, Constant))
        node = graph.make(Op.INPUT, info.dtype, shape, arg=place)
        self.sources.append(Source(name, node, value if argument is None else None, argument))
        return self.sources[-1]

    def capture(self, value: Any) -> Node:
        """An array that the function made, or found in some way that cannot be followed. It is passed by reference."""
        array = normalise(value, "captured")
        small = isinstance(array, np.ndarray) and math.prod(array.shape) * array.itemsize <= _MAX_COMPARED_BYTES
        seen = array.tobytes() if small else None
        if id(value) not in self._captured or self._captured[id(value)][1].seen != seen:
            source = self.source(f"captured{len(self.sources)}", array)
            source.seen = seen
            self._captured[id(value)] = value, source, Member(source.name, array)
        _, source, member = self._captured[id(value)]
        return self.sharing.read(member, source.node)

    def raise_if(self, wrong: Node, kind: type[TraceError], message: str) -> None:
        """For what only the data can tell. `wrong` is one bool, which becomes one more result of the call."""
        self.checks.append((wrong, functools.partial(kind, message, users_line())))

    def finish(self) -> None:
        """An array that the function changed after using it keeps the values that it had then."""
        for source in self.sources:
            if source.seen is not None and source.seen != source.value.tobytes():
                earlier = np.frombuffer(source.seen, source.value.dtype).reshape(source.value.shape)
                source.value = restrided(earlier, source.node.arg.strides)[1]
            source.seen = None

    def scalar(self, register: int, dtype: DType) -> Node:
        dtype.type(self.tape.values[register])
        return self.scalars.setdefault((register, dtype), graph.make(Op.SCALAR, dtype, (), arg=len(self.scalars)))

    def changed_constant(self, value: Any) -> int | None:
        """A register for a Python number that was another when the function last came this far."""
        return None

    def strides(self, node: Node) -> Shape:
        return layouts.infer([node], self._strides)[node]


def restrided(array: Any, strides: Shape) -> tuple[Any, Any]:
    """New memory, and the view of it with these strides and the array's values."""
    view = View(array.shape, strides)
    memory = np.zeros(view.span, array.dtype.newbyteorder("="))
    (copy := laid_out(memory, view))[...] = array
    return memory, copy


active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace:
    if (trace := active.get()) is None:
        raise TraceError(
            "a traced array is used after its fused function has returned; return it instead", users_line()
        )
    return trace
