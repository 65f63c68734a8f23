"""What NVIDIA's driver accepts beyond what it advertises."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ckw.cl.target import Target
from ckw.ir.arguments import TensorInfo
from ckw.runtime.device import driver
from ckw.runtime.device.build import compile_source
from ckw.writer.writer import KernelWriter

if TYPE_CHECKING:
    import pyopencl as cl

_OLDEST, _HOPPER = 70, 90
# The device reports 48 KiB, but runs kernels that declare this much.
_HOPPER_LOCAL_BYTES = 200 * 1024


def _capability(device: cl.Device) -> int:
    if "cl_nv_device_attribute_query" not in device.extensions.split():
        return 0
    return int(10 * device.compute_capability_major_nv + device.compute_capability_minor_nv)


def is_tested(device: cl.Device) -> bool:
    """Whether the nvidia path has run on such a GPU, and so is its default."""
    return _capability(device) == _HOPPER


def extend(target: Target, device: cl.Device, context: cl.Context) -> Target:
    """The target on the nvidia path. It is unchanged for any other device."""
    capability = _capability(device)
    if capability != _HOPPER:
        return replace(target, nvidia=capability if capability >= _OLDEST else 0)
    target = replace(target, nvidia=capability, local_bytes=_HOPPER_LOCAL_BYTES)
    return replace(target, wgmma=_takes_wgmma(replace(target, wgmma=True), device, context))


@functools.lru_cache(maxsize=16)
def _takes_wgmma(target: Target, device: cl.Device, context: cl.Context) -> bool:
    w = KernelWriter("probe", target)
    out = w.tensor("out", TensorInfo(np.float32, (64, 32)))
    w.items(128)
    total = w.accumulator(w.operand(np.float16, (1, 64, 64)), w.operand(np.float16, (1, 32, 64)))
    total.add_product()
    for tile, row, column in total.tiles():
        out.store(tile, (row, column))
    try:
        compile_source(context, device, w.emit().source)
    except driver.cl.Error:
        return False
    return True
