"""Each sample of the writer checks its own result against NumPy. The later ones are run beside their features."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLES = sorted(Path(__file__).parent.parent.glob("samples/0*.py"))
GALLERY = sorted(
    each for each in Path(__file__).parent.parent.glob("samples/??_*.py") if 16 <= int(each.name[:2]) <= 23
)


@pytest.mark.memory
@pytest.mark.parametrize(
    "sample",
    [*SAMPLES, *(pytest.param(each, marks=pytest.mark.thorough) for each in GALLERY)],
    ids=lambda sample: sample.stem,
)
def test_sample(sample, path):
    # The source goes to a list, because Oclgrind's reports are captured from the same streams.
    printed = []
    runpy.run_path(str(sample), {"print": printed.append}, "__main__")
    assert "__kernel void" in printed[-1]


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("limit", ["1", "16"])
def test_samples_run_on_a_device_with_tiny_groups(limit):
    script = "import runpy, sys\nfor sample in sys.argv[1:]: runpy.run_path(sample, run_name='__main__')"
    environment = {**os.environ, "POCL_MAX_WORK_GROUP_SIZE": limit, "CKW_PATHS": "gpu"}
    done = subprocess.run([sys.executable, "-c", script, *SAMPLES], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("__kernel void") >= len(SAMPLES)
