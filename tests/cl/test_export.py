"""Exported kernels are built and launched by C alone."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ckw
from ckw.runtime.device import devices
from tests.runtime.helpers import run_python
from tests.support import BFLOAT16, counted

NO_HEADERS = not os.path.exists("/usr/include/CL/cl.h") and not os.environ.get("CI")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(NO_HEADERS, reason="needs the OpenCL headers (Debian: opencl-c-headers)"),
]

# Reads each array from NUMBER.bin, runs CALLS, and writes the arrays back.
PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include HEADER
#define OK(call) do { cl_int e = (call); if (e) { fprintf(stderr, "%s gave %d\\n", #call, e); return 1; } } while (0)

#ifdef __cplusplus
extern "C"
#endif
int run(cl_device_id device, int count, char **files)
{
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    static char data[16][1 << 20];
    size_t size[16];
    cl_mem m[16];
    for (int i = 0; i < count; i++) {
        FILE *file = fopen(files[i], "rb");
        size[i] = fread(data[i], 1, sizeof data[i], file);
        fclose(file);
        m[i] = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, size[i], data[i], NULL);
    }
    CALLS
    for (int i = 0; i < count; i++) {
        OK(clEnqueueReadBuffer(queue, m[i], CL_TRUE, 0, size[i], data[i], 0, NULL, NULL));
        FILE *file = fopen(files[i], "wb");
        fwrite(data[i], 1, size[i], file);
        fclose(file);
    }
    return 0;
}
"""
# The C is a library, since the embedded device may work only once ckw has named its processor. The device is not
# opened, so that whatever else the driver needs is left to the C.
HOST = """
import ctypes, os, sys
from ckw.runtime.device import devices
from ckw.runtime.device import embedded

library, number, *files = map(os.fsencode, sys.argv[1:])
device = devices.all_devices()[int(number)]
assert embedded.name_the_processor(device)
sys.exit(ctypes.CDLL(library).run(ctypes.c_void_p(device.int_ptr), len(files), (ctypes.c_char_p * len(files))(*files)))
"""


def run_from_c(folder, name, calls, *arrays, compiler=("gcc", "-std=c99")):
    """Links against the loader that pyopencl itself uses, so the system needs none."""
    calls = f"{name}_kernel k; OK({name}_create(&k, context, device)); {calls} {name}_release(&k);"
    (folder / "main.c").write_text(PROGRAM.replace("HEADER", f'"{name}.h"').replace("CALLS", calls))
    number = devices.all_devices().index(ckw.context().device)
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    loader = next(line.split(maxsplit=5)[5] for line in maps if "/libOpenCL" in line)
    flags = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-trigraphs", "-shared", "-fPIC", "-Wl,--no-undefined"]
    subprocess.run([*compiler, *flags, "main.c", "-x", "none", loader, "-lm", "-o", "main.so"], cwd=folder, check=True)
    files = [folder / f"{number}.bin" for number in range(len(arrays))]
    for file, array in zip(files, arrays, strict=True):
        array.tofile(file)
    run_python(folder, HOST, folder / "main.so", number, *files)
    return [np.fromfile(file, array.dtype).reshape(array.shape) for file, array in zip(files, arrays, strict=True)]


@pytest.mark.parametrize("compiler", [("gcc", "-std=c99"), ("g++", "-x", "c++")])
def test_dynamic_shapes_stages_and_requirements(tmp_path, compiler, rng):
    w = ckw.KernelWriter("centre")
    x = w.tensor("x", ckw.TensorInfo(np.float32, ("rows", None), strided=True))
    out = w.tensor("new", ckw.TensorInfo(np.float32, ("rows", None)))
    rows, cols = w.same_shape(x, out)
    scale = w.scalar("scale", float)
    w.require(cols > 1, 'too "narrow" */ ??/\n\\')
    means = w.scratch(np.float32, rows)
    with w.stage("mean"):
        row, item, total = w.groups(rows), w.items(4), w.var(0.0)
        with w.loop(item, cols, 4) as k:
            total += x.load((row, k))
        means.store(w.group_reduce("sum", total) * (1 / cols), row, where=item == 0)
    with w.stage("subtract"):
        w.comment('"größe" ??/ \\')
        i, j = w.grid(rows, ckw.cdiv(cols, 4))
        out.store((x.load((i, j * 4), 4) - means.load(i)) * ckw.sqrt(scale), (i, j * 4))
    ckw.export(w.emit(), tmp_path, {"subtract": (2, 8)})

    data = rng.random((13, 7), np.float32)
    calls = """
        OK(centre_launch(&k, queue, m[0], 2, 3, 7, 1, 0, m[1], 3, 1.0));
        OK(centre_launch(&k, queue, m[0], 6, 13, 1, 7, 1, m[2], 13, 9.0));
        OK(centre_launch(&k, queue, m[0], 0, 3, 7, 1, 0, m[1], 3, 1.0));
        OK(centre_launch(&k, queue, m[0], 2, 3, 7, 1, 0, m[1], 4, 1.0) != CL_INVALID_VALUE);
        OK(centre_launch(&k, queue, m[0], 2, 1, 7, 1, 0, m[1], 1, 1.0) != CL_INVALID_VALUE);
    """
    _, small, large = run_from_c(
        tmp_path, "centre", calls, data, np.zeros((2, 3), np.float32), np.zeros((6, 13), np.float32), compiler=compiler
    )
    for got, view, factor in [(small, data[:2, :3], 1), (large, data.T[1:], 3)]:
        np.testing.assert_allclose(got, (view - view.mean(1, keepdims=True)) * factor, atol=1e-6)
    manifest = json.loads((tmp_path / "centre.json").read_text())
    assert [(stage["function"], stage["work_group"]) for stage in manifest["stages"]] == [
        ("centre_mean", [4]),
        ("centre_subtract", [2, 8]),
    ]
    assert [each["name"] for each in manifest["arguments"]][:3] == ["x", "rows", "x_dim1"]
    assert len(manifest["scratch"]) == 1


def test_wide_indices_and_float16_scalars(tmp_path):
    w = ckw.KernelWriter("mixed")
    numbers, halves = (
        w.tensor("numbers", ckw.TensorInfo(np.int64, 4)),
        w.tensor("halves", ckw.TensorInfo(np.float16, 8)),
    )
    factor, at, value = w.scalar("factor", int), w.scalar("at", np.int32), w.scalar("value", float)
    i = w.grid(4)
    numbers.store(numbers.load(i) + i * factor // 2, i)
    halves.store(value, at, where=i == 0)
    ckw.export(w.emit(), tmp_path)
    values = [0.1, -2051.0, 65519.0, 65520.0, 3e-8, 6.1e-5, -0.0, 2047.9]
    calls = "".join(
        f"OK(mixed_launch(&k, queue, m[0], m[1], {2**40 if at % 2 else -3}, {at}, {value}));"
        for at, value in enumerate(values)
    )
    got = run_from_c(tmp_path, "mixed", calls, np.zeros(4, np.int64), np.ones(8, np.float16))
    np.testing.assert_array_equal(got[0], 4 * (np.arange(4) * 2**39 + np.arange(4) * -3 // 2))
    with np.errstate(over="ignore"):
        assert got[1].tobytes() == np.array(values).astype(np.float16).tobytes()


def test_operators_in_a_fused_function_take_any_number_of_rows(tmp_path, rng):
    def layer(x, w):
        e = np.exp(x @ w)
        return e / e.sum(-1, keepdims=True)

    x, w = rng.random((301, 40), np.float32), rng.random((40, 24), np.float32)
    ckw.context()
    ckw.fuse(layer).export(tmp_path, ckw.TensorInfo(np.float32, ("rows", 40)), ckw.TensorInfo(np.float32, w.shape))
    counts = {2: 1, 3: 300, 4: 0}
    calls = "".join(f"OK(layer_launch(&k, queue, m[0], {rows}, m[1], m[{at}]));" for at, rows in counts.items())
    results = run_from_c(tmp_path, "layer", calls, x, w, *np.full((3, 301, 24), -1, np.float32))
    for at, rows in counts.items():
        np.testing.assert_allclose(results[at][:rows], layer(x[:rows], w), rtol=1e-4)
        assert (results[at][rows:] == -1).all()


def test_an_offset_that_is_not_aligned(tmp_path):
    w = ckw.KernelWriter("twice", ckw.Target(("gpu", "portable")))
    x = w.tensor("x", ckw.TensorInfo(np.float32, 8, dynamic_offset=True))
    i = w.grid(2) * 4
    x.store(x.load(i, 4) * 2, i)
    ckw.export(w.emit(), tmp_path)
    calls = "OK(twice_launch(&k, queue, m[0], 4)); OK(twice_launch(&k, queue, m[0], 1));"
    assert run_from_c(tmp_path, "twice", calls, np.ones(12, np.float32))[0].tolist() == [1, 2, 2, 2, *[4] * 5, 2, 2, 2]


def test_a_group_of_one_item_runs_once(tmp_path, monkeypatch):
    ckw.export(counted(1, False), tmp_path)
    monkeypatch.delenv("POCL_FORCE_PARALLEL_OUTER_LOOP", raising=False)
    monkeypatch.setenv("POCL_KERNEL_CACHE", "0")
    arrays = np.zeros(1, np.int32), np.zeros((4, 2, 20), np.float32)
    assert run_from_c(tmp_path, "counted", "OK(counted_launch(&k, queue, m[0], m[1]));", *arrays)[0] == 4


def test_what_was_loaded_before_a_barrier_keeps_its_value(tmp_path, monkeypatch):
    w = ckw.KernelWriter("mirror")
    x, y = (w.tensor(name, ckw.TensorInfo(np.int64, 8)) for name in "xy")
    item = w.items(8)
    first, second = (w.shuffle(each.load(item), item ^ 1) for each in (x, y))
    w.barrier()
    y.store(-1, item)
    w.barrier()
    x.store(first + 10 * second, item)
    ckw.export(w.emit(), tmp_path)

    ckw.context()
    monkeypatch.delenv("POCL_PREGION_VALUE_REMAT", raising=False)
    monkeypatch.setenv("POCL_KERNEL_CACHE", "0")
    values = np.arange(8)
    found, _ = run_from_c(tmp_path, "mirror", "OK(mirror_launch(&k, queue, m[0], m[1]));", values, values * 3)
    np.testing.assert_array_equal(found, (values ^ 1) * 31)


def test_two_kernels_whose_names_have_no_ascii_in_one_program(tmp_path):
    def 平均(x):
        return x.mean()

    def 合計(x):
        return x.sum()

    x, (mean, total) = np.arange(4, dtype=np.float32), np.zeros((2, 1), np.float32)
    first, second = (ckw.fuse(each).export(tmp_path, ckw.TensorInfo(x.dtype, 4))[2] for each in (平均, 合計))
    first.write_text(f'#include "{second.name}"\n{first.read_text()}')
    calls = f"""
        {second.stem}_kernel other;
        OK({second.stem}_create(&other, context, device));
        OK({first.stem}_launch(&k, queue, m[0], m[1]));
        OK({second.stem}_launch(&other, queue, m[0], m[2]));
    """
    assert [each[0] for each in run_from_c(tmp_path, first.stem, calls, x, mean, total)[1:]] == [1.5, 6]


def test_handwritten_source_gets_no_spare_work_items_and_no_shared_buffer(tmp_path):
    source = "kernel void shift(global const int *x, global int *y) { y[get_global_id(0)] = x[get_global_id(0)] + 1; }"
    vector = ckw.TensorInfo(np.int32, "n")
    kernel = ckw.SourceKernel(
        source, "shift", arguments={"x": vector, "y": vector}, outputs="y", grid=lambda x: x.shape
    )
    kernel.export(tmp_path, vector, vector, work_group=4)
    calls = """
        OK(shift_launch(&k, queue, m[0], 5, m[1]));
        OK(shift_launch(&k, queue, m[0], 4, m[0]) != CL_MEM_COPY_OVERLAP);
    """
    assert run_from_c(tmp_path, "shift", calls, *np.zeros((2, 8), np.int32))[1].tolist() == [1] * 5 + [0] * 3


@pytest.mark.thorough
def test_equal_layers_share_a_function(tmp_path, path, rng):
    def layers(x, w):
        for each in w:
            x = np.maximum(x @ each, 0)
        return x

    x, w = rng.standard_normal((24, 32), np.float32), rng.standard_normal((3, 32, 32), np.float32) / 4
    ckw.fuse(layers).export(tmp_path, x, w)
    assert (tmp_path / "layers.cl").read_text().count("__kernel") == 1
    *_, got = run_from_c(tmp_path, "layers", "OK(layers_launch(&k, queue, m[0], m[1], m[2]));", x, w, np.zeros_like(x))
    np.testing.assert_allclose(got, layers(x, w), atol=1e-4)


@pytest.mark.thorough
def test_bfloat16_numbers_are_rounded_by_the_header(tmp_path):
    w = ckw.KernelWriter("narrow")
    out, own, weak = w.tensor("out", ckw.TensorInfo(BFLOAT16, 2)), w.scalar("own", BFLOAT16), w.scalar("weak", float)
    out.store(ckw.stack([own, weak]), 0)
    ckw.export(w.emit(), tmp_path)
    cases = [(0.1, 1 + 2**-8 + 2**-30), (1 + 2**-8, -3.4e38), (1e-40, 3.39e38)]
    calls = "".join(f"OK(narrow_launch(&k, queue, m[{at}], {a!r}f, {b!r}));" for at, (a, b) in enumerate(cases))
    got = run_from_c(tmp_path, "narrow", calls, *np.zeros((3, 2), BFLOAT16))
    np.testing.assert_array_equal(
        np.float64(got), [[0.10009765625, 1 + 2**-7], [1, -np.inf], [2**-133, 255 * 2.0**120]]
    )


# Passes the device off as a GPU of some version with NVIDIA's limits, and notes what it is asked to do.
AS_A_GPU = """
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
static int launches;
static char built_with[256];
static inline cl_int info(cl_device_id device, cl_device_info name, size_t size, void *value, size_t *used)
{
    const cl_int status = clGetDeviceInfo(device, name, size, value, used);
    if (name == CL_DEVICE_TYPE) *(cl_device_type *)value = CL_DEVICE_TYPE_GPU;
    if (name == CL_DEVICE_VERSION) ((char *)value)[7] = MAJOR;
    return status;
}
static inline cl_int build(cl_program program, cl_device_id *device, const char *options)
{
    snprintf(built_with, sizeof built_with, "%s", options);
    return clBuildProgram(program, 1, device, "", NULL, NULL);
}
static inline cl_int enqueue(
    cl_command_queue queue, cl_kernel kernel, const size_t *at, const size_t *size, const size_t *group)
{
    for (int axis = 0; axis < 3; axis++) {
        if (size[axis] > (axis ? 65535 * (group ? group[axis] : 1) : 2147483647)) return CL_INVALID_GLOBAL_WORK_SIZE;
    }
    launches++;
    return clEnqueueNDRangeKernel(queue, kernel, 3, at, size, group, 0, NULL, NULL);
}
#define clGetDeviceInfo info
#define clBuildProgram(program, count, device, options, ...) build(program, device, options)
#define clEnqueueNDRangeKernel(queue, kernel, axes, at, size, group, ...) enqueue(queue, kernel, at, size, group)
"""


def as_a_gpu(folder, major):
    (folder / "as_a_gpu.h").write_text(AS_A_GPU.replace("MAJOR", f"'{major}'"))
    return "gcc", "-std=c99", "-include", "as_a_gpu.h"


@pytest.mark.thorough
def test_launches_too_large_for_a_gpu_are_cut(tmp_path):
    w = ckw.KernelWriter("visit")
    x, count = w.tensor("x", ckw.TensorInfo(np.int8, ("rows", 2, 3))), w.scalar("count", int)
    for name in ("chosen", "pinned"):
        with w.stage(name):
            at = w.grid(x.shape)
            x.store(x.load(at) + 1, at)
    with w.stage("groups"):
        at = (*w.groups(x.shape[:2]), w.items(3))
        x.store(x.load(at) + 1, at)
    with w.stage("long"):
        at = w.grid(count)
        x.store(7, (at - 2**31, 0, 0), where=at >= 2**31)
    ckw.export(w.emit(), tmp_path, {"pinned": (1, 2, 4), "long": (256,)})
    calls = """
        OK(visit_launch(&k, queue, m[0], 70000, 0)); OK(launches != 1 + 2 + 2);
        OK(visit_launch(&k, queue, m[0], 70000, 2147483648 + 2)); OK(launches != 5 + 5 + 2);
    """
    expected = np.full((70_000, 2, 3), 6, np.int8)
    expected[:2, 0, 0] = 7
    (found,) = run_from_c(tmp_path, "visit", calls, np.zeros_like(expected), compiler=as_a_gpu(tmp_path, 1))
    np.testing.assert_array_equal(found, expected)
    stages = json.loads((tmp_path / "visit.json").read_text())["stages"]
    assert [each["offsets"] for each in stages] == ["items", "items", "runs", "items"]


@pytest.mark.thorough
@pytest.mark.parametrize(("major", "option"), [(1, None), (2, "-cl-std=CL2.0"), (3, "-cl-std=CL3.0")])
def test_sub_groups_get_their_standard(tmp_path, major, option):
    source = "// #pragma OPENCL EXTENSION cl_khr_subgroups : enable\nkernel void one(global int *x) { *x = 1; }"
    info = ckw.TensorInfo(np.int32, 1)
    ckw.SourceKernel(source, "one", arguments={"x": info}, outputs=["x"], grid=(1,)).export(tmp_path, info)
    wrong = f'!strstr(built_with, "{option}")' if option else '!!strstr(built_with, "-cl-std")'
    calls = f"OK({wrong}); OK(one_launch(&k, queue, m[0]));"
    assert run_from_c(tmp_path, "one", calls, np.zeros(1, np.int32), compiler=as_a_gpu(tmp_path, major)) == [1]
    options = json.loads((tmp_path / "one.json").read_text())["build_options"]
    assert [each["option"] for each in options if each["if"] == f"opencl_{major}"] == [option] * bool(option)


def test_the_sub_groups_of_the_device_itself(tmp_path):
    with ckw.Context(paths="subgroups") as context:
        w = ckw.KernelWriter("total", context.target)
        x, item = w.tensor("x", ckw.TensorInfo(np.int32, 32)), w.items(32)
        x.store(w.group_reduce("sum", x.load(item)), item)
        ckw.export(w.emit(), tmp_path)
    assert ("-cl-std" in (tmp_path / "total.h").read_text()) == context.target.subgroups
    (found,) = run_from_c(tmp_path, "total", "OK(total_launch(&k, queue, m[0]));", np.arange(32, dtype=np.int32))
    assert found.tolist() == [496] * 32


@pytest.mark.thorough
@pytest.mark.parametrize("order", [("weighted.h", "twice.h"), ("twice.h", "weighted.h")])
def test_a_released_header_and_a_new_one_in_one_program(tmp_path, order):
    w = ckw.KernelWriter("twice")
    x, i = w.tensor("x", ckw.TensorInfo(np.float32, 4)), w.grid(4)
    x.store(x.load(i) * 2, i)
    ckw.export(w.emit(), tmp_path)
    released = Path(__file__).parents[1] / "runtime/tuning/release"
    compiler = "gcc", "-std=c99", f"-I{released}", "-include", order[0], "-include", order[1]
    calls = """
        weighted_kernel old; OK(weighted_create(&old, context, device));
        OK(weighted_launch(&old, queue, m[0], m[1], m[2], 0.5)); weighted_release(&old);
        OK(twice_launch(&k, queue, m[2]));
    """
    arrays = np.zeros((4, 256), np.float32), np.ones(256, np.float32), np.zeros((4, 256), np.float32)
    assert run_from_c(tmp_path, "twice", calls, *arrays, compiler=compiler)[2].flat[:5].tolist() == [1, 1, 1, 1, 0.5]


@pytest.mark.thorough
def test_complex_arrays_and_numbers(tmp_path):
    w = ckw.KernelWriter("turn")
    z = w.tensor("z", ckw.TensorInfo(np.complex64, "n", dynamic_offset=True))
    own, weak, i = w.scalar("own", np.complex64), w.scalar("weak", complex), w.grid(ckw.cdiv(z.size, 2)) * 2
    z.store(z.load(i, 2) * own + weak * weak, i)
    ckw.export(w.emit(), tmp_path)
    calls = "cl_float2 own = {{0, 2}}; cl_double2 weak = {{1, 3}}; OK(turn_launch(&k, queue, m[0], 3, 1, own, weak));"
    (got,) = run_from_c(tmp_path, "turn", calls, np.complex64([1, 2, 3j, 4, 5]))
    np.testing.assert_array_equal(got, [1, -8 + 10j, -14 + 6j, -8 + 14j, 5])


@pytest.mark.thorough
def test_source_with_local_memory_records_and_a_sampler(tmp_path):
    source = """
    kernel void turn(local float2 *block, global float2 *z, sampler_t unused, float2 shift, int2 by)
    {
        block[get_local_id(0)] = z[get_global_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        z[get_global_id(0)] = block[1 - get_local_id(0)] * (float)by.y + shift;
    }
    """
    z, pair = ckw.TensorInfo(np.complex64, "n"), np.dtype("i4, i4")
    arguments = {"block": ckw.Local(np.complex64, lambda z: z.size), "z": z, "unused": ckw.Sampler()}
    arguments |= {"shift": np.complex64, "by": pair}
    turn = ckw.SourceKernel(source, "turn", arguments=arguments, updates=["z"], grid=lambda z: z.shape, items=2)
    turn.export(tmp_path, z, np.complex64, (0, 0))
    calls = """
        cl_sampler sampler = clCreateSampler(context, CL_FALSE, CL_ADDRESS_CLAMP_TO_EDGE, CL_FILTER_NEAREST, NULL);
        cl_float2 shift = {{0, 1}};
        cl_int2 by = {{0, 3}};
        OK(turn_launch(&k, queue, m[0], 4, shift, &by, sampler));
    """
    (got,) = run_from_c(tmp_path, "turn", calls, np.complex64([1, 2, 3, 4]))
    np.testing.assert_array_equal(got, [6 + 1j, 3 + 1j, 12 + 1j, 9 + 1j])
