"""Which dimensions and strides of a call fold into its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ckw.cl.kernel import Kernel
from ckw.cl.target import Target
from ckw.errors import ArgumentError, LimitError, RequirementError
from ckw.ir.arguments import TensorInfo
from ckw.ir.types import BY_DTYPE
from ckw.runtime.caches import Cache
from ckw.runtime.guards.watch import Watch
from ckw.runtime.jit.definition import Declaration, Definition
from ckw.runtime.tuning.choices import Config, Space, Wishes
from ckw.runtime.values.arguments import View, is_tensor
from ckw.runtime.values.constants import Constant
from ckw.runtime.values.keys import keywords_key
from ckw.writer.standins import Step, agrees_with_python, trial
from ckw.writer.tile import NotStaticError

# (argument position, axis)
Axes = frozenset[tuple[int, int]]

FOLDED_SHAPES = 8
# About what a build takes. A shape whose calls have cost more has earned a kernel of its own.
BUILD_SECONDS = 0.3
# A sparse view of host memory is packed before it is sent to a device, not sent with its gaps.
_MAX_GAPS = 2


def declare(value: Any, name: str, shares_host_memory: bool = True) -> Declaration:
    """Everything about a value that may fold, which an offset never does."""
    if value is None or isinstance(value, TensorInfo | type):
        return value
    if not is_tensor(value):
        return type(value)
    if value.dtype.newbyteorder("=") not in BY_DTYPE:
        raise ArgumentError(f"'{name}' has dtype {value.dtype}; expected bool, an integer, float16, float32 or float64")
    if isinstance(value, Constant):
        return TensorInfo(value.dtype, value.shape)
    view, on_host = View.of(value), isinstance(value, np.ndarray)
    if view is None or (on_host and not shares_host_memory and view.span > _MAX_GAPS * view.size):
        return TensorInfo(value.dtype, value.shape)
    strides = None if view.contiguous else view.strides
    return TensorInfo(value.dtype, view.shape, strides=strides, dynamic_offset=not on_host or view.lead > 0)


def all_axes(declarations: Sequence[Declaration]) -> Axes:
    infos = [(position, info) for position, info in enumerate(declarations) if isinstance(info, TensorInfo)]
    return frozenset((position, axis) for position, info in infos for axis in range(len(info.shape)))


def loosen(declarations: Sequence[Declaration], dynamic: Axes, strided: frozenset[int]) -> tuple[Declaration, ...]:
    """Makes some axes dynamic, and the strides of some arguments, except those that say which axis is contiguous."""

    def loosened(position: int, info: TensorInfo) -> TensorInfo:
        shape = [
            None if (position, axis) in dynamic and isinstance(size, int) else size
            for axis, size in enumerate(info.shape)
        ]
        strides = info.strides
        if strides is not None and position in strided:
            strides = tuple(stride if stride in (-1, 0, 1) else None for stride in strides)
        return TensorInfo(info.dtype, shape, strides=strides, dynamic_offset=info.dynamic_offset)

    return tuple(loosened(at, each) if isinstance(each, TensorInfo) else each for at, each in enumerate(declarations))


def family(declarations: Sequence[Declaration]) -> tuple[object, ...]:
    return tuple((each.dtype, len(each.shape)) if isinstance(each, TensorInfo) else each for each in declarations)


class History:
    """The shapes that one family of calls, with the same dtypes, ranks and constants, has had."""

    def __init__(self) -> None:
        self.needed_static: Axes = frozenset()  # The kernel uses these as Python ints.
        self._folded: list[tuple[Declaration, ...]] = []
        self._varied: set[tuple[int, int]] = set()
        self._strided: set[int] = set()

    def observe(self, declarations: tuple[Declaration, ...]) -> tuple[Axes, frozenset[int]]:
        """What to leave dynamic for this call."""
        if not self._folded:
            self._folded.append(declarations)
        for position, (first, now) in enumerate(zip(self._folded[0], declarations, strict=True)):
            if isinstance(first, TensorInfo) and isinstance(now, TensorInfo):
                self._varied |= {(position, axis) for axis, size in enumerate(now.shape) if size != first.shape[axis]}
                self._strided |= {position} if now.strides != first.strides else set()
        if declarations not in self._folded and len(self._folded) < FOLDED_SHAPES:
            self._folded.append(declarations)
        if declarations in self._folded:
            return frozenset(), frozenset()
        return frozenset(self._varied), frozenset(self._strided)


class Specialiser:
    """The kernels of one definition. `fold` overrules the history of its calls: True, False, or the dynamic axes."""

    def __init__(self, definition: Definition, fold: bool | Axes | None) -> None:
        self._definition, self._fold = definition, fold
        self._kernels: Cache[object, tuple[Kernel, Watch, list[Step]]] = Cache(128)
        self._histories: Cache[object, History] = Cache(128)

    def specialise(
        self,
        target: Target,
        names: list[str],
        folded: tuple[Declaration, ...],
        config: Config,
        space: Space,
        fold: bool,
        wishes: Wishes = (),
    ) -> tuple[Kernel, Watch, tuple[Declaration, ...]]:
        """The kernel for a call, what it depends on, and the declarations that it was traced with."""

        def trace(
            declarations: tuple[Declaration, ...], on_trial: bool = False
        ) -> tuple[Kernel, Watch, tuple[Declaration, ...]]:
            key = (target, declarations, constants, wishes, on_trial)
            found = self._kernels.get(key)
            space.clear()
            if found is None or found[1].changed():
                with trial(on_trial) as steps:
                    kernel = self._definition.trace(target, names, declarations, config, space, wishes)
                found = self._kernels.put(key, (kernel, Watch([self._definition.function, *config.values()]), steps))
            kernel, watch, steps = found
            if not agrees_with_python(steps, [each for each in folded if each is not None]):
                raise NotStaticError("with this shape, the kernel's arithmetic on its dimensions needs Python")
            space.update(kernel.choices)
            return kernel, watch, declarations

        constants = keywords_key(config)
        key = (target, family(folded), constants, wishes)
        if isinstance(self._fold, frozenset):
            return trace(loosen(folded, self._fold, frozenset()))
        if self._fold or (fold and self._fold is None):
            return trace(folded)
        history = self._histories.get(key) or self._histories.put(key, History())
        everything = all_axes(folded), frozenset(range(len(folded)))
        dynamic, strided = everything if self._fold is False else history.observe(folded)
        while (declarations := loosen(folded, dynamic - history.needed_static, strided)) != folded:
            try:
                return trace(declarations, on_trial=True)
            except (RequirementError, LimitError):
                raise
            except Exception as error:  # Whatever else fails here gets its say again with everything folded.
                needs = error.components if isinstance(error, NotStaticError) else ()
                positions = [at for at, each in enumerate(folded) if each is not None]
                axes = {(positions[each.argument], each.axis) for each in needs if each.kind == "dim"}
                if axes <= history.needed_static:
                    break
                history.needed_static |= axes
        return trace(folded)
