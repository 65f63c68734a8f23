"""What one run of a function on traced arrays has met."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ckw.errors import TraceError
from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, Input, MapFunction, MicroOp, Shape, evaluate, extents, layouts
from ckw.fusion.mistakes import BadNumberError, users_line
from ckw.fusion.tracing.draft.recorder import Flow
from ckw.fusion.tracing.handlers import Handlers, Table
from ckw.fusion.tracing.patterns import triangular, uniform
from ckw.fusion.tracing.sharing import Member, Sharing
from ckw.fusion.tracing.tape import Given, OnDevice, Tape
from ckw.ir import node as ir
from ckw.ir import sizes
from ckw.runtime.api import Constant, Context
from ckw.runtime.guards import Observer, unobserved
from ckw.runtime.guards.reads import Path
from ckw.runtime.launch.entry import to_host
from ckw.runtime.values.arguments import View, normalise
from ckw.runtime.values.forms import Form
from ckw.runtime.values.staging import laid_out


class Setting(Protocol):
    """What a trace needs of the function that it is made for."""

    handlers: Handlers
    makers: Handlers
    definitions: Table
    keeps_loops: bool
    context: Context | None

    @property
    def operators(self) -> Mapping[str, Any]: ...

    def form(self, name: str, array: Any) -> Form:
        """With symbols for the sizes that are to be dynamic."""

    def has_varied(self, name: object, number: Any) -> bool:
        """Whether a number has had another value in an earlier trace."""

    def run(self, trace: Trace, nodes: Sequence[GraphNode], in_full: bool = False) -> list[Any]:
        """Computes some arrays on the device now, before the trace has ended. No argument is written.

        If it is `in_full`, the checks so far are made, and the functions on the host are called.
        """


@dataclass
class Source:
    """An array that the kernel may get. Later calls find theirs in `variable`, or without one, take `value` again.

    It is an argument, or captured along a `path`, or else the trace's own copy of one that it cannot watch.
    """

    name: str
    node: GraphNode
    form: Form
    value: Any
    variable: str | None = None
    path: Path | None = None
    is_argument: bool = False


class Trace:
    def __init__(self, setting: Setting, seen: Observer) -> None:
        self.setting, self.seen, self.handlers, self.operators = setting, seen, setting.handlers, setting.operators
        self.tape = Tape()
        self.sources: list[Source] = []
        self.scalars: dict[tuple[int, DType], GraphNode] = {}  # By register.
        self._from_arguments: set[GraphNode] = set()
        self.flow = Flow()
        self.is_wording = False  # Whether a message for people is being made, which needs no true values.
        self.defining: list[str] = []  # The operators whose definitions are being traced.
        self.marks = itertools.count()  # Tags for the values that gradients are taken with respect to.
        self.differentiating = 0  # How many functions are running whose gradient is being taken.
        self.sharing = Sharing()
        self.blind = 0  # How many functions are running that are the user's, and cannot be watched.
        # While a function of tiles is traced: by register, the numbers that it uses, as the IR has them.
        self.tile_operands: dict[int, ir.Node] | None = None
        # By the id of an array that owns memory and has been promoted: it, and what gives stand-ins for its views.
        self.promoted: dict[int, tuple[NDArray[Any], Callable[[NDArray[Any]], Any]]] = {}
        self.as_target: Callable[[Any], Any] | None = None  # Promotes an array that is about to be written.
        self.packed: dict[GraphNode, Any] = {}  # The `PackedForm` of the values of each quantized matrix.
        self._copies: dict[int, tuple[Any, Source]] = {}
        self._constants = itertools.count()
        self._strides: dict[GraphNode, Shape] = {}

    @property
    def why_unrolled(self) -> str | None:
        """Why no loop or branch can be kept here, if none can."""
        if self.differentiating:
            return "a gradient is being taken"
        if self.defining or self.tile_operands is not None:
            return "this defines an operator or a function of tiles"
        return None if self.setting.keeps_loops else "the result has to be a fixed list of kernels"

    def source(self, name: str, array: Any, form: Form | None = None) -> Source:
        form = form or self.setting.form(name, array)
        place = Input(len(self.sources), form.strides, form.kind is Constant)
        node = graph.make(MicroOp.INPUT, form.dtype.newbyteorder("="), form.shape, arg=place)
        self.sources.append(Source(name, node, form, array))
        return self.sources[-1]

    def stand_in(self, value: Any) -> Any:
        """The traced array that a NumPy array has turned into, if it has. Any other value is itself."""
        found = self.promoted.get(id(owner_of(value))) if self.promoted and type(value) is np.ndarray else None
        return value if found is None else found[1](value)

    def capture(self, value: Any) -> GraphNode:
        """An array that the function made, or found in some way that cannot be followed, with the values it has now."""
        array, known = normalise(value, "captured"), self._copies.get(id(value))
        on_host = isinstance(array, np.ndarray)
        if known is None and on_host and (node := uniform(self, array) or triangular(array)) is not None:
            return self.sharing.read(Member("captured", array), node) if self.seen.doubt else node
        if known is None or (on_host and not _same(known[1].value, array)):
            known = value, self.source(f"captured{len(self.sources)}", snapshot(array) if on_host else array)
            self._copies[id(value)] = known
        source = known[1]
        return self.sharing.read(Member(source.name, array), source.node) if self.seen.doubt else source.node

    def _reads_arguments(self, root: GraphNode) -> bool:
        """Or variables. The search starts near the root, as an unrolled loop asks about ever longer graphs."""
        pending, seen = [root], {root}
        for node in pending:
            is_input = node.op is MicroOp.INPUT and (node.arg.slot < 0 or self.sources[node.arg.slot].is_argument)
            if is_input or node in self._from_arguments:
                self._from_arguments.add(root)
                return True
            pending += (new := [each for each in node.args if each not in seen])
            seen.update(new)
        return False

    def knows(self, node: GraphNode) -> bool:
        """Whether an array follows from no argument, so that it has `values`."""
        if self._reads_arguments(node) or evaluate.needs(node) is None or has_gradient(node):
            return False
        return not (self.flow.local.most and self.flow.local.most.keys() & evaluate.symbols_in(node))

    def is_own(self, node: GraphNode) -> bool:
        """Whether it follows from nothing but numbers, and arrays that the function made."""
        inputs = (each for each in graph.postorder([node]) if each.op is MicroOp.INPUT)
        return self.knows(node) and all(self.sources[each.arg.slot].path is None for each in inputs)

    def values(self, node: GraphNode) -> NDArray[Any] | None:
        """Those of an array that follows from no argument. The trace then holds only for the same values."""
        node, rely = self.flow.steady(node)
        if not self.knows(node):
            self.flow.want(node)
            return None
        rely()
        leaves = evaluate.needs(node) or []
        sources = {each: self.sources[each.arg.slot] for each in leaves if each.op is MicroOp.INPUT}
        for source in (each for each in sources.values() if each.path is not None):
            if type(source.value) is Constant:
                self.seen.follow(source.value, "{}.serial", source.value.serial, replace=False)
            else:
                self.seen.check_contents(Path(source.value, str(source.variable), source.name))
        for symbol in evaluate.symbols_in(node):
            sizes.current().fix(sizes.symbolic(symbol))
        given = {
            x: each.value if isinstance(each.value, np.ndarray) else to_host(each.value) for x, each in sources.items()
        }
        numbers = ((at, dtype, each) for (at, dtype), each in self.scalars.items() if each in leaves)
        return evaluate.evaluate(node, given | {each: dtype.type(self.tape.fix(at)) for at, dtype, each in numbers})

    def computed_now(self, node: GraphNode) -> NDArray[Any] | None:
        """Any array's values, for code that cannot be watched as it writes to an array of its own."""
        return self.setting.run(self, [node])[0] if self.blind and not has_gradient(node) else None

    def raise_if(self, wrong: GraphNode, kind: type[TraceError], message: str) -> None:
        """For what only the data can tell. `wrong` is one bool."""
        self.flow.check(wrong, functools.partial(kind, message, users_line()))

    def _converted(self, number: OnDevice, dtype: DType) -> GraphNode:
        """As NumPy takes a Python number, which it does not wrap."""
        node = number.node
        if node.dtype.kind == "i" and dtype.kind in "iu":
            (low, high), limits = extents.of(node), np.iinfo(dtype)
            for test, limit, is_open in (
                (np.less, limits.min, low < limits.min),
                (np.greater, limits.max, high > limits.max),
            ):
                if is_open and (
                    number.size is None or not sizes.prefer((number.size - limit) * (1 if test is np.less else -1))
                ):
                    wrong = graph.apply(MapFunction(test), graph.BOOL, node, graph.const(limit, node.dtype))
                    self.raise_if(wrong, BadNumberError, f"a Python integer is out of bounds for {dtype}")
        return graph.cast(node, dtype)

    def scalar(self, register: int, dtype: DType) -> GraphNode:
        if type(entry := self.tape.entries[register]) is OnDevice:
            return self._converted(entry, dtype)
        try:
            dtype.type(self.tape.values[register])
        except OverflowError:  # It is raised again, and recorded.
            self.tape.compute(dtype.type, [register])
        return self.scalars.setdefault((register, dtype), graph.make(MicroOp.SCALAR, dtype, (), arg=len(self.scalars)))

    def changed_constant(self, value: Any) -> int | None:
        """A register for a Python number that was another when the function last came this far.

        That can happen only once it has done something unseen, such as drawing a random number.
        """
        if self.seen.doubt is None or not self.setting.has_varied(next(self._constants), value):
            return None
        return self.tape.add(Given(f"number{len(self.tape.entries)}", True), value)

    def strides(self, node: GraphNode) -> Shape:
        return layouts.infer([node], self._strides)[node]


def has_gradient(node: GraphNode) -> bool:
    """Whether one is being taken through it, which its bare values would lose."""
    return any(each.op is MicroOp.COPY and each.arg is not None for each in graph.postorder([node]))


def owner_of(array: NDArray[Any]) -> NDArray[Any]:
    """The last array among its bases."""
    link: Any = array
    while (link := getattr(link, "base", None)) is not None:
        array = link if type(link) is np.ndarray else array
    return array


def _same(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()


def snapshot(array: NDArray[Any]) -> NDArray[Any]:
    """A copy with the same strides, unless they leave gaps."""
    view = View.of(array)
    return restrided(array, view.strides)[1] if view and 0 < view.span <= view.size else array.copy("K")


def restrided(array: Any, strides: Sequence[Any]) -> tuple[Any, Any]:
    """New memory, and the view of it with these strides and the array's values."""
    view = View(array.shape, tuple(strides))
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


def outside_the_trace(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Calls it as if no fused function were being traced."""
    token = active.set(None)
    try:
        with unobserved():
            return function(*args, **keywords)
    finally:
        active.reset(token)
