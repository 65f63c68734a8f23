"""Each mistake has a message that says what to write instead, and shows the author's file, line and text."""

import inspect
import pickle
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

import ckw

F32 = np.float32


def inside(*blocks):
    """Runs the last argument within `with` blocks made by the others, so that a case fits on one line."""
    with ExitStack() as stack:
        for block in blocks[:-1]:
            stack.enter_context(block())
        return blocks[-1]()


def image(k, dtype=F32, shape=(4, 8)):
    return k.w.tensor("picture", ckw.TensorInfo(dtype, shape), storage="image2d")


def python_return(k):
    with k.w.if_(k.n > 0):
        return


def python_break(k):
    for _ in range(2):
        with k.w.if_(k.n > 0):
            k.w.comment("Python's loop, and the device's condition")
            break


def rebound_variable(k):
    found = k.w.var(False)
    with k.w.if_(k.n > 0):
        found = True
    return found


def carried_in_python(k):
    previous = k.w.var(0.0)
    with k.w.loop(k.n) as i:
        k.x.store(previous, (i, 1))
        previous = k.x.load((i, 0))


def many_branches(k):
    for number in range(100):
        with (k.w.elif_ if number else k.w.if_)(k.n == number):
            pass


# In each, k.x is a float32 tensor of (n, 8), k.t a tile of (2, 4) loaded from it, and k.n its dynamic dimension.
CASES = {
    "write previous.set": carried_in_python,
    "only rebinds the Python name of a variable; write found.set": rebound_variable,
    "choices= sets 'typo'": lambda k: ckw.KernelWriter("b", choices={"typo": 1}).emit(),
    "w.batches(rows, x, y, ...)": lambda k: k.w.batches(4, [k.x]),
    "write x.dim(0)": lambda k: len(k.x),
    "w.batches is called once": lambda k: (k.w.batches(4, k.x), k.w.batches(4, k.x)),
    "cannot be cut into batches": lambda k: k.w.batches(4, k.w.tensor("y", ckw.TensorInfo(F32, ("n", "m")))),
    "Python cannot branch on it; write `with w.if_": lambda k: 1 if k.t[0, 0] > 0 else 2,
    "cannot be a Python int; write `with w.loop": lambda k: range(k.n),
    "cannot be a Python int; write .astype": lambda k: int(k.t[0, 0]),
    "cannot be a Python float; use ckw's functions": lambda k: float(k.t[0, 0]),
    "outside the w.if_ block of line": lambda k: inside(lambda: k.w.if_(k.n > 0), lambda: k.t + 1) + 1,
    "outside the w.loop block": lambda k: inside(lambda: k.w.loop(3), lambda: k.w.var(0)).set(1),
    "store it in a w.scratch": lambda k: inside(lambda: k.w.stage("a"), lambda: k.w.grid(3)) + 1,
    "outside the kernel, stage or block": lambda k: (k.x.store(ckw.KernelWriter("b").grid(2), (0, 0)), k.w.emit()),
    "shapes (2, 4) and (3,) do not broadcast": lambda k: k.t + ckw.zeros(3),
    "shape (2, 4) does not fit shape (4,)": lambda k: k.w.var(k.t[0]).set(k.t),
    "cannot multiply tiles of shapes (2, 4) and (2, 4)": lambda k: k.t @ k.t,
    "cannot stack tiles": lambda k: ckw.stack([k.t[0], k.t[0, :2]]),
    "cannot reshape": lambda k: k.t.reshape(3),
    "cannot index a tile": lambda k: k.t[5],
    "cannot view": lambda k: k.t[0, :1].view(np.float64),
    "axis=2 does not fit": lambda k: k.t.sum(2),
    "a tile cannot have shape (2, 2, 2)": lambda k: k.t.reshape(2, 2, 2),
    "not a tile shape": lambda k: ckw.zeros(2.5),
    "more than 65536 elements": lambda k: ckw.zeros((10**6, 10**6)),
    "a tile cannot be changed": lambda k: k.t.__setitem__(0, 1),
    "one value, not a sequence": lambda k: [*k.w.grid(4)],
    "np.unique is not defined on tiles": lambda k: np.unique(k.t),
    "cannot be indexed by a traced tile": lambda k: k.t[k.t > 0],
    "cannot become a NumPy array": lambda k: np.asarray(k.t),
    "has no .store; pass an array": lambda k: k.w.scalar("s", F32).store(1, 0),
    "'x' is a tensor, not a value": lambda k: np.exp(k.x) + 1,
    "does not fit in int64": lambda k: k.w.grid(4) * 2**63,
    "exponent or shift is 5000": lambda k: ckw.power(2, 5000),
    "declare it as `v = w.var(...)`": lambda k: inside(lambda: k.w.loop(3), lambda: k.t.__iadd__(1)),
    "outside the w.if_ block": lambda k: inside(lambda: k.w.if_(k.n > 0), lambda: k.w.scalar("s", float) * 2) + 1,
    "as in w.var(0.0, np.float64)": lambda k: k.w.var(0.0).__iadd__(np.float64(1)),
    "condition never changes": lambda k: inside(lambda: k.w.while_(lambda: k.n > 0), list),
    "Python's `return` in this w.if_ block": python_return,
    "write w.break_()": python_break,
    "only w.scratch outlives a stage": lambda k: (k.x.store(k.w.private(F32, 1).load(0), (0, 0)), k.w.emit()),
    "local memory and barriers need": lambda k: (k.w.barrier(), k.w.grid(4), k.w.emit()),
    "np.add cannot be used on tiles like this": lambda k: np.add.reduce(k.t),
    "there is no `out` on tiles": lambda k: ckw.exp(k.t, k.t),
    "is not a value; load from it first": lambda k: k.t + k.x,
    "is not a value; use a tile": lambda k: k.t + "1",
    "differ in length": lambda k: k.t + [[1], [1, 2]],  # noqa: RUF005
    "arange takes Python ints": lambda k: ckw.arange(0, 1, 0.5),
    "bitwise_and is not defined for float32": lambda k: k.t & 1,
    "300 does not fit in uint8": lambda k: k.t.astype(np.uint8) + 300,
    "negative power": lambda k: k.t.astype(np.int32) ** -1,
    "rounding='up' is not known": lambda k: k.t.astype(np.int32, rounding="up"),
    "not a supported dtype": lambda k: k.t.astype("U3"),
    "start it as a float": lambda k: k.w.var(0).__iadd__(0.5),
    "is not a dimension": lambda k: ckw.TensorInfo(F32, (2.5,)),
    "give one each": lambda k: ckw.TensorInfo(F32, (2, 2), strides=(1,)),
    "write ckw.TensorInfo(dtype, shape)": lambda k: k.w.tensor("y", (2, 3)),
    "already an argument named 'x'": lambda k: k.w.scalar("x", F32),
    "storage='texture' is not known": lambda k: k.w.tensor("y", ckw.TensorInfo(F32, 4), storage="texture"),
    "write x.load(at, shape)": lambda k: k.x[0],
    "write x.store(tile, at)": lambda k: k.x.__setitem__(0, 1),
    "'x' has no axis 2": lambda k: k.x.dim(2),
    "are not neighbours": lambda k: k.x.merge(1, 0),
    "elements -1 to 2, outside 'own'": lambda k: k.w.private(F32, 4).as_strided((4,), (-1,), 2),
    "are not a view": lambda k: k.w.private(F32, 4).as_strided((4,), ()),
    "no addresses to stride over": lambda k: image(k).as_strided((4,), (1,)),
    "has no strides": lambda k: k.w.tensor("y", ckw.TensorInfo(F32, (2, 2), True)).merge(0, 1).stride(0),
    "'x' has 2 axes but got 1 coordinates": lambda k: k.x.load(0),
    "a coordinate must be an integer, not float32; use //": lambda k: k.x.load((0, k.t[0, 0])),
    "edge='zero' is not known": lambda k: k.x.load((0, 0), edge="zero"),
    "axes=(0, 0) does not fit": lambda k: k.x.load((0, 0), (2, 2), axes=(0, 0)),
    "step=(1, 2) does not fit": lambda k: k.x.load((0, 0), 2, step=(1, 2)),
    "say so with axes=": lambda k: k.x.load((ckw.arange(4), 0)),
    "has more axes than 'x'": lambda k: k.x.merge(0, 1).store(k.t, 0),
    "'mul' is not an atomic operation": lambda k: k.x.atomic("mul", 1, (0, 0)),
    "an atomic 'xor' needs a tensor of integers": lambda k: k.x.atomic("xor", 1, (0, 0)),
    "give expected= to an atomic": lambda k: k.x.atomic("compare_exchange", 1, (0, 0)),
    "store_packed needs one place to start": lambda k: k.x.store_packed(k.t, 0, where=k.t > 0),
    "axis=2 does not fit a tile of shape (2, 4)": lambda k: ckw.sort(k.t, 2),
    "3 shifts do not fit 2 axes": lambda k: ckw.roll(k.t, (1, 2, 3), (0, 1)),
    "a shift must be one value": lambda k: ckw.roll(k.t, ckw.arange(2), 0),
    "'mean' is not a scan": lambda k: k.w.group_scan("mean", 1),
    "a random counter must be an integer": lambda k: ckw.random.bits(0, k.t),
    "random floats are float32 or float64": lambda k: ckw.random.uniform(0, 0, int),
    "draws=0 is not a number of tiles": lambda k: ckw.random.normal(0, 0, draws=0),
    "philox takes a tuple of two words": lambda k: ckw.random.philox(0, 0),
    "atomics need a global or local tensor": lambda k: k.w.private(F32, 4).atomic("add", 1, 0),
    "use float32 or float16": lambda k: image(k, np.int32),
    "must be a multiple of 4": lambda k: image(k, shape=(4, 6)),
    "written in whole pixels": lambda k: image(k).store(k.t[0, :2], (0, 0)),
    "start and width are multiples of 4": lambda k: (image(k).store(k.t, (0, k.n)), k.w.emit()),
    "both read and written": lambda k: ((y := image(k)).store(y.load((0, 0), 4), (1, 0)), k.w.emit()),
    "'y' must have the shape of 'x'": lambda k: k.w.same_shape(k.x, k.w.tensor("y", ckw.TensorInfo(F32, (2, 9)))),
    "w.same_shape takes tensors": lambda k: k.w.same_shape(k.t),
    "eight is odd": lambda k: k.w.require(k.x.dim(1) % 2, "eight is odd"),
    "checked before the launch": lambda k: k.w.require(k.t[0, 0] > 0),
    "must not be negative": lambda k: k.w.scratch(F32, -1),
    "w.continue_() is outside any": lambda k: k.w.continue_(),
    "step is 0": lambda k: inside(lambda: k.w.loop(0, 4, 0), list),
    "unroll='all' is not a factor": lambda k: inside(lambda: k.w.loop(4, unroll="all"), list),
    "write w.while_(lambda: ...)": lambda k: inside(lambda: k.w.while_(k.n > 0), list),
    "w.else_ has no conditional to continue": lambda k: inside(k.w.else_, list),
    "more than 64 branches": many_branches,
    "nested more than 64 deep": lambda k: inside(*[lambda: k.w.loop(2)] * 100, list),
    "use w.return_()": lambda k: k.w.break_(),
    "w.loop was called without `with`": lambda k: (k.w.loop(3), k.w.emit()),
    "write `with w.loop(...) as k:`": lambda k: [*k.w.loop(3)],
    "write `with w.if_(...):`": lambda k: 1 if k.w.if_(k.n > 0) else 2,
    "raw template is wrong": lambda k: k.w.raw("{{ missing }};"),
    "C has no type for a tile of shape (2, 4)": lambda k: k.w.raw("{{ t }};", t=k.t),
    "a stage has one w.grid": lambda k: (k.w.grid(2), k.w.items(2)),
    "call it before them": lambda k: inside(lambda: k.w.loop(2), lambda: k.w.grid(2)),
    "must be known before the launch": lambda k: k.w.grid(k.t[0, 0].astype(np.int32)),
    "a work-group cannot have shape (0,)": lambda k: k.w.items(0),
    "use w.groups and w.items instead": lambda k: (k.w.grid(4), k.w.barrier()),
    "w.local needs work-groups": lambda k: (k.w.grid(4), k.w.local(F32, 4)),
    "'mean' is not a reduction": lambda k: k.w.group_reduce("mean", 1),
    "team=3 does not divide": lambda k: (k.w.items(4), k.w.shuffle(1, 0, team=3)),
    "the depth a multiple of 16": lambda k: k.w.operand(F32, (2, 8, 8)),
    "copy from a global tensor to a local one": lambda k: k.w.copy_async(k.x, (0, 0), k.x, (0, 0), 4),
    "an operand cannot be float32[16]": lambda k: k.w.operand(F32, 16),
    "an operand cannot have shape (0, 16, 16)": lambda k: k.w.operand(F32, (0, 16, 16)),
    "as a merged view or an operand": lambda k: k.w.operand(F32, (1, 16, 16)).stride(0),
    "w.copy_async takes a local tensor": lambda k: k.w.copy_async(k.w.local(F32, 4), 0, k.t, 0, 4),
    "a buffer's number must be one value": lambda k: (
        k.w.items(4),
        k.w.accumulator(*[k.w.operand(F32, (2, 8, 16))] * 2).add_product(ckw.arange(4)),
    ),
    "pending=-1 is not a number of batches": lambda k: k.w.wait_copies(-1),
    "make both with w.operand": lambda k: (k.w.items(4), k.w.accumulator(k.x, k.x)),
    "cannot share a 8 x 8 product": lambda k: (k.w.items(3), k.w.accumulator(*[k.w.operand(F32, (1, 8, 16))] * 2)),
    "call w.items first": lambda k: k.w.group_reduce("sum", 1),
    "only some work-items": lambda k: inside(lambda i=k.w.items(4): k.w.if_(i > 0), k.w.barrier),  # noqa: B008
    "stages follow each other": lambda k: inside(lambda: k.w.stage("a"), lambda: k.w.stage("b"), list),
    "outside every w.stage": lambda k: (inside(lambda: k.w.stage("a"), list), k.w.emit()),
    "w.emit() is inside a block": lambda k: inside(lambda: k.w.loop(2), k.w.emit),
}


@pytest.mark.parametrize("message", CASES)
def test_message(message):
    w = ckw.KernelWriter("wrong")
    x = w.tensor("x", ckw.TensorInfo(F32, (None, 8)))
    with pytest.raises(ckw.Error) as caught:
        CASES[message](SimpleNamespace(w=w, x=x, t=x.load((0, 0), (2, 4)), n=x.dim(0)))
    assert message in caught.value.reason
    assert f'File "{__file__}", line' in str(caught.value)


def test_the_message_points_at_the_expression_and_survives_pickling():
    with pytest.raises(ckw.TraceError) as caught:
        _ = 1 + (ckw.zeros(2) + ckw.zeros(3))
    line = inspect.currentframe().f_lineno - 1
    assert str(caught.value).splitlines()[1:] == [
        f'  File "{__file__}", line {line}',
        "    _ = 1 + (ckw.zeros(2) + ckw.zeros(3))",
        "             ^^^^^^^^^^^^^^^^^^^^^^^^^^^",
    ]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def after_a_return(w, x, item):
    with w.if_(item > 1):
        w.return_()
    w.barrier()


def under_a_load(w, x, item):
    with w.if_(x.load(item) > 0):
        w.barrier()


def under_a_variable_that_diverges_later(w, x, item):
    count = w.var(0)
    with w.while_(lambda: count < 9):
        w.barrier()
        with w.if_(item == 0):
            count += 1


def before_a_break(w, x, item):
    with w.loop(4):
        w.barrier()
        with w.if_(x.load(item) > 0):
            w.break_()


def under_an_atomic(w, x, item):
    with w.loop(x.atomic("add", 1, 0)):
        w.barrier()


def under_private_memory(w, x, item):
    own = w.private(np.int32, 1)
    own.store(item, 0)
    with w.if_(own.load(0) > 0):
        w.barrier()


@pytest.mark.parametrize(
    "program",
    [
        after_a_return,
        under_a_load,
        under_a_variable_that_diverges_later,
        before_a_break,
        under_an_atomic,
        under_private_memory,
    ],
)
def test_divergent_barriers(program):
    w = ckw.KernelWriter("divergent")
    program(w, w.tensor("x", ckw.TensorInfo(np.int32, 4)), w.items(4))
    with pytest.raises(ckw.TraceError, match=r"(?s)only some work-items.*w\.barrier\(\)"):
        w.emit()
