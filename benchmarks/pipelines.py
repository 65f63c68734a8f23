"""Image pipelines in plain NumPy against Halide, and time loops against doing one round at a time."""

import importlib
import statistics
from functools import partial
from unittest import mock

import numpy as np

import ckw
from benchmarks._pipelines import inputs
from benchmarks.harness import Row, optional, race
from benchmarks.programs.fluids import heat_block, heat_plate
from ckw.fusion.jit.driving import blocking

QUICK = {"settled": False, "seconds": 0.15}


def pipeline(function, image):
    fused, want = ckw.fuse(function), function(image)
    peers = {"recomputed": partial(fused.pin(stencils="recompute"), image), "Halide": None}
    if optional("halide"):
        halide = importlib.import_module("benchmarks._halide")
        peers["Halide"] = halide.compiled(function.__name__, image, want)
        peers |= {each: halide.compiled(function.__name__, image, want, each) for each in halide.AUTOSCHEDULERS}
    for each in filter(None, (partial(fused, image), *peers.values())):
        np.testing.assert_allclose(each(), want, atol=1e-5)
    work = f"{function.__name__}, {' x '.join(map(str, image.shape))} {image.dtype}"
    return race(work, partial(fused, image), peers, 0.7, tuple(peers)[1:], **QUICK)


def time_loop(function, *arguments):
    single = ckw.fuse(lambda *each: (function(*each),))
    with mock.patch.object(blocking, "_ROUNDS", ()):
        single(*arguments)
    work = f"{function.__name__}, {' x '.join(map(str, arguments[0].shape))}, {arguments[-1]} steps"
    peers = {"round by round": partial(single, *arguments)}
    return race(work, partial(ckw.fuse(function), *arguments), peers, 1, **QUICK)


def run():
    rows = [pipeline(*pair) for pair in inputs(1536, 2560).items()]
    yield from rows
    if all(row.ratio for row in rows):
        ratio, seconds = (statistics.geometric_mean(getattr(x, name) for x in rows) for name in ("ratio", "seconds"))
        yield Row("geometric mean", seconds, {"Halide's best": ratio * seconds}, 1)
    rng = np.random.default_rng(0)
    yield time_loop(heat_plate, rng.random((2500, 2500)), 0.2, 50)
    yield time_loop(heat_block, *rng.random((2, 160, 160, 160)), 0.1, 26)
