"""`make gpu` carries on past whatever goes wrong, and its report is fit to send."""

import runpy
import sys
from pathlib import Path

import pytest

import ckw

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts/gpu_report.py"))

PLANTED = """
import os, sys
def test_crashes(): os.abort()
def test_fails(): assert not [os.getcwd(), sys.prefix, os.path.expanduser("~/private")]
def test_passes(): assert os.environ["CKW_PATHS"] in ("gpu", "subgroups", "nvidia")
"""


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("pass", ""),
        ("raise SystemExit(3)", "failed"),
        ("import os; os.abort()", "crashed with SIGABRT"),
        ("import time; time.sleep(60)", "stopped after 2 s"),
    ],
)
def test_a_step_keeps_its_output_however_it_ends(code, failure):
    step = SCRIPT["run"]("step", ["-c", f"print('so far'); {code}"], seconds=2 if "sleep" in code else 60)
    assert (step.failure, step.output) == (failure, "so far")


@pytest.mark.thorough
@pytest.mark.slow
def test_every_step_runs_and_is_reported(tmp_path):
    report, planted = tmp_path / "report.txt", tmp_path / "test_planted.py"
    planted.write_text(PLANTED)
    options = "--any-device", "--tests", f"'{planted}' -n 1 -vv", "--benchmarks", "nonsense", "rubbish"
    assert SCRIPT["main"]([str(report), *options]) == 1
    text, device = report.read_text(), ckw.context().device
    assert f"device: {device.name.strip()}\n" in text
    assert f"driver: {device.driver_version}\n" in text
    assert "tests on the gpu path: FAILED" in text
    assert "2 failed, 1 passed" in text
    assert "benchmark nonsense: FAILED" in text
    assert "no benchmark named rubbish" in text
    assert "~/private" in text
    assert [x for x in (SCRIPT["ROOT"], sys.prefix, Path.home() / "private", tmp_path) if str(x) in text] == []


@pytest.mark.thorough
@pytest.mark.slow
def test_a_device_that_cannot_be_opened_still_gives_a_report(tmp_path, monkeypatch):
    monkeypatch.setenv("PYOPENCL_CTX", "nothing of the kind")
    assert SCRIPT["main"]([str(tmp_path / "report.txt")]) == 1
    text = (tmp_path / "report.txt").read_text()
    assert "names no device" in text
    assert "finding a GPU: NONE WAS FOUND" in text
