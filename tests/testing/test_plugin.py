"""The pytest plugin, in a project of its own."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UNRELATED = """
import os, sys
def test_nothing_is_imported():
    assert not {"ckw", "numpy", "pyopencl"} & set(sys.modules)
    assert os.environ["CKW_CACHE_DIR"] != os.environ["USERS"]
    open("folder.txt", "w").write(os.environ["CKW_CACHE_DIR"])
"""
KERNELS = """
import os, ckw, conftest
def test_one(ckw_context, request):
    assert ckw.context() is ckw_context and f"[{ckw_context.target.path}" in request.node.name
    shared = request.config.getoption("ckw_cache_dir") is not None
    assert (str(ckw_context.cache_dir) == os.environ["USERS"]) == shared
    assert (str(conftest.EARLY.cache_dir) == os.environ["USERS"]) == shared
"""


@pytest.fixture
def run(tmp_path):
    def run(tests, *options, conftest="", **variables):
        (tmp_path / "test_mine.py").write_text(tests)
        (tmp_path / "conftest.py").write_text(conftest)
        users = str(tmp_path / "users")
        variables |= {"CKW_CACHE_DIR": users, "USERS": users, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
        command = [sys.executable, "-m", "pytest", "-v", *options]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout

    return run


def test_other_projects_pay_nothing(run, tmp_path):
    (module,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"].values()
    assert "1 passed" in run(UNRELATED, "-p", module)
    assert not Path((tmp_path / "folder.txt").read_text()).exists()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        (["-p", "pytest_ckw", "--ckw-devices=default"], "2 passed"),
        (["-p", "pytest_ckw", "--ckw-paths=gpu", "--ckw-cache-dir=users"], " passed"),
        (["--ckw-paths=portable"], " passed"),
        (["--ckw-devices=abacus"], "--ckw-devices=abacus matches none of"),
    ],
)
def test_the_fixture_has_each_path_and_not_the_users_results(run, options, outcome):
    printed = run(KERNELS, *options, conftest="import ckw\nEARLY = ckw.context()\npytest_plugins = ['pytest_ckw']\n")
    assert outcome in printed
    assert "failed" not in printed
