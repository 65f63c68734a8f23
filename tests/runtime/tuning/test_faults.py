"""Candidates that are wrong, or that fail, and data that tuning must not harm."""

import numpy as np
import pytest

import ckw
from ckw.runtime.device import process
from tests.runtime import helpers
from tests.runtime.tuning.kernels import arguments, faulty, marking, statuses, steps_used

pytestmark = pytest.mark.slow


def test_each_fault_is_rejected_with_its_reason_and_tuning_goes_on():
    kernel = faulty("slow", "skips", "broken", "crashes", "scribbles", "overruns", "differs", "fast")
    report = kernel.tune(*arguments())
    found = {trial["WAY"]: (trial.status, trial.reason) for trial in report.rejected}
    assert found.pop("skips") == ("wrong", "out[5] was left unwritten (1 of 16 elements differ)")
    assert found.pop("differs") == ("wrong", "out[5] is -1 and should be 10 (1 of 16 elements differ)")
    assert found.pop("scribbles") == ("wrong", "it changed the input 'x'")
    assert found.pop("overruns") == ("wrong", "it wrote outside 'out'")
    assert {way: status for way, (status, _) in found.items()} == {"broken": "build", "crashes": "crash"}
    assert "undeclared identifier" in found["broken"][1]
    assert (report.default["WAY"], report.best["WAY"]) == ("slow", "fast")
    assert (
        kernel.source(*arguments())
        == kernel.source(*arguments(), **report.best)
        != kernel.source(*arguments(), WAY="slow")
    )
    assert all(trial.reason in str(report) for trial in report.rejected)


@pytest.mark.thorough
def test_a_hang_costs_only_that_candidate():
    kernel = faulty("slow", "hangs", "fast")
    for way in ("slow", "fast"):  # So that the driver has them cached, and the timeout can be short.
        kernel(*arguments(), WAY=way)
    report = kernel.tune(*arguments(), timeout=4)
    assert statuses(report) == {"slow": "ok", "hangs": "hang", "fast": "ok"}
    assert report.best["WAY"] == "fast"


def test_the_budget_ends_even_a_hang():
    report = faulty("fast", "hangs", "slow").tune(*arguments(), budget=0.01)
    assert statuses(report) == {"fast": "ok"}
    assert "budget" in report.notes[0]


@pytest.mark.thorough
def test_a_wrong_default_is_reported_and_nothing_is_stored():
    kernel = faulty("differs", "slow", "fast")
    with pytest.warns(ckw.TuningWarning, match=r"2 of the configurations disagree.*out\[5\] is 10 and should be -1"):
        report = kernel.tune(*arguments())
    assert (report.path, [each.best for each in ckw.tuning_results()]) == (None, [None])

    with pytest.warns(ckw.TuningWarning, match="the default configuration was rejected"):
        report = kernel.tune(*arguments(), reference=lambda x, out, one: 2 * x)
    assert (report.default.status, report.best["WAY"], report.speedup) == ("wrong", "fast", None)
    with pytest.warns(ckw.TuningWarning, match="disagree"):
        kernel.tune(*arguments())
    x, out, one = arguments()
    kernel(x, out, one)
    assert out[5] == 10


def test_a_default_that_fails_needs_a_reference():
    with pytest.raises(ckw.BuildError, match="default configuration failed.*pass reference="):
        faulty("broken", "fast").tune(*arguments())


@pytest.mark.thorough
@pytest.mark.parametrize("place", [np.array, ckw.to_device])
def test_tuning_in_place_leaves_the_data_alone(place):
    kernel, base = ckw.kernel(marking).pin(work_group=1), place(np.zeros(40, np.float32))
    x, marker = base[3:35:2], np.zeros(1, np.int32)

    def reference(x, marker):
        assert (x.strides, x.any()) == ((8,), False)
        x += 1

    report = kernel.tune(x, marker, reference=reference)
    assert statuses(report, "STEPS") == {20000: "ok", 1: "ok"}
    assert not np.asarray(ckw.constant(base)).any()
    assert steps_used(kernel, x) == 1
    assert np.asarray(ckw.constant(base)).tolist() == [float(at in range(3, 35, 2)) for at in range(40)]


def test_in_place_data_is_restored_between_timed_runs():
    once = ckw.SourceKernel(
        "kernel void once(global int *x) { if (x[0]++) *(volatile global int *)(size_t)(8 * x[0]) = 1; }",
        "once",
        arguments={"x": ckw.TensorInfo(np.int32, 1)},
        updates="x",
        grid=1,
    )
    assert once.tune(np.zeros(1, np.int32)).best.status == "ok"


@pytest.mark.thorough
def test_an_interruption_leaves_data_and_finished_trials_and_no_process(monkeypatch):
    def interrupt(done, total):
        raise KeyboardInterrupt

    children, popen = [], process.subprocess.Popen
    monkeypatch.setattr(process.subprocess, "Popen", lambda *a, **k: children.append(popen(*a, **k)) or children[-1])
    x = np.zeros(16, np.float32)
    with pytest.raises(KeyboardInterrupt):
        ckw.kernel(marking).tune(x, np.zeros(1, np.int32), progress=interrupt)
    assert not x.any()
    assert children
    assert all(child.returncode is not None for child in children)
    assert [(each.best, len(each.trials)) for each in ckw.tuning_results()] == [(None, 2)]


@pytest.mark.thorough
def test_atomic_targets_are_restored_and_check_allows_any_order():
    @ckw.kernel
    def compact(w, x, count, out, *, WAY=ckw.choice("forward", "backward", "short")):
        w.grid(1)
        with w.loop(x.dim(0) - (WAY == "short")) as i:
            out.store(x.load(x.dim(0) - 1 - i if WAY == "backward" else i), count.atomic("add", 1, 0))

    given = np.arange(8, dtype=np.int32), np.zeros(1, np.int32), np.zeros(8, np.int32)
    report = compact.tune(*given, check=lambda got, want: np.sort(got) == np.sort(want))
    assert statuses(report) == {"forward": "ok", "backward": "ok", "short": "wrong"}
    with pytest.warns(ckw.TuningWarning, match="disagree"):
        assert statuses(compact.tune(*given))["backward"] == "wrong"


@pytest.mark.thorough
def test_scratch_is_poisoned_and_conditional_choices_and_stages_are_searched():
    @ckw.kernel
    def copy(w, x, out):
        way = w.choice("way", "direct", "staged", "refused", "raises")
        w.require(way != "refused", "not this way")
        assert way != "raises", "nor this"
        if way == "staged":
            kept, (skipped, _) = w.scratch(x.dtype, x.shape), w.choice("skipped", (0, "a"), (1, "b"))
            with w.stage("keep"):
                i = w.grid(x.dim(0) - skipped)
                kept.store(x.load(i), i)
            x = kept
        with w.stage("copy"):
            i = w.grid(x.dim(0))
            out.store(x.load(i), i)

    x = np.zeros(2, np.float32)

    report = copy.tune(ckw.constant(x), x, mode="exhaustive")
    found = {(trial["way"], trial.config.get("skipped")): trial.status for trial in report.trials}
    assert found == {
        ("direct", None): "ok",
        ("staged", (0, "a")): "ok",
        ("staged", (1, "b")): "wrong",
        ("refused", None): "invalid",
        ("raises", None): "invalid",
    }
    assert {trial["work_group"]["copy"] for trial in report.trials if trial.status == "ok"} == {(1,), (2,)}
    assert "not this way" in str(report)


@pytest.mark.parametrize("shift", [0, 1])
def test_overlapping_arguments_are_tuned_as_they_are_called(shift):
    x = np.arange(33, dtype=np.float32)
    a, out = x[:32], x[shift : 32 + shift]
    report = ckw.kernel(helpers.add).tune(a, a, out, VEC=4, work_group=(1, 1), reference=a + a)
    assert report.best.status == "ok"
    assert ckw.tuning_results()[0].key["aliasing"] == [[0, 1, 0], [0, 2, 4 * shift], [1, 2, 4 * shift]]


def test_images_and_arguments_that_are_copied_can_be_tuned():
    @ckw.kernel(images="out")
    def paint(w, x, unused, out):
        i = w.grid(x.dim(0))
        out.store(x.load((i, 0), 4), (i, 0))

    x = np.arange(8, dtype=np.dtype(np.float32).newbyteorder()).reshape(2, 4)
    report = paint.tune(x, None, np.zeros((4, 2), np.float32).T, reference=lambda x, unused, out: x)
    assert {trial.status for trial in report.trials} == {"ok"}


def test_event_timers_that_read_zero_change_nothing(tmp_path, monkeypatch):
    """The workers inherit a pyopencl whose timers are broken."""
    (tmp_path / "broken_timers.py").write_text(
        "import pyopencl, types\n"
        "pyopencl.Event.get_profiling_info = lambda event, which: 0\n"
        "pyopencl.Event.profile = types.SimpleNamespace(queued=0, submit=0, start=0, end=0)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(process, "_START", process._START.replace("; main()", "; import broken_timers; main()"))
    report = faulty("slow", "fast").tune(*arguments())
    assert report.best["WAY"] == "fast"
    assert report.best.seconds > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "quick"}, "the modes are rapid, normal, exhaustive"),
        ({"budget": 0}, "budget must be a positive"),
        ({"timeout": "1"}, "timeout must be a positive"),
        ({"check": True}, "check must be a function"),
        ({"executor": 4}, "concurrent.futures.Executor"),
        ({"reference": np.zeros(3)}, r"shape \(3,\) for 'out'"),
        ({"reference": (1, 2)}, "gave 2 arrays, but the kernel writes these: out"),
        ({"WYA": 1}, "no constant or choice named 'WYA'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ckw.ArgumentError, match=message):
        faulty("fast").tune(*arguments(), **options)
