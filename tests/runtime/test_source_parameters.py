"""A SourceKernel takes what existing OpenCL C has: local memory, records, images, samplers and pyopencl's memory."""

import numpy as np
import pyopencl as cl
import pytest
from pyopencl import cltypes

import ckw
import ckw.testing

BLOCK_SUMS = """
kernel void sums(global const float *x, local float *block, global float *out, int extra)
{
    block[get_local_id(0)] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    float total = 0;
    for (int k = 0; k < SIZE; k++) total += block[k];
    out[get_global_id(0)] = total / SIZE;
}
"""
VECTOR = ckw.TensorInfo(np.float32, "n")
PARTICLE = np.dtype({"names": ["at", "mass", "id"], "formats": [cltypes.float3, np.float32, np.int16], "itemsize": 32})
PARTICLES = """
typedef struct { float3 at; float mass; short id; } particle;
kernel void move(global const particle *old, global particle *new, float3 step, particle extra, double2 turn)
{
    const int i = get_global_id(0);
    new[i].at = old[i].at + step;
    new[i].mass = WAY == 2 ? 0 : WAY == 1 ? old[i].mass / 3 * 3 + extra.mass : old[i].mass + extra.mass;
    if (WAY != 3) new[i].id = old[i].id + extra.id + turn.y;
}
"""


def sums(**changes):
    block = ckw.Local(np.float32, lambda SIZE, extra: SIZE + extra)
    described = {
        "arguments": {"x": VECTOR, "block": block, "out": VECTOR, "extra": np.int32},
        "outputs": ["out"],
        "grid": lambda x: x.shape,
        "items": lambda SIZE: SIZE,
        "choices": {"SIZE": (4, 8)},
    }
    return ckw.SourceKernel(BLOCK_SUMS, "sums", **described | changes)


def mover():
    many = ckw.TensorInfo(PARTICLE, "n")
    arguments = {"old": many, "new": many, "step": cltypes.float3, "extra": PARTICLE, "turn": np.complex128}
    options = {"outputs": ["new"], "grid": lambda old: old.shape, "choices": {"WAY": (0, 1, 2, 3)}}
    return ckw.SourceKernel(PARTICLES, "move", arguments=arguments, **options)


def particles(count):
    made = np.zeros(count, PARTICLE)
    made["at"]["y"], made["mass"], made["id"] = np.arange(count), np.linspace(1, 2, count), np.arange(count)
    return made


def buffer_of(array):
    return cl.Buffer(ckw.context().cl_context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)


@pytest.mark.memory
def test_local_memory_follows_choices_and_numbers():
    kernel, x, out = sums(), np.arange(16, dtype=np.float32), np.empty(16, np.float32)
    for size, extra in [(4, 0), (4, 0), (4, 0), (4, 9), (8, 0)]:
        kernel(x, out, extra, SIZE=size)
        np.testing.assert_array_equal(out, x.reshape(-1, size).mean(1).repeat(size))
    with pytest.raises(ckw.LimitError, match="bytes of local memory"):
        kernel(x, out, ckw.context().target.local_bytes // 4, SIZE=4)
    with pytest.raises(ckw.RequirementError, match="'block' must not be negative"):
        kernel(x, out, -5, SIZE=4)


@pytest.mark.thorough
def test_tuning_drops_local_memory_that_does_not_fit_and_takes_buffers():
    block = ckw.Local(np.float32, lambda SIZE, SPARE: (SIZE, SPARE))
    kernel = sums(
        arguments={"x": VECTOR, "block": block, "out": VECTOR, "extra": np.int32},
        choices={"SIZE": (4, 8), "SPARE": (1, 2**28)},
    )
    x, out = (buffer_of(np.ones(64, np.float32)) for _ in range(2))
    report = kernel.tune(x, out, 0, mode="exhaustive")
    assert {(each["SIZE"], each["SPARE"]) for each in report.trials if each.status == "ok"} == {(4, 1), (8, 1)}
    assert kernel.is_tuned(x, out, 0) and not sums().is_tuned(x, out, 0)


@pytest.mark.memory
def test_buffers_take_their_dynamic_axis_from_their_size():
    kernel = sums()
    for size in (8, 8, 8, 16):
        x = np.arange(size, dtype=np.float32)
        kernel(buffer_of(x), out := buffer_of(x), 0)
        cl.enqueue_copy(ckw.context().queue, got := np.empty_like(x), out)
        np.testing.assert_array_equal(got, x.reshape(-1, 4).mean(1).repeat(4))
    with pytest.raises(ckw.ArgumentError, match="is 'n', which is 16 in 'x', but it has size 4"):
        kernel(x, buffer_of(x[:4]), 0)
    other = cl.Context([ckw.context().device])
    with pytest.raises(ckw.ArgumentError, match="another OpenCL context"):
        kernel(x, cl.Buffer(other, cl.mem_flags.READ_WRITE, 64), 0)
    with pytest.raises(ckw.ArgumentError, match="READ_ONLY"):
        kernel(x, cl.Buffer(ckw.context().cl_context, cl.mem_flags.READ_ONLY, 64), 0)
    for shape, message in [(("m", "n"), "does not tell the shape"), (17, "too few")]:
        arguments = {"x": ckw.TensorInfo(np.float32, shape), "out": VECTOR, "extra": np.int32}
        with pytest.raises(ckw.ArgumentError, match=message):
            sums(arguments=arguments)(buffer_of(x), x, 0)


@pytest.mark.memory
def test_records_as_arrays_and_by_value():
    kernel, old, extra = mover(), particles(9), particles(3)[2]
    cases = [(old, (1, 2, 3), extra)] * 3 + [(old[::-1], cltypes.make_float3(1, 2, 3), ((0,) * 4, 2, 2))]
    for given, step, more in [*cases, (ckw.to_device(old)[1:], [1, 2, 3], extra)]:
        kernel(given, new := np.zeros(len(given), PARTICLE), step, more, 5j)
        given = given if isinstance(given, np.ndarray) else old[1:]
        assert (new["at"]["y"] == given["at"]["y"] + 2).all() and (new["at"]["z"] == 3).all()
        assert (new["mass"] == given["mass"] + 2).all() and (new["id"] == given["id"] + 7).all()
    for step, message in [((1, 2), "a value for each field"), (1.0, "one record of")]:
        with pytest.raises(ckw.ArgumentError, match=message):
            kernel(old, old.copy(), step, extra, 0)


@pytest.mark.thorough
def test_tuning_compares_records_field_by_field():
    old = particles(64)
    report = mover().tune(old, old.copy(), (1, 2, 3), old[0], 0, mode="exhaustive", work_group=1)
    reasons = {each["WAY"]: each.reason for each in report.trials}
    assert not reasons[0] and not reasons[1]
    assert "new['mass'][0] is 0" in reasons[2] and "new['id'][0] was left unwritten" in reasons[3]


@pytest.mark.thorough
def test_the_tools_take_them(rng):
    old, x = particles(8), np.ones(8, np.float32)
    calls = [(mover().pin(WAY=0), old, old.copy(), (1, 2, 3), old[0], 0), (sums(), buffer_of(x), x, 0)]
    calls.append((shifter().pin(STEP=1), image_of(np.ones((2, 2, 4), np.uint8)), np.ones((2, 2, 4), np.float32)))
    for kernel, *arguments in calls:
        assert "agrees" in str(ckw.testing.check(kernel, *arguments))
        assert kernel.definition.name in str(kernel.profile(*arguments))


def test_records_are_only_for_source():
    for call in (ckw.kernel(lambda w, x: None), ckw.fuse(lambda x: x.copy()), ckw.ops.relu):
        with pytest.raises(ckw.Error, match="dtype"):
            call(particles(3))


def test_host_arrays_are_aligned_for_the_vectors_of_the_source():
    source = "kernel void twice(global float *x) { ((global float16 *)x)[get_global_id(0)] *= 2; }"
    twice = ckw.SourceKernel(source, "twice", arguments={"x": VECTOR}, updates=["x"], grid=lambda x: x.size // 16)
    memory = np.ones(1024 + 32, np.float32)
    start = -memory.ctypes.data % 64 // 4
    for shift in (0, 0, 0, 1, 4):
        before = memory.copy()
        twice(memory[start + shift :][:1024])
        before[start + shift :][:1024] *= 2
        np.testing.assert_array_equal(memory, before)


def shifter(dtype=np.uint8, shape=("h", "w", 4), normalized=True):
    source = """
    kernel void shift(read_only image2d_t image, sampler_t sampler, write_only image2d_t out)
    {
        const int2 at = (int2)(get_global_id(0), get_global_id(1));
        write_imagef(out, at, read_imagef(image, sampler, at + (int2)(STEP, 0)) * 255);
    }
    """
    arguments = {"image": ckw.ImageInfo(dtype, shape, normalized), "sampler": ckw.Sampler("clamp_to_edge")}
    arguments["out"] = ckw.ImageInfo(np.float32, ("h", "w", 4))
    options = {"outputs": ["out"], "grid": lambda out: out.shape[:2], "choices": {"STEP": (1, 2)}}
    return ckw.SourceKernel(source, "shift", arguments=arguments, **options)


def image_of(array, channel=cl.channel_type.UNORM_INT8):
    layout = cl.ImageFormat(cl.channel_order.RGBA, channel)
    return cl.create_image(
        ckw.context().cl_context, cl.mem_flags.COPY_HOST_PTR, layout, array.shape[1::-1], hostbuf=array
    )


@pytest.mark.memory
def test_images_and_samplers(rng):
    kernel, photo = shifter(), rng.integers(0, 256, (3, 5, 4), np.uint8)
    want = photo[:, [1, 2, 3, 4, 4]]
    for given in (photo, ckw.to_device(photo), *[image_of(photo)] * 3):
        kernel(given, out := np.zeros(photo.shape, np.float32))
        np.testing.assert_allclose(out, want, atol=1e-3)
    kernel(photo, target := image_of(out * 0, cl.channel_type.FLOAT))
    cl.enqueue_copy(ckw.context().queue, out := out * 0, target, origin=(0, 0), region=(5, 3))
    np.testing.assert_allclose(out, want, atol=1e-3)
    with pytest.raises(ckw.ArgumentError, match="must be a 2-D image of"):
        kernel(target, out)
    with pytest.raises(ckw.ArgumentError, match="declare it with ckw.ImageInfo"):
        sums()(target, out.ravel(), 0)


@pytest.mark.thorough
def test_volumes_and_single_channels(rng):
    source = """
    kernel void add(read_only image3d_t volume, read_only image2d_t plane, global int *out)
    {
        const int x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
        out[(z * 3 + y) * 5 + x] = read_imagei(volume, (int4)(x, y, z, 0)).w + read_imagef(plane, (int2)(x, y)).x;
    }
    """
    arguments = {"volume": ckw.ImageInfo(np.int16, (2, 3, 5, 4)), "plane": ckw.ImageInfo(np.float32, (3, 5))}
    arguments["out"] = ckw.TensorInfo(np.int32, (2, 3, 5))
    volume, plane = rng.integers(-99, 99, (2, 3, 5, 4), np.int16), np.arange(15, dtype=np.float32).reshape(3, 5)
    add = ckw.SourceKernel(source, "add", arguments=arguments, outputs=["out"], grid=(2, 3, 5))
    add(volume, plane, out := np.zeros((2, 3, 5), np.int32))
    np.testing.assert_array_equal(out, volume[..., 3] + plane)


@pytest.mark.thorough
def test_tuning_with_images(rng):
    photo = rng.integers(0, 256, (8, 8, 4), np.uint8)
    out = image_of(np.zeros(photo.shape, np.float32), cl.channel_type.FLOAT)
    reference = photo[:, [*range(1, 8), 7]].astype(np.float32)
    report = shifter().tune(image_of(photo), out, mode="exhaustive", reference=reference, work_group=1)
    assert {each["STEP"]: each.status for each in report.trials} == {1: "ok", 2: "wrong"}


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: ckw.ImageInfo(np.float32, (4, 4, 3)), "1, 2 or 4 channels"),
        (lambda: ckw.ImageInfo(np.float64, (4, 4)), "cannot be float64"),
        (lambda: ckw.ImageInfo(np.float32, (4, 4), normalized=True), "use one of int8"),
        (lambda: ckw.Sampler("wrap"), "not known"),
        (lambda: ckw.Sampler("repeat"), "needs normalized=True"),
        (lambda: sums(arguments={"out": VECTOR, "x": ckw.Local("f4", lambda size: 4)}), "takes 'x'|takes 'size'"),
        (lambda: ckw.TensorInfo(np.dtype([("name", "U4")]), 3), "not a supported dtype"),
    ],
)
def test_wrong_declarations(declare, message):
    with pytest.raises(ckw.Error, match=message):
        declare()
