"""Shows that each compiler's output is read rightly: planted faults are found, and a sound kernel has none."""

import dataclasses

import numpy as np
import pytest

import ckw
from tests.gpu_compilers import compilers
from tests.gpu_compilers.devices import DEVICES
from tests.gpu_compilers.faults import faults

pytestmark = pytest.mark.parametrize("device", {x.vendor: x for x in DEVICES[::-1]}.values(), ids=lambda x: x.vendor)


def mirror(target, kept=1):
    """Each work-item keeps so many vectors across a barrier."""
    w = ckw.KernelWriter("mirror", target)
    x = w.tensor("x", ckw.TensorInfo(np.float32, (kept, 256)))
    item, shared = w.items(64), w.local(np.float32, 256)
    rows = [x.load((row, 4 * item), 4) for row in range(kept)]
    shared.store(rows[0], 4 * item)
    w.barrier()
    for row, values in enumerate(rows):
        x.store(values * shared.load(252 - 4 * item, 4), (row, 252 - 4 * item))
    return w.emit()


def found(device, kernel, folder):
    return list(faults(kernel, "mirror", device.compile(kernel, folder)["mirror"]))


def test_a_sound_kernel(device, tmp_path):
    assert found(device, mirror(device.target), tmp_path) == []


def test_a_spill(device, tmp_path):
    assert found(device, mirror(device.target, 80), tmp_path)[0].startswith("spills")


def test_an_array_that_is_not_in_registers(device, tmp_path):
    w = ckw.KernelWriter("mirror", device.target)
    x, item, own = w.tensor("x", ckw.TensorInfo(np.int32, 4096)), w.items(64), w.private(np.int32, 4096)
    with w.loop(4096) as at:
        own.store(x.load(at) + item, at)
    x.store(own.load(x.load(item)), item)
    assert found(device, w.emit(), tmp_path)[0].startswith("spills")


def test_narrow_accesses(device, tmp_path):
    source = """__kernel void mirror(global float *x)
    {
        local float shared[256];
        shared[get_local_id(0)] = x[get_local_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        x[get_local_id(0)] = shared[63 - get_local_id(0)];
    }"""
    wrong = found(device, dataclasses.replace(mirror(device.target), source=source), tmp_path)
    assert sorted(each.split(" ", 3)[3] for each in wrong) == [
        f"{space} {verb} are narrow" for space in ("global", "local") for verb in ("loads", "stores")
    ]


def test_a_refusal(device, tmp_path):
    with pytest.raises(compilers.RefusedError, match="nonsense"):
        device.compile(dataclasses.replace(mirror(device.target), source="nonsense"), tmp_path)
