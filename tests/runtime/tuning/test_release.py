"""The files in `release` are as the first release wrote them, for the programs of `released`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ckw
from ckw.runtime.device.devices import identify
from ckw.runtime.launch.executable import Executable
from ckw.runtime.tuning.identity import digest, spell
from tests.runtime.tuning.released import CALLS, WEIGHTS, weighted

FOLDER = Path(__file__).with_name("release")
TUNED = json.loads((FOLDER / "tuned.json").read_text())
RESULTS = {each["key"]["kernel"]: each for each in TUNED["results"]}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Imports a result as if it were for this device, with changes to its best configuration."""
    monkeypatch.delenv("PYOPENCL_BUILD_OPTIONS", raising=False)

    def install(name, **changes):
        result = RESULTS[name]
        key = result["key"] | {"device": identify(context.device)}
        best = result["best"] | {field: result["best"][field] | more for field, more in changes.items()}
        (tmp_path / "one.json").write_text(json.dumps(TUNED | {"results": [result | {"key": key, "best": best}]}))
        ckw.import_tuning(tmp_path / "one.json")

    with ckw.Context(paths="cpu", cache_dir=tmp_path / "cpu") as context:
        yield install


@pytest.fixture
def runs(monkeypatch):
    """The executables that have run."""
    found, run = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda self, values: (found.append(self), run(self, values))[1])
    return found


def assert_serves(executable, name):
    """Which values a fused function offers depends on the processor, so those that it lacks here are left out."""
    function, arguments = CALLS[name]
    best, offers = RESULTS[name]["best"], executable.kernel.choices
    choices = {choice: value for choice, value in best["choices"].items() if value in offers.get(choice, ())}
    assert best["choices"].keys() <= offers.keys()
    with ckw.Context(paths="cpu"):  # It has no results.
        assert executable.kernel.source == function.pin(**choices).source(*arguments)
    assert executable._work_group == {stage: tuple(sizes) for stage, sizes in best["work_group"].items()}


def test_the_file_opens_whole(tmp_path):
    assert ckw.import_tuning(FOLDER / "tuned.json") == ckw.export_tuning(tmp_path / "again.json") == len(CALLS)
    again = json.loads((tmp_path / "again.json").read_text())["results"]
    assert {each["key"]["kernel"]: each for each in again} == {x: RESULTS[x] | {"earlier": []} for x in CALLS}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_uses_the_stored_choices(name, install, runs):
    function, arguments = CALLS[name]
    install(name)
    function(*arguments)
    assert_serves(runs[-1], name)


@pytest.mark.parametrize("stored_first", [True, False])
def test_a_fused_function_that_has_turned_dynamic_uses_them(stored_first, install, runs):
    function, (x, rate) = ckw.fuse(weighted.__wrapped__), CALLS["weighted"][1]
    if stored_first:
        install("weighted")
    for rows in (100, 120, 140):
        function(x[:rows], rate)
    assert runs[-1] is runs[-2]
    if not stored_first:
        function(x, rate)
        install("weighted")
    np.testing.assert_allclose(function(x, rate), np.exp(x * WEIGHTS) * rate, rtol=1e-5)
    assert_serves(runs[-1], "weighted")


@pytest.mark.parametrize("gone", [{"choices": {"batch": 256}}, {"work_group": {"map7": [4]}}])
def test_a_fused_function_keeps_what_it_still_offers(gone, install, runs):
    install("weighted", **gone)
    weighted(*CALLS["weighted"][1])
    assert_serves(runs[-1], "weighted")


def test_functions_that_a_kernel_may_import_are_spelled_as_they_were():
    spellings = json.loads((FOLDER / "functions.json").read_text())
    assert {name: digest(spell(getattr(ckw, name))) for name in spellings} == spellings


def test_a_new_export_replaces_the_released_one(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "export")
    written = weighted.export(folder, ckw.TensorInfo(np.float32, (4, 256)), 0.5)
    assert {each.name for each in written} == {"weighted.cl", "weighted.h", "weighted.json", "WEIGHTS.bin"}
    old, new = (json.loads((each / "weighted.json").read_text()) for each in (FOLDER, folder))
    assert old.keys() <= new.keys()
    assert all(was.items() <= now.items() for was, now in zip(old["arguments"], new["arguments"], strict=True))
