"""Contexts, devices, variables, advisories, threads and processes."""

import concurrent.futures
import os
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ckw
from ckw.runtime.device import devices, driver, environment, nvidia
from tests.runtime import helpers
from tests.runtime.helpers import run_python

SCRIPT = """
import numpy as np, ckw

@ckw.kernel
def double(w, x):
    i = w.grid(x.dim(0))
    x.store(x.load(i) * 2, i)

def work():
    x = np.ones(3, np.int32)
    double(x)
    return int(x.sum())
"""


def test_the_argument_wins_then_the_variable_then_detection(monkeypatch):
    monkeypatch.delenv("CKW_PATHS", raising=False)
    assert ckw.Context().target.path == ("cpu" if devices.is_cpu(ckw.context().device) else "gpu")
    monkeypatch.setenv("CKW_PATHS", "gpu, portable")
    assert (ckw.Context().target.path, ckw.Context(paths=["portable"]).target.path) == ("gpu", "portable")
    with ckw.Context() as made:
        assert made.last_path is None
        ckw.kernel(helpers.scale)(np.ones(3, np.float32), 2.0)
    assert made.last_path == "gpu"


def test_unknown_names_get_the_known_ones():
    with pytest.raises(ckw.ArgumentError, match="'cuda' is not a path; the paths are portable, cpu, gpu"):
        ckw.Context(paths="cpu,cuda")
    with pytest.raises(ckw.ArgumentError, match="the modes are off, rapid, normal, exhaustive"):
        ckw.Context(tuning="fast")
    with pytest.raises(ckw.ArgumentError, match="pyopencl.Device"):
        ckw.Context("gpu")


def test_contexts_nest_and_belong_to_their_thread():
    default = ckw.context()
    with ckw.Context() as outer:
        with ckw.Context() as inner, concurrent.futures.ThreadPoolExecutor() as pool:
            assert (ckw.context(), pool.submit(ckw.context).result()) == (inner, default)
        assert ckw.context() is outer
    assert ckw.context() is default


def test_sources_are_dumped_inside_the_folder(fresh, tmp_path, monkeypatch):
    monkeypatch.setenv("CKW_DUMP", str(tmp_path / "dump"))
    w = ckw.KernelWriter("../up")
    w.tensor("x", ckw.TensorInfo(np.int32, 1)).store(1, 0)
    ckw.launch(kernel := w.emit(), np.zeros(1, np.int32))
    assert [path.read_text() for path in (tmp_path / "dump").iterdir()] == [kernel.source]


def test_advisories_describe_the_last_call_and_are_never_printed(fresh, capfd):
    scale, x = ckw.kernel(helpers.scale), ckw.to_device(np.ones(16, np.float16))
    scale(x[::2], 2.0)
    strided, half, built = fresh.advisories
    assert ("strided inner axis" in strided, "float16" in half, "was built" in built) == (True, True, True)
    scale(x[::2], 2.0)
    assert fresh.advisories == (strided, half)
    for _ in range(4):
        scale(ckw.to_device(np.ones(3, np.float32)), 2.0)
    assert not fresh.advisories
    assert capfd.readouterr() == ("", "")


def test_threads_each_see_their_own_scalars_from_a_cold_cache(fresh):
    @ckw.kernel
    def bump(w, x, by):
        x.store(x.load(0) + by, 0)

    barrier, interval = threading.Barrier(8), sys.getswitchinterval()

    def work(number):
        with fresh:
            x = (ckw.to_device if number % 2 else np.array)(np.zeros(1, np.float32))
            barrier.wait()
            for _ in range(200):
                bump(x, float(number))
            return (x.get() if number % 2 else x).item()

    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(8))) == [200 * number for number in range(8)]
    finally:
        sys.setswitchinterval(interval)
    assert (fresh.stats.builds, fresh.stats.launches) == (2, 1600)


def test_a_driver_that_cannot_launch_is_skipped(monkeypatch):
    good, open_device = ckw.context().device, devices.open_device

    def opened(device):
        if isinstance(device, str):
            raise ckw.DeviceError("broken cannot run a kernel")
        return open_device(device)

    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    monkeypatch.setattr(devices, "open_device", opened)
    monkeypatch.setattr(devices, "all_devices", lambda: ["broken", good])
    assert ckw.Context().device == good


def test_a_compiler_that_fails_is_reported_with_what_to_install(tmp_path):
    code = SCRIPT + "try: work()\nexcept ckw.DeviceError as error: print(error)"
    output = run_python(tmp_path, code, PYOPENCL_BUILD_OPTIONS="-Dkernel=? -D__kernel=?", PYOPENCL_CTX=None)
    assert "cannot run a kernel" in output
    assert devices.install_command() in output


def test_source_needs_no_driver_and_a_launch_says_what_to_install(tmp_path):
    code = SCRIPT + (
        "import sys\n"
        "print('kernel void' in double.source(ckw.TensorInfo('int32', 3)), 'pyopencl' in sys.modules)\n"
        "import pyopencl\n"
        "pyopencl.get_platforms = list\n"
        "print('kernel void' in double.source(np.ones(3)))\n"
        "try: work()\n"
        "except ckw.DeviceError as error: print(error)"
    )
    output = run_python(tmp_path, code, PYOPENCL_CTX=None)
    assert output.startswith("True False\nTrue\nno OpenCL device")
    assert devices.install_command() in output


def test_a_wish_for_a_missing_device_lists_those_present(monkeypatch):
    name = ckw.context().device.name
    monkeypatch.setenv("PYOPENCL_CTX", "no such platform")
    with pytest.raises(ckw.DeviceError, match="the devices are") as caught:
        ckw.Context()
    assert name in str(caught.value)


@pytest.mark.slow
def test_fork_gets_a_prompt_error_and_spawn_works(tmp_path):
    code = SCRIPT + (
        "if __name__ == '__main__':\n"
        "    import multiprocessing\n"
        "    for method in ('fork', 'fork', 'spawn'):\n"
        "        with multiprocessing.get_context(method).Pool(1) as pool:\n"
        "            try: print(pool.apply_async(work).get(100))\n"
        "            except ckw.DeviceError as error: print('spawn' in str(error))\n"
        "        [work() for _ in range(4)]\n"
    )
    assert run_python(tmp_path, code).split() == ["6", "True", "6"]


@pytest.mark.thorough
@pytest.mark.slow
def test_kernels_run_and_tune_with_an_unwritable_home(tmp_path):
    (home := tmp_path / "home").write_text("A file, so that not even root can make folders in it.")
    (temporary := tmp_path / "tmp").mkdir()
    code = SCRIPT + (
        "import warnings\n"
        "with warnings.catch_warnings(record=True) as caught:\n"
        "    warnings.simplefilter('always', ckw.TuningWarning)\n"
        "    report = double.tune(np.ones(3, np.int32), work_group=1)\n"
        "print(work(), report.path, len(ckw.tuning_results()), *(each.category.__name__ for each in caught))"
    )
    unset = dict.fromkeys(["XDG_CACHE_HOME", "POCL_CACHE_DIR", "CKW_CACHE_DIR"])
    assert run_python(tmp_path, code, HOME=home, TMPDIR=temporary, **unset) == "6 None 1 TuningWarning"
    assert not [path for path in temporary.iterdir() if path.is_dir()]


def test_cpu_threads_can_be_capped(tmp_path):
    code = (
        SCRIPT + "import os; print(work(), ckw.context().target.compute_units, 'POCL_MAX_PTHREAD_COUNT' in os.environ)"
    )
    device = ckw.context().device
    units = 1 if devices.is_cpu(device) else device.max_compute_units
    assert run_python(tmp_path, code, CKW_THREADS=1) == f"6 {units} False"


@pytest.mark.parametrize("allowed", [{0, 1, 2, 3}, {2, 3}])
def test_threads_are_pinned_only_if_the_process_has_every_core(monkeypatch, allowed):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: allowed, raising=False)
    with environment.loading_drivers():
        assert ("POCL_AFFINITY" in os.environ) == (len(allowed) == 4)
    assert not os.environ


@pytest.mark.parametrize("listed", [False, True])
def test_nvidias_library_is_listed_for_the_loader_if_nothing_lists_it(tmp_path, monkeypatch, listed):
    library = driver.cl._cl.__file__  # It stands in for NVIDIA's, as one that can be loaded.
    (tmp_path / "vendor.icd").write_text("libnvidia-opencl.so.1" if listed else "libother.so")
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.setattr(environment, "_VENDORS", tmp_path)
    monkeypatch.setattr(environment, "_NVIDIA_LIBRARY", library)
    monkeypatch.setattr(environment.intel, "installed_library", lambda: None)
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    with environment.loading_drivers():
        folder = os.environ.get("OCL_ICD_VENDORS")
        found = folder and {path.read_text().strip() for path in Path(folder).iterdir()}
    assert found == (None if listed else {library, "libother.so"})
    assert "OCL_ICD_VENDORS" not in os.environ
    assert [path.name for path in tmp_path.iterdir()] == ["vendor.icd"]


@pytest.mark.parametrize("name", ["subgroups", "nvidia"])
def test_special_paths_imply_gpu_and_apply_only_where_the_device_has_them(name):
    with ckw.Context(paths=name) as made:
        ckw.kernel(helpers.scale)(np.ones(3, np.float32), 2.0)
    offered = {"subgroups": devices.has_subgroups(made.device), "nvidia": "cl_nv_device_attr" in made.device.extensions}
    assert made.target.paths == (name, "gpu", "portable")
    assert made.last_path == (name if offered[name] else "gpu")


@pytest.mark.parametrize(("flags", "message"), [({"nvidia": 80}, "sm_80"), ({"subgroups": True}, "subgroups path")])
def test_a_kernel_for_a_path_that_the_context_lacks_is_refused(flags, message):
    w = ckw.KernelWriter("special", ckw.Target(("gpu",), **flags))
    x = w.tensor("x", ckw.TensorInfo(np.int32, 4))
    i = w.items(4)
    x.store(w.group_reduce("sum", x.load(i)), i)
    with ckw.Context(paths="gpu"), pytest.raises(ckw.LimitError, match=message):
        ckw.launch(w.emit(), np.ones(4, np.int32))


@pytest.mark.parametrize(
    ("major", "takes_wgmma", "expected"),
    [(6, True, (0, False, 48)), (8, True, (80, False, 48)), (9, True, (90, True, 200)), (9, False, (90, False, 200))],
)
def test_what_nvidias_driver_is_taken_to_offer(monkeypatch, major, takes_wgmma, expected):
    device = mock.Mock(extensions="cl_nv_device_attribute_query", version="OpenCL 3.0 CUDA", single_fp_config=0)
    device.compute_capability_major_nv, device.compute_capability_minor_nv = major, 0
    binaries = []

    def program(context, *given):
        if len(given) == 2:
            binaries.extend(given[1])
            if not takes_wgmma:
                raise driver.cl.RuntimeError("refused")
        built = mock.Mock(devices=[device], binaries=[b".target sm_90\n"], get_build_info=lambda *_: "")
        return mock.Mock(build=lambda *options: built)

    monkeypatch.setattr(driver.cl, "Program", program)
    target = nvidia.extend(ckw.Target(("nvidia", "gpu"), max_items=1024, local_bytes=48 * 1024), device, None)
    assert (target.nvidia, target.wgmma, target.local_bytes // 1024) == expected
    assert binaries == [b".target sm_90a\n"] * (major == 9)
    monkeypatch.delenv("CKW_PATHS", raising=False)
    device.type = driver.cl.device_type.GPU
    assert devices._paths(device, None)[0] == ("nvidia" if major == 9 else "gpu")


def test_an_export_does_without_wgmma(tmp_path):
    a = ckw.TensorInfo(np.float16, (256, 256))
    with ckw.Context() as made:
        made.target = ckw.Target(("nvidia", "gpu", "portable"), local_bytes=200 * 1024, nvidia=90, wgmma=True)
        assert "wgmma" in ckw.ops.matmul.emit(a, a).features
        (source,) = (path.read_text() for path in ckw.ops.matmul.export(tmp_path, a, a) if path.suffix == ".cl")
    assert "mma.sync" in source and "wgmma" not in source
