"""Drivers other than PoCL: finding them, what they offer without saying so, and what they do with memory and builds."""

import dataclasses
import os
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ckw
from ckw import templates
from ckw.cl import x86
from ckw.runtime.device import binaries, devices, driver, environment, intel
from tests.runtime import helpers
from tests.runtime.helpers import run_python

linux_only = pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems have no ICD files")


def loaded_libraries():
    with environment.loading_drivers():
        folder = os.environ.get("OCL_ICD_VENDORS")
        return folder and [path.read_text().strip() for path in sorted(Path(folder).glob("*.icd"))]


@pytest.fixture
def with_the_extra(tmp_path, monkeypatch):
    """Lays out an environment as pip does for Intel's runtime, beside a system with one driver."""
    record = tmp_path / "env/lib/python/site-packages/intel_opencl_rt-1.dist-info/RECORD"
    library = tmp_path / "env/lib/libintelocl.so"
    files = {
        record: "../../libintelocl.so-gdb.py,,\n../../libintelocl.so,,\n",
        record.with_name("METADATA"): "Name: intel-opencl-rt\nVersion: 1\n",
        library: "",
        tmp_path / "env/etc/OpenCL/vendors/intel-cpu.icd": "/the/builders/lib/libintelocl.so\n",
        tmp_path / "system/other.icd": "libother.so\n",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(record.parent.parent)
    monkeypatch.setattr("sys.prefix", str(tmp_path / "env"))
    monkeypatch.setattr(environment, "_VENDORS", tmp_path / "system")
    monkeypatch.setattr(environment, "_NVIDIA_LIBRARY", "libabsent.so")
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.delenv("OPENCL_VENDOR_PATH", raising=False)
    return library


@linux_only
def test_the_intel_extra_is_listed_beside_the_systems_drivers(with_the_extra):
    other, ours = loaded_libraries()
    assert (other, Path(ours).resolve()) == ("libother.so", with_the_extra.resolve())
    assert "OCL_ICD_VENDORS" not in os.environ


@linux_only
def test_it_is_left_out_if_the_user_names_the_drivers(with_the_extra, tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path / "system"))
    assert loaded_libraries() == ["libother.so"]


@linux_only
def test_it_is_left_out_if_the_system_has_it_too(with_the_extra, tmp_path):
    (tmp_path / "system/intel.icd").write_text("libintelocl.so\n")
    assert loaded_libraries() is None


@pytest.mark.skipif(not intel.installed_library(), reason="the intel extra is not installed")
def test_it_is_the_default_cpu_device_with_no_variable_and_tuning_finds_it(tmp_path):
    code = """
        import numpy as np, ckw
        from ckw.runtime.device import devices
        from tests.runtime.helpers import scale
        with ckw.Context(next(filter(devices.is_cpu, devices.all_devices()))) as context:
            report = ckw.kernel(scale).tune(np.ones(9, np.float32), 2.0, work_group=1)
        print(context.device.platform.name, report.seconds > 0)
    """
    assert run_python(tmp_path, code, OCL_ICD_VENDORS=None, CKW_CACHE_DIR=tmp_path) == "Intel(R) OpenCL True"


@pytest.mark.parametrize(
    ("version", "extensions", "count", "expected"),
    [("1.2", "cl_khr_subgroups", None, True), ("1.2", "", None, False), ("3.0", "", 0, False), ("3.0", "", 64, True)],
)
def test_sub_groups_need_not_be_named(version, extensions, count, expected):
    device = mock.Mock(version=f"OpenCL {version} any", extensions=extensions, max_num_sub_groups=count)
    assert devices.has_subgroups(device) is expected


@pytest.mark.parametrize(
    ("year", "flags", "named", "expected"),
    [
        (2026, "avx2 fma f16c avx512f avx512bw avx512dq avx512vl", "", {"avx2", "fma", "f16c", "avx512"}),
        (2026, "avx2 fma f16c avx512f avx512bw avx512dq avx512vl", "core-avx2", {"avx2", "fma", "f16c"}),
        (2026, "avx2 fma f16c avx512f", "", {"avx2", "fma", "f16c"}),
        (2026, "avx fma f16c", "", set()),
        (2023, "avx2 fma f16c", "", set()),
    ],
)
def test_x86_features_are_asked_of_the_host(monkeypatch, year, flags, named, expected):
    monkeypatch.setattr(intel.host, "features", lambda: set(flags.split()))
    monkeypatch.setenv("CL_CONFIG_CPU_TARGET_ARCH", named)
    assert intel.x86_features([year, 1]) == expected


def test_every_x86_builtin_of_the_templates_can_be_declared():
    """The rest of a name depends on the type. Add a new builtin to x86_builtins.cl.j2, and run `make intel`."""
    texts = (Path(templates.__file__).parent / name for name in templates.environment.list_templates(["j2"]))
    stems = {stem for path in texts for stem in re.findall(r"__builtin_ia32_\w+", path.read_text())}
    assert [stem for stem in stems if not any(name.startswith(stem) for name in x86.known_builtins())] == []


def test_the_quirks_of_intels_compiler_show_in_the_source_only_there():
    plain = ckw.Target(("cpu", "portable"), vector_bytes=64, clang_vectors=True, x86=frozenset({"avx2", "avx512"}))

    def source(target, width):
        w = ckw.KernelWriter("copy", target)
        x = w.tensor("x", ckw.TensorInfo(np.float32, None))
        at = w.grid(x.dim(0)) * width
        with w.loop(0, x.dim(0), 99) as ahead:
            x.prefetch(at + ahead)
        x.store(x.load(at, width) + 1, at)
        return w.emit().source

    quirky = dataclasses.replace(plain, lacks_x86_builtins=True, vectorises_items=True)
    assert "vec_type_hint" in source(quirky, 16) and '"llvm.x86.avx512.mask.loadu.d.512"' in source(quirky, 16)
    assert source(quirky, 1) == source(plain, 1)
    assert "#pragma unroll 1" in source(dataclasses.replace(plain, bunches_prefetches=True), 1)
    assert not re.search("vec_type_hint|llvm|unroll", source(plain, 16))


@pytest.mark.parametrize("shift", [0, 1, 4, 9])
def test_arrays_of_any_alignment_are_used_where_they_lie(shift, rng):
    if not ckw.context().uses_host_memory:
        pytest.skip("this device has memory of its own")
    where = ckw.SourceKernel(
        "kernel void where(global const float *x, global ulong *out) { *out = (size_t)x; }",
        "where",
        arguments={"x": ckw.TensorInfo(np.float32, 64), "out": ckw.TensorInfo(np.uint64, 1)},
        grid=1,
        outputs=["out"],
    )
    x, out = rng.random(99, np.float32)[shift:][:64], np.zeros(1, np.uint64)
    for writeable in (True, True, True, False, False, False):
        x.flags.writeable, out[0] = writeable, 0
        where(x, out)
        assert out[0] == x.ctypes.data


@pytest.fixture
def caching_driver(monkeypatch):
    """As OpenCL allows, it copies a buffer's host memory when the buffer is made, and all of it back on a map."""
    cl, make, hosts = driver.cl, driver.cl.Buffer, {}

    def buffer(context, flags, size=0, hostbuf=None):
        if not flags & cl.mem_flags.USE_HOST_PTR:
            return make(context, flags, size, hostbuf)
        made = make(context, flags ^ cl.mem_flags.USE_HOST_PTR | cl.mem_flags.COPY_HOST_PTR, size, hostbuf)
        hosts[made] = hostbuf
        return made

    def map_buffer(queue, made, *_):
        cl.enqueue_copy(queue, hosts[made], made)
        return mock.Mock(), None

    with ckw.Context() as context:
        context.shares_host_memory, context.uses_host_memory, context.takes_addresses = True, False, False
        monkeypatch.setattr(cl, "Buffer", buffer)
        monkeypatch.setattr(cl, "enqueue_map_buffer", map_buffer)
        yield


@ckw.kernel(fold=False)
def spread(w, x, first, second):
    i = w.grid(x.dim(0))
    first.store(x.load(i) + 1, i)
    second.store(x.load(i) + 2, i)


@pytest.mark.parametrize("columns", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_interleaved_outputs_survive_a_driver_that_caches_host_memory(caching_driver, columns, rng):
    for _ in range(3):
        table = rng.random((50, 3), np.float32)
        x, first, second = (table[:, column] for column in columns)
        given = x.copy()
        spread(x, first, second)
        np.testing.assert_array_equal([x, first, second], [given, given + 1, given + 2])


def test_so_does_what_another_thread_writes_between_an_outputs_elements(caching_driver, monkeypatch):
    table, finish = np.zeros((50, 2), np.float32), driver.cl.CommandQueue.finish
    monkeypatch.setattr(driver.cl.CommandQueue, "finish", lambda queue: (table[:, 1].fill(7), finish(queue)))
    spread(np.ones(50, np.float32), table[:, 0], np.zeros(50, np.float32))
    assert table.tolist() == [[2, 7]] * 50


@pytest.fixture
def sources_built(monkeypatch):
    """Makes the driver one that keeps no builds, and lists what it compiles from source."""
    built, program = [], driver.cl.Program

    def counting(context, *given):
        built.extend(given * (len(given) == 1))
        return program(context, *given)

    ckw.context()
    monkeypatch.delenv("PYOPENCL_NO_CACHE", raising=False)
    monkeypatch.setattr(driver.cl.characterize, "has_src_build_cache", lambda device: None)
    monkeypatch.setattr(driver.cl, "Program", counting)
    return built


def scaled():
    x = np.ones(5, np.float32)
    with ckw.Context():
        ckw.kernel(helpers.scale)(x, 3.0)
    return x.tolist()


def test_builds_are_kept_and_a_damaged_one_is_made_again(sources_built, tmp_path, monkeypatch):
    monkeypatch.setenv("CKW_CACHE_DIR", str(tmp_path))
    assert (scaled(), scaled(), len(sources_built)) == ([3] * 5, [3] * 5, 1)
    (kept,) = (tmp_path / "builds").iterdir()
    kept.write_bytes(kept.read_bytes()[:-100])
    assert (scaled(), len(sources_built)) == ([3] * 5, 2)
    binaries.write(kept, b"not for this driver")
    assert (scaled(), scaled(), len(sources_built)) == ([3] * 5, [3] * 5, 3)


def test_the_builds_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("CKW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(binaries, "LIMIT_BYTES", 3500)
    first, second, third, fourth, foreign = (binaries.folder() / name for name in [*(x * 64 for x in "abcd"), "mine"])
    for time, place in enumerate([foreign, first, second, third]):
        binaries.write(place, bytes(1000))
        os.utime(place, (time, time))
    assert binaries.read(first) == bytes(1000)
    binaries.write(fourth, bytes(1000))
    assert set(binaries.folder().iterdir()) == {foreign, first, third, fourth}


def test_a_build_is_kept_for_its_options_only(sources_built, monkeypatch):
    device = ckw.context().device
    places = {binaries.place_for(device, *each) for each in [("a", ()), ("b", ()), ("a", ["-DX"])]}
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-DY")
    assert len(places | {binaries.place_for(device, "a", ())}) == 4


def test_such_a_driver_builds_with_an_unwritable_home(sources_built, tmp_path, monkeypatch):
    (home := tmp_path / "home").write_text("A file, so that not even root can make folders in it.")
    monkeypatch.setenv("HOME", str(home))
    for name in ("XDG_CACHE_HOME", "CKW_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert (scaled(), len(sources_built)) == ([3] * 5, 1)


@pytest.mark.skipif(not intel.installed_library(), reason="the intel extra is not installed")
def test_intels_compiler_takes_every_declaration():
    """Even those that this processor's kernels would not use, as for AVX2 where there is AVX-512."""
    context = ckw.context()
    if not context.target.lacks_x86_builtins or "avx512" not in context.target.x86:
        pytest.skip("this needs Intel's runtime and AVX-512")
    lines = [line for each in x86.known_builtins().values() for line in each]
    calls = []
    for result, name, parameters in re.findall(r"(\w+) (__builtin_\w+)\((.*)\) __asm__", "\n".join(lines)):
        known = {"int": "4", "char": "4", "private void *": "p"}
        parameters = re.sub(r"ckw_bits_\w+", "uchar", parameters)
        call = f"{name}({', '.join(known.get(each, f'*(global {each} *)p') for each in parameters.split(', '))})"
        calls.append(f"{call};" if result == "void" else f"*(volatile global {result} *)p = {call};")
    wide = [("char", 32), ("char", 64), ("short", 32)]
    types = [f"typedef {name} {name}{n} __attribute__((ext_vector_type({n})));" for name, n in wide]
    kernel = "__attribute__((vec_type_hint(float16))) kernel void every(global char *p)"
    assert context.build("every", "\n".join([*types, *lines, kernel, "{", *calls, "}"])).function("every", [None])
