"""What a driver has refused to build or launch, so that another configuration can take its place."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from ckw.cl import includes
from ckw.cl.kernel import Entry, Kernel, compiler_options
from ckw.errors import BuildError, DeviceError, Error, LimitError
from ckw.ir.statements import Buffer
from ckw.runtime.caches import Cache
from ckw.runtime.device import driver
from ckw.runtime.launch import prototype

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context


class RefusalError(Error):
    """Only the driver could have told. `may_repeat` says that the call has done nothing that a second try would see."""

    final: ClassVar[type[Error]]  # What it is raised as once nothing else is left to try.
    may_repeat = True


class SourceRefusedError(RefusalError, BuildError):
    final = BuildError


class GroupRefusedError(RefusalError, LimitError):
    """The built kernel allows only `max_items`, which is less than the device does."""

    final = LimitError
    max_items: int


class LaunchRefusedError(RefusalError, DeviceError):
    """For want of resources, with so many `items` in a group, once so many steps had `started`."""

    final = DeviceError
    items: int
    started: int


_known: Cache[object, RefusalError] = Cache(1024)


def identity(context: Context, kernel: Kernel) -> object:
    """Equal for kernels that the driver cannot tell apart. The user's own source need not state its groups."""
    options = compiler_options(kernel)
    groups = tuple((each.items, each.local_bytes) for each in kernel.entries)
    included = includes.stamp(kernel.source, options)
    return context, kernel.target, kernel.source, groups, options, included, prototype.declared(kernel)


def remember(context: Context, kernel: Kernel, refusal: RefusalError) -> None:
    """A call that meets a known refusal again has nothing else to try."""
    key = identity(context, kernel)
    refusal.may_repeat &= key not in _known
    _known.put(key, copy.copy(refusal))  # The copy has no traceback, which would keep the call's arrays.


def recall(context: Context, kernel: Kernel) -> None:
    """Raises what the kernel has met before, if anything."""
    if _known and (refusal := _known.get(identity(context, kernel))) is not None:
        raise copy.copy(refusal)


def forget(context: Context, kernel: Kernel) -> None:
    _known.pop(identity(context, kernel), None)


def launch_error(
    context: Context, name: str, error: Exception, groups: Sequence[Sequence[int]], started: int, may_repeat: bool
) -> DeviceError:
    """The launch that failed had one of these `groups`."""
    message, status = f"{context.device.name} could not launch '{name}': {error}", driver.cl.status_code
    code = getattr(error, "code", None)
    if code == status.OUT_OF_HOST_MEMORY:  # NVIDIA's word for having no room for all work-items' private arrays.
        message += "; if the kernel has large tiles or private arrays, make them smaller"
    elif code not in (status.OUT_OF_RESOURCES, status.INVALID_WORK_GROUP_SIZE):
        return DeviceError(message)
    refusal = LaunchRefusedError(message)
    refusal.items, refusal.started, refusal.may_repeat = max(map(math.prod, groups)), started, may_repeat
    return refusal


def can_run_twice(entries: Sequence[Entry], may_overlap: bool) -> bool:
    """Whether these stages leave as it was all that they take from the arguments."""
    read: set[Buffer] = set()
    for entry in entries:
        read |= entry.reads
        if any(each.argument is not None and (may_overlap or each in read) for each in entry.writes):
            return False
    return True
