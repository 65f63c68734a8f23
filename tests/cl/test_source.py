"""The generated source as a product: what folds, what becomes a parameter, and how it reads. Little needs a device."""

import os
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import ckw


def tensor(w, name, shape, dtype=np.float32, **options):
    return w.tensor(name, ckw.TensorInfo(dtype, shape, **options))


def parameters(w):
    return [parameter.name for parameter in w.emit().parameters]


def body(w):
    return w.emit().source.split("__kernel")[1].split("{", 1)[1]


def test_static_components_are_python_ints():
    x = tensor(ckw.KernelWriter("k"), "x", ("rows", 14, 3))
    static = [x.dim(1), x.dim(-1), x.dim(1, 2), x.stride(0), x.stride(2), x.offset, x.merge(1, 2).dim(1)]
    assert static == [14, 3, 42, 42, 1, 0, 42]
    assert {type(each) for each in static} == {int}
    assert all(isinstance(each, ckw.Tile) for each in (x.dim(0), x.dim(0, 1), x.size))


@pytest.mark.parametrize(
    ("shape", "options", "component", "names"),
    [
        ((None, 14, 3), {}, lambda x: x.dim(0), ["x_dim0"]),
        ((-1, 14, 3), {}, lambda x: ckw.maximum(x.dim(0, 1), x.dim(1, 0)), ["x_dim0xdim1"]),
        ((2, None, None), {}, lambda x: x.merge(1, 2).dim(1), ["x_dim1xdim2"]),
        ((2, None, None), {}, lambda x: x.stride(0), ["x_stride0"]),
        (
            (2, 3),
            {"strided": True},
            lambda x: x.offset + x.stride(1) + x.dim(0),
            ["x_stride1", "x_offset_first_element"],
        ),
        ((None, None), {}, lambda x: x.dim(1) * 0 + (x.dim(0) - x.dim(0)), []),
    ],
)
def test_only_used_components_are_parameters(shape, options, component, names):
    w = ckw.KernelWriter("k")
    x = tensor(w, "x", shape, **options)
    tensor(w, "out", 1, np.int64).store(component(x), 0)
    assert parameters(w) == [*names, "out_ptr"]


def test_fold_false_makes_every_component_a_parameter_and_still_checks_sizes():
    w = ckw.KernelWriter("k")
    x = w.tensor("x", ckw.TensorInfo(np.float32, (2, 3)), fold=False)
    x.store(1, w.grid(*x.shape))
    assert parameters(w) == ["x_ptr", "x_dim0", "x_dim1", "x_stride0", "x_stride1", "x_offset_first_element"]
    with pytest.raises(ckw.ArgumentError, match="must have size 3"):
        ckw.launch(w.emit(), np.zeros((2, 4), np.float32))


@pytest.mark.parametrize("shape", [("n", "m"), (None, None)])
def test_equal_axes_share_one_parameter(shape):
    w = ckw.KernelWriter("k")
    a, b, c = (tensor(w, name, shape) for name in "abc")
    at = w.grid(*w.same_shape(c, b, a))
    c.store(a.load(at) + b.load(at), at)
    assert parameters(w) == ["a_ptr", "a_dim0", "a_dim1", "b_ptr", "c_ptr"]


def test_snapshot():
    w = ckw.KernelWriter("row_sums")
    x, out = tensor(w, "x", ("rows", 12)), tensor(w, "out", "rows")
    scale = w.scalar("scale", float)
    row = w.grid(x.dim(0))
    total = w.var(ckw.zeros(4))
    w.comment("Four columns at a time.")
    with w.loop(0, x.dim(1), 4) as col:
        total += x.load((row, col), 4) * scale
        x.load((row, col + 1))
    out.store(w.let("mean", total.sum() / x.dim(1)), row)
    assert w.emit().source == textwrap.dedent("""\
        #pragma OPENCL FP_CONTRACT OFF

        __kernel void row_sums(
            global const float *restrict x_ptr,
            const int x_dim0,
            global float *restrict out_ptr,
            const float scale)
        {
            const int row = get_global_id(0);
            if (row >= x_dim0) return;
            float4 total = (float4)(0.0f);
            // Four columns at a time.
            for (int col = 0; col < 12; col += 4) {
                const float4 x = vload4(0, x_ptr + (row * 12 + col));
                total = mad(x, (float4)(scale), total);
            }
            const float2 t = total.lo + total.hi;
            const float mean = (t.s0 + t.s1) / 12.0f;
            out_ptr[row] = mean;
        }
    """)


def test_repeated_work_is_done_once_and_dead_work_never():
    w = ckw.KernelWriter("k")
    x, out = tensor(w, "x", 8), tensor(w, "out", 8)
    i = w.grid(8)
    unused = w.var(ckw.sin(x.load(i)))
    with w.loop(5):
        unused += 1
    w.private(np.float32, 4).store(1, 0)
    out.store(ckw.exp(x.load(i + 0)) * ckw.exp(x.load(i * 1)), i)
    assert [body(w).count(text) for text in ("exp(", "x_ptr[", "sin", "for", "own", "+ 0")] == [1, 1, 0, 0, 0, 0]


def unchecked(w):
    """Only the test that turns away a grid's padding is left."""
    return (body(w).count("if ("), body(w).count("?"), body(w).count("masked")) == (1, 0, 0)


def test_proven_accesses_have_no_checks():
    w = ckw.KernelWriter("k")
    a, b, out = tensor(w, "a", ("m", "k")), tensor(w, "b", ("k", "n")), tensor(w, "out", ("m", "n"))
    flat = w.grid(out.dim(0, 1))
    i, j = flat // out.dim(1), flat % out.dim(1)
    total = w.var(0.0)
    with w.loop(a.dim(1)) as k:
        total += a.load((i, k)) * b.load((a.dim(1) - 1 - k, j))
    out.store(total, (i, j))
    assert unchecked(w)
    assert "floor_divide" not in body(w)


@pytest.mark.parametrize("required", [False, True])
def test_a_requirement_is_a_fact(required):
    w = ckw.KernelWriter("k")
    x = tensor(w, "x", ("m", "n"))
    if required:
        w.require((x.dim(0) % 2 == 0) & (x.dim(1) % 8 == 0), "the shape must be a multiple of (2, 8)")
    i = w.grid(ckw.cdiv(x.dim(0), 2))
    with w.loop(0, x.dim(1), 8) as k:
        x.store(x.load((i * 2, k), (2, 8)) + 1, (i * 2, k))
    assert unchecked(w) == required
    if required:
        with pytest.raises(ckw.RequirementError, match=r"multiple of \(2, 8\) \(got x_dim0 = 2, x_dim1 = 9\)"):
            ckw.launch(w.emit(), np.zeros((2, 9), np.float32))


@pytest.mark.parametrize("edge", ["fill", "clamp", "reflect", "wrap"])
def test_loops_are_cut_so_that_the_interior_has_plain_vectors(edge):
    w = ckw.KernelWriter("k")
    x, out = tensor(w, "x", "n"), tensor(w, "out", "n")
    with w.loop(0, x.dim(0), 8) as k:
        out.store(x.load(k - 1, 8, edge=edge) + x.load(k + 1, 8, edge=edge), k)
    edges, interior = (loop for loop, _ in re.findall(r"(\n( +)for \(\w+ k.*?\n\2})", body(w), re.DOTALL))
    assert (interior.count("vload8"), interior.count("vstore8"), interior.count("?"), interior.count("if (")) == (
        2,
        1,
        0,
        0,
    )
    assert "ckw_" in edges


def test_source_is_the_same_in_every_process_and_needs_no_pyopencl():
    script = """
import runpy, sys, ckw
matmul = runpy.run_path("samples/03_matmul.py")["matmul"]
print(matmul.source(*(ckw.TensorInfo("float32", (None, None)) for _ in range(3))))
assert "pyopencl" not in sys.modules
"""
    runs = [
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, check=True, env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    ]
    assert runs[0].stdout == runs[1].stdout != b""


def test_a_notebook_shows_the_source_highlighted_and_escaped():
    w = ckw.KernelWriter("shown")
    w.comment("<script>")
    w.tensor("x", ckw.TensorInfo(np.float32, 1)).store(1, 0)
    html = w.emit()._repr_html_()
    assert "shown" in html
    assert "<span" in html
    assert "&lt;script&gt;" in html


@pytest.mark.parametrize(("peel", "most"), [(False, 2), (True, 6)])
def test_a_loop_is_written_at_most_twice_for_its_edges(peel, most):
    w = ckw.KernelWriter("blur")
    x, out = (w.tensor(name, ckw.TensorInfo(np.float32, ("rows", "columns"))) for name in ("x", "out"))
    i, total = w.grid(x.dim(0)) * 2, w.var(ckw.zeros((2, 8), np.float32))
    with w.loop(x.dim(0)) as row:
        w.comment("outer")
        total += x.load((i + row - 1, 0), (2, 8))
        with w.loop(0, x.dim(1), 8, peel=peel) as k:
            w.comment("inner")
            total += x.load((i - 1, k - 1), (2, 8)) + x.load((row + 1, k + 1), (2, 8))
    out.store(total, (i, 0))
    source = w.emit().source
    assert source.count("// outer") <= 2 <= source.count("// inner") <= most
    assert peel == (source.count("// inner") > 2)
