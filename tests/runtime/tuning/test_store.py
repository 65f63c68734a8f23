import json
import signal

import numpy as np
import pytest

import ckw
from ckw.runtime.tuning.key import tuning_key
from ckw.runtime.tuning.store import ResultStore, StoredResult
from ckw.runtime.tuning.trial import Point, Result
from tests.runtime import helpers
from tests.runtime.helpers import run_python, start_python


def tell(w, x, out, *, PICK=ckw.choice(1, 2, 3), n=0):
    out.store(PICK + 10 * (not isinstance(x.dim(0), ckw.Tile)), 0)


def key_of(kernel, *values, **pinned):
    return tuning_key(ckw.context(), kernel.definition.name, kernel.definition.fingerprint(), values, pinned)


def remember(kernel, *values, pick=2, seconds=1.0, groups=()):
    best = Point((("PICK", str(pick)),), groups)
    result = StoredResult(key_of(kernel, *values), "default", best, seconds, 2.0, {best: Result("ok", seconds)})
    path = ResultStore().save(result, final=True)
    ckw.clear_caches()
    return path


def told(kernel, x, out=None):
    out = np.zeros(1, np.int32) if out is None else out
    kernel(x, out)
    return out[0]


X, OUT = np.zeros(4, np.int32), np.zeros(1, np.int32)


def test_a_stored_result_is_used_and_folds_its_shape():
    kernel = ckw.kernel(tell)
    remember(kernel, np.zeros(20, np.int32), OUT)
    assert [told(kernel, np.zeros(size, np.int32)) for size in [*range(1, 11), 20]] == [11] * 8 + [1, 1, 12]
    assert told(kernel, ckw.to_device(np.zeros(20, np.int32))) == 12


def test_a_result_for_overlapping_arguments_applies_only_to_them():
    kernel, x = ckw.kernel(tell), np.zeros(4, np.int32)
    remember(kernel, x, x[:1], pick=3)
    assert [told(kernel, x, out) for out in [None, None, None, x[:1], x[:1], None, x[1:2]]] == [11] * 3 + [
        13,
        13,
        11,
        11,
    ]


@pytest.mark.parametrize("stale", [{"pick": 7}, {"groups": (("gone", (4,)),)}])
def test_a_result_that_the_kernel_no_longer_offers_yields_to_the_default(stale):
    kernel = ckw.kernel(tell)
    remember(kernel, X, OUT, **stale)
    assert told(kernel, X) == 11


def test_everything_that_can_change_the_answer_is_in_the_key(monkeypatch):
    kernel, x = ckw.kernel(tell), np.zeros(8, np.int32)
    keys = [
        key_of(kernel, X, OUT),
        key_of(kernel, X.astype(np.int8), OUT),
        key_of(kernel, x, OUT),
        key_of(kernel, x[::2], OUT),
        key_of(kernel, X, X[:1]),
        key_of(kernel, ckw.constant(X), OUT),
        key_of(ckw.kernel(identity="other")(tell), X, OUT),
        *(key_of(kernel, X, OUT, n=n) for n in (0, 0.0, -0.0, False, np.float32(0), np.zeros(1), np.ones(1))),
    ]
    with ckw.Context(paths="portable"):
        keys.append(key_of(kernel, X, OUT))
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-w")
    keys.append(key_of(kernel, X, OUT))
    assert len({json.dumps(key) for key in keys}) == len(keys)
    assert keys[0]["device"]["driver"] == ckw.context().device.driver_version


MODULE = """
import ckw, numpy as np
SCALE, NAMES = 1, {"a", "b", "c"}
class Helper:
    def twice(self, x): return x + x
helper = Helper()
def inner(x): return x * SCALE
@ckw.kernel
def outer(w, x, *, VEC=ckw.choice(1, 2)):
    "A docstring."
    x.store(helper.twice(inner(x.load(0))) + len(NAMES), 0)  # A comment.
"""


def test_the_fingerprint_follows_meaning_and_not_layout(tmp_path):
    def fingerprint(old="", new=""):
        path = tmp_path / f"module{len(list(tmp_path.iterdir()))}.py"
        path.write_text(MODULE.replace(old, new))
        exec(compile(path.read_text(), path, "exec"), namespace := {"__name__": "module"})
        return namespace["outer"].definition.fingerprint()

    same = [
        ("", ""),
        ("A comment", "Another"),
        ("A docstring", "Other"),
        ("import ckw", "\n\nimport ckw"),
        ("x * S", "x*S"),
    ]
    different = [("= 1,", "= 1.0,"), ("x * S", "x + S"), ("x + x", "x - x"), ("(1, 2)", "(1, 4)"), ('"c"', '"d"')]
    assert len({fingerprint(*change) for change in same}) == 1
    assert len({fingerprint(*change) for change in [("", ""), *different]}) == 6
    assert run_python(tmp_path, MODULE + "print(outer.definition.fingerprint())") == fingerprint()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text.replace('"seconds": 1.0', '"seconds": "soon"'), "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer ckw"),
    ],
)
def test_a_bad_file_is_reported_and_left_as_it_is(spoil, message):
    kernel = ckw.kernel(tell)
    path = remember(kernel, X, OUT)
    path.write_text(text := spoil(path.read_text()))
    with pytest.warns(ckw.TuningWarning, match=message):
        assert told(kernel, X) == 11
        remember(kernel, X, OUT, pick=3)
        assert told(kernel, X) == 13
        assert ckw.clear_tuning() == 1
    with pytest.raises(ckw.ArgumentError, match=message):
        ckw.import_tuning(path)
    assert path.read_text() == text


def test_results_are_exported_merged_and_cleared(tmp_path):
    kernel, other = ckw.kernel(tell), np.zeros(5, np.int32)
    for name, pick, seconds in [("fast", 3, 0.5), ("slow", 2, 1.0)]:
        remember(kernel, X, OUT, pick=pick, seconds=seconds)
        assert ckw.export_tuning(tmp_path / name) == 1
        assert (ckw.clear_tuning("unknown"), ckw.clear_tuning("tell"), told(kernel, X)) == (0, 1, 11)
    (tmp_path / "fast").write_text((tmp_path / "fast").read_text(), "utf-8-sig", newline="\r\n")
    remember(kernel, other, OUT)
    assert told(kernel, X) == 11
    assert ckw.import_tuning(tmp_path / "fast", tmp_path / "slow") == 2
    assert (told(kernel, X), told(kernel, other)) == (13, 12)
    assert sorted(len(each.trials) for each in ckw.tuning_results("tell")) == [1, 2]
    with pytest.raises(ckw.ArgumentError, match="cannot be read"):
        ckw.import_tuning(tmp_path / "missing")


def test_an_imported_name_cannot_leave_the_folder(tmp_path):
    path = remember(ckw.kernel(tell), X, OUT)
    (tmp_path / "odd.json").write_text(path.read_text().replace('"tell"', '"../../out"'))
    ckw.import_tuning(tmp_path / "odd.json")
    assert sorted(each.kernel for each in ckw.tuning_results()) == ["../../out", "tell"]


@pytest.mark.thorough
@pytest.mark.slow
def test_eight_writers_and_one_killed_in_the_middle_of_a_write(tmp_path, fresh):
    code = """
    import os, sys, warnings
    from ckw.runtime.tuning.store import ResultStore, StoredResult
    from ckw.runtime.tuning.trial import Point, Result
    warnings.simplefilter("error")
    for step in range(20):
        if sys.argv[1] == "0" and step == 5:
            os.fsync = lambda file: (os.ftruncate(file, 10), os.kill(os.getpid(), 9))
        point = Point((("writer", sys.argv[1]), ("step", str(step))))
        ResultStore().save(StoredResult({"kernel": "k", "aliasing": []}, trials={point: Result("ok", 1.0)}))
    """
    writers = [start_python(tmp_path, code, at, name=f"{at}.py", CKW_CACHE_DIR=fresh.cache_dir) for at in range(8)]
    assert [(each.communicate()[1], each.returncode) for each in writers] == [("", -signal.SIGKILL)] + [("", 0)] * 7
    assert [each.kernel for each in ckw.tuning_results()] == ["k"]


@pytest.mark.thorough
@pytest.mark.slow
def test_a_killed_search_is_resumed_and_a_later_process_needs_no_trials(tmp_path, fresh):
    code = """
    import os, sys, numpy as np, ckw
    from ckw.runtime.tuning import runner
    runner._MAX_WORKERS = 2

    @ckw.kernel
    def put(w, x, *, PICK=ckw.choice(0, 1, 2, 3)):
        if PICK == 2 and sys.argv[1] == "die":
            os.kill(os.getpid(), 9)
        x.store(1, PICK, where=x.load(0) > 0)

    x = np.zeros(4, np.int32)
    if sys.argv[1] == "call":
        import subprocess
        subprocess.Popen = None
        with ckw.Context(tuning="normal"):
            put(x)
        print("called")
    else:
        report = put.tune(x, mode="exhaustive")
        print(report.tried, len(report.trials))
    """
    with start_python(tmp_path, code, "die", CKW_CACHE_DIR=fresh.cache_dir) as killed:
        assert killed.wait() == -signal.SIGKILL
    assert [(each.best, len(each.trials)) for each in ckw.tuning_results()] == [(None, 2)]
    # The default runs again, for the others to be compared with.
    assert run_python(tmp_path, code, "resume", CKW_CACHE_DIR=fresh.cache_dir) == "3 4"
    assert run_python(tmp_path, code, "call", CKW_CACHE_DIR=fresh.cache_dir) == "called"


@pytest.mark.slow
def test_a_first_call_tunes_only_when_asked(fresh, monkeypatch):
    kernel, x = ckw.kernel(helpers.scale), np.ones(8, np.float32)
    kernel(x, 2.0)
    assert not ckw.tuning_results()
    monkeypatch.setenv("CKW_TUNE", "rapid")
    with ckw.Context(cache_dir=fresh.cache_dir):
        kernel(x, 2.0)
    assert x.tolist() == [4] * 8
    assert ckw.tuning_results("scale")[0].config is not None


def test_source_and_export_follow_the_stored_result(tmp_path):
    @ckw.kernel
    def fill(w, x, *, PICK=ckw.choice(1, 2), n=0):
        x.store(PICK, w.grid(x.dim(0)))

    def exported(*values, **keywords):
        source, manifest, _ = (path.read_text() for path in fill.export(tmp_path / "out", *values, **keywords))
        assert source == fill.source(*values, **keywords)
        return json.loads(manifest)["config"], json.loads(manifest)["stages"][0]["work_group"]

    remember(fill, X, groups=(("", (2,)),))
    assert exported(X) == ({"PICK": 2}, [2])
    assert exported(X[:1], n=3) == ({"PICK": 1, "n": 3}, [1])
    assert exported(ckw.TensorInfo(np.int32, "n"), work_group=8) == ({"PICK": 1}, [8])
    assert exported(ckw.TensorInfo(np.int32, "n"))[1] == []
