import numpy as np
import pytest

import ckw
from ckw.runtime.device import driver
from tests.runtime import helpers

add = ckw.kernel(helpers.add)


@pytest.fixture(scope="module")
def fill():
    w = ckw.KernelWriter("fill")
    x, y = (w.tensor(name, ckw.TensorInfo(np.float32, ("rows", 2))) for name in "xy")
    value, count = w.scalar("value", np.float32), w.scalar("count", np.int32)
    i = w.grid(x.dim(0))
    x.store(value, (i, 0))
    x.store(y.load((i, 1)) + count, (i, 1))
    return w.emit()


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("number", [3, 3.0, np.int64(3), np.float16(3), np.array(3)])
def test_numbers_convert_to_the_parameters_type(fill, number):
    for _ in range(3):
        x = ones(1, 2)
        ckw.launch(fill, x, ones(1, 2), number, number)
        assert x.tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ((ones(3, 2), 1.0), r"takes 4 arguments \(x, y, value, count\) but got 3"),
        ((ones(3, 2, dtype=np.float64), 1.0, 1), "'y' must have dtype float32, but has float64"),
        ((ones(6), 1.0, 1), r"'y' must have 2 axes.*\(6,\)"),
        ((ones(3, 3), 1.0, 1), r"axis 1 of 'y' must have size 2.*\(3, 3\)"),
        ((ones(4, 2), 1.0, 1), "'rows', which is 3 in 'x', but it has size 4"),
        ((2.0, 1.0, 1), "'y' must be an array of float32"),
        ((None, 1.0, 1), "'y' must be an array of float32"),
        (("text", 1.0, 1), "'y' is a str"),
        (([[1.0], [1.0, 2.0]], 1.0, 1), "'y' cannot be viewed as an array"),
        ((np.ma.ones((3, 2), np.float32), 1.0, 1), "'y' is a masked array"),
        ((ones(3, 2), ones(2), 1), "'value' must be a number"),
        ((ones(3, 2), 1j, 1), "'value'"),
        ((ones(3, 2), 10**400, 1), "'value' must fit in float32"),
        ((ones(3, 2), 1.0, 2**31), "'count' must be an integer that fits in int32, but got 2147483648"),
        ((ones(3, 2), 1.0, 1.5), "'count' must be an integer"),
        ((ones(3, 2), 1.0, float("nan")), "'count' must be an integer"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(fill, rest, message):
    x = np.zeros((3, 2), np.float32)
    with pytest.raises(ckw.ArgumentError, match=message):
        ckw.launch(fill, x, *rest)
    assert not x.any()


def test_a_warm_call_still_checks_its_numbers(fill):
    x, y = ones(1, 2), ones(1, 2)
    for _ in range(3):
        ckw.launch(fill, x, y, 1e300, -(2**31))
    assert x.tolist() == [[np.inf, -(2**31)]]
    with pytest.raises(ckw.ArgumentError, match="'count'"):
        ckw.launch(fill, x, y, 1.0, 2**31)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: add(x, x), "takes .*but got 2"),
        (lambda x: add(x, x, x, x), "takes .*but got 4"),
        (lambda x: add(x, x, x, VCE=4), "no constant or choice named 'VCE'; it has VEC, work_group"),
        (lambda x: add(x, x, x, VEC=bytearray()), "cannot be a compile-time constant"),
        (lambda x: add(x, x, ckw.TensorInfo(np.float32, 8)), "only for .source"),
        (lambda x: add(x, x.astype(object), x), "'b' has dtype object"),
        (lambda x: add(x, x[:4], x), "'b' must have the shape of 'a'"),
        (lambda x: add(x, x, x, work_group=(1, 1, 1)), "give 2 positive ints"),
        (lambda x: add(x, x, x, work_group=0), "positive ints"),
        (lambda x: add(x, x, x, work_group=2**20), "too large"),
        (lambda x: add(x, x, x, work_group={"other": 1}), "applies to stages with a w.grid"),
        (lambda x: ckw.launch(add, x, x, x), r"takes what KernelWriter.emit\(\) returns"),
        (lambda x: ckw.kernel(lambda w, x, *, n: None)(x), "needs the keyword argument 'n'"),
        (lambda x: ckw.kernel(lambda w, x: x)(x), "returns a value"),
        (lambda x: ckw.kernel(lambda: None), "no parameter for the writer"),
        (lambda x: ckw.kernel(lambda w, n=ckw.choice(1, 2): None), r"put a \* before it"),
        (lambda x: ckw.kernel(images="y")(lambda w, x: None), "does not take"),
        (lambda x: ckw.constant(x.astype(object)), "array of numbers"),
        (lambda x: ckw.to_device(x.astype(object)), "array of numbers"),
    ],
)
def test_mistakes_in_calling_a_kernel_function(call, message):
    x = ones(8)
    with pytest.raises(ckw.Error, match=message):
        call(x)
    assert (x == 1).all()


def test_arguments_by_name_by_default_and_none():
    @ckw.kernel
    def shift(w, x, bias=None, by=1):
        i = w.grid(x.dim(0))
        x.store(x.load(i) + by + (0 if bias is None else bias.load(i)), i)

    x = np.zeros(2, np.int32)
    for _ in range(3):
        shift(x)
        shift(x, None, 10)
        shift(by=100, x=x, bias=np.int32([0, 1000]))
    assert x.tolist() == [333, 3333]


def test_an_array_of_another_opencl_context_is_refused():
    cl = driver.cl
    other = cl.Context([ckw.context().device])  # On Intel's runtime, a queue does not keep it alive.
    queue = cl.CommandQueue(other)
    x = cl.array.to_device(queue, ones(8))
    with pytest.raises(ckw.ArgumentError, match="another OpenCL context"):
        add(x, x, x)
    with ckw.Context(queue=queue):
        add(x, x, x)
    assert x.get().tolist() == [2] * 8


@pytest.mark.memory
def test_a_pinned_work_group_need_not_divide_the_grid():
    @ckw.kernel
    def count(w, x):
        x.atomic("add", 1, w.grid(*x.shape))

    x, side = np.zeros((757, 13), np.int32), min(8, int(ckw.context().target.max_items ** 0.5))
    count(x, work_group=(side, side))
    assert (x == 1).all()
