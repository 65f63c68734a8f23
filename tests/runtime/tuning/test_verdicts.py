"""A rejection outranks speed, whichever result comes first."""

import concurrent.futures
import itertools
import json

import numpy as np
import pytest

import ckw
from ckw.cli import main
from ckw.runtime.tuning.store import ResultStore
from ckw.runtime.tuning.trial import Point, Result
from ckw.runtime.tuning.verdicts import StoredResult
from tests.runtime.tuning.kernels import arguments, faulty
from tests.runtime.tuning.test_store import OUT, X, key_of, tell, told

KERNEL = ckw.kernel(tell)


def pick(number, group=None):
    return Point((("PICK", str(number)),), (("", (group,)),) if group else ())


def search(judge, times, values=(X, OUT)):
    """A finished search, given each configuration's time or None if it was wrong. The default is 1."""
    times = {point if isinstance(point, Point) else pick(point): time for point, time in times.items()}
    trials = {point: Result("ok", time) if time else Result("wrong", reason="no") for point, time in times.items()}
    best = min(filter(times.get, times), key=times.get, default=None)
    return StoredResult(key_of(KERNEL, *values), judge, best, times.get(best), times[pick(1)], trials)


def store(result):
    ResultStore().save(result, final=True)
    ckw.clear_caches()


@pytest.mark.parametrize(
    ("results", "used"),
    [
        ([("default", {1: 3, 2: 2, 3: 1}), ("reference", {1: 3, 2: 2, 3: None})], 2),
        ([("reference", {1: 3, 2: 2, 3: 1}), ("reference", {1: 3, 3: None})], 1),
        ([("one", {1: 3, 2: 2, 3: 1}), ("two", {1: 3, 2: 2, 3: None}), ("three", {1: 3, 2: 1.5})], 2),
        ([("one", {1: 3, pick(3, 8): 1}), ("two", {1: 3, 3: None})], 1),
        ([("one", {1: 3, 3: 1}), ("two", {1: 3, 3: 4, pick(3, 8): None})], 3),
        ([("default", {1: 2, 2: None, 3: 1}), ("reference", {1: None, 2: 5})], 2),
        ([("one", {1: 3, 3: 1}), ("default", {1: 3, 3: None})], 1),
    ],
)
def test_imports_in_any_order_and_again(tmp_path, results, used):
    files = [tmp_path / f"{at}.json" for at in range(len(results))]
    for file, result in zip(files, results, strict=True):
        store(search(*result))
        ckw.export_tuning(file)
        ckw.clear_tuning()
    for order in itertools.permutations(files):
        ckw.import_tuning(*order)
        assert told(KERNEL, X) == 10 + used
        for file in order:
            assert not main(["cache", "import", str(file)])
            assert told(KERNEL, X) == 10 + used
        ckw.clear_tuning()


def test_a_rejection_outlasts_other_judges_until_one_of_the_users_passes_it(tmp_path):
    store(search("default", {1: 3, 3: 1}))
    ckw.export_tuning(old := tmp_path / "old.json")
    released = json.loads(old.read_text())
    del released["results"][0]["earlier"]
    old.write_text(json.dumps(released))
    for result in ("one", {1: 3, 3: None}), ("two", {1: 3, 2: 2}), ("default", {1: 3, 2: 2}):
        store(search(*result))
    ckw.import_tuning(old)
    assert told(KERNEL, X) == 12
    store(search("mended", {1: 3, 3: 1}))
    assert told(KERNEL, X) == 13


def test_overlapping_and_separate_arguments_heed_each_others_rejections():
    x = np.zeros(4, np.int32)
    for passed, rejected in itertools.permutations([(X, OUT), (x, x[:1])]):
        store(search("default", {1: 3, 3: 1}, passed))
        store(search("reference", {1: None, 3: None}, rejected))
        assert told(KERNEL, x, x[:1]) == 11
        ckw.clear_tuning()


def test_a_rejected_default_is_not_used_for_other_shapes():
    store(search("default", {1: 1, 3: 2}, (X[:2], OUT)))
    store(search("reference", {1: None, 2: 5}))
    assert [told(KERNEL, X[:size]) for size in (4, 3, 2)] == [12] * 3


def test_writers_at_one_time_lose_no_rejection():
    results = [search(f"judge {at}", {1: 3, at: None}) for at in range(2, 18)]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(ResultStore().save, results))
    assert len(ckw.tuning_results()[0].rejections) == 16


@pytest.mark.thorough
@pytest.mark.slow
def test_tuning_again_without_the_reference_does_not_bring_back_what_it_rejected():
    kernel = faulty("slow", "fast")
    with pytest.warns(ckw.TuningWarning, match="default configuration was rejected"):
        kernel.tune(*arguments(), reference=lambda x, out, one: 3 * x)
    with pytest.warns(ckw.TuningWarning, match="an earlier search rejected the default"):
        assert kernel.tune(*arguments()).path is None
    assert kernel.tune(*arguments(), reference=lambda x, out, one: 2 * x).best["WAY"] == "fast"

    ckw.clear_tuning()
    key, way = key_of(kernel, *arguments()), Point((("WAY", '"fast"'),))
    ResultStore().save(StoredResult(key, "reference", trials={way: Result("wrong", reason="with other data")}))
    report = kernel.tune(*arguments())
    assert (report.best["WAY"], ckw.tuning_results()[0].config["choices"]) == ("slow", {"WAY": "slow"})
    assert "with other data" in report.rejected[0].reason
