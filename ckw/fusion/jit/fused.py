"""`@ckw.fuse`."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MethodType
from typing import Any, overload

from ckw.cl.compile import generate
from ckw.cl.export import export
from ckw.cl.folder import is_anonymous
from ckw.errors import ArgumentError, DeviceError
from ckw.fusion.jit import crowding, dynamic, kernels
from ckw.fusion.jit.explain import describe
from ckw.fusion.jit.program import Job, Pipeline
from ckw.fusion.jit.variant import Variant
from ckw.fusion.mistakes import unsupported
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.arraylikes import plain
from ckw.fusion.tracing.capture import Wrapper
from ckw.fusion.tracing.trace import active, restrided
from ckw.runtime.api import Context, KernelFunction, context
from ckw.runtime.caches import Cache
from ckw.runtime.device.context import existing_context
from ckw.runtime.jit.specialise import declare
from ckw.runtime.launch.entry import to_host
from ckw.runtime.values.arguments import signature
from ckw.writer.api import Kernel, TensorInfo

# Traces that differ only in the numbers that Python branched on or indexed with.
_MAX_VARIANTS = 64
# Counts the changes to the registry, each of which makes every trace out of date.
revision = [0]


@dataclass(frozen=True)
class Bound:
    """`function(*arguments)` does the work of one call. `outputs` are the new arrays among the arguments."""

    function: KernelFunction
    arguments: list[Any]
    outputs: list[Any]
    variant: Variant
    programs: list[Pipeline]  # What the function wrote when it was last traced.


class Fused(Wrapper):
    """What `@ckw.fuse` returns. Every method takes the arguments of a call."""

    def __init__(self, function: Callable[..., Any], name: str | None = None, contract: bool = False) -> None:
        if not callable(function):
            raise ArgumentError(f"ckw.fuse takes a function, but got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.wrapped, self._contract = function, contract
        self.__name__: str = name or getattr(function, "__name__", "fused").replace("<lambda>", "fused")
        self._pinned: dict[str, Any] = {}
        self._variants: Cache[object, list[Variant]] = Cache(256, holds_plans=True)
        self._families: kernels.Families | None = kernels.Families()
        self._last: list[Pipeline] = []  # That of the latest call, if it launched anything.
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<fused {self.__name__}>"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(getattr(self, "__qualname__", self.__name__))

    def __copy__(self) -> Fused:
        made = object.__new__(type(self))
        vars(made).update(vars(self))
        return made

    def pin(self, **choices: Any) -> Any:
        """A new function with these choices fixed, and a kernel for each shape. `emit(...).choices` lists them."""
        made = copy.copy(self)
        made._families = None
        made._pinned, made._variants = {**self._pinned, **choices}, Cache(256, holds_plans=True)
        return made

    def _body(self, *args: Any, **keywords: Any) -> Any:
        """What is traced."""
        return self.wrapped(*args, **keywords)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if active.get() is not None:
            return self._body(*args, **keywords)
        current = context()
        variant, given, values, registers = self._find(current, args, keywords)
        outputs = variant.allocate(current)
        if not variant.idle:
            launcher = variant.launcher or self._launcher(variant)
            launcher.run(current, variant.arguments(values, outputs, registers))
        self._last[:] = () if variant.idle else launcher.current.programs
        return variant.result(given, outputs, registers)

    def _launcher(self, variant: Variant) -> kernels.Launcher | crowding.TwoLaunchers:
        families, pinned, writers, lock = self._families, self._pinned, variant.writers, self._lock

        def launcher(job: Job) -> kernels.Launcher:
            with lock:
                return kernels.Launcher(job, pinned, families.shared(job, writers) if families else None)

        # Pinned choices belong to the job as it is.
        may_change = crowding.constant_slots(variant.job) and not pinned
        variant.launcher = crowding.TwoLaunchers(variant.job, launcher) if may_change else launcher(variant.job)
        return variant.launcher

    def _with_arrays(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with arrays for the lists that stand for them. In a plain function a list stays a list."""
        return args, keywords

    def _find(
        self, current: Context | None, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Variant, Sequence[Any], Sequence[Any], list[Any]]:
        """The variant for a call, its arrays and numbers as given and as the kernel takes them, and its registers."""
        flat, fixed = trees.split_flat((*args, *keywords.values()))
        # Without a context there may be no driver, which `signature` needs.
        kinds = current and signature(flat)
        key: object = (kinds, fixed, *keywords, current, revision[0])
        if found := self._known(key, flat):
            return found[0], flat, flat, found[1]
        given: list[Any] = []
        args, keywords = self._with_arrays(args, keywords)
        structure = tuple([trees.flatten(each, given) for each in args]), trees.flatten(keywords, given)
        values = given
        if kinds is None or [*map(id, given)] != [*map(id, flat)]:
            if not current or (kinds := signature(values)) is None:
                names = self._names(args, keywords)
                values = [
                    x if isinstance(x, TensorInfo) else plain(x, name) for name, x in zip(names, given, strict=True)
                ]
                kinds = (current and signature(values)) or tuple(
                    (type(x), declare(x, name)) for name, x in zip(names, values, strict=True)
                )
            key = (structure, kinds, current, revision[0], "nested")
            if found := self._known(key, values):
                return found[0], given, values, found[1]

        def run(roots: Any, traced: list[Any]) -> Any:
            fill = iter(traced)
            function, fixed_args, fixed_keywords = roots
            filled = [trees.unflatten(each, fill) for each in fixed_args]
            named = trees.unflatten(dict(fixed_keywords), fill)
            before = trees.leaves((filled, named))
            returned = function._body(*filled, **named)
            if [*map(id, before)] != [*map(id, trees.leaves((filled, named)))]:
                unsupported("replacing an item of an argument", "return the new one, or assign to an array's [...]")
            return returned

        with self._lock:
            # The call's own arrays are hidden, so that only those inside other arguments count as captured.
            hidden = trees.transform(lambda x: 0.0 if trees.is_array(x) else x, (args, tuple(keywords.items())))
            shares = current is None or current.shares_host_memory
            variant = Variant(self.__name__, (self, *hidden), run, self._names(args, keywords), values, shares)
            variant.job = replace(variant.job, contract=self._contract)
            others = [each for each in self._variants.get(key, ()) if not each.stale()]
            self._variants.put(key, [variant, *others[: _MAX_VARIANTS - 1]])
        return variant, given, values, variant.registers(values) or []

    def _known(self, key: object, values: Sequence[Any]) -> tuple[Variant, list[Any]] | None:
        for variant in self._variants.get(key, ()):
            if not variant.stale() and (registers := variant.registers(values)) is not None:
                return variant, registers
        return None

    def _names(self, args: Sequence[Any], keywords: dict[str, Any]) -> list[str]:
        try:
            declared = [
                x.name for x in inspect.signature(self.wrapped).parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD
            ]
        except ValueError:
            declared = []
        named = [
            *zip([*declared, *(f"arg{at}" for at in range(len(declared), len(args)))], args, strict=False),
            *keywords.items(),
        ]
        return [path for name, value in named for path in trees.paths(value, name)]

    def _prepare(self, args: tuple[Any, ...], keywords: dict[str, Any], workspace: float = math.inf) -> Bound:
        described = any(isinstance(each, TensorInfo) for each in trees.leaves((args, keywords)))
        current = existing_context()
        if current is None and not described:
            with contextlib.suppress(DeviceError):
                current = context()
        variants: list[Variant] = []

        def bind(tree: Any) -> tuple[Job, list[Any]]:
            variant, _, values, registers = self._find(current, *tree)
            variants.append(variant)
            return variant.job, variant.arguments(values, variant.allocate(None if described else current), registers)

        if any(map(dynamic.is_dynamic, trees.leaves((args, keywords)))):
            writing, arguments = dynamic.writing((args, keywords), bind)
        else:
            job, arguments = bind((args, keywords))
            writing = kernels.exact(job, workspace)
        variant = variants[-1]
        outputs = arguments[len(variant.job.inputs) : variant.job.tensors]
        return Bound(writing.function.pin(**self._pinned), arguments, outputs, variant, writing.programs)

    def bind(self, *args: Any, **keywords: Any) -> Bound:
        """The kernel function behind a call, and its arguments: the arrays it uses, new outputs, then numbers."""
        return self._prepare(args, keywords)

    def _program(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Kernel, Pipeline]:
        bound = self._prepare(args, keywords)
        return bound.function.emit(*bound.arguments), bound.programs[0]

    def emit(self, *args: Any, **keywords: Any) -> Kernel:
        """One kernel with a stage for each launch. The arguments may be `TensorInfo`s, and then no device is needed."""
        return self._program(args, keywords)[0]

    def source(self, *args: Any, **keywords: Any) -> str:
        """The OpenCL C of `emit`."""
        return self.emit(*args, **keywords).source

    def export(self, folder: str | os.PathLike[str], /, *args: Any, **keywords: Any) -> list[Path]:
        """Writes what a kernel's `export` does, and each captured array as NAME.bin, as the kernel reads it."""
        bound = self._prepare(args, keywords)
        if bound.variant.computes_on_host:
            raise ArgumentError(
                f"'{self.__name__}' does arithmetic on its scalar arguments in Python, which an export cannot carry; "
                "pass the result instead, or pass them as 0-d arrays"
            )
        if bound.variant.placement:
            bound.variant.placement.check_apart()
        places = {place.buffer.name: place for place in bound.variant.job.inputs.values()}
        data = {name: restrided(to_host(x), places[name].strides)[0] for name, x in bound.variant.captured().items()}
        kernel, sizes, config = bound.function.for_export(bound.arguments)
        anonymous = self.__name__.endswith("fused") and is_anonymous(self.wrapped)
        return export(kernel, folder, sizes, config, data=data, anonymous=anonymous)

    def kernels(self, *args: Any, **keywords: Any) -> list[Kernel]:
        """One for each launch, in order."""
        whole, program = self._program(args, keywords)
        stages = whole.program.stages if program.steps else ()
        return [generate(replace(whole.program, stages=(stage,)), whole.target, whole.choices) for stage in stages]

    def explain(self, *args: Any, **keywords: Any) -> str:
        """The kernels as text: their loops, what was fused into each, and the bytes that they move."""
        whole, program = self._program(args, keywords)
        return describe(self.__name__, program, len(whole.entries) if program.steps else 0)

    def tune(self, *args: Any, workspace: float | None = None, **keywords: Any) -> Any:
        """Finds the fastest schedules and implementations for this call, and stores them. The arguments are only read.

        Implementations that need more than `workspace` bytes are left out. `mode`, `budget` and the other options
        are those of a kernel's `tune`, unless the function has a parameter of that name.
        """
        own = inspect.signature(self.wrapped).parameters
        known = [name for name in inspect.signature(KernelFunction.tune).parameters if name not in own]
        options = {name: keywords.pop(name) for name in known if name in keywords}
        bound = self._prepare(args, keywords, math.inf if workspace is None else workspace)
        if "reference" not in options and not bound.variant.idle:
            options["reference"] = self._reference(args, keywords)
        return bound.function.tune(*bound.arguments, **options)

    def _reference(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """What tuning checks its candidates against, if not the default configuration."""
        return None


@overload
def fuse(function: Callable[..., Any], *, contract: bool = False) -> Fused: ...
@overload
def fuse(*, contract: bool = False) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(function: Callable[..., Any] | None = None, *, contract: bool = False) -> Any:
    """Runs a NumPy function as a few kernels, with the same shapes, dtypes and values.

    With `contract`, any `a * b + c` may round once, not twice as in NumPy.

    >>> import numpy as np
    >>> @fuse
    ... def softmax(x):
    ...     e = np.exp(x - x.max(axis=-1, keepdims=True))
    ...     return e / e.sum(axis=-1, keepdims=True)
    >>> softmax(np.float32([[1000, 1000, -np.inf]]))
    array([[0.5, 0.5, 0. ]], dtype=float32)
    >>> len(softmax.kernels(np.ones((64, 100), np.float32)))
    1
    """
    decorate = functools.partial(Fused, contract=contract)
    return decorate if function is None else decorate(function)
