"""The memory of a NumPy array that has had to turn into a traced one, and the traced view for each array in it."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

from numpy.typing import NDArray

from ckw.fusion import graph
from ckw.fusion.graph import layouts
from ckw.fusion.graph.indices import address, axes
from ckw.fusion.mistakes import unsupported
from ckw.fusion.tracing.array import Traced
from ckw.fusion.tracing.sharing import locate
from ckw.fusion.tracing.storage import Lens, PartLens, Storage
from ckw.runtime.values import overlap
from ckw.runtime.values.arguments import View


class Promoted:
    """`whole` stands for the array `real`, in which all the others lie."""

    def __init__(self, real: NDArray[Any], whole: Traced) -> None:
        self._real, self.whole = real.view(), whole  # The function may yet assign the shape of either.
        self._views: dict[int, tuple[NDArray[Any], Traced]] = {}

    def view(self, array: NDArray[Any]) -> Traced:
        """The same one each time."""
        if id(array) not in self._views:
            self._views[id(array)] = array, self._located(array)
        return self._views[id(array)][1]

    def _located(self, array: NDArray[Any]) -> Traced:
        real, whole = self._real, Traced(self.whole.storage, self.whole.views, self.whole.writeable)
        if not array.size:
            return Traced(Storage(graph.const(0, array.dtype, array.shape)), writeable=array.flags.writeable)
        distance = overlap.distance(real, array) or 0
        if real.dtype.kind == "c" and array.dtype == real.real.dtype and not _mixes_parts(array):
            number = distance // array.itemsize % 2
            whole, distance = whole.viewed(PartLens(whole.sizes, None, number)), distance - number * array.itemsize
        elif array.dtype != real.dtype:
            return self._retyped(array, distance)
        own, strides = View.of(real), [each // real.itemsize for each in array.strides]
        assert own is not None
        if (array.shape, array.strides, distance) == (real.shape, real.strides, 0):
            return Traced(whole.storage, whole.views, whole.writeable and array.flags.writeable)
        view, start = View(array.shape, tuple(strides)), distance // real.itemsize
        if (lens := _straight(view, start, own)) is not None:
            return whole.viewed(lens, array.flags.writeable)
        return _strided(self._flat(whole), view, start, array.flags.writeable)

    def _flat(self, whole: Traced) -> Traced:
        """In the order of its memory."""
        flat: Traced = whole.transpose(layouts.order(self._real.strides, abs)).viewed(Lens((self._real.size,)))
        return flat

    def _retyped(self, array: NDArray[Any], distance: int) -> Traced:
        start, rest = divmod(distance, array.itemsize)
        if (view := View.of(array)) is None or rest or self._real.nbytes % array.itemsize:
            unsupported("writing traced values to an array that has an unaligned view", "take the view afterwards")
        return _strided(self._flat(self.whole).view(array.dtype), view, start, array.flags.writeable)


def _straight(view: View, start: int, parent: View) -> Lens | None:
    """None unless each coordinate in the parent follows one axis, as it does for slices and transposes."""
    found = locate(address(axes(view.shape), view.strides, start), parent)
    return (
        Lens(view.shape, tuple(found[0]))
        if found and all(each.linear and len(each.vars) < 2 for each in found[0])
        else None
    )


def _strided(flat: Traced, view: View, start: int, writeable: bool) -> Traced:
    """A view of an array with one axis. That is cut into rows where it can be, so that writes are easy to place."""
    size = operator.index(flat.sizes[0])
    steps = sorted((abs(step) for step, count in zip(view.strides, view.shape, strict=True) if count > 1), reverse=True)
    longest = max([1, *steps])
    rows = -(-view.span // longest) * longest
    for first, length in ((0, size), (min(start - view.lead, size - rows), rows)):
        units = [*itertools.accumulate([length, *steps, 1], math.gcd)]
        shape = tuple(wide // narrow for wide, narrow in itertools.pairwise(units))
        if first >= 0 and (lens := _straight(view, start - first, View.packed(shape))) is not None:
            rowed: Traced = flat[first : first + length].viewed(Lens(shape))
            return rowed.viewed(lens, writeable)
    return flat.viewed(Lens(view.shape, (address(axes(view.shape), view.strides, start),)), writeable)


def _mixes_parts(array: NDArray[Any]) -> bool:
    """Whether a real view of complex memory has both real and imaginary parts in it."""
    return any(size > 1 and step % (2 * array.itemsize) for size, step in zip(array.shape, array.strides, strict=True))


def is_dense(array: NDArray[Any]) -> bool:
    """Whether it has each element of its memory once, and runs forwards."""
    view = View.of(array)
    return view is not None and not view.lead and view.span == view.size and not view.overlaps_itself


def widest(array: NDArray[Any], owner: NDArray[Any]) -> NDArray[Any]:
    """The array itself if it is all of its owner's memory, as after a reshape, since its shape is the one in use."""
    return array if (array.dtype, array.size) == (owner.dtype, owner.size) and is_dense(array) else owner
