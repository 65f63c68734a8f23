"""The ten-row suite, untuned, at round and odd sizes: against native libraries, and against other OpenCL ones.

On a CPU, native peers are met NumPy in, NumPy out. Everything else is on resident arrays. It also draws the chart.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

import ckw
from benchmarks import _clblast, fusion
from benchmarks._shapes import GPU_SIZES, SIZES
from benchmarks.harness import Queued, Row, compare, on_its_device, pytorch, tinygrad_on_our_device
from ckw import ops

CHART = Path(__file__).parent.parent / "docs" / "suite.svg"
ON_CPU = ckw.context().is_cpu
rng = np.random.default_rng(0)
torch, tinygrad = pytorch(), tinygrad_on_our_device()


@dataclass
class Case:
    """`arrays` go to `ours` and `numpy`. PyTorch gets 4-D ones as channels-last, and tinygrad as its own planar."""

    name: str
    arrays: list[np.ndarray]
    ours: Callable
    numpy: Callable | None
    torch: Callable
    tinygrad: Callable
    weights: bool = False  # The last array is constant.
    target: float | None = None  # On a GPU, against PyTorch.
    moved: int = 0  # The bytes that a memory-bound row has to read and write.
    expected: np.ndarray = field(init=False)

    @property
    def work(self):
        return f"{self.name}, {'x'.join(map(str, self.arrays[0].shape))}"


def normal(*shapes):
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def fused(function, in_tinygrad, *shapes):
    plain = partial(function, np)
    arrays = normal(*shapes)
    case = Case(
        function.__name__.replace("_", " "), arrays, ckw.fuse(lambda *x: plain(*x)), plain,
        torch and fusion.in_torch(torch, function), in_tinygrad,
    )  # fmt: skip
    case.expected = plain(*(each.astype(np.float64) for each in arrays))
    case.moved = sum(each.nbytes for each in arrays) + 4 * case.expected.size
    return case


def product(m, k, n):
    case = Case(
        "matmul", normal((m, k), (k, n)), ops.matmul, np.matmul, lambda a, b: a @ b, lambda a, b: a @ b, target=0.9
    )
    case.expected = np.matmul(*case.arrays)
    return case


def convolution(name, shape, outputs, groups, target):
    options = {"padding": 1, "groups": groups}
    x, w = arrays = normal(shape, (outputs, 3, 3, shape[3] // groups))
    case = Case(
        name, arrays, partial(ops.conv2d, **options), None, lambda x, w: torch.nn.functional.conv2d(x, w, **options),
        lambda x, w: x.conv2d(w, **options), weights=True, target=target,
    )  # fmt: skip
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    taps = [(padded[:, p : p + shape[1], q : q + shape[2]], w[:, p, q]) for p, q in np.ndindex(3, 3)]
    case.expected = sum(window @ tap.T if groups == 1 else window * tap[:, 0] for window, tap in taps)
    return case


def cases(square, tall, cube, image, deep):
    yield fused(fusion.add_exp, lambda a, b: (a + b).exp(), square, square)
    yield fused(fusion.bias_gelu, lambda x, bias: (x + bias).gelu(), square, square[1:])
    yield fused(fusion.softmax, lambda x: x.softmax(-1), tall)
    yield fused(fusion.layer_norm, lambda x, weight, bias: x.layernorm() * weight + bias, tall, tall[1:], tall[1:])
    yield fused(fusion.column_sum, lambda x: x.sum(0), square)
    yield fused(fusion.squared_error, lambda a, b: (a - b).square().sum(), square, square)
    yield fused(fusion.transposed_copy, lambda x: x.T.contiguous(), square)
    yield product(*cube)
    yield convolution("conv 3x3", image, image[3], 1, 0.7)
    yield convolution("depthwise 3x3", deep, deep[3], deep[3], 1)


def our_call(case, resident):
    arrays = [ckw.to_device(each) if resident else each for each in case.arrays]
    call = partial(case.ours, *arrays[:-1], ckw.constant(arrays[-1]) if case.weights else arrays[-1])
    result = call()
    np.testing.assert_allclose(result.get() if resident else result, case.expected, rtol=1e-4, atol=2e-3)
    return call


def planar(array):
    return array.transpose(0, 3, 1, 2) if array.ndim == 4 else array


def torch_call(case):
    tensors = [torch.from_numpy(planar(each)).to("cpu" if ON_CPU else "cuda") for each in case.arrays]
    return on_its_device(partial(case.torch, *tensors))


def tinygrad_call(case):
    tensors = [tinygrad.Tensor(np.ascontiguousarray(planar(each)), device="CL").realize() for each in case.arrays]
    step = tinygrad.TinyJit(lambda *tensors: case.tinygrad(*tensors).realize())
    for _ in range(3):
        result = step(*tensors)
    np.testing.assert_allclose(result.numpy(), planar(case.expected), rtol=5e-2, atol=1e-2)  # Its long sums drift.
    return Queued(partial(step, *tensors), tinygrad.Device["CL"].synchronize)


def measure(case, bandwidth):
    """The row against native libraries, and the row against OpenCL ones."""
    native = {"NumPy": partial(case.numpy, *case.arrays)} if case.numpy and ON_CPU else {}
    native["PyTorch"] = torch and torch_call(case)
    opencl = {"tinygrad": tinygrad and tinygrad_call(case)}
    if case.ours is ops.matmul:
        opencl["CLBlast"] = _clblast.product(*map(ckw.to_device, (*case.arrays, case.expected)))
    calls = {"ours": ON_CPU and our_call(case, False), "resident": our_call(case, True), **native, **opencl}
    times = compare(calls, seconds=0.1)
    first = Row(
        case.work,
        times["ours"] or times["resident"],
        {name: times[name] for name in native},
        None if ON_CPU else case.target,
    )
    if case.moved:
        first.note = f"{case.moved / times['resident'] / bandwidth:.0%} of a copy's bandwidth"
    return first, Row(f"{case.work}, resident", times["resident"], {name: times[name] for name in opencl})


def copy_bandwidth(shape):
    source, target = (ckw.to_device(each) for each in normal(shape, shape))
    copy = ckw.fuse(lambda source, target: target.__setitem__(..., source))
    return 2 * source.nbytes / compare({"copy": partial(copy, source, target)})["copy"]


def summary(title, rows, target):
    ours = statistics.geometric_mean(row.seconds for row in rows)
    ratios = [row.ratio for row in rows]
    return Row(title, ours, {"fastest": ours * statistics.geometric_mean(ratios) if all(ratios) else None}, target)


def draw(native, opencl):
    from matplotlib import pyplot, rcParams

    rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ckw"}
    figure, panels = pyplot.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    titles = ("the faster of NumPy and PyTorch eager" if ON_CPU else "PyTorch eager", "the fastest OpenCL peer")
    for axes, title, results in zip(panels, titles, (native, opencl), strict=True):
        for shift, (kind, rows) in zip((-0.2, 0.2), results.items(), strict=True):
            bars = axes.barh(np.arange(len(rows)) + shift, [row.ratio for row in rows], 0.4, label=f"{kind} sizes")
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=f"ckw's speed-up over {title}", yticks=range(len(rows)), ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticklabels([row.work.split(",")[0] for row in rows])
        axes.margins(x=0.1)
    panels[0].legend(loc="lower right")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def run():
    sizes = SIZES if ON_CPU else GPU_SIZES
    bandwidth = copy_bandwidth(sizes["round"][0])
    native, opencl = {}, {}
    for kind, shapes in sizes.items():
        native[kind], opencl[kind] = zip(*(measure(case, bandwidth) for case in cases(*shapes)), strict=True)
        yield from native[kind] + opencl[kind]
    if ON_CPU:
        yield summary("geometric mean, native peers", native["round"] + native["odd"], 2)
    else:
        yield summary("geometric mean, the seven memory-bound rows", native["round"][:7], 1.7)
    yield summary("geometric mean, OpenCL peers, round", opencl["round"], 4)
    yield summary("geometric mean, OpenCL peers, odd", opencl["odd"], 8 if ON_CPU else None)
    if ON_CPU and torch and tinygrad:
        draw(native, opencl)
