"""`ckw.testing.check` finds each kind of planted fault, and names it."""

import numpy as np
import pytest

import ckw
from ckw.testing import check

thorough = pytest.mark.thorough
X = np.arange(20, dtype=np.float32)
BRIEF = {"budget": 1e-9, "paths": "cpu"}


def doubled(x, out):
    return x * 2


@ckw.kernel
def double(w, x, out, *, VEC=ckw.choice(4, 16, 3), FAULT=None):
    w.require(VEC != 3)
    n = x.dim(0)
    i = w.grid(n // VEC if FAULT == "tail" else ckw.cdiv(n, VEC)) * VEC
    value = x.load(i, VEC) * 2
    if (FAULT == "gpu" and w.target.path == "gpu") or (FAULT == "dynamic" and "x_dim0" in repr(x.layout.sizes)):
        value = ckw.where(i + ckw.arange(VEC) == 7, 0, value)
    if FAULT == "raises" and VEC == 16:
        value = value[VEC]
    out.store(value + (FAULT == "always"), i)


@thorough
def test_a_right_kernel_passes_everywhere_and_its_arguments_stay():
    out = np.zeros_like(X)
    checked = check(double, X, out, reference=doubled, work_group=2, budget=600)
    for words in ("VEC=4", "VEC=16", "cpu path", "folded", "dynamic"):
        assert any(words in each for each in checked.configurations)
    assert not any("VEC=3" in each for each in checked.configurations)
    assert checked.complete
    assert str(checked).startswith("'double' agrees with the reference in ")
    assert not out.any()
    assert not double.is_tuned(X, out, work_group=2)


@thorough
@pytest.mark.parametrize(
    ("fault", "reference", "message"),
    [
        ("tail", None, r"default configuration: out\[16\] was left unwritten \(4 of 20 .*\n  with VEC=16, work_group="),
        ("gpu", doubled, r"the reference: out\[7\] is 0 and should be 14 .*\n.*on the gpu path"),
        ("dynamic", X * 2, r"out\[7\] is 0 .*\n.*with dynamic shapes"),
        ("always", doubled, r"out\[0\] is 1 and should be 0 \(20 of 20 .*\n  with VEC=4, .*folded"),
        ("raises", None, r"cannot be written: .*cannot index a tile(.|\n)*with VEC=16"),
    ],
)
def test_faults_are_named(fault, reference, message):
    with pytest.raises(AssertionError, match=message):
        check(double, X, np.zeros_like(X), reference=reference, FAULT=fault, budget=600)


@thorough
def test_a_fault_at_one_work_group_size_and_a_hang():
    arguments = {"out": ckw.TensorInfo("int32", 512)}
    source = "kernel void fill(global int *out) { out[get_global_id(0)] = get_local_size(0) == 256; }"
    fill = ckw.SourceKernel(source, "fill", arguments=arguments, outputs="out", grid=512)
    with pytest.raises(AssertionError, match=r"work_group=\(256,\)"):
        check(fill, np.zeros(512, np.int32), reference=np.zeros(512), budget=600)

    @ckw.kernel
    def count(w, x, *, STEP=ckw.choice(1, 2)):
        with w.while_(lambda: x.atomic("add", STEP, 0) != 7):
            pass

    if ckw.context().is_cpu:  # A GPU may not take kindly to it.
        with pytest.raises(AssertionError, match="hangs: .*\n  with STEP=2"):
            check(count, np.zeros(1, np.int32), timeout=4, paths="cpu", budget=600)


@thorough
def test_a_small_budget_still_covers_each_variant():
    checked = check(double, ckw.to_device(X), ckw.to_device(X), budget=1e-9, paths=["gpu"])
    assert [each.rpartition("path, ")[2] for each in checked.configurations] == [
        "with folded shapes",
        "with dynamic shapes",
    ]
    assert "budget" in str(checked)


@thorough
def test_updates_in_place_and_an_own_comparison():
    x = X.copy()
    assert check(double, x, x, reference=lambda x, out: np.multiply(x, 2, out), VEC=4, **BRIEF)
    assert check(double, x, x, reference=X[::-1] * 2, check=lambda a, b: sorted(a) == sorted(b), **BRIEF)
    np.testing.assert_array_equal(x, X)


@thorough
def test_fused_results_and_updates_are_held_to_a_reference():
    def step(state, x, rate):
        state["w"] -= rate * x
        return {"sum": x.sum(), "both": (state["w"], x + 1)}

    def short_step(state, x, rate):
        return step(state, x, rate / 2)

    state, fused = {"w": X.copy()}, ckw.fuse(step)
    checked = check(fused, state, X[::-1], 0.5, reference=step, budget=1e-9)
    assert sum("dynamic" in each for each in checked.configurations) >= 2
    np.testing.assert_array_equal(state["w"], X)
    with pytest.raises(
        AssertionError, match=r"'step' differs from the reference: state_w\[0\] is -9.5 and should be -4.75"
    ):
        check(fused, state, X[::-1], 0.5, reference=short_step, paths="cpu")


@pytest.mark.parametrize(
    ("reference", "message"),
    [(lambda x: (x[1:], x), r"shape \(20,\), and should have \(19,\)"), (X, "a tuple of 2"), ((X, None), "None")],
)
def test_results_of_another_form(reference, message):
    with pytest.raises(AssertionError, match=message):
        check(ckw.fuse(lambda x: (x + 1, x * 2)), X, reference=reference, paths="cpu")


@thorough
def test_an_operator_is_held_to_its_definition():
    @ckw.operator
    def tripled(x):
        return x * 3

    @tripled.implementation("added", priority=1)
    def _(w, x, out):
        with w.stage("add"):
            i = w.grid(x.dim(0))
            out.store(x.load(i) * w.choice("BY", 3, 2), i)

    with pytest.raises(AssertionError, match=r"its definition: out\[1\] is 2 and should be 3.*\n.*BY=2"):
        check(tripled, X, paths="cpu", budget=600)
    out = np.zeros_like(X)
    assert check(tripled, X, out=out, implementation="definition", reference=lambda x, out: x * 3, **BRIEF)
    assert not out.any()


@pytest.mark.parametrize(
    ("kernel", "options", "error", "message"),
    [
        (np.add, {}, ckw.ArgumentError, "takes a @ckw.kernel"),
        (double, {"budget": -1}, ckw.ArgumentError, "budget must be"),
        (double, {"paths": "tpu"}, ckw.ArgumentError, "not a path"),
        (double, {"paths": []}, ckw.ArgumentError, "paths is empty"),
        (double, {"WIDTH": 4}, ckw.ArgumentError, "no constant or choice named 'WIDTH'"),
        (double, {"VEC": 3}, ckw.RequirementError, "requirement"),
        (double, {"VEC": 16, "FAULT": "raises"}, ckw.TraceError, "cannot index"),
        (double, {"reference": X[1:]}, ckw.ArgumentError, "gave shape"),
    ],
)
def test_a_call_that_cannot_run_is_no_failed_assertion(kernel, options, error, message):
    with pytest.raises(error, match=message):
        check(kernel, X, X.copy(), **options)


def test_the_imaginary_parts_of_a_reference_count():
    assert check(double, X, X.copy(), reference=np.fft.ifft(np.fft.fft(X * 2)).round(5) + 1e-9j, **BRIEF)
    with pytest.raises(ckw.ArgumentError, match="complex numbers for 'out', which is float32"):
        check(double, X, X.copy(), reference=X * 2 + 1j, **BRIEF)
    with pytest.raises(AssertionError, match="is float32, and should be complex"):
        check(ckw.fuse(lambda x: x * 2), X, reference=lambda x: x * 2 + 1j, **BRIEF)


@thorough
def test_a_reference_may_be_a_bfloat16_tensor():
    x = pytest.importorskip("torch").arange(20).bfloat16()
    assert check(double, x, x.clone(), reference=x * 2, **BRIEF)
    options = {"VEC": 4, "work_group": 1, "mode": "rapid"}
    assert not double.tune(x, x.clone(), reference=x * 2, **options).rejected
    with pytest.warns(ckw.TuningWarning):  # The trials under the first reference must not be recalled.
        assert double.tune(x, x.clone(), reference=x * 3, **options).rejected


@thorough
def test_with_no_reference_an_output_that_is_not_filled_is_named():
    checked = check(double, X, np.zeros_like(X), VEC=16, FAULT="tail", **BRIEF)
    assert "but leaves some of 'out' unwritten" in str(checked)
    assert check(double, X, np.zeros_like(X), VEC=16, **BRIEF).unwritten == ()


@thorough
def test_a_difference_that_may_be_harmless_says_so():
    def hint(x, right):
        with pytest.raises(AssertionError) as failure:
            check(double, x, np.zeros_like(x), reference=right, **BRIEF)
        return "".join(str(failure.value).splitlines()[2:])

    assert "another order" in hint(X, X[::-1] * 2)
    assert hint(X, X * 3) == hint(X, X * np.nan) == ""

    @ckw.fuse
    def total(x):
        return x.sum()

    with pytest.raises(AssertionError, match="terms cancel"):
        check(total, X - X.mean(), reference=np.float32(1e-6), **BRIEF)


@pytest.mark.parametrize("reference", [lambda x: x.astype(np.int32) * 100, lambda x: x * 100 + 0.5])
def test_a_reference_is_not_cut_down_to_an_integer_result(reference):
    with pytest.raises(AssertionError, match="a result is int8, which cannot hold"):
        check(ckw.fuse(lambda x: x * 100), np.arange(9, dtype=np.int8), reference=reference, **BRIEF)
