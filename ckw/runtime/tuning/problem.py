"""Scratch copies of a call's arguments, and each candidate as a job to run on them. The caller's data is only read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.cl.kernel import Handwritten
from ckw.errors import ArgumentError
from ckw.ir.handles import Pixels
from ckw.runtime.device import driver
from ckw.runtime.device.devices import identify
from ckw.runtime.launch.call import Call
from ckw.runtime.launch.entry import to_host
from ckw.runtime.launch.recipe import Recipe, WorkGroup
from ckw.runtime.tuning.verification import Expected, bits, converted, poison, tolerance
from ckw.runtime.values import foreign, images, overlap
from ckw.runtime.values.arguments import View, is_tensor
from ckw.runtime.values.constants import Constant
from ckw.runtime.values.staging import laid_out

# Elements of poison after each copy, which show a write past its end.
_GUARD = 256


@dataclass(frozen=True)
class Copy:
    """An array with the original's strides. The gaps between its elements, and a guard after them, hold poison."""

    flat: NDArray[Any]
    view: View

    @staticmethod
    def of(array: NDArray[Any] | None, view: View, dtype: np.dtype[Any]) -> Copy:
        """With no array, the elements are poison too."""
        flat = np.empty(view.span + _GUARD, dtype)
        bits(flat)[view.span if array is not None and view.span == view.size else 0 :] = poison(dtype)
        if array is not None and view.size:
            once = (*(slice(None) if stride else slice(1) for stride in view.strides), ...)
            laid_out(flat, view)[once] = array[once]
        return Copy(flat, view)

    @property
    def array(self) -> NDArray[Any]:
        return laid_out(self.flat, self.view)


def _on_host(call: Call, value: Any, view: View) -> NDArray[Any]:
    if not driver.is_device_array(value):
        return np.asarray(value)
    flat = np.empty(view.span, value.dtype)
    if flat.size:
        value.finish()
        area: dict[str, Any] = {"src_offset": value.offset - view.lead * flat.itemsize}
        if images.is_image(value):
            area = {"origin": (0, 0), "region": images.size_of(value.base_data)}
        driver.cl.enqueue_copy(call.context.queue, flat, value.base_data, **area)
    return laid_out(flat, view)


def _given(result: Any) -> NDArray[Any]:
    return to_host(result if driver.is_device_array(result) else foreign.host_view(result, "reference"))


def by_content(reference: Any) -> Any:
    """With NumPy's arrays for those of other libraries, which could not be told apart by their spelling."""
    if isinstance(reference, tuple):
        return tuple(map(by_content, reference))
    return reference if reference is None or callable(reference) else _given(reference)


@dataclass(frozen=True)
class Problem:
    """`twins` maps each argument that is the very same array as an earlier one to the first of them."""

    device: dict[str, Any]
    copies: dict[int, Copy]
    names: dict[int, str]
    twins: dict[int, int]

    @staticmethod
    def of(default: Call, values: Sequence[Any]) -> Problem:
        """An output is poisoned if the default configuration writes it before any stage reads it."""
        declared, aliases = default.kernel.program.arguments, overlap.aliasing(values)
        read: set[int | None] = {position for first, second, _ in aliases for position in (first, second)}
        poisoned: set[int | None] = set()
        for entry in default.kernel.entries:
            read |= {buffer.argument for buffer in entry.reads}
            poisoned |= {buffer.argument for buffer in entry.writes} - read
        copies = {}
        for position, value in enumerate(values):
            if is_tensor(value):
                view = View.of(value) or View.packed(value.shape)
                data = None if position in poisoned else _on_host(default, value, view)
                copies[position] = Copy.of(data, view, value.dtype.newbyteorder("="))
        twins: dict[int, int] = {}
        for first, second, distance in aliases:
            if not distance and all(
                getattr(values[first], each) == getattr(values[second], each) for each in ("shape", "strides", "dtype")
            ):
                twins.setdefault(second, first)
        return Problem(identify(default.context.device), copies, {at: declared[at].name for at in copies}, twins)

    @property
    def arrays(self) -> dict[int, NDArray[Any]]:
        return {position: copy.array for position, copy in self.copies.items()}

    @property
    def nbytes(self) -> int:
        return sum(copy.flat.nbytes for copy in self.copies.values())

    def expecting(self, outputs: dict[int, NDArray[Any]]) -> Expected:
        return Expected(outputs, tolerance(copy.flat.dtype for copy in self.copies.values()))

    def from_reference(self, reference: Any, default: Call, values: Sequence[Any]) -> Expected:
        """`values` are the call's own, None included. A function may write the outputs, or return them."""
        written = [binding.position for binding in default.bindings if binding.written]
        arrays = {at: Copy(copy.flat.copy(), copy.view).array for at, copy in self.copies.items()}
        arrays |= {twin: arrays[first] for twin, first in self.twins.items()}
        if callable(reference):
            positions = iter(range(len(values)))
            reference = reference(*(each if each is None else arrays.get(next(positions), each) for each in values))
        if reference is not None:
            results = reference if isinstance(reference, tuple) else (reference,)
            if len(results) != len(written):
                wanted = ", ".join(self.names[position] for position in written)
                raise ArgumentError(f"reference= gave {len(results)} arrays, but the kernel writes these: {wanted}")
            for position, result in zip(written, results, strict=True):
                array, result = arrays[position], _given(result)
                if result.shape != array.shape and not result.size == array.size == 1:
                    raise ArgumentError(
                        f"reference= gave shape {result.shape} for '{self.names[position]}', which has {array.shape}"
                    )
                if (right := converted(result, array.dtype)) is None:
                    raise ArgumentError(
                        f"reference= gave complex numbers for '{self.names[position]}', which is {array.dtype}"
                    )
                arrays[position] = right.reshape(array.shape)
        return self.expecting({position: arrays[position].copy() for position in written})


@dataclass(frozen=True)
class Use:
    """How a candidate takes one tensor: as the memory of the argument at `position`, laid out as `view`."""

    position: int
    view: View
    pixels: Pixels | None  # If it is an image.
    written: bool
    read: bool


@dataclass(frozen=True)
class TrialJob:
    """Unless a job is `trusted` to write only what it says, every argument is examined after it."""

    recipe: Recipe
    uses: tuple[Use, ...]
    numbers: tuple[Any, ...]
    trusted: bool

    @staticmethod
    def of(call: Call, values: Sequence[Any], work_group: WorkGroup, twins: dict[int, int]) -> TrialJob:
        """As in a real call, an input shares an output's memory only where that is safe, and is a copy elsewhere."""
        bindings = {binding.position: binding for binding in call.bindings}
        plain = [binding for binding in call.bindings if type(values[binding.position]) is not Constant]
        shared = overlap.separate(call.context, plain, values, call.kernel.program.in_place)[1]
        for twin, first in twins.items():
            if {twin, first} <= set(bindings) and not (bindings[twin].written or bindings[first].written):
                shared.setdefault(twin, shared.get(first, first))
        read = {buffer.argument for entry in call.kernel.entries for buffer in entry.reads}
        read |= set(shared.values())
        uses = [
            Use(
                shared.get(at, at), each.view, each.argument.pixels if each.is_image else None, each.written, at in read
            )
            for at, each in bindings.items()
        ]
        numbers = [
            bindings[node.arg.argument].view.lead if node.arg.kind == "offset" else number
            for node, number in zip(call.live, call.numbers(values), strict=True)
        ]
        return TrialJob(
            call.recipe(numbers, work_group), tuple(uses), tuple(numbers), type(call.kernel) is not Handwritten
        )
