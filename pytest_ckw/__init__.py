"""ckw's pytest plugin: the `ckw_context` fixture, and a folder for tuning results that is not the user's.

pytest imports it in every project where ckw is installed. It lies outside the `ckw` package so that this imports
nothing of ckw's, and only tests that use the fixture open a device.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import ckw

_FOLDER = pytest.StashKey[Path]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ckw")
    group.addoption("--ckw-paths", default="cpu,gpu", metavar="PATHS", help="those of ckw_context (default: cpu,gpu)")
    group.addoption(
        "--ckw-devices",
        metavar="NAMES",
        help="those of ckw_context: `default`, or parts of their names, with commas between "
        "(default: the one that PYOPENCL_CTX names, or else all that work, except simulators)",
    )
    group.addoption(
        "--ckw-cache-dir", metavar="FOLDER", help="where tests find and store tuning results (default: an empty folder)"
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _isolate(early_config, early_config.known_args_namespace.ckw_cache_dir)  # A conftest.py may call kernels.


def pytest_configure(config: pytest.Config) -> None:
    _isolate(config, config.getoption("ckw_cache_dir"))  # For when a conftest.py is what loads the plugin.


def _isolate(config: pytest.Config, given: str | None) -> None:
    """Through the environment, so that it holds in child processes too."""
    if _FOLDER in config.stash:
        return
    folder = config.stash[_FOLDER] = Path(given or tempfile.mkdtemp(prefix="ckw-tests-")).expanduser().absolute()
    patch = pytest.MonkeyPatch()
    patch.setenv("CKW_CACHE_DIR", str(folder))
    if "ckw" in sys.modules:
        from ckw.runtime.caches import forget_plans
        from ckw.runtime.device.context import existing_context

        if (current := existing_context()) is not None:
            patch.setattr(current, "cache_dir", folder)
            forget_plans()
            config.add_cleanup(forget_plans)
    config.add_cleanup(patch.undo)
    if not given:
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def _parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _devices(wish: str | None) -> list[Any]:
    """None stands for the default device. Where no device works, it is what makes the tests fail and say why."""
    if wish == "default" or (wish is None and os.environ.get("PYOPENCL_CTX")):
        return [None]
    from ckw.runtime.device import devices

    present = devices.all_devices()
    if wish is None:
        return [each for each in present if not devices.is_simulator(each) and not devices.problem(each)] or [None]
    titles = {each: f"{each.platform.name} {each.name}" for each in present}
    found = [each for each, title in titles.items() if any(part.lower() in title.lower() for part in _parts(wish))]
    if not found:
        pytest.fail(f"--ckw-devices={wish} matches none of: {'; '.join(titles.values())}", pytrace=False)
    return found


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "ckw_context" not in metafunc.fixturenames:
        return
    paths, devices = _parts(metafunc.config.getoption("ckw_paths")), _devices(metafunc.config.getoption("ckw_devices"))
    if not paths:
        pytest.fail("--ckw-paths names no path", pytrace=False)
    names = [re.sub(r"\W+", "_", each.name.strip()) if len(devices) > 1 else "" for each in devices]
    cases = [
        pytest.param((path, device), id="-".join(filter(None, (path, name))))
        for device, name in zip(devices, names, strict=True)
        for path in paths
    ]
    metafunc.parametrize("ckw_context", cases, indirect=True)


@pytest.fixture
def ckw_context(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[ckw.Context]:
    """Runs the test in a new current `ckw.Context` for each path and device, with tuning results of its own."""
    import ckw

    path, device = request.param
    folder = (
        request.config.stash[_FOLDER] if request.config.getoption("ckw_cache_dir") else tmp_path_factory.mktemp("ckw")
    )
    with ckw.Context(device, paths=path, cache_dir=folder) as made:
        yield made
        made.finish()
