"""`assembly`, on the device and on binaries of the kinds that other drivers give."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import ckw
from ckw.errors import Error, LimitError
from ckw.runtime.device.devices import is_pocl
from ckw.runtime.tools.assembly import _with_callees, disassemble

SOURCE = "kernel void triple(global float *x) { x[0] *= 3; }"


@ckw.kernel
def triple(w, x):
    i = w.grid(x.dim(0))
    x.store(x.load(i) * 3, i)


def test_it_has_the_instruction_and_leaves_the_arguments():
    x = np.ones(64, np.float32)
    text = triple.assembly(x, work_group=8)
    assert re.search(r"triple(.|\n)*mul", text)
    assert "local size (8, 1, 1)" in text or not is_pocl(ckw.context().device)
    assert (x == 1).all()


@pytest.mark.thorough
def test_described_arguments_and_every_stage():
    assert "mul" in triple.assembly(ckw.TensorInfo("float32", "n"))
    centred = ckw.fuse(lambda x: x - x.mean())
    for x in (np.ones(2**18, np.float32), ckw.TensorInfo("float32", "n")):
        text, entries = centred.assembly(x), centred.emit(x).entries
        assert len(entries) > 1
        assert all(each.name in text for each in entries)


def test_ptx_is_text_already():
    ptx = "//\n// Generated\n//\n\n.version 8.0\n.target sm_90, texmode_independent\n.entry triple()\n"
    assert disassemble(ptx.encode() + b"\0", {}, "a GPU") == ptx


@pytest.mark.parametrize(
    "binary", [b"", b"BC\xc0\xde", b"poclbin\0", b"\x7fELF", b"\x7fELF" + bytes(12) + b"\4\xff>\0"]
)
def test_other_binaries_are_refused(binary):
    with pytest.raises(LimitError, match="the driver of a GPU does not give its machine code"):
        disassemble(binary, {"triple": (1,)}, "a GPU")


def test_a_missing_tool_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Error, match="needs `ocloc` on the PATH"):
        disassemble(b"\x7fELF" + bytes(12) + b"\1\0\xcd\0", {}, "a GPU")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("command", "tool", "instruction"),
    [
        ("clang-15 -target amdgcn-amd-amdhsa -mcpu=gfx1030 -nogpulib -c k.cl -o k", "llvm-objdump", "v_mul_f32"),
        ("ocloc compile -file k.cl -device dg2 -output k -output_no_suffix", "ocloc", "mul ("),
        ("ocloc compile -file k.cl -device dg2 -output k -output_no_suffix --format zebin", "ocloc", "mul ("),
    ],
)
def test_what_gpu_compilers_make(command, tool, instruction, tmp_path):
    if not (shutil.which(command.split()[0]) and shutil.which(tool)):
        pytest.skip(f"needs {command.split()[0]} and {tool}")
    (tmp_path / "k.cl").write_text(SOURCE)
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    text = disassemble(next(tmp_path.glob("k.bin"), tmp_path / "k").read_bytes(), {}, "a GPU")
    assert "triple" in text
    assert instruction in text


def test_the_functions_that_a_kernel_calls_are_listed():
    listing = "\n\n".join(
        [
            "10 <k@plt>:\n  10: jmp *0x2fe2(%rip)",
            "20 <k>:\n  20: vaddps %xmm0,%xmm1,%xmm1\n  24: jne 20 <k>",
            "30 <k_workgroup>:\n  30: call 10 <k@plt>\n  35: jmp 44 <k_fast+0x4>",
            "40 <k_fast>:\n  40: ret",
        ]
    )
    assert [each.split()[1] for each in _with_callees("k_workgroup", listing)] == ["<k_workgroup>:", "<k>:"]
