"""The GPUs that kernels are compiled for: what each would report of itself, on each of its paths, and its compiler."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import ckw
from tests.gpu_compilers import compilers
from tests.writer import nvidia


@dataclass(frozen=True)
class Device:
    vendor: str
    chip: str
    target: ckw.Target

    @property
    def name(self):
        return f"{self.chip} {self.target.paths[0]}"

    @property
    def compile(self) -> Callable:
        return partial(getattr(compilers, self.vendor), chip=self.chip)


def on_gpu_path(compute_units, max_items, local_kib, **more):
    limits = {"compute_units": compute_units, "max_items": max_items, "local_bytes": local_kib * 1024}
    return ckw.Target(("gpu", "portable"), faulty_builtins=False, **limits, **more)


def on_nvidia_path(target, capability):
    own = nvidia.target(capability, wgmma=capability == 90)
    local_bytes = (own if own.wgmma else target).local_bytes
    return replace(target, paths=own.paths, nvidia=capability, wgmma=own.wgmma, local_bytes=local_bytes)


def on_subgroups_path(target, shuffle):
    return replace(target, paths=("subgroups", *target.paths), subgroups=True, subgroup_shuffle=shuffle)


A100, H100 = on_gpu_path(108, 1024, 48), on_gpu_path(132, 1024, 48)
RX_6800 = on_gpu_path(30, 256, 64)
ARC_A770 = on_gpu_path(512, 1024, 64, float64=False)

DEVICES = [
    Device("nvidia", "sm_80", A100),
    Device("nvidia", "sm_80", on_nvidia_path(A100, 80)),
    Device("nvidia", "sm_90", H100),
    Device("nvidia", "sm_90", on_nvidia_path(H100, 90)),
    Device("amd", "gfx1030", RX_6800),
    Device("amd", "gfx1030", on_subgroups_path(RX_6800, shuffle=False)),
    Device("intel", "dg2", ARC_A770),
    Device("intel", "dg2", on_subgroups_path(ARC_A770, shuffle=True)),
]
