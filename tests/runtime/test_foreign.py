"""Other libraries' arrays. Calls are repeated, since later ones take the generated path."""

import numpy as np
import pytest

import ckw


@ckw.kernel
def increment(w, x):
    at = w.grid(*x.shape)
    x.store(x.load(at) + 1, at)


@ckw.fuse
def fused_increment(x):
    x += 1


WRITERS = {
    "kernel": increment,
    "launch": lambda x: ckw.launch(increment.emit(x), x),
    "fused": fused_increment,
    "out": lambda x: ckw.ops.relu(np.full(4, 2, np.float32), out=x),
}
writers = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


class Converts:
    def __init__(self, convert):
        self.convert = convert

    def __array__(self, dtype=None, copy=None):
        return self.convert()


class Units(np.ndarray):
    def __array_ufunc__(self, *args, **options):
        return NotImplemented


@writers
def test_a_write_reaches_a_view_and_is_refused_for_a_copy(write):
    x = np.ones(4, np.float32)
    for copy in x.copy, lambda: x.copy()[::-1], lambda: np.frombuffer(bytearray(x), np.float32):
        with pytest.raises(ckw.Error, match="read-only"):
            write(Converts(copy))
    write(Converts(x.view))
    assert x.tolist() == [2] * 4


def test_a_kernel_does_not_write_what_pandas_copies_or_keeps_immutable():
    pd = pytest.importorskip("pandas")
    for value in pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}), pd.RangeIndex(4), pd.array([1.0, None]):
        with pytest.raises(ckw.ArgumentError, match="'x' is written"):
            increment(value)


@pytest.mark.parametrize("library, kind", [("pandas", "Series"), ("pandas", "DataFrame"), ("xarray", "DataArray")])
def test_labelled_arrays_are_refused_wherever_they_come_from(library, kind):
    labelled, x = getattr(pytest.importorskip(library), kind)([1.0, np.nan]), np.ones(2)
    hidden = iter([labelled] * 2)
    for attempt in (
        lambda: ckw.fuse(np.sum)(labelled),
        lambda: fused_increment(labelled),
        lambda: ckw.fuse(lambda parts: parts["a"].sum())({"a": labelled}),
        lambda: ckw.fuse(lambda x: labelled * x)(x),
        lambda: ckw.fuse(lambda x: x + next(hidden))(x),
        lambda: ckw.ops.relu(labelled),
        lambda: ckw.ops.relu(x, out=labelled),
        lambda: ckw.grad(np.sum)(labelled),
        lambda: ckw.vjp(np.sum, labelled),
    ):
        with pytest.raises(ckw.ArgumentError, match=r"\.to_numpy\(\)"):
            attempt()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "make, remedy",
    [
        (np.matrix, r"\.A "),
        (np.ma.array, r"\.filled\(\)"),
        (lambda x: x.view(Units), r"np\.asarray\(\)"),
        (lambda x: pytest.importorskip("scipy.sparse").csr_matrix(x), r"\.toarray\(\)|not hashable"),
    ],
)
def test_arrays_with_other_arithmetic_are_refused(make, remedy):
    x = np.ones((2, 2))
    other = make(x)
    for attempt in (
        lambda: ckw.fuse(lambda x, y: x * y)(x, other),
        lambda: ckw.fuse(lambda x: x * other)(x),
        lambda: ckw.ops.matmul(x, other),
    ):
        with pytest.raises(ckw.ArgumentError, match=remedy):
            attempt()


def test_a_subclass_with_numpys_arithmetic_is_an_array(tmp_path):
    mapped = np.memmap(tmp_path / "x", np.float32, "w+", shape=4)
    fused_increment(mapped)
    assert mapped.tolist() == [1] * 4


@writers
def test_pytorch_notices_a_write_to_a_tensor_that_it_saved(path, write):
    torch = pytest.importorskip("torch")
    weight = torch.ones(4, requires_grad=True)
    for _ in range(5):
        x = torch.ones(8)
        loss = (weight * x[:4]).sum()
        write(x[:4])
        assert x.tolist() == [2] * 4 + [1] * 4
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    for mode in torch.no_grad, torch.inference_mode:  # As in an optimiser's step.
        loss = (weight * weight).sum()
        with mode():
            write(weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_read_leaves_a_saved_tensor_usable():
    torch = pytest.importorskip("torch")
    weight, x = torch.ones(4, requires_grad=True), torch.full((4,), 3.0)
    loss = (weight * x).sum()
    for _ in range(4):
        ckw.ops.relu(x, out=torch.empty(4))
    loss.backward()
    assert weight.grad.tolist() == [3] * 4


@writers
def test_tensors_that_are_more_than_their_memory_are_refused(write):
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        write(inferred := torch.ones(4))
    negated = torch.complex(torch.ones(4), torch.ones(4)).conj().imag
    for tensor, reason in (inferred, "read-only"), (negated, "resolve_neg"), (torch.ones(4).requires_grad_(), "detach"):
        with pytest.raises(ckw.Error, match=reason):
            write(tensor)
    assert inferred.tolist() == [2] * 4
