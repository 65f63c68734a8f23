"""The registry, through an operator of a user's own."""

import numpy as np
import pytest

import ckw
from tests.fusion.agree import floats, same

X, BIAS = floats(9, 21), floats(21)


def expected(x, bias=None, scale=1):
    return x[::-1] * scale + (0 if bias is None else bias)


@pytest.fixture
def flip():
    operator = ckw.operator(expected, name="flip", inputs=("x", "bias"))

    def tile(x, bias, at, scale):
        return x.load((x.dim(0) - 1 - at[0], at[1]), 8) * scale + (0 if bias is None else bias.load(at[1], 8))

    @operator.implementation("direct", dtypes=[np.float32], priority=1, serves=lambda x, bias, out, scale: x.ndim == 2)
    def direct(w, x, bias, out, scale):
        w.choice("unused", 1, 2)
        with w.stage("flip"):
            i, j = w.grid(out.dim(0), ckw.cdiv(out.dim(1), 8))
            out.store(tile(x, bias, (i, j * 8), scale), (i, j * 8))

    @operator.implementation(
        "staged", dtypes=[np.float32], paths="cpu", priority=2, serves=lambda x, bias, out, scale: x.strides[1:] == (1,)
    )
    def staged(w, x, bias, out, scale):
        copy = w.scratch(x.dtype, x.shape)
        with w.stage("copy"):
            i, j = w.grid(x.dim(0), ckw.cdiv(x.dim(1), 8))
            copy.store(tile(x, bias, (i, j * 8), scale), (i, j * 8))
        with w.stage("flip"):
            i = w.grid(ckw.cdiv(out.size, 4)) * 4
            out.merge(0, 1).store(copy.merge(0, 1).load(i, 4), i)

    with ckw.Context(paths="cpu"):
        yield operator


def test_implementations_are_listed_chosen_and_forced(flip):
    assert flip.implementations == ("direct", "staged", "definition")
    assert flip.candidates(X) == ("staged", "direct", "definition")
    assert flip.last_implementation is None
    for x, options, name in [
        (X, {}, "staged"),
        (X.T, {}, "direct"),
        (X.astype(np.float64), {}, "definition"),
        (X[:0], {}, None),
        (X.T, {"implementation": "staged"}, "staged"),
        (X, {"implementation": "definition"}, "definition"),
    ]:
        same(flip(x, scale=2, **options), expected(x, scale=2))
        assert flip.last_implementation == name
    with ckw.Context(paths="gpu"):
        assert flip.candidates(X) == ("direct", "definition")


@pytest.mark.memory
@pytest.mark.parametrize("name", ["direct", "staged"])
def test_following_work_runs_before_the_store(flip, name):
    def block(flip, x, bias, gain):
        return (np.maximum(flip(x) + bias, 0) * gain + x).astype(np.float16)

    fused = ckw.fuse(lambda *args: block(lambda x: flip(x, implementation=name), *args))
    same(fused(X, BIAS, 2.0), block(expected, X, BIAS, 2.0))
    assert len(fused.kernels(X, BIAS, 2.0)) == len(flip.kernels(X, implementation=name))


def test_a_new_implementation_serves_the_next_call(flip):
    flip(X)

    @flip.implementation("zeros", priority=3)
    def zeros(w, x, bias, out, scale):
        with w.stage("fill"):
            out.store(0, w.grid(*out.shape))

    assert not flip(X).any()


def test_several_calls_share_a_function(flip):
    def chain(flip, x):
        y = flip(flip(x[1:].T * 2), scale=3)
        return y, flip(y + 1).sum(0)

    fused = ckw.fuse(lambda x: chain(flip, x))
    same(fused(X), chain(expected, X))
    assert {"flip0_implementation", "flip1_implementation"} <= {*fused.emit(X).choices}


@pytest.mark.parametrize("name", ["direct", "definition"])
def test_out_may_be_an_input(flip, name):
    x = X.copy()
    assert flip(x, BIAS, out=x, implementation=name) is x
    same(x, expected(X, BIAS))
    x = X.copy()
    ckw.fuse(lambda x: flip(x, BIAS, out=x, implementation=name))(x)
    same(x, expected(X, BIAS))


def test_an_option_may_come_as_an_array_and_an_input_as_a_list():
    @ckw.operator(inputs=["x"])
    def shaped(x, shape):
        return x.reshape(shape)

    for shape in [2, 3], [3, 2]:
        same(shaped([1.0] * 6, np.array(shape)), np.ones(shape))


def test_the_definition_gives_the_gradient(flip):
    slope, shift = ckw.grad(lambda x, bias: (flip(x, bias, scale=3) * X).sum(), (0, 1))(X, BIAS)
    same((slope, shift), (3 * X[::-1], X.sum(0)))


def test_the_matmul_operator_serves_at_and_dot():
    a, b = floats(40, 50), floats(30, 50)
    for function in (lambda a, b: a @ b.T, lambda a, b: np.dot(a, b.T)):
        assert "implementation" in ckw.fuse(function).emit(a, b).choices


@pytest.mark.thorough
@pytest.mark.slow
def test_tuning_keeps_within_the_workspace_and_rejects_what_is_wrong(flip):
    @flip.implementation("wrong", priority=-1)
    def wrong(w, x, bias, out, scale):
        with w.stage("nothing"):
            out.store(0, w.grid(*out.shape))

    x = floats(11, 21)
    report = flip.tune(x, workspace=0, mode="rapid")
    assert report.best["implementation"] in ("direct", "definition")
    assert "wrong" in {trial["implementation"] for trial in report.trials}
    same(flip(x), expected(x))
    assert flip.last_implementation == report.best["implementation"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"implementation": "fast"}, "it has direct, staged, definition"),
        ({"implementation": "direct", "x": BIAS}, r"does not serve float32\[21\]"),
        ({"out": np.empty((9, 20), np.float32)}, r"out must be float32\[9, 21\].*float32\[9, 20\]"),
        ({"out": np.broadcast_to(BIAS, (9, 21))}, "read-only"),
        ({"gain": 2}, "gain"),
    ],
)
def test_mistakes(flip, options, words):
    with pytest.raises(ckw.ArgumentError, match=words):
        flip(**{"x": X} | options)


def test_a_gradient_rule_replaces_the_definitions_where_it_serves():
    @ckw.operator
    def rounded(x, scale, *, through=True):
        return np.rint(x) * scale

    @rounded.gradient
    def _(g, x, scale, *, through):
        return (g * scale, g * np.rint(x)) if through else None

    x = np.float32([0.4, 1.6])
    for through, expected in [(True, [3, 3]), (False, [0, 0])]:
        slopes = ckw.grad(lambda *inputs, **options: rounded(*inputs, **options).sum(), (0, 1))
        of_x, of_scale = slopes(x, np.float32(3), through=through)
        assert (of_x.tolist(), of_scale) == (expected, 2)
    rounded.gradient(lambda g, x, scale, *, through: (-g, g))
    assert slopes(x, np.float32(3), through=False)[0].tolist() == [-1, -1]
