"""A default that the driver refuses gives way to a configuration that it takes. The drivers here are mocks."""

import dataclasses
import functools
import math
import re
import runpy
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import ckw
from ckw import ops
from ckw.runtime.device import build
from tests.ops import reference
from tests.ops.reference import close, normal

KIB = 1024
SIZES = {"char": 1, "short": 2, "int": 4, "float": 4, "long": 8, "double": 8}


def local_bytes(source):
    """The most that any of its functions declares."""
    arrays = (re.findall(r"^    local u?(\w+) \w+\[(\d+)\]", each, re.MULTILINE) for each in source.split("__kernel"))
    return max(sum(SIZES[type] * int(count) for type, count in each) for each in arrays)


def error(code):
    return cl.RuntimeError(cl._cl._ErrorRecord("mock", code, "error: the mock refuses it"))


@dataclasses.dataclass
class Driver:
    """Each function says what is refused, or allowed. `builds` has the sources, refused ones too."""

    context: ckw.Context
    refuses_source: object = lambda source: False
    refuses_launch: object = lambda source, name, items: False
    max_items: object = lambda name: 1024
    builds: list = dataclasses.field(default_factory=list)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """On the gpu path, and claiming 200 KiB of local memory."""
    compile_source, init, enqueue = build.compile_source, build.BuiltFunction.__init__, cl.enqueue_nd_range_kernel
    sources = {}

    def mock_compile(context, device, source, options=()):
        mock.builds.append(source)
        if mock.refuses_source(source):
            raise error(cl.status_code.BUILD_PROGRAM_FAILURE)
        return compile_source(context, device, source, options)

    def mock_init(self, program, name, *rest):
        init(self, program, name, *rest)
        self.max_items, sources[self.kernel] = min(self.max_items, mock.max_items(name)), mock.builds[-1]

    def mock_enqueue(queue, kernel, size, group, *rest):
        assert math.prod(group) <= mock.max_items(kernel.function_name)
        if mock.refuses_launch(sources.get(kernel, ""), kernel.function_name, math.prod(group)):
            raise error(cl.status_code.OUT_OF_RESOURCES)
        return enqueue(queue, kernel, size, group, *rest)

    with ckw.Context(paths="gpu", cache_dir=tmp_path) as context:
        context.target = dataclasses.replace(context.target, local_bytes=200 * KIB, max_items=1024, compute_units=1)
        mock = Driver(context)
        monkeypatch.setattr(build, "compile_source", mock_compile)
        monkeypatch.setattr(build.BuiltFunction, "__init__", mock_init)
        monkeypatch.setattr(cl, "enqueue_nd_range_kernel", mock_enqueue)
        yield mock


def refuse_large_arrays(driver, when):
    if when == "build":
        driver.refuses_source = lambda source: local_bytes(source) > 48 * KIB
    else:
        driver.refuses_launch = lambda source, name, items: local_bytes(source) > 48 * KIB


def gave_way():
    return any("refused the default" in each for each in ckw.context().advisories)


def mirror(w, x, *, KEPT=ckw.choice(128, 96, 64, 16, 8), ITEMS=ckw.choice(256, 128, 64, 32)):
    """Adds the mirror image of `x` to it, through so many KiB of local memory."""
    item, shared = w.items(ITEMS), w.local(np.int32, KEPT * KIB // 4)
    with w.loop(item, x.dim(0), ITEMS) as at:
        shared.store(x.load(at), at)
    w.barrier()
    with w.loop(item, x.dim(0), ITEMS) as at:
        x.store(shared.load(at) + shared.load(x.dim(0) - 1 - at), at)


@pytest.mark.parametrize("when", ["build", "launch"])
def test_a_kernel_with_too_much_local_memory(driver, when):
    refuse_large_arrays(driver, when)
    kernel, x = ckw.kernel(mirror), np.arange(300, dtype=np.int32)
    for calls in range(4):
        kernel(x)
        assert (x == 299 * 2**calls).all()
        assert gave_way()
    assert [local_bytes(each) for each in driver.builds] == [128 * KIB, 16 * KIB]
    assert kernel.source(x) == driver.builds[-1]


@pytest.mark.thorough
@pytest.mark.parametrize("when", ["build", "launch"])
@pytest.mark.parametrize("fused", [False, True])
def test_the_float16_product_with_too_much_local_memory(driver, when, fused, rng):
    refuse_large_arrays(driver, when)
    a, b = normal(rng, (130, 264), np.float16), normal(rng, (264, 136), np.float16)
    product = functools.partial(ops.matmul, implementation="cores")
    found = ckw.fuse(lambda a, b: -product(-a, b))(a, b) if fused else product(a, b)
    close(found, a.astype(np.float64) @ b, np.float16)
    assert gave_way()
    assert [local_bytes(each) > 48 * KIB for each in driver.builds] == [True, False]


def ways(w, out, *, WAY=ckw.choice("broken", "also broken", "sound"), OTHER=ckw.choice(1, 2)):
    out.store(OTHER, w.grid(out.shape))
    if "broken" in WAY:
        w.raw(f"{WAY} nonsense;")


def test_a_default_that_the_real_compiler_rejects():
    kernel, out = ckw.kernel(ways), np.zeros(3, np.int32)
    kernel(out)
    assert out.tolist() == [1, 1, 1]
    assert any("broken" in each for each in ckw.context().advisories)
    with pytest.raises(ckw.BuildError, match="also broken nonsense") as raised:
        kernel(out, WAY="also broken")
    assert raised.type is ckw.BuildError


def test_a_source_kernel_that_keeps_its_source_and_changes_its_groups(driver):
    sizes = ckw.SourceKernel(
        "kernel void sizes(global int *out) { out[get_global_id(0)] = get_local_size(0); }",
        "sizes",
        arguments={"out": ckw.TensorInfo(np.int32, 256)},
        outputs=["out"],
        grid=(256,),
        choices={"ITEMS": (256, 128, 64, 32)},
        items=lambda ITEMS: (ITEMS,),
    )
    driver.max_items, out = lambda name: 64, np.zeros(256, np.int32)
    sizes(out)
    assert (out == 64).all()
    assert len(driver.builds) <= 2


def test_if_nothing_builds_the_error_is_the_defaults_and_comes_soon(driver):
    @ckw.kernel
    def many(w, out, *, A=ckw.choice(*range(30)), B=ckw.choice(*range(30))):
        out.store(100 * A + B, 0)

    driver.refuses_source, out = lambda source: True, np.ones(1, np.int32)
    with pytest.raises(ckw.BuildError, match="the mock refuses it"):
        many(out)
    assert len(driver.builds) == 16
    driver.refuses_source = lambda source: False
    many(out)
    assert (out[0], gave_way()) == (0, False)


@pytest.fixture
def twice():
    @ckw.operator(name="twice_for_refusals")
    def twice(x):
        return x * 2

    def write(w, x, out):
        with w.stage("add"):
            w.comment(f"unbuildable {w.choice('STYLE', 1, 2, 3)}")
            i = w.grid(x.dim(0))
            out.store(x.load(i) + x.load(i), i)

    twice.implementation("fancy", priority=1)(write)
    yield twice
    del ckw.fusion.jit.setting.REGISTRY[twice.__name__]


def test_an_implementation_that_does_not_build(driver, twice):
    driver.refuses_source = lambda source: "unbuildable" in source
    assert (twice(np.arange(3)).tolist(), twice.last_implementation) == ([0, 2, 4], "definition")
    assert len(driver.builds) == 2
    with pytest.raises(ckw.BuildError):
        twice(np.arange(3), implementation="fancy")


@pytest.mark.thorough
def test_many_calls_of_it_in_one_function(driver, twice):
    driver.refuses_source = lambda source: "unbuildable" in source
    arrays = [np.arange(size) for size in range(3, 9)]
    found = ckw.fuse(lambda arrays: [twice(each) + 1 for each in arrays])(arrays)
    assert [each.tolist() for each in found] == [(each * 2 + 1).tolist() for each in arrays]


@pytest.mark.thorough
def test_a_grid_whose_groups_are_refused_at_launch(driver):
    driver.refuses_launch = lambda source, name, items: items > 32
    x = np.arange(100_000)
    expected = x + 1
    ckw.fuse(lambda x: x.__iadd__(1))(x)
    np.testing.assert_array_equal(x, expected)
    assert len(driver.builds) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("updates", [False, True])
def test_no_stage_takes_effect_twice(driver, updates):
    @ckw.kernel
    def two_stages(w, x, out, *, ITEMS=ckw.choice(64, 32)):
        with w.stage("first"):
            x.store(x.load(0) + 1 if updates else 1, 0)
        with w.stage("second"):
            out.store(x.load(0), w.items(ITEMS))

    driver.refuses_launch = lambda source, name, items: items > 32
    x, out = ckw.to_device(np.zeros(1, np.int32)), np.zeros(32, np.int32)
    if updates:
        with pytest.raises(ckw.DeviceError, match="could not launch 'two_stages_second'"):
            two_stages(x, out)
        assert x.get() == [1]
    two_stages(x, out)
    assert out.tolist() == [1 + updates] * 32


@pytest.mark.thorough
def test_a_launch_that_is_always_refused(driver):
    driver.refuses_launch = lambda source, name, items: True
    kernel, x = ckw.kernel(mirror).pin(KEPT=8, ITEMS=32), np.arange(4, dtype=np.int32)
    with pytest.raises(ckw.DeviceError, match="could not launch 'mirror'"):
        kernel(x)
    driver.refuses_launch = lambda source, name, items: False
    kernel(x)
    assert x.tolist() == [3] * 4


@pytest.mark.thorough
def test_a_refusal_that_comes_only_with_larger_arrays(driver):
    @ckw.kernel(fold=False)
    def count(w, out):
        i = w.grid(out.dim(0))
        out.store(i, i)

    driver.refuses_launch = lambda source, name, items: items > 32
    for size in (8, 8, 8, 8, 100_000):
        count(out := ckw.to_device(np.zeros(size, np.int64)))
        np.testing.assert_array_equal(out.get(), np.arange(size))


@pytest.mark.thorough
def test_the_build_for_unaligned_arrays_may_be_refused_alone(driver):
    @ckw.kernel(fold=False)
    def double(w, x, *, ITEMS=ckw.choice(64, 32)):
        at = 4 * (w.groups(ckw.cdiv(x.dim(0), 4 * ITEMS)) * ITEMS + w.items(ITEMS))
        x.store(2 * x.load(at, 4), at)

    x = ckw.to_device(np.ones(1001, np.int32))
    double(x[:1000])
    driver.max_items = lambda name: 32
    double(x[1:])
    assert x.get().tolist() == [2, *[4] * 999, 2]


@pytest.mark.thorough
def test_an_export_a_profile_and_tuning_start_from_what_a_call_would_use(driver, tmp_path):
    refuse_large_arrays(driver, "build")
    x = np.arange(300, dtype=np.int32)
    assert local_bytes(ckw.kernel(mirror).export(tmp_path, x)[0].read_text()) == 16 * KIB
    ckw.clear_caches()
    assert ckw.kernel(mirror).profile(x).stages
    ckw.clear_caches()
    kernel = ckw.kernel(mirror).pin(ITEMS=32)
    report = kernel.tune(x, mode="rapid", budget=0.1)
    assert report.default.config["KEPT"] == 16
    assert local_bytes(kernel.source(x)) == report.best.config["KEPT"] * KIB


def softmax(x):
    return (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)


def _fused(function, *shapes):
    return lambda rng: (ckw.fuse(function), function, [normal(rng, each, np.float32) for each in shapes])


def _product(m, k, n, dtype=np.float32, **options):
    def case(rng):
        arrays = [normal(rng, (m, k), dtype), normal(rng, (k, n), dtype)]
        return lambda a, b: ops.matmul(a, b, **options), lambda a, b: a.astype("f8") @ b, arrays

    return case


def _convolution(groups):
    def case(rng):
        arrays = [normal(rng, each, np.float32) for each in [(2, 20, 20, 32), (32, 3, 3, 32 // groups)]]
        options = {"padding": ((1, 1), (1, 1)), "groups": groups}
        return lambda *x: ops.conv2d(*x, **options), lambda *x: reference.conv2d(*x, None, **options), arrays

    return case


SHIPPED = {
    "elementwise": _fused(lambda a, b: np.exp(a + b), (300, 301), 301),
    "short rows": _fused(softmax, (200, 128)),
    "long rows": _fused(softmax, (3, 9000)),
    "whole sum": _fused(lambda x: (x * x).sum(), 500_000),
    "transpose": _fused(lambda x: x.T.copy(), (130, 140)),
    "product": _product(130, 70, 140),
    "thin product": _product(1, 4096, 50),
    "float16 product": _product(130, 72, 70, np.float16, implementation="cores"),
    "convolution": _convolution(1),
    "depthwise": _convolution(32),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SHIPPED)
def test_built_kernels_that_allow_few_items(driver, name, rng):
    """The worst case: the first build allows 64, and any later one 32."""
    driver.max_items = lambda name: 64 if len(driver.builds) == 1 else 32
    function, expected, arrays = SHIPPED[name](rng)
    close(function(*arrays), expected(*arrays), arrays[0].dtype)
    assert len(driver.builds) <= 3


WITH_GROUPS = [x for x in sorted(Path(__file__).parents[2].glob("samples/*.py")) if "w.items" in x.read_text()]


@pytest.mark.thorough
@pytest.mark.parametrize("sample", WITH_GROUPS, ids=lambda each: each.stem)
def test_samples_whose_built_kernels_allow_few_items(driver, sample):
    driver.max_items = lambda name: 32
    runpy.run_path(str(sample), {"print": lambda *_: None}, "__main__")
    names = [re.search(r"__kernel void (\w+)", each)[1] for each in driver.builds]
    assert max(map(names.count, names)) <= 3
