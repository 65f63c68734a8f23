"""The embedded PoCL runs on any processor, and is left alone if anything about it is unexpected."""

import ctypes
import importlib.util
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from ckw.runtime.device import devices, embedded
from tests.runtime.helpers import run_python

PRESCOTT = "sse2 pni"
NEHALEM = f"{PRESCOTT} cx16 popcnt ssse3 sse4_1 sse4_2"
IVY_BRIDGE = f"{NEHALEM} avx f16c"
HASWELL = f"{IVY_BRIDGE} avx2 abm bmi1 bmi2 fma movbe"
XEON_PHI = f"{HASWELL} avx512f avx512cd"
ZEN_4 = f"{XEON_PHI} avx512bw avx512dq avx512vl"

needs_the_wheel = pytest.mark.skipif(
    not importlib.util.find_spec("pocl_binary_distribution"), reason="there is no embedded PoCL for this system"
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a stand-in for the embedded device: memory laid out like it, and a /proc that describes it."""

    def make(name="generic", lanes=16, flags=ZEN_4, library=b"/lib/libpocl-21062cec.so", stored=None, table=0x1800):
        (tmp_path / "self").mkdir()
        (tmp_path / "self/maps").write_bytes(b"1000-2000 rw-p 0 0:0 7  %s\n2000-3000 r--p 0 0:0 8  /\xff\n" % library)
        (tmp_path / "cpuinfo").write_bytes(b"model name\t: \xae\nflags\t\t: %s\nvmx flags\t: ept\n" % flags.encode())
        monkeypatch.setattr(embedded.host, "PROC", tmp_path)
        memory = (ctypes.c_char_p * 100)(table)
        memory[80] = (stored or name).encode()
        return SimpleNamespace(
            platform=SimpleNamespace(version=embedded._PLATFORM),
            version=f"OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-{name}",
            native_vector_width_float=lanes,
            int_ptr=ctypes.addressof(memory),
            memory=memory,
        )

    return make


def name_without_a_change(device):
    before = bytes(device.memory)
    usable = embedded.name_the_processor(device)
    assert bytes(device.memory) == before
    return usable


@pytest.mark.parametrize(
    ("given", "lanes", "flags", "expected"),
    [
        ("generic", 16, ZEN_4, b"skylake-avx512"),
        ("generic", 8, HASWELL, b"haswell"),
        ("generic", 8, HASWELL.replace("movbe", ""), b"sandybridge"),
        ("generic", 8, IVY_BRIDGE, b"sandybridge"),
        ("generic", 4, NEHALEM, b"nehalem"),
        ("generic", 4, PRESCOTT, b"x86-64"),
        ("generic", 8, ZEN_4, b"haswell"),  # Valgrind has no AVX-512, whatever Linux says.
    ],
)
def test_the_name_follows_the_features(machine, given, lanes, flags, expected):
    device = machine(given, lanes, flags)
    assert embedded.name_the_processor(device)
    assert device.memory[80] == expected
    assert name_without_a_change(device)


@pytest.mark.parametrize(
    ("name", "lanes"), [("znver3", 8), ("skylake", 8), ("skylake-avx512", 16), ("icelake-server", 16), ("goldmont", 4)]
)
def test_a_name_that_suits_the_processor_stays(machine, name, lanes):
    assert name_without_a_change(machine(name, lanes))


@pytest.mark.parametrize(
    "oddity",
    [
        {"library": b"/lib/libpocl-00000000.so"},
        {"table": 0x2000},
        {"table": None},
        {"stored": "pthread"},
        {"flags": XEON_PHI},
        {"flags": ""},
        {"lanes": 1},
        {"name": "znver3"},  # Zen 4.
        {"name": "goldmont", "lanes": 8, "flags": HASWELL},  # Raptor Lake.
        {"name": "cascadelake", "lanes": 8, "flags": HASWELL},  # A virtual machine that hides AVX-512.
        {"name": "skylake", "lanes": 4, "flags": NEHALEM},  # A Pentium.
    ],
    ids=str,
)
def test_anything_unexpected_is_left_alone_and_refused(machine, oddity):
    assert not name_without_a_change(machine(**oddity))


@pytest.mark.parametrize("file", ["cpuinfo", "self/maps"])
def test_nothing_is_touched_without_proc(machine, tmp_path, file):
    device = machine()
    (tmp_path / file).unlink()
    assert not name_without_a_change(device)


def test_another_driver_is_not_even_read():
    assert embedded.name_the_processor(SimpleNamespace(platform=SimpleNamespace(version="OpenCL 3.0 PoCL 3.1")))


@pytest.mark.parametrize("folder", [b"/my files", b"/caf\xe9", b"/a\rb (1)"])
def test_the_library_may_be_in_any_folder(machine, folder):
    assert embedded.name_the_processor(machine(library=folder + b"/libpocl-21062cec.so"))


@pytest.fixture
def alone(tmp_path):
    """The variables of a process that has only the embedded driver."""
    (tmp_path / "no-drivers").mkdir()
    return {
        "OCL_ICD_VENDORS": tmp_path / "no-drivers",
        **dict.fromkeys(["OCL_ICD_FILENAMES", "PYOPENCL_CTX", "CKW_PATHS"]),
    }


@pytest.mark.thorough
@needs_the_wheel
@pytest.mark.slow
def test_a_users_own_queue_runs_wide_builtins_and_tunes_in_a_worker(tmp_path, alone):
    code = """
        import numpy as np, pyopencl as cl, ckw

        @ckw.kernel
        def sine(w, x, out, *, VEC=ckw.choice(16, 8)):
            i = w.grid(x.dim(0) // VEC) * VEC
            out.store(ckw.sin(x.load(i, VEC)), i)

        x, out = np.arange(64.0), np.zeros(64)
        with ckw.Context(queue=cl.CommandQueue(cl.create_some_context(interactive=False))) as context:
            sine(x, out)
            np.testing.assert_allclose(out, np.sin(x))
            report = sine.tune(x, out, work_group=1, mode="exhaustive")
        print(context.device.driver_version, *(trial.status for trial in report.trials))
    """
    assert run_python(tmp_path, code, **alone) == "3.0-rc2 ok ok"


@pytest.mark.thorough
@needs_the_wheel
@pytest.mark.slow
def test_every_way_to_a_device_that_cannot_be_named_says_what_to_install(tmp_path, alone):
    # As a module that every process loads, this reaches the doctor's child too.
    (tmp_path / "sitecustomize.py").write_text(
        "from ckw.runtime.device import embedded\n"
        "embedded.suits = lambda *_: False\n"
        "embedded._LIBRARY = b'/another.so'\n"
    )
    code = """
        import json, os, pyopencl as cl, ckw
        from ckw.cli import main

        def error(**options):
            try:
                ckw.Context(**options)
            except ckw.DeviceError as error:
                return str(error)

        device = cl.get_platforms()[0].get_devices()[0]
        errors = [error(), error(device=device), error(queue=cl.CommandQueue(cl.Context([device])))]
        os.environ["PYOPENCL_CTX"] = "0"
        print(json.dumps([*errors, error()]))
        assert main(["doctor", "--json"]) == 1
    """
    path = os.pathsep.join(map(str, [tmp_path, Path(__file__).parents[2]]))
    errors, findings = map(json.loads, run_python(tmp_path, code, PYTHONPATH=path, **alone).split("\n", 1))
    cause, command = "does not know this processor", devices.install_command()
    assert [(cause in error, error.count(command)) for error in errors] == [(True, 1)] * 4
    assert [(each["cause"].endswith(cause), command in each["cure"]) for each in findings] == [(True, True)]


@needs_the_wheel
def test_a_missing_linker_is_named(tmp_path, alone):
    code = """
        import os, ckw
        exists = os.path.exists
        os.path.exists = lambda path: os.path.basename(path) != "ld" and exists(path)
        try:
            ckw.context()
        except ckw.DeviceError as error:
            print(error)
    """
    assert run_python(tmp_path, code, **alone).endswith("Install binutils.")
