"""The `ckw` command, as a user runs it."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from ckw.cli import main
from ckw.runtime.device import binaries

KERNELS = """
import ckw

@ckw.kernel
def scale(w, x, alpha, *, VEC=ckw.choice(4, 16)):
    i, j = w.grid(x.dim(0), ckw.cdiv(x.dim(1), VEC))
    x.store(x.load((i, j * VEC), VEC) * alpha, (i, j * VEC))

@ckw.kernel
def faulty(w, x):
    x.store(undefined, 0)

@ckw.fuse
def square(x):
    return x * x

emitted = ckw.KernelWriter("emitted").emit()
"""
RACE = """
import numpy as np, ckw

@ckw.kernel
def reverse(w, out):
    item, shared = w.items(4), w.local(np.int32, 4)
    shared.store(item, item)
    BETWEEN
    out.store(shared.load(3 - item), item)

reverse(np.zeros(4, np.int32))
"""
needs_oclgrind = pytest.mark.skipif(not shutil.which("oclgrind") and not os.environ.get("CI"), reason="needs Oclgrind")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # As a Windows editor saves it.
    (tmp_path / "kernels.py").write_text(KERNELS, "utf-8-sig", newline="\r\n")


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "ckw", *arguments], capture_output=True, text=True, env={**os.environ, **environment}
    )
    assert "Traceback" not in done.stderr
    return done


def as_json(capsys, *arguments):
    capsys.readouterr()
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "name", ["", "demo", "devices", "doctor", "show", "tune", "export", "check", "cache", "cache import"]
)
def test_help(name, capsys):
    with pytest.raises(SystemExit) as stop:
        main([*name.split(), "--help"])
    assert stop.value.code == 0
    assert f"usage: ckw {name}" in capsys.readouterr().out


@pytest.mark.slow
def test_demo():
    done = run("demo")
    assert done.returncode == 0
    for expected in ("__kernel void add_exp", "const int a_dim0", "2048", "matches NumPy", "ckw, tuned"):
        assert expected in done.stdout


def test_show_says_what_folded(capsys):
    shown = as_json(capsys, "show", "kernels.py:scale", "f32[?,128]", "f32", "VEC=16")
    assert [each["name"] for each in shown["parameters"]] == ["x_ptr", "x_dim0", "alpha"]
    assert {"argument": "x", "component": "dim1", "folded": 128, "parameter": None} in shown["components"]
    assert "float16" in shown["source"]
    assert main(["show", "kernels.py:scale", "f16[rows,6]", "2.5", "--ir"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("stage scale:", "store x", "folded to 6", "parameter x_dim0"))


@pytest.mark.parametrize(
    "arguments", [["kernels.py:emitted"], ["kernels.py:square", "f32[8]"], ["ckw.ops:matmul", "f32[8,8]", "f32[8,8]"]]
)
def test_show_needs_no_driver(arguments):
    script = (
        "import sys; from ckw.cli import main; assert main(sys.argv[1:]) == 0; assert 'pyopencl' not in sys.modules"
    )
    assert (
        b"__kernel"
        in subprocess.run([sys.executable, "-c", script, "show", *arguments], capture_output=True, check=True).stdout
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show kernels.py", "write FILE:KERNEL"),
        ("show nowhere.py:scale", "no file nowhere.py"),
        ("show nowhere:scale", "No module named 'nowhere'"),
        ("show kernels.py:scal", "it has scale, faulty, square, emitted"),
        ("show kernels.py:scale f32[4,4]", "missing a required argument: 'alpha'"),
        ("show kernels.py:scale f33[4,4] 1", "'f33[4,4]' is not a tensor"),
        ("show kernels.py:scale f32[4,-2] 1", "is not a tensor"),
        ("show kernels.py:scale f32[4,4] 1 WIDE=1", "no constant or choice named 'WIDE'"),
        ("show kernels.py:scale missing.npy 1", "cannot read missing.npy"),
        ("show kernels.py:faulty f32[4]", "line 11, in faulty"),
        ("show kernels.py:emitted 1", "takes no arguments"),
        ("tune kernels.py:emitted", "name a @ckw.kernel"),
        ("tune kernels.py:scale f32[?,4] 1", "takes real sizes"),
        ("export kernels.py:emitted -o kernels.py", "cannot export to kernels.py"),
        ("check nowhere.py", "no file nowhere.py"),
        ("cache import kernels.py", "kernels.py"),
    ],
)
def test_mistakes_get_a_message(arguments, message, capsys):
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.slow
def test_tune_then_cache_then_export(tmp_path):
    def ckw(*arguments):
        done = run(*arguments, CKW_CACHE_DIR=str(tmp_path / "cache"))
        assert done.returncode == 0, done.stderr
        return done.stdout

    np.save("x.npy", np.ones((64, 64), np.float32))
    best = json.loads(ckw("tune", "kernels.py:scale", "x.npy", "2.0", "--mode", "rapid", "--budget", "3", "--json"))[
        "best"
    ]
    assert "Exported 1" in ckw("cache", "export", "results.json")
    assert "Deleted 1" in ckw("cache", "clear")
    assert json.loads(ckw("cache", "list", "--json")) == []
    assert "Imported 1" in ckw("cache", "import", "results.json")
    assert "float32[64, 64]" in ckw("cache")
    assert ckw("export", "kernels.py:scale", "f32[64,64]", "2.0", "--device", "-o", "out").split() == [
        f"out/scale.{x}" for x in ("cl", "json", "h")
    ]
    assert json.loads((tmp_path / "out/scale.json").read_text())["config"]["VEC"] == best["config"]["VEC"]


@pytest.mark.parametrize("options", [[], ["--builds"]])
def test_cache_shows_and_clears_builds(options, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("CKW_CACHE_DIR", str(tmp_path))
    for name in ("a" * 64, "b" * 64, "mine"):
        binaries.write(binaries.folder() / name, bytes(2**19))
    for arguments in (["clear", "--kernel", "scale"], [], ["clear", *options]):
        main(["cache", *arguments])
    printed = capsys.readouterr().out
    assert "2 builds take 1.0 of at most 128 MiB" in printed
    assert printed.count("Deleted 0 results") == (1 if options else 2)
    assert [path.name for path in binaries.folder().iterdir()] == ["mine"]


def test_devices(capsys):
    assert all(each["compute_units"] > 0 for each in as_json(capsys, "devices"))


@pytest.mark.thorough
@pytest.mark.slow
def test_doctor_names_cause_and_cure():
    healthy = run("doctor", "--json")
    assert healthy.returncode == 0
    assert any(each["works"] for each in json.loads(healthy.stdout))
    broken = run("doctor", PYOPENCL_BUILD_OPTIONS="-Dglobal=@")
    assert broken.returncode == 1
    assert all(text in broken.stdout for text in ("FAILED", "cause: ", "cure: "))


@pytest.mark.thorough
@needs_oclgrind
@pytest.mark.slow
def test_check_maps_a_race_to_its_python_lines(tmp_path):
    (tmp_path / "racy.py").write_text(RACE.replace("BETWEEN", "pass"))
    (tmp_path / "sound.py").write_text(RACE.replace("BETWEEN", "w.barrier()"))
    (tmp_path / "wild.py").write_text(RACE.replace("BETWEEN", "w.barrier(); w.raw('{{ out }}[100] = 1;', out=out)"))
    racy = run("check", "racy.py", "--json")
    assert racy.returncode == 1
    assert {place["line"] for each in json.loads(racy.stdout)["findings"] for place in each["places"]} == {7, 9}
    wild = run("check", "wild.py")
    assert wild.returncode == 1
    assert "Invalid write" in wild.stdout and 'wild.py", line 8' in wild.stdout
    sound = run("check", "sound.py")
    assert (sound.returncode, sound.stdout) == (0, "Oclgrind found no problems.\n")


@pytest.mark.thorough
def test_profile_prints_json_and_draws(capsys, tmp_path):
    assert main(["profile", "kernels.py:scale", "f32[8,64]", "2.0", "--json", "--plot", "roof.svg"]) == 0
    assert [(x["bytes"], x["operations"]) for x in json.loads(capsys.readouterr().out)["stages"]] == [(4096, 512)]
    assert "<svg" in (tmp_path / "roof.svg").read_text()
    assert main(["profile", "kernels.py:square", "f32[8]", "--plot", "nowhere/roof.png"]) == 1
    printed = capsys.readouterr()
    assert "GB/s" in printed.out
    assert "cannot write the plot" in printed.err


@pytest.mark.thorough
@pytest.mark.parametrize("call", [["kernels.py:scale", "f32[8,64]", "f32"], ["kernels.py:square", "f32[?]"]])
def test_assembly_prints_instructions(call, capsys):
    assert main(["assembly", *call]) == 0
    assert "mul" in capsys.readouterr().out


@pytest.mark.thorough
def test_debug_prints_a_work_item(capsys):
    assert main(["debug", "kernels.py:scale", "f32[3,6]", "2.0", "--item", "2,1"]) == 0
    printed = capsys.readouterr().out
    assert "| i = 2; j = 1" in printed
    assert "the first is x[0, 6] in work-item (0, 1)" in printed
