"""Workers compile a large program's later stages, and no result depends on them."""

import os
import subprocess
import sys

import pytest

import ckw
from ckw.runtime.device import devices

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

PROGRAM = """
import sys, numpy as np, ckw
from ckw.runtime.launch import ahead, plan

{change}
arrays = [np.ones((40 + at, 70 + at), np.float32) for at in range(20)]
found = ckw.fuse(lambda arrays: [each.sum(1) for each in arrays])(arrays)
assert [each.tolist() for each in found] == [each.sum(1).tolist() for each in arrays]
"""
# The parent launches nothing until a worker has ended, so all that is on disk by then is the worker's.
WORKER_FIRST = """
import glob, os, threading, time
from ckw.runtime.device import driver, process
ask, enqueue, gate = process.Process.ask, plan.enqueue, driver.cl.UserEvent(ckw.context().cl_context)

def asking(*arguments):
    try:
        ask(*arguments)
        print(len(glob.glob(os.environ["POCL_CACHE_DIR"] + "/**/fused_*.so", recursive=True)))
    finally:
        gate.set_status(0)

process.Process.ask = asking
plan.enqueue = lambda context, commands, slots, _: enqueue(context, commands, slots, [gate])
ahead.count_workers = lambda *_: 1
"""


def run(change, tmp_path):
    if not devices.is_pocl_on_cpu(ckw.context().device):
        pytest.skip("only PoCL compiles at launch")
    (script := tmp_path / "program.py").write_text(PROGRAM.format(change=change))
    environment = os.environ | {"POCL_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_driver_uses_what_a_worker_compiled(tmp_path):
    compiled = int(run(WORKER_FIRST, tmp_path))
    assert compiled == len([*tmp_path.glob("cache/**/fused_*.so")]) >= 20


@pytest.mark.parametrize("change", ["sys.executable = '/nowhere'", "sys.executable = '/bin/false'"])
def test_a_worker_that_fails_is_ignored(change, tmp_path):
    assert run(change, tmp_path) == ""
