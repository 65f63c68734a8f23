"""Stages that differ only in their buffers and numbers are one function, and still each do their own work."""

import json

import numpy as np
import pytest

import ckw
from ckw.runtime.tuning.identity import text
from ckw.runtime.tuning.store import ResultStore
from ckw.runtime.tuning.trial import Point
from tests.fusion.agree import agree, floats, same


def dense(x, w, b):
    return np.maximum(x @ w + b, 0)


def residual(x, w, b):
    return x + dense((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5), w, b)


def softmax(x, w, b):
    y = x @ w + b
    e = np.exp(y - y.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def convolution(x, w, b):
    return np.maximum(ckw.ops.conv2d(x, w, b, padding=1), 0)


def network(layer):
    def layers(x, w, b):
        for i in iter(range(len(w))):  # It is unrolled.
            x = layer(x, w[i], b[i])
        return x

    return layers


def arguments(depth, layer=dense, width=32):
    x, w = ((1, 6, 6, 4), (4, 3, 3, 4)) if layer is convolution else ((24, width), (width, width))
    return floats(*x), floats(depth, *w) / 4, floats(depth, w[0])


def apart(x, w, b, keep=np.copy):
    return x, [*map(keep, w)], [*map(keep, b)]


def functions(fused, *args):
    return fused.source(*args).count("__kernel")


@pytest.mark.parametrize("layer", [dense, residual, softmax, convolution])
@pytest.mark.parametrize("stacked", [False, True])
def test_sixteen_layers_have_the_source_and_choices_of_one(path, layer, stacked):
    fused = ckw.fuse(network(layer))
    one, many = (fused.emit(*(args if stacked else apart(*args))) for args in (arguments(n, layer) for n in (1, 16)))
    assert many.source.count("__kernel") == one.source.count("__kernel")
    assert many.source.count("\n") <= 1.1 * one.source.count("\n")
    assert (len(many.entries), len(many.choices)) == (16 * len(one.entries), len(one.choices))


@pytest.mark.thorough
@pytest.mark.parametrize("layer", [residual, softmax, convolution])
def test_layers_give_numpys_results(path, layer):
    agree(network(layer), *arguments(4, layer), loosen=10)


@pytest.mark.thorough
@pytest.mark.parametrize("keep", [np.copy, ckw.constant, ckw.to_device])
@pytest.mark.parametrize("stacked", [False, True])
def test_each_layer_reads_its_own_weights_wherever_they_lie(path, keep, stacked):
    x, w, b = arguments(3)
    fused, args = ckw.fuse(network(dense)), (x, keep(w), keep(b)) if stacked else apart(x, w, b, keep)
    for x in (floats(24, 32, seed=seed) for seed in range(3)):  # The third call is the generated one.
        got = fused(x, *args[1:])
        same(got.get() if keep is ckw.to_device else got, network(dense)(x, w, b))
    assert functions(fused, *args) * 3 == len(fused.kernels(*args))


def test_packed_weights_are_kept_for_each_layer():
    with ckw.Context(paths="cpu") as context:
        fused, args = ckw.fuse(network(dense)), apart(*arguments(3), ckw.constant)
        fused(*args)
        first = context.stats.launches
        fused(*args)
        assert (first, context.stats.launches - first) == (6, 3)


@pytest.mark.parametrize(("skip", "aligned"), [(256, True), (257, False)])
def test_slices_are_taken_to_be_aligned_only_if_all_of_them_are(skip, aligned):
    def doubled(flat):
        return [flat[i * skip :][:256] * 2 for i in (0, 4, 5)]

    with ckw.Context(paths="gpu"):
        kernel = agree(doubled, floats(2048)).emit(floats(2048))
    assert (kernel.source.count("__kernel"), len(kernel.entries)) == (1, 3)
    assert ("flat" in {each.name for each in kernel.aligned}) == aligned


def test_device_views_at_any_offset(path):
    x, w, b = arguments(5)
    fused, on_device = ckw.fuse(network(dense)), [ckw.to_device(each.ravel()) for each in (w, b)]
    for start in (0, 0, 0, 32, 1):
        views = [
            [
                flat[start:][: 3 * each[0].size].reshape(3, *each.shape[1:])
                for flat, each in zip(flats, (w, b), strict=True)
            ]
            for flats in (on_device, (w.ravel(), b.ravel()))
        ]
        same(fused(x, *views[0]).get(), network(dense)(x, *views[1]))


def test_padded_and_reversed_slices_stay_inside_their_array(path):
    def corners(planes):
        return [np.pad(plane[::-1], 1)[2:, :-2] + 1 for plane in planes]

    planes = floats(4, 9, 9)[:, :, ::-1]
    assert functions(agree(corners, planes, kernels=4), planes) == 1


def test_each_layer_takes_its_own_number_and_writes_its_own_slice(path):
    def layers(x, w, out, a, b, c):
        for i, scale in enumerate((a, b, c)):
            out[2 * i] = x = (x @ w[i]) * scale

    x, w, _ = arguments(3)
    args = x, w, floats(6, 24, 32), 0.5, -2.0, 0.25
    fused = agree(layers, *args)
    assert functions(fused, *args) < len(fused.kernels(*args))


def test_work_that_differs_in_anything_else_is_not_shared():
    x, w, b = arguments(2)
    for second in (
        lambda x: np.maximum(x @ w[1] + b[1], 1),
        lambda x: np.maximum(x @ w[1].T + b[1], 0),
        lambda x: np.maximum(x @ w[1] + b[1, ::-1], 0),
    ):
        kernel = ckw.fuse(lambda x, second=second: second(dense(x, w[0], b[0]))).emit(x)
        assert len({entry.name for entry in kernel.entries}) == len(kernel.entries)
        assert {"matmul0_implementation", "matmul1_implementation"} <= {*kernel.choices}


def test_an_operators_options_tell_calls_apart():
    @ckw.operator
    def shifted(x, *, by):
        return x + by

    @shifted.implementation("plain")
    def _(w, x, out, by):
        with w.stage("add"):
            i = w.grid(x.dim(0))
            out.store(x.load(i) + by, i)

    fused = ckw.fuse(lambda x: shifted(shifted(shifted(x, by=1), by=2), by=1))
    assert (fused(np.arange(3)).tolist(), functions(fused, np.arange(3))) == ([4, 5, 6], 2)


def test_an_implementations_requirements_hold_for_each_call():
    @ckw.operator
    def times(x, factor):
        return x * factor

    @times.implementation("positive")
    def _(w, x, factor, out):
        w.require(factor > 0, "the factor must be positive")
        with w.stage("multiply"):
            i = w.grid(x.dim(0))
            out.store(x.load(i) * factor, i)

    fused = ckw.fuse(lambda x, a, b: times(times(x, a, implementation="positive"), b, implementation="positive"))
    x = np.arange(3.0)
    assert (fused(x, 2.0, 3.0).tolist(), functions(fused, x, 2.0, 3.0)) == ([0, 6, 12], 1)
    with pytest.raises(ckw.RequirementError, match="must be positive"):
        fused(x, 2.0, -3.0)


def test_a_residual_is_still_recomputed_where_no_layers_repeat():
    def layers(x, w, b):
        return residual(residual(x, w[0], b[0]), w[1].T, b[1])

    args = arguments(2)
    assert ckw.fuse(layers).explain(*args).count("nothing but the store") == 1


def test_long_reductions_share_how_they_are_staged():
    def sums(a, b):
        return a.sum(), b.sum()

    args = floats(2**17), floats(2**17, seed=1)
    kernel = agree(sums, *args, loosen=10).emit(*args)
    assert [name for name in kernel.choices if "chunk" in name] == ["sum0_chunk"]
    assert 2 * kernel.source.count("__kernel") == len(kernel.entries)


def test_kernels_and_explain_show_every_layer():
    fused, args = ckw.fuse(network(dense)), apart(*arguments(3))
    kernels = fused.kernels(*args)
    assert [each.source.count("__kernel") for each in kernels] == [1, 1, 1]
    assert [{x.source.name for x in each.parameters} >= {f"w_{i}", f"b_{i}"} for i, each in enumerate(kernels)] == [
        1
    ] * 3
    assert all(f"w_{i} " in fused.explain(*args) for i in range(3))


def test_the_first_layers_choices_serve_all_unless_another_is_pinned():
    with ckw.Context(paths="cpu"):
        fused, args = ckw.fuse(network(dense)), arguments(3)
        packed = fused.pin(matmul0_implementation="packed")
        assert ["packed" in stage.name for stage in packed.emit(*args).program.stages] == [True] * 6
        assert functions(packed, *args) == 2
        assert functions(fused.pin(matmul1_implementation="packed"), *args) == 3
        own = fused.pin(matmul1_tiled_MR=4)
        assert functions(own, *args) == 2
        same(own(*args), network(dense)(*args))


@pytest.mark.parametrize("layer", [dense, residual])
def test_a_stored_result_with_choices_for_each_layer_applies(layer, monkeypatch):
    with ckw.Context(paths="cpu"):
        wishes = {f"matmul{i}_implementation": "tiled" for i in range(3)}
        wishes |= {f"matmul{i}_tiled_MR": rows for i, rows in enumerate((4, 6, 8))}
        stored = Point(tuple((name, text(value)) for name, value in wishes.items()))
        monkeypatch.setattr(ResultStore, "knows", lambda *_: True)
        monkeypatch.setattr(ResultStore, "best", lambda *_: stored)
        fused, args = ckw.fuse(network(layer)), arguments(3, layer)
        assert {*wishes} <= {*fused.emit(*args).choices}
        tuned = fused.source(*args)
        monkeypatch.undo()
        assert tuned == fused.pin(**wishes).source(*args)


@pytest.mark.slow
def test_tuning_varies_one_layer_for_all():
    def sums(planes):
        return [plane.sum(1) for plane in planes]

    fused, planes = ckw.fuse(sums), floats(3, 64, 64)
    with ckw.Context(paths="cpu"):
        best = fused.tune(planes, mode="rapid", budget=1).best.config
        assert ([*best], [*best["work_group"]]) == (["sum0_width", "work_group"], ["sum0"])
        same(fused(planes), sums(planes))
        assert functions(fused, planes) == 1


def test_a_work_group_size_serves_all_the_stages_of_a_function(tmp_path):
    with ckw.Context(paths="cpu"):
        fused, args = ckw.fuse(network(softmax)).pin(work_group={"max1": 2, "max5": 4}), arguments(3)
        fused.export(tmp_path, *args)
    stages = json.loads((tmp_path / "layers.json").read_text())["stages"]
    assert [(each["function"], each["work_group"]) for each in stages[1::2]] == [
        ("layers_max1", [n]) for n in (2, 2, 4)
    ]


def test_layers_over_batches_of_any_number_of_rows(path):
    _, w, b = arguments(3)
    kernel = ckw.fuse(network(residual)).emit(ckw.TensorInfo(np.float32, ("rows", 32)), w, b)
    x, out = floats(37, 32), np.empty((37, 32), np.float32)
    ckw.launch(kernel, x, w, b, out)
    same(out, network(residual)(x, w, b), 10)
