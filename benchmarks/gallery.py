"""The gallery of samples, each beside the best that Numba, SciPy, PyTorch or NumPy offers for the same work.

A row is a function in `ROWS` that checks its result and returns (work, ours, peers). Numba's are in `_numba.py`.
"""

import statistics
import warnings

import numpy as np

import ckw
from benchmarks.harness import Row, optional, race, sample

jitted = optional("numba") and optional("benchmarks._numba")
torch = optional("torch")
rng = np.random.default_rng(0)


def check(ours, theirs, peers, atol=0):
    """Each of these peers writes its result to `theirs`."""
    for peer in filter(None, peers.values()):
        theirs.fill(0)
        peer()
        np.testing.assert_allclose(ours, theirs, 1e-5 if ours.dtype.kind == "f" else 0, atol)


def mandelbrot():
    kernel = sample("mandelbrot").mandelbrot
    counts, theirs = np.empty((2, 1000, 1500), np.int32)
    view = (*np.float32([-2, -1, 0.002]), 256)
    kernel(counts, *view)
    if jitted:
        jitted.mandelbrot(theirs, *view)
        assert (counts == theirs).mean() > 0.99
    peers = {"Numba": jitted and (lambda: jitted.mandelbrot(theirs, *view))}
    return "Mandelbrot, 1000x1500, 256 steps", lambda: kernel(counts, *view), peers


def fft():
    kernel, scipy = sample("fft").fft, optional("scipy") and optional("scipy.fft")
    x = rng.standard_normal((4096, 2048), np.float32).view(np.complex64)
    out, theirs = np.empty((2, *x.shape), x.dtype)
    kernel(x, out)
    np.testing.assert_allclose(out, np.fft.fft(x), atol=2e-4)
    peers = {
        "SciPy": scipy and (lambda: scipy.fft(x, workers=ckw.context().target.compute_units)),
        "PyTorch": torch and (lambda: torch.fft.fft(torch.from_numpy(x))),
        "NumPy": lambda: np.fft.fft(x, out=theirs),
    }
    return "FFT, 4096 rows of 1024 complex64", lambda: kernel(x, out), peers


def median():
    kernel, ndimage = sample("median").median, optional("scipy") and optional("scipy.ndimage")
    image = rng.integers(0, 256, (2160, 3840), np.uint8)
    out, theirs = np.empty_like(image), np.empty_like(image)
    kernel(image, out)
    peers = {
        "Numba": jitted and (lambda: jitted.median(image, theirs)),
        "SciPy": ndimage and (lambda: ndimage.median_filter(image, 3, output=theirs, mode="nearest")),
    }
    check(out, theirs, peers)
    return "3x3 median, 2160x3840 bytes", lambda: kernel(image, out), peers


def compaction():
    kernel, x = sample("compaction").compact, rng.standard_normal(2**22, np.float32)
    out, total, zero = np.empty_like(x), np.zeros((), np.int64), np.float32(0)
    kernel(x, zero, out, total)
    np.testing.assert_array_equal(out[:total], x[x > 0])
    theirs, tensor = np.empty(total, np.float32), torch and torch.from_numpy(x)
    peers = {
        "Numba": jitted and (lambda: jitted.compact(x, zero, theirs)),
        "NumPy": lambda: np.compress(x > 0, x, out=theirs),
    }
    check(out[:total], theirs, peers)
    peers["PyTorch"] = torch and (lambda: torch.masked_select(tensor, tensor > 0))
    return "compaction, half of 4M", lambda: kernel(x, zero, out, total), peers


def csr_product():
    kernel, sparse, size = sample("csr").csr_product, optional("scipy") and optional("scipy.sparse"), 100_000
    starts = np.cumsum([0, *rng.integers(1, 64, size)], dtype=np.int32)
    rows = np.repeat(np.arange(size), np.diff(starts))
    columns = (np.sort(rows * size + rng.integers(0, size, len(rows))) % size).astype(np.int32)
    values, x = rng.random(len(rows), np.float32), rng.random(size, np.float32)
    out, theirs = np.empty((2, size), np.float32)
    kernel(starts, columns, values, x, out)
    np.testing.assert_allclose(out, np.bincount(rows, values * x[columns]), rtol=1e-5)
    peers = {"Numba": jitted and (lambda: jitted.csr_product(starts, columns, values, x, theirs))}
    check(out, theirs, peers)
    matrix = sparse and sparse.csr_array((values, columns, starts), (size, size))
    with warnings.catch_warnings(action="ignore"):
        tensor = torch and torch.sparse_csr_tensor(*map(torch.from_numpy, (starts, columns, values)), (size, size))
    peers |= {"SciPy": sparse and (lambda: matrix @ x), "PyTorch": torch and (lambda: tensor @ torch.from_numpy(x))}
    return "CSR product, 100,000 rows of 1 to 63", lambda: kernel(starts, columns, values, x, out), peers


def radix_sort():
    kernel, keys = sample("radix_sort").radix_sort, rng.integers(0, 2**32, 2**22, np.uint32)
    out, theirs = np.empty_like(keys), np.empty_like(keys)
    kernel(keys, out)
    peers = {"NumPy": lambda: (np.copyto(theirs, keys), theirs.sort())}
    check(out, theirs, peers)
    peers["PyTorch"] = torch and (lambda: torch.sort(torch.from_numpy(keys.view(np.int32))))
    return "radix sort, 4M uint32", lambda: kernel(keys, out), peers


def monte_carlo():
    module, paths, steps = sample("monte_carlo"), 100_000, 64
    terms = spot, strike, drift, spread = np.float32([100, 100, *module.market(steps)])
    payoffs, theirs = np.empty((2, paths), np.float32)

    def with_arrays(xp, shocks):
        return (xp.exp(xp.cumsum(shocks * spread + drift, 1)).mean(1) * spot - strike).clip(0)

    module.asian_call(payoffs, 1, *terms, steps=steps)
    peers = {
        "Numba": jitted and (lambda: jitted.asian_call(theirs, *terms, steps)),
        "NumPy": lambda: with_arrays(np, rng.standard_normal((paths, steps), np.float32)),
        "PyTorch": torch and (lambda: with_arrays(torch, torch.randn(paths, steps))),
    }
    assert abs(payoffs.mean() - peers["NumPy"]().mean()) < 0.2
    return "Monte Carlo, 100,000 paths of 64 steps", lambda: module.asian_call(payoffs, 1, *terms, steps=steps), peers


def int4_matvec():
    module, size = sample("int4_matvec"), 4096
    weights, scales = rng.integers(-8, 8, (size, size), np.int32), rng.random((size, size // module.GROUP), np.float32)
    packed, dense = module.pack(weights, scales), weights.astype(np.float32) * scales.repeat(module.GROUP, 1)
    x, (out, theirs) = rng.standard_normal(size, np.float32), np.empty((2, size), np.float32)
    module.int4_matvec(*packed, x, out)
    peers = {
        "Numba": jitted and (lambda: jitted.int4_matvec(*packed, x, theirs)),
        "NumPy, float32": lambda: np.matmul(dense, x, out=theirs),
    }
    check(out, theirs, peers, atol=0.01)
    peers["PyTorch, bfloat16"] = torch and _torch_int4(weights, scales, x, module.GROUP)
    return "int4 matrix-vector product, 4096x4096", lambda: module.int4_matvec(*packed, x, out), peers


def _torch_int4(weights, scales, x, group):
    """It is vectorised only for bfloat16 vectors."""
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.from_numpy(weights + 8), 1)
    terms = torch.from_numpy(np.stack([scales.T, np.zeros_like(scales.T)], -1)).bfloat16().contiguous()
    vector = torch.from_numpy(x[None]).bfloat16()
    return lambda: torch.ops.aten._weight_int4pack_mm_for_cpu(vector, packed, group, terms)


def flash_attention():
    kernel = sample("flash_attention").attention
    q, k, v = rng.standard_normal((3, 8, 2048, 64), np.float32)
    out = np.empty_like(q)
    kernel(q, k, v, out)
    weights = np.exp(q[-1] @ k[-1].T / 8)
    np.testing.assert_allclose(out[-1], weights / weights.sum(1, keepdims=True) @ v[-1], atol=1e-5)
    tensors = torch and [torch.from_numpy(each[None]) for each in (q, k, v)]  # With four axes, it is fused.
    peers = {"PyTorch": torch and (lambda: torch.nn.functional.scaled_dot_product_attention(*tensors))}
    return "flash attention, 8 heads of 2048x64", lambda: kernel(q, k, v, out), peers


def nbody():
    kernel = sample("nbody").gravity
    places, masses = rng.standard_normal((3, 16384), np.float32), rng.random(16384, np.float32)
    out, theirs = np.empty((2, *places.shape), np.float32)
    kernel(places, masses, out, 0.1)
    apart = places.astype(np.float64) - places[:, -1:]
    np.testing.assert_allclose(out[:, -1], (apart * masses / ((apart**2).sum(0) + 0.01) ** 1.5).sum(1), atol=0.05)
    peers = {"Numba": jitted and (lambda: jitted.gravity(places, masses, theirs, np.float32(0.1)))}
    return "n-body, 16384 bodies", lambda: kernel(places, masses, out, 0.1), peers


ROWS = [
    mandelbrot,
    flash_attention,
    nbody,
    fft,
    median,
    compaction,
    csr_product,
    radix_sort,
    monte_carlo,
    int4_matvec,
]


def run():
    ratios = []
    for prepare in ROWS:
        yield (row := race(*prepare(), target=0.9))
        ratios += [row.ratio] if row.ratio else []
    if ratios:
        mean = statistics.geometric_mean(ratios)
        yield Row("geometric mean", 0, note=f"{mean:.2f}x; 2x {'met' if mean >= 2 else 'MISSED'}")
