"""`KernelWriter`: declares a kernel's arguments, choices and stages, and emits it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from numpy.typing import DTypeLike

from ckw.cl.compile import generate, optimise
from ckw.cl.kernel import Kernel
from ckw.cl.target import Target
from ckw.errors import TraceError
from ckw.ir import build, formulas
from ckw.ir.arguments import MAX_EXTENT, Argument, Component, ScalarArgument, TensorArgument, TensorInfo, element_type
from ckw.ir.batches import Batches, BatchWindow
from ckw.ir.node import DEVICE, FALSE, ONE, SCALAR, ZERO, Node, index, leaf
from ckw.ir.ops import Op
from ckw.ir.program import Program, Stage
from ckw.ir.statements import Buffer, Comment
from ckw.ir.types import BOOL, F16, F32, INDEX, Type
from ckw.ir.validate import validate
from ckw.writer import probes, widths
from ckw.writer.image import PIXEL, Image
from ckw.writer.large.expand import expand_all
from ckw.writer.layout import Layout, product
from ckw.writer.matrices import Matrices
from ckw.writer.operands import PYTHON_TYPES, as_tile, host_index, scalar_node
from ckw.writer.recorder import Opening, StageDraft
from ckw.writer.routines import Routine
from ckw.writer.scans import Scans
from ckw.writer.standins import number
from ckw.writer.tensor import Tensor
from ckw.writer.tile import Tile, TileLike
from ckw.writer.workitems import stored_as

T = TypeVar("T")


class KernelWriter(Matrices, Scans):
    """Writes one kernel. It needs no device: the default target is portable OpenCL C 1.2.

    `choices` sets the values that `choice` returns. With `contract`, any `a * b + c` may round once, not twice.

    >>> w = KernelWriter("double")
    >>> x = w.tensor("x", TensorInfo("float32", ("n",)))
    >>> i = w.grid(x.dim(0))
    >>> x.store(x.load(i) * 2, i)
    >>> w.emit()
    <Kernel double(x_ptr, x_dim0)>
    """

    def __init__(
        self,
        name: str,
        target: Target | None = None,
        choices: Mapping[str, Any] | None = None,
        *,
        contract: bool = False,
    ) -> None:
        super().__init__(target or Target())
        self.name, self._contract = name, contract
        self.choices: dict[str, tuple[Any, ...]] = {}  # The values of each choice declared so far, the default first.
        self._chosen = dict(choices or {})
        self._must_declare = tuple(self._chosen)
        self._arguments: dict[str, Argument] = {}
        self._parameters: set[Node] = set()
        self._shared: dict[object, Node] = {}  # Named axes and products, so that asking twice gives the same.
        self._batches: Batches | None = None
        if (listener := probes.listener.get()) is not None and listener.began(self):
            self._recorder.listener = listener

    def _argument_type(self, dtype: DTypeLike) -> Type:
        return element_type(dtype)

    def _declare(self, argument: Argument) -> None:
        if argument.name in self._arguments:
            raise TraceError(f"there is already an argument named {argument.name!r}; give each its own name")
        self._arguments[argument.name] = argument

    def _parameter(self, component: Component, type: Type = INDEX, within: tuple[int, int] | None = None) -> Node:
        node = leaf(Op.PARAM, type, component, SCALAR * (component.kind == "value"), within=within)
        self._parameters.add(node)
        return node

    def _hoist(self, kind: str, name: str, node: Node) -> Node:
        if not node.flags:
            return node
        key = (kind, frozenset(node.poly.items()))
        if key not in self._shared:
            self._shared[key] = build.make(Op.HOISTED, INDEX, (node,), name)
        return self._shared[key]

    def tensor(self, name: str, info: TensorInfo, *, fold: bool = True, storage: str = "buffer") -> Tensor:
        """The next argument, a tensor. With `fold=False` every component is a parameter, static or not."""
        if not isinstance(info, TensorInfo):
            raise TraceError(
                f"{info.__class__.__name__} does not describe a tensor; write ckw.TensorInfo(dtype, shape)"
            )
        if storage not in ("buffer", "image2d"):
            raise TraceError(f"storage={storage!r} is not known; use 'buffer' or 'image2d'")
        type, position, image = self._argument_type(info.dtype), len(self._arguments), storage == "image2d"
        if image and (type not in (F16, F32) or not info.shape):
            raise TraceError(
                f"image '{name}' cannot be {type}{list(info.shape)}; use float32 or float16, and at least one axis"
            )
        if image or not fold:
            info = TensorInfo(info.dtype, info.shape, strided=not image)
        buffer = Buffer(name, stored_as(type), "image" if image else "global", position)
        self._declare(TensorArgument(name, info, buffer))
        self._recorder.note_argument(type)

        def size(axis: int, declared: int | str | None) -> Node:
            if isinstance(declared, int) and fold:
                return index(declared)
            key = declared if isinstance(declared, str) else (position, axis)
            if key not in self._shared:
                self._shared[key] = self._parameter(
                    Component(f"{name}_dim{axis}", position, "dim", axis), within=(0, MAX_EXTENT)
                )
            return self._shared[key]

        def place(declared: int | None, component: Component) -> Node:
            return self._parameter(component, within=(-MAX_EXTENT, MAX_EXTENT)) if declared is None else index(declared)

        sizes = tuple(size(*pair) for pair in enumerate(info.shape))
        strides = tuple(
            place(declared, Component(f"{name}_stride{axis}", position, "stride", axis))
            for axis, declared in enumerate(info.strides or ())
        )
        offset = place(
            None if info.dynamic_offset else 0, Component(f"{name}_offset_first_element", position, "offset")
        )
        layout = Layout(sizes, strides or None, offset)
        if image:
            self._recorder.require(
                build.equal(build.mod(sizes[-1], PIXEL), ZERO),
                f"the last axis of image '{name}' must be a multiple of 4",
            )
        return (Image if image else Tensor)(self._recorder, buffer, type, layout, self._hoist)

    def scalar(self, name: str, dtype: DTypeLike) -> Tile:
        """The next argument, a number. With Python's `int`, `float`, `complex` or `bool` as its dtype, it is weak."""
        weak = isinstance(dtype, type) and dtype in PYTHON_TYPES
        own = PYTHON_TYPES[dtype] if weak else self._argument_type(dtype)
        component = Component(name, len(self._arguments), "value")
        self._declare(ScalarArgument(name, own))
        if not weak:
            self._recorder.note_argument(own)
        return Tile([self._parameter(component, own)], (), weak)

    def scratch(self, dtype: DTypeLike, shape: Sequence[TileLike] | TileLike, name: str = "scratch") -> Tensor:
        """A global temporary that carries data from one stage to later ones. It is undefined until written."""
        type = element_type(dtype)
        sizes = [
            host_index(size, "a scratch tensor's size")
            for size in (shape if isinstance(shape, tuple | list) else (shape,))
        ]
        for size in sizes:
            self._recorder.require(
                build.less_equal(ZERO, size), f"the sizes of scratch tensor '{name}' must not be negative"
            )
        self._recorder.scratch.append(Buffer(name, stored_as(type), "global", size=product(sizes)))
        return Tensor(self._recorder, self._recorder.scratch[-1], type, Layout(tuple(sizes)))

    @property
    def given(self) -> set[str]:
        """The names of the choices that have been given values, whether or not they are declared yet."""
        return set(self._chosen)

    def choice(self, name: str, default: T, *others: T) -> T:
        """A constant that the tuner may vary. Declaring a name again returns the same value."""
        values = self.choices.setdefault(name, tuple(dict.fromkeys((default, *others))))
        chosen: T = self._chosen.get(name, values[0])
        return chosen

    def require(self, condition: TileLike, message: str = "a requirement of the kernel does not hold") -> None:
        """Checked on the host before anything runs, and then a fact that the simplifier uses."""
        node = build.cast(scalar_node(as_tile(condition), "a requirement"), BOOL)
        if node.flags & DEVICE:
            raise TraceError(
                "a requirement is checked before the launch; "
                "build it from dimensions, scalars and choices, or use w.if_"
            )
        self._recorder.require(node, message)

    def same_shape(self, *tensors: Tensor) -> tuple[Any, ...]:
        """Requires the tensors to have one shape, and returns it. An axis is static if it is so in any of them."""
        if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise TraceError("w.same_shape takes tensors; pass one or more, and no tiles or scalars")
        first, shape = tensors[0], list(tensors[0].layout.sizes)
        for tensor in tensors[1:]:
            tests = [build.equal(*pair) for pair in zip(shape, tensor.layout.sizes, strict=False)]
            if tensor.ndim != first.ndim or FALSE in tests:
                raise TraceError(
                    f"'{tensor.name}' must have the shape of '{first.name}', {tuple(shape)}, but has "
                    f"{tensor.layout.sizes}"
                )
            self._recorder.require(build.all_of(tests), f"'{tensor.name}' must have the shape of '{first.name}'")
            shape = [known if new.flags else new for known, new in zip(shape, tensor.layout.sizes, strict=True)]
        return tuple(map(number, shape))

    def batches(self, rows: int, *tensors: Tensor, axes: int = 1) -> tuple[Tensor, ...]:
        """Static views of so many rows of tensors whose first `axes` axes pick a row, and may be dynamic.

        Each stage that touches one runs for all such batches side by side, with its own part of the scratch that it
        writes. The last batch is padded with rows that load as `fill` and are never written.
        """
        fits = all(isinstance(each, int) and each > 0 for each in (rows, axes)) and {*map(type, tensors)} == {Tensor}
        if self._batches is not None or not fits:
            raise TraceError("w.batches is called once, as w.batches(rows, x, y, ...), with no images")
        views, windows = [], {}
        for tensor in tensors:
            lead, rest = tensor.layout.sizes[:axes], tensor.layout.sizes[axes:]
            if len(lead) < axes or not tensor.contiguous or product(rest).flags:
                raise TraceError(
                    f"'{tensor.name}' cannot be cut into batches; "
                    f"it must be declared in C order, with dynamic sizes only in its first {axes}"
                )
            tests = map(build.equal, lead, tensors[0].layout.sizes)
            self._recorder.require(
                build.all_of(tests), f"'{tensor.name}' must have as many rows as '{tensors[0].name}'"
            )
            buffer, layout = replace(tensor.buffer), Layout((*[ONE] * (axes - 1), index(rows), *rest))
            windows[buffer] = BatchWindow(tensor.buffer, tensor.layout.offset, product(layout.sizes), product(rest).arg)
            views.append(Tensor(self._recorder, buffer, element_type(tensor.dtype), layout))
        self._batches = Batches(rows, as_tile(tensors[0].dim(*range(axes))).row(0), windows)
        return tuple(views)

    def stage(self, name: str) -> Opening[None]:
        """One launch, with its own grid. Stages run in order; a name that is taken gets a number."""
        return Opening(self._recorder, "stage", self._stage(name))

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        recorder = self._recorder
        if len(recorder.frames) > 1:
            raise TraceError("w.stage is inside another block; stages follow each other at the top level")
        recorder.stage = StageDraft(name)
        try:
            with recorder.block(recorder.stage.frame):
                yield
            recorder.stages.append(recorder.stage)
        finally:
            recorder.stage = recorder.loose

    def routine(self) -> Routine:
        """For stages that run several times on other tensors, and are one function in the source."""
        return Routine(self._recorder, self._parameters)

    def emit(self) -> Kernel:
        """Simplifies and renders what has been written."""
        recorder = self._recorder
        if len(recorder.frames) > 1:
            raise TraceError("w.emit() is inside a block; call it after the last one has ended")
        for kind, location in recorder.unopened.values():
            raise TraceError(
                f"w.{kind} was called without `with`; write `with w.{kind}(...):` and indent its body", location
            )
        if unknown := [name for name in self._must_declare if name not in self.choices]:
            raise TraceError(f"choices= sets {unknown[0]!r}, but the kernel's choices are {list(self.choices)}")
        loose = recorder.loose
        if recorder.stages and (loose.axes or not all(isinstance(each, Comment) for each in loose.frame.statements)):
            raise TraceError("some statements are outside every w.stage; in a kernel with stages, put each inside one")
        stages = _named(recorder.stages or [loose])
        for stage in (each for each in stages if not each.bindings):  # A routine has checked its own.
            validate(stage, self._parameters)
        pointwise = not recorder.stages and self._batches is None and "grid" in loose.ids
        in_place = recorder.footprints.in_place(loose.ids["grid"]) if pointwise else frozenset()
        arguments, requirements = tuple(self._arguments.values()), tuple(recorder.requirements)
        program = Program(self.name, arguments, stages, requirements, in_place, self._contract)
        widths.in_float64.set(False)  # What is computed from now on belongs to no kernel.
        formulas.group_size.set(1)
        if recorder.listener is not None:
            recorder.listener.ended(self._in_batches(program), recorder.stages or [loose])
        return self.compile(self._in_batches(expand_all(program, self.target)))

    def _in_batches(self, program: Program) -> Program:
        return program if self._batches is None else replace(program, stages=self._batches.repeat(program.stages))

    def compile(self, program: Program) -> Kernel:
        """The last part of `emit`."""
        optimised = optimise(program, self.target)
        self._recorder.losses.check(optimised)
        return generate(optimised, self.target, dict(self.choices))


def _named(drafts: Sequence[StageDraft]) -> tuple[Stage, ...]:
    stages: dict[str, Stage] = {}
    for draft in drafts:
        candidates = itertools.chain([draft.name], (f"{draft.name}_{at}" for at in itertools.count(len(stages))))
        name = next(each for each in candidates if each not in stages)
        stages[name] = draft.finished(name)
    return tuple(stages.values())
