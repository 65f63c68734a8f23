"""A SourceKernel's description is compared with the parameters of its function."""

import contextlib

import numpy as np
import pyopencl as cl
import pytest
from pyopencl import cltypes

import ckw

SOURCE = """
typedef float real;
kernel void k(global float *out, float a, local float *block, global const int *picks, global const float3 *points,
              real b, uint2 pair)
{
    out[0] = a + picks[0] + points[1].x + b + pair.y;
}
"""
RIGHT = {
    "out": (ckw.TensorInfo(np.float32, 1), None),
    "a": (np.float32, 1),
    "block": (ckw.Local(np.float32, 1), None),
    "picks": (ckw.TensorInfo(np.int32, 1), np.int32([20])),
    "points": (ckw.TensorInfo(np.float32, ("n", 4)), np.full((2, 4), 300, np.float32)),
    "b": (np.float32, 4000),
    "pair": (cltypes.int2, np.array([0, 50000])),
}


def run(**changes):
    described = RIGHT | {"out": (RIGHT["out"][0], np.zeros(1, np.float32))} | changes
    arguments = {name: declared for name, (declared, _) in described.items()}
    values = [value for _, value in described.values() if value is not None]
    ckw.SourceKernel(SOURCE, "k", arguments=arguments, outputs="out", grid=1)(*values)
    return values[0][0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": (np.int32, 1)}, "parameter 2 of 'k' is `float a`, but 'a' is declared with int32"),
        ({"a": (np.float64, 1)}, "declared with float64"),
        ({"pair": (np.complex64, 1)}, "declared with complex64"),
        ({"a": RIGHT["picks"]}, "declared as a global pointer; this is a value, so give a dtype"),
        ({"block": RIGHT["picks"]}, "this is a local pointer, so give ckw.Local"),
        ({"picks": RIGHT["block"]}, "this is a global pointer, so give ckw.TensorInfo"),
        ({"picks": (np.int64, 8)}, "declared as a value"),
        ({"picks": (ckw.TensorInfo(np.int64, 1), np.int64([20]))}, "declared with int64"),
        ({"out": (ckw.TensorInfo(np.float64, 1), np.zeros(1))}, "declared with float64"),
        ({"points": (ckw.TensorInfo(np.float32, ("n", 3)), np.ones((4, 3), np.float32))}, "pad its rows to 4"),
    ],
)
def test_a_wrong_description_is_refused_and_leaves_no_trace(changes, message):
    with pytest.raises(ckw.BuildError, match=message):
        run(**changes)
    assert run() == 54321


def test_a_corrected_dtype_takes_effect_where_the_driver_cannot_tell():
    with contextlib.suppress(ckw.BuildError):  # From a driver that sees through the typedef.
        run(b=(np.int32, 4000))
    assert run() == 54321


@pytest.mark.thorough
def test_a_stored_build_is_compared_too():
    assert run() == 54321
    with ckw.Context(), pytest.raises(ckw.BuildError, match="declared with int32"):
        run(a=(np.int32, 1))


def test_floats_may_be_read_as_integers():
    assert run(picks=(ckw.TensorInfo(np.float32, 1), np.int32([20]).view(np.float32))) == 54321


def test_pyopencls_own_objects_are_no_description():
    with pytest.raises(ckw.ArgumentError, match=r"pyopencl LocalMemory; describe it with .*ckw\.Local"):
        run(block=(cl.LocalMemory(4), None))


def test_a_record_must_be_padded_as_its_struct_is():
    def bump(attribute, dtype):
        source = f"typedef struct {attribute} {{ double d; char c; }} P; kernel void k(global P *p) {{ p[1].c++; }}"
        kernel = ckw.SourceKernel(source, "k", arguments={"p": ckw.TensorInfo(dtype, 2)}, updates="p", grid=1)
        kernel(p := np.zeros(2, dtype))
        return p["c"].tolist()

    for packed in ("f8, i1", "i1, f8", [("inner", "i1, i2, i1")]):
        with pytest.raises(ckw.ArgumentError, match="'p' lacks the padding"):
            bump("", np.dtype(packed))
    packed, padded = (np.dtype([("d", "f8"), ("c", "i1")], align=each) for each in (False, True))
    assert bump("", padded) == bump("__attribute__((packed))", packed) == [0, 1]
