"""What a type checker makes of a user's program. A line that it must refuse says so, and mypy checks that it does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import ckw
from ckw import Tile

Floats = NDArray[np.float32]
x: Floats = np.ones(4, np.float32)


@ckw.kernel
def scale(w: ckw.KernelWriter, x: ckw.Tensor, by: Tile, to: Tile | None = None, *, VEC: int = ckw.choice(4, 8)) -> None:
    i = assert_type(w.grid(ckw.cdiv(x.dim(0), VEC)), Tile)
    assert_type(w.groups(x.dim(0), x.size), tuple[Tile, Tile])
    assert_type(w.items(2, 2, 8), tuple[Tile, Tile, Tile])
    a, b, c, d, e = w.grid(*x.shape)
    a, b = w.grid(x.shape)
    a, b, c = w.grid(1, 2)  # type: ignore[misc]
    x.store(assert_type(x.load(i * VEC, VEC) * by, Tile), i * VEC)


@ckw.kernel(fold=False)
def add_all(w: ckw.KernelWriter, out: ckw.Tensor, *terms: ckw.Tensor) -> None: ...


scale(x, 2.0)
scale(x, 2.0, 1.0, VEC=8)
scale(x, 2.0, work_group=8)
scale.pin(MR=4)(x, 2.0)
add_all(x, x, x)
scale(x)  # type: ignore[call-overload]
scale(x, 2.0, VEC="wide")  # type: ignore[call-overload]
scale(x, 2.0, VCE=8)  # type: ignore[call-overload]
add_all()  # type: ignore[call-overload]
assert_type(scale.profile(x, 2.0).stages[0].seconds, float)
assert_type(scale.debug(x, 2.0).outside[0].count, int)
assert_type(ckw.testing.check(scale, x, 2.0).complete, bool)


@ckw.fuse
def halves(x: Floats, by: float = 0.5) -> tuple[Floats, Floats]:
    return x, x


@ckw.fuse(contract=True)
def total(x: Floats) -> np.float32:
    return np.float32(0)


class Model:
    @ckw.fuse
    def forward(self, x: Floats) -> Floats:
        return x


@ckw.operator
def twice(x: Floats, *, exact: bool = False) -> Floats:
    return x


assert_type(halves(x, by=2), tuple[Floats, Floats])
assert_type(total.pin()(x), np.float32)
assert_type(Model().forward(x), Floats)
assert_type(ckw.value_and_grad(total)(x), tuple[np.float32, Any])
assert_type(twice(x, exact=True), Floats)
assert_type(twice(x, out=x), Floats)
ckw.ops.softmax(x, axis=0, implementation="definition")
halves("x")  # type: ignore[arg-type]
Model().forward()  # type: ignore[call-arg]
ckw.ops.softmax(x, axes=0)  # type: ignore[call-overload]
everything: list[ckw.Fused | ckw.KernelFunction | ckw.Operator] = [halves, scale, twice]
"""


@pytest.mark.thorough
def test_a_users_program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    environment = os.environ | {"MYPYPATH": str(Path(__file__).parent.parent)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
