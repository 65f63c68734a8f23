"""The gallery of samples, each beside the best that Numba, SciPy, PyTorch or NumPy offers for the same work.

A row is a function in `ROWS` that checks its result and returns (work, ours, peers). Numba's are in `_numba.py`.
"""

import statistics

import numpy as np

import ckw
from benchmarks.harness import Row, optional, race, sample

jitted = optional("numba") and optional("benchmarks._numba")
rng = np.random.default_rng(0)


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
    kernel, scipy, torch = sample("fft").fft, optional("scipy") and optional("scipy.fft"), optional("torch")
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


ROWS = [
    mandelbrot,
    fft,
]


def run():
    ratios = []
    for prepare in ROWS:
        yield (row := race(*prepare(), target=0.9))
        ratios += [row.ratio] if row.ratio else []
    if ratios:
        mean = statistics.geometric_mean(ratios)
        yield Row("geometric mean", 0, note=f"{mean:.2f}x; 2x {'met' if mean >= 2 else 'MISSED'}")
