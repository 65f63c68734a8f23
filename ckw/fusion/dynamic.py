"""Arguments that are described with dynamic axes. The function is traced with several sizes standing in for those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ckw.errors import ArgumentError, TraceError
from ckw.fusion import kernels, trees
from ckw.fusion.batches import row_wise
from ckw.fusion.program import Job
from ckw.writer.api import TensorInfo

Lead = Sequence[int | str]

# For the first dynamic axis, and for each other.
_STAND_INS = ((65537, 3), (7, 5), (2, 2))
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


def writing(tree: Any, bind: Callable[[Any], tuple[Job, list[Any]]]) -> tuple[kernels.Writing, list[Any]]:
    """The kernel for any sizes, and its arguments. `bind` gives the job and the arguments for a static tree."""
    lead = _leading_axes([each for each in trees.leaves(tree) if is_dynamic(each)])
    first = next(axis for axis, size in enumerate(lead) if isinstance(size, str))
    digests = set()
    for sizes in _STAND_INS:
        static = [size if isinstance(size, int) else sizes[axis > first] for axis, size in enumerate(lead)]
        try:
            job, arguments = bind(trees.transform(functools.partial(_stand_in, static), tree))
        except TraceError as error:
            error.add_note(f"The leading axes {tuple(lead)} were traced as {tuple(static)}.")
            raise
        rows = row_wise(job, len(lead))
        if rows is not None:
            digests.add(rows.batch(2).digest)
        if (
            rows is None
            or len(digests) > 1
            or rows.lead != tuple(static)
            or not all(isinstance(arguments[slot], TensorInfo) for slot in rows.slots)
        ):
            raise ArgumentError(
                f"'{job.name}' cannot have the dynamic leading axes {tuple(lead)}: its C-ordered results must start "
                "with them too, and it must treat each row alike, alone, and without using their number"
            )
    assert rows is not None
    described = [_with_lead(lead, each) if slot in rows.slots else each for slot, each in enumerate(arguments)]
    return kernels.batched(rows, rows.batch_size(_USUAL_ROWS)), described
