"""Ctrl-C, in a child process that is stuck in a kernel."""

import contextlib
import signal
import subprocess
import sys

import pytest

import ckw

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(sys.platform == "win32", reason="sends signals")]

PROGRAM = """
import signal, socket, sys, threading, time
import numpy as np, ckw

@ckw.kernel
def spin(w, flag):
    with w.while_(lambda: flag.atomic("max", 0, 0) != 0):
        pass

def stuck(convert, warm):
    for _ in range(warm):
        spin(convert(np.zeros(1, np.int32)))
    threading.Timer(0.5, print, ["ready"], {"flush": True}).start()
    spin(convert(np.ones(1, np.int32)))
    ckw.context().finish()
"""


@contextlib.contextmanager
def child(tmp_path, rest):
    if not ckw.context().is_cpu:
        pytest.skip("a GPU may not take kindly to a kernel that never ends")
    (tmp_path / "program.py").write_text(f"{PROGRAM}\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n{rest}")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "program.py"], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("call", ["stuck(np.asarray, 1)", "stuck(np.asarray, 3)", "stuck(ckw.to_device, 3)"])
def test_the_second_ends_the_process(tmp_path, call):
    with child(tmp_path, call) as process:
        process.send_signal(signal.SIGINT)
        assert "Ctrl-C again" in process.stderr.readline() + process.stderr.readline()
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130


def interrupt_twice(process):
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.8)


def test_a_users_handler_decides_for_itself(tmp_path):
    with child(tmp_path, "signal.signal(signal.SIGINT, lambda *_: None)\nstuck(np.asarray, 1)") as process:
        interrupt_twice(process)


def test_with_no_kernel_running_they_are_ordinary(tmp_path):
    rest = """
spin(np.zeros(1, np.int32))
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
_, own = socket.socketpair()
own.setblocking(False)
for number in range(3):
    try:
        print(number or "ready", flush=True)
        time.sleep(60)
    except KeyboardInterrupt:
        pass
signal.set_wakeup_fd(own.fileno())
spin(np.zeros(2, np.int32))
assert signal.set_wakeup_fd(-1) == own.fileno()
"""
    with child(tmp_path, rest) as process:
        interrupt_twice(process)
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (0, "")
