"""Arguments that are described with dynamic axes. The function is traced with several sizes standing in for those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ckw.errors import ArgumentError, TraceError
from ckw.fusion.jit import kernels
from ckw.fusion.jit.batches import MixedRowsError, RowWise, analyse
from ckw.fusion.jit.program import Job
from ckw.fusion.tracing import trees
from ckw.runtime.launch.entry import to_host
from ckw.runtime.values.keys import value_key
from ckw.writer.api import TensorInfo

Lead = Sequence[int | str]

# The largest size that is traced, and so the largest that is known to work: a slice may end anywhere.
_MOST = 2**31
# What batches are sized for, as there is no telling how many rows will come.
_USUAL_ROWS = 256


def is_dynamic(value: Any) -> bool:
    return isinstance(value, TensorInfo) and value.has_dynamic_axes


def _leading_axes(infos: Sequence[TensorInfo]) -> Lead:
    """Those that the dynamic arguments have in common, up to the last dynamic one."""
    rank = max(axis + 1 for info in infos for axis, size in enumerate(info.shape) if not isinstance(size, int))
    lead: list[int | str] = []
    for axis in range(rank):
        sizes = {info.shape[axis] if axis < len(info.shape) else -1 for info in infos}
        if len(sizes) > 1 and sizes != {None, *[each for each in sizes if isinstance(each, str)][:1]}:
            shapes = " and ".join(str(info.shape) for info in infos)
            raise ArgumentError(f"shapes {shapes} differ in axis {axis}; they must agree up to the last dynamic axis")
        lead.append(next((each for each in sizes if each is not None), f"dim{axis}"))
    return lead


def _with_lead(lead: Lead, info: TensorInfo) -> TensorInfo:
    shape = (*lead, *info.shape[len(lead) :])
    return TensorInfo(info.dtype, shape, strides=info.strides, dynamic_offset=info.dynamic_offset)


def _stand_in(lead: Lead, value: Any) -> Any:
    return _with_lead(lead, value) if is_dynamic(value) else value


def _stand_ins(lead: Lead) -> Iterator[list[int]]:
    """Small sizes come first, so that a function that makes an array for each row is refused before that is vast."""
    dynamic = [axis for axis, size in enumerate(lead) if isinstance(size, str)]
    for usual, vast in [(2, None), (7, None), *((3, axis) for axis in dynamic)]:
        yield [size if isinstance(size, int) else _MOST if axis == vast else usual for axis, size in enumerate(lead)]


def _equal(a: Any, b: Any) -> bool:
    return a is b or (a == b if isinstance(a, TensorInfo) else value_key(to_host(a)) == value_key(to_host(b)))


def writing(tree: Any, bind: Callable[[Any], tuple[Job, list[Any]]]) -> tuple[kernels.Writing, list[Any]]:
    """The kernel for any sizes, and its arguments. `bind` gives the job and the arguments for a static tree."""
    lead = _leading_axes([each for each in trees.leaves(tree) if is_dynamic(each)])
    found: list[tuple[RowWise, list[Any]]] = []
    for static in _stand_ins(lead):
        try:
            job, arguments = bind(trees.transform(functools.partial(_stand_in, static), tree))
        except TraceError as error:
            error.add_note(f"The leading axes {tuple(lead)} were traced as {tuple(static)}.")
            raise
        try:
            rows = analyse(job, tuple(static))
            if not all(isinstance(arguments[slot], TensorInfo) for slot in rows.slots):
                raise MixedRowsError("it uses an array of its own that has a value for each row")
            found.append((rows, [_with_lead(lead, x) if at in rows.slots else x for at, x in enumerate(arguments)]))
            (first, described), (_, others) = found[0], found[-1]
            if rows.batch(2).digest != first.batch(2).digest or not all(map(_equal, described, others)):
                raise MixedRowsError("its work depends on their sizes")
        except MixedRowsError as error:
            raise ArgumentError(f"'{job.name}' cannot have the dynamic leading axes {tuple(lead)}: {error}") from None
    return kernels.batched(first, first.batch_size(_USUAL_ROWS), _MOST), described
