"""The form of an array: everything about it that code is made for. Sizes that have varied between calls are symbols."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.ir import sizes
from ckw.ir.arguments import TensorInfo
from ckw.ir.records import find_stored_type
from ckw.ir.sizes import Assumptions, Size, Symbolic
from ckw.ir.types import SUPPORTED
from ckw.runtime.caches import Cache
from ckw.runtime.script import Script
from ckw.runtime.values.arguments import View, c_strides, is_scalar_type
from ckw.runtime.values.constants import Constant

# A sparse view of host memory is packed before it is sent to a device, not sent with its gaps.
_MAX_GAPS = 2
MAX_LAYERS = 16
_ALIGNED, _WRITEABLE = 0x100, 0x400


@dataclass(frozen=True)
class Form:
    """`strides` are those that a kernel sees, in elements. An array that has to be copied first has its `own`."""

    kind: type
    dtype: np.dtype[Any]
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    writeable: bool = True
    own: tuple[int, ...] | None = None
    dynamic_offset: bool = False

    @functools.cached_property
    def is_static(self) -> bool:
        return all(type(each) is int for each in (*self.shape, *self.strides))

    @functools.cached_property
    def repeats(self) -> bool:
        """Whether one element stands in several places, as in a broadcast."""
        pairs = zip(self.shape, self.strides, strict=True)
        return 0 not in self.shape and any(stride == 0 and size != 1 for size, stride in pairs)

    @property
    def info(self) -> TensorInfo:
        """How a kernel declares it. Axes that are one symbol have one name."""
        strides = [each if isinstance(each, int) else None for each in self.strides]
        return TensorInfo(
            self.dtype,
            [each if isinstance(each, int) else getattr(sizes.as_symbol(each), "name", None) for each in self.shape],
            strides=None if self.strides == c_strides(self.shape) else strides,
            dynamic_offset=self.dynamic_offset,
        )

    def check(self, script: Script, array: str) -> None:
        """Has the script give up unless the array in this variable has this form. Its new symbols get variables."""
        dtype = script.name(self.dtype)
        # Equal dtypes are nearly always one object, and comparing them takes longer.
        tests = [
            f"type({array}) is not {script.name(self.kind)}",
            f"({array}.dtype is not {dtype} and {array}.dtype != {dtype})",
        ]
        if self.kind is np.ndarray:
            flags = _ALIGNED | _WRITEABLE * self.writeable
            mask = _WRITEABLE | _ALIGNED * (self.own is None)
            tests.append(f"{array}.flags.num & {mask} != {flags & mask}")
        if not self.is_static:
            script.give_up(*tests, f"len({array}.shape) != {len(self.shape)}")
            return self._check_sizes(script, array)
        tests.append(f"{array}.shape != {script.name(self.shape)}")
        if self.own is not None:
            tests.append(f"{array}.strides != {script.name(self.own)}")
        elif self.kind is not Constant and 0 not in self.shape:
            in_bytes = tuple(each * self.dtype.itemsize for each in self.strides)
            steps = [
                f"{array}.strides[{axis}] != {step}" for axis, step in enumerate(in_bytes) if self.shape[axis] != 1
            ]
            tests += steps if len(steps) < len(in_bytes) else [f"{array}.strides != {script.name(in_bytes)}"]
        return script.give_up(*tests)

    def _check_sizes(self, script: Script, array: str) -> None:
        shape, strides = script.let(f"{array}.shape"), script.let(f"{array}.strides")
        for axis, size in enumerate(self.shape):
            _match(script, size, f"{shape}[{axis}]")
        if self.own is not None:
            return script.give_up(f"not {script.call(_is_awkward, array)}")
        for axis in sorted(range(len(self.shape)), key=lambda axis: sizes.magnitude(self.strides[axis])):
            stride = self.strides[axis]
            if self.shape[axis] == 1 or self.kind is Constant:
                continue
            for sign in (1, -1):
                if (symbol := sizes.as_symbol(stride * sign)) is not None and symbol not in script.symbols:
                    script.give_up(f"{shape}[{axis}] == 1")  # A kernel is not told the stride of such an axis.
                    _match(script, stride * sign, f"{strides}[{axis}] // {sign * self.dtype.itemsize}")
            script.give_up(
                f"({strides}[{axis}] != {script.size(stride * self.dtype.itemsize)} and {shape}[{axis}] != 1)"
            )


def _is_awkward(array: Any) -> bool:
    """Whether it is copied for any kernel that declares it in C order."""
    return (view := View.of(array)) is None or view.span > _MAX_GAPS * view.size


def _match(script: Script, size: Size, expression: str) -> None:
    if (symbol := sizes.as_symbol(size)) is not None and symbol not in script.symbols:
        script.symbols[symbol] = script.let(expression)
        script.give_up(f"{script.symbols[symbol]} < {symbol.lo}")
    else:
        script.give_up(f"{expression} != {script.size(size)}")


def check(script: Script, variable: str, given: Any, form: Form | None, convert: Callable[[Any], Any]) -> str:
    """Has the script give up unless a value is like this one: an array of this form, or without one, a number.

    Returns the variable that holds it as kernels take it, which is `convert` of it if it is of another type.
    """
    kind = type(given)
    if form is None or kind is not form.kind:
        script.give_up(f"type({variable}) is not {script.name(kind)}")
        if not is_scalar_type(kind) and kind is not int:
            variable = script.let(script.call(convert, variable))
    if form is not None:
        form.check(script, variable)
    return variable


def folded(array: Any, name: str, shares_host_memory: bool = True) -> Form:
    """With everything static but the offset."""
    if type(array) is not np.ndarray:
        return _folded(array, name, shares_host_memory)
    key = array.dtype, array.shape, array.strides, array.flags.num, shares_host_memory
    return _recent.get(key) or _recent.put(key, _folded(array, name, shares_host_memory))


_recent: Cache[object, Form] = Cache(256)


def _folded(array: Any, name: str, shares_host_memory: bool) -> Form:
    if find_stored_type(array.dtype) is None:
        raise ArgumentError(f"'{name}' has dtype {array.dtype}; expected {SUPPORTED}")
    kind = type(array)
    if kind is Constant:
        return Form(kind, array.dtype, array.shape, c_strides(array.shape), False)
    view, on_host = View.of(array), kind is np.ndarray
    writeable = not on_host or array.flags.writeable
    if view is None or (on_host and not shares_host_memory and view.span > _MAX_GAPS * view.size):
        return Form(kind, array.dtype, array.shape, c_strides(array.shape), writeable, array.strides)
    return Form(kind, array.dtype, view.shape, view.strides, writeable, None, not on_host or view.lead > 0)


class Past:
    """What has been seen of one array of a function, over the calls that were traced."""

    def __init__(self, first: Form) -> None:
        self._first = first
        self._latest: Form | None = None
        self.lineages = [0] * len(first.shape)  # Equal for two axes that have had equal sizes every time.
        self.varied_axes: set[int] = set()
        self.varied_strides: set[int] = set()

    def see(self, form: Form) -> None:
        if form is self._latest:
            return
        first, self._latest = self._first, form
        self.lineages = [hash(pair) for pair in zip(self.lineages, form.shape, strict=True)]
        self.varied_axes.update(axis for axis, size in enumerate(form.shape) if size != first.shape[axis])
        self.varied_strides.update(axis for axis, step in enumerate(form.strides) if step != first.strides[axis])


class History:
    """Of one function. Calls in different `families`, such as those with other options, are told apart."""

    def __init__(self) -> None:
        self._layers: set[object] = set()
        self._arrays: Cache[object, Past] = Cache(4096)
        self._numbers: Cache[object, tuple[str, bool]] = Cache(4096)

    def layer(self, weights: object) -> object:
        """The first few shapes of a call's constants are those of a model's layers, and each starts a family."""
        if len(self._layers) < MAX_LAYERS:
            self._layers.add(weights)
        return weights if weights in self._layers else None

    def of_array(self, family: object, name: object, form: Form) -> Past:
        key = family, name, form.dtype, len(form.shape)
        past = self._arrays.get(key) or self._arrays.put(key, Past(form))
        past.see(form)
        return past

    def has_varied(self, family: object, name: object, number: Any) -> bool:
        """Notes a number's value."""
        key, text = (family, name), repr(number)
        first, varied = self._numbers.get(key) or self._numbers.put(key, (text, False))
        if text != first and not varied:
            self._numbers.put(key, (first, True))
        return varied or text != first

    def forget_numbers(self) -> bool:
        """Returns whether any had varied."""
        varied = any(each for _, each in self._numbers.values())
        self._numbers.clear()
        return varied


class Symbols:
    """Those of one trace."""

    def __init__(self, assumptions: Assumptions, least: int) -> None:
        self._assumptions, self._least = assumptions, least
        self._shared: dict[object, Symbolic] = {}

    def new(self, name: str, example: int, key: object = None) -> Symbolic:
        """Those with one `key` are one symbol."""
        if key is None or key not in self._shared:
            self._shared[key] = sizes.symbolic(self._assumptions.declare(name, self._least, example))
        return self._shared[key]

    def loosen(self, form: Form, name: str, axes: dict[int, object], strides: set[int]) -> Form:
        """Makes some axes dynamic, each with its key, and some strides unless they follow from the sizes."""
        if not (axes or (strides and form.own is None)):
            return form
        own: Any = form.shape
        shape = tuple(
            self.new(f"{name}_dim{at}", own[at], axes[at]) if at in axes else own[at] for at in range(len(own))
        )
        if form.own is not None:
            return replace(form, shape=shape, strides=c_strides(shape), own=())
        steps = c_strides(shape) if form.strides == c_strides(own) else self._strides(form, name, shape, strides)
        return Form(
            form.kind,
            form.dtype,
            shape,
            steps,
            form.writeable,
            None,
            form.dynamic_offset or any(x < 0 for x in form.strides),
        )

    def _strides(self, form: Form, name: str, shape: tuple[Size, ...], varied: set[int]) -> tuple[Size, ...]:
        own: Any = form.strides
        steps: list[Size] = list(c_strides(shape))
        nested: Size = 1  # The stride that would leave no gap after the axes inside this one.
        for axis in sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: abs(own[axis])):
            step: Size = abs(own[axis])
            if step == sizes.evaluate(nested, self._assumptions.examples):
                step = nested
            elif axis in varied and abs(own[axis]) > 1:
                step = self.new(f"{name}_stride{axis}", abs(own[axis]))
            steps[axis], nested = -step if own[axis] < 0 else step, nested if step == 0 else step * shape[axis]
        return tuple(steps)
