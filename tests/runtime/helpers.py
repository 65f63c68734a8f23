"""Kernels and small tools that the runtime's tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from numpy.lib.stride_tricks import as_strided

import ckw
from ckw.runtime.device import driver


def add(w, a, b, out, *, VEC=ckw.choice(4, 1, 8)):
    *outer, last = w.same_shape(a, b, out)
    *at, j = w.grid(1, *outer, ckw.cdiv(last, VEC))[1:]
    at = (*at, j * VEC)
    out.store(a.load(at, VEC) + b.load(at, VEC), at)


def scale(w, x, by):
    i = w.grid(ckw.cdiv(x.dim(0), 4)) * 4
    x.store(x.load(i, 4) * by, i)


def device_view(buffer_owner, host_base, host_view):
    """The view of a device copy of `host_base` that `host_view` is of the original."""
    offset = host_view.ctypes.data - host_base.ctypes.data
    place = {"data": buffer_owner.base_data, "offset": offset, "strides": host_view.strides}
    return driver.Array(buffer_owner.queue, host_view.shape, host_view.dtype, events=buffer_owner.events, **place)


def broadcast(value, shape):
    return as_strided(value, shape, (0,) * len(shape), writeable=False)


def start_python(folder, code, *arguments, name="script.py", **variables):
    """A script with no `__main__` guard. A variable that is None is unset."""
    script = Path(folder, name)
    script.write_text(textwrap.dedent(code))
    path = os.pathsep.join([str(Path(ckw.__file__).parent.parent), os.environ.get("PYTHONPATH", "")])
    merged = {**os.environ, "PYTHONPATH": path, **variables}
    environment = {name: str(value) for name, value in merged.items() if value is not None}
    command = [sys.executable, str(script), *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_python(folder, code, *arguments, **variables):
    with start_python(folder, code, *arguments, **variables) as process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output.strip()
