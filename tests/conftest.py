"""Fixtures for all tests. A machine with no working device fails them; nothing is skipped for want of one."""

import os

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

import ckw
from ckw.runtime.device import driver

# Seeded, so that a failure repeats. HYPOTHESIS_PROFILE=explore draws new cases each time, and shrinks failures,
# which takes long when every step is a build.
_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, phases=[Phase.explicit, Phase.generate], **_common)
settings.register_profile("explore", derandomize=False, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CKW_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_oclgrind_reports(request):
    """Oclgrind reports on stderr and lets the launch succeed, so its reports are turned into failures here."""
    if not os.environ.get("OCLGRIND_DATA_RACES"):
        yield
        return
    capture = request.getfixturevalue("capfd")
    yield
    report = capture.readouterr().err
    assert not report.strip(), f"Oclgrind reported:\n{report[:4000]}"


def pytest_runtest_setup(item):
    """A GPU reserves the cpu path's large private arrays for all the work-items that it can hold: gigabytes."""
    path = item.callspec.params.get("path") if hasattr(item, "callspec") else None
    if path == "cpu" and not ckw.context().device.type & driver.cl.device_type.CPU:
        pytest.skip("the cpu path is not tested on a GPU")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["cpu", "gpu"])
def path(request):
    """Runs the test in a fresh context on each family of code shapes."""
    with ckw.Context(paths=request.param):
        yield request.param
