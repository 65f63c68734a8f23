"""The set-up's fallback, on a machine whose drivers are hidden until a stand-in package manager has run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "scripts" / "ensure_device.py"
COMMAND = "apt-get install -y pocl-opencl-icd"
HIDE_DRIVERS = """
import os
os.geteuid = lambda: {user}
if not os.path.exists({marker!r}):
    import pyopencl
    pyopencl.get_platforms = list
"""

pytestmark = pytest.mark.slow


def set_up(folder, user, installed=False, sudo=None, installer_works=True):
    log, marker = folder / "log", folder / "installed"
    log.touch()
    if installed:
        marker.touch()
    (folder / "sitecustomize.py").write_text(HIDE_DRIVERS.format(user=user, marker=str(marker)))
    programs = {
        "apt-get": f'echo "apt-get $*" >> {log}; [ "$1" = install ] && {str(installer_works).lower()} && : > {marker}'
    }
    programs["sudo"] = 'shift; exec "$@"' if sudo else "exit 1"
    for name, text in programs.items():
        (folder / name).write_text(f"#!{shutil.which('sh')}\n{text}\n")
        (folder / name).chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if name != "PYOPENCL_CTX"}
    for name in ("PATH", "PYTHONPATH"):
        environment[name] = os.pathsep.join(filter(None, (str(folder), os.environ.get(name))))
    done = subprocess.run([sys.executable, SCRIPT], env=environment, capture_output=True, text=True)
    return done, log.read_text().splitlines()


def test_a_working_device_needs_nothing(tmp_path):
    done, ran = set_up(tmp_path, user=0, installed=True)
    assert (done.returncode, done.stdout, ran) == (0, "", [])


@pytest.mark.parametrize(("user", "sudo"), [(0, False), (1000, True)])
def test_it_installs_pocl_if_it_may(tmp_path, user, sudo):
    done, ran = set_up(tmp_path, user, sudo=sudo)
    assert (done.returncode, ran) == (0, ["apt-get update", COMMAND])


@pytest.mark.parametrize(("user", "attempts"), [(1000, 0), (0, 2)])
def test_otherwise_it_prints_the_command(tmp_path, user, attempts):
    done, ran = set_up(tmp_path, user, installer_works=False)
    assert (done.returncode, len(ran)) == (1, attempts)
    assert done.stderr.endswith(f"Run this, then try again:\n  sudo {COMMAND}\n")
