"""What a successful build's log turns into."""

import warnings

import pyopencl as cl
import pytest

import ckw

CHATTER = [
    "Compilation started\nCompilation done\nKernel <quiet> was successfully vectorized (16)\nDone.",
    "(): Warning: Function quiet is a kernel, so overriding noinline attribute.",
    "warning: <unknown>:0:0: loop not unrolled: the optimizer was unable to perform the requested transformation",
]


def build_with_log(monkeypatch, log, source):
    real = cl.Program.build
    monkeypatch.setenv("PYOPENCL_NO_CACHE", "1")

    def build(program, *args, **keywords):
        cl.compiler_output(log)
        return real(program, *args, **keywords)

    monkeypatch.setattr(cl.Program, "build", build)
    monkeypatch.setattr(cl.Program, "get_build_info", lambda *_: log)
    with warnings.catch_warnings(record=True, action="always") as caught:
        ckw.Context().build("quiet", source)
    return [str(each.message) for each in caught if each.category is cl.CompilerWarning]


@pytest.mark.parametrize("log", CHATTER, ids=["intel", "nvidia", "no place"])
def test_a_drivers_chatter_is_no_warning(monkeypatch, log):
    assert build_with_log(monkeypatch, log, "kernel void quiet() {}") == []


def test_a_warning_about_the_source_shows_its_line(monkeypatch):
    log = f"{CHATTER[0]}\n<kernel>:1:13: warning: something is odd"
    (message,) = build_with_log(monkeypatch, log, "kernel void quiet() {}")
    assert "something is odd" in message and "1 | kernel void quiet() {}" in message and "vectorized" not in message
