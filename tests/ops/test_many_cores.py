"""A CPU with many cores gets work for all of them. This counts groups, and builds nothing."""

import dataclasses
import math

import numpy as np
import pytest

import ckw
from benchmarks import fusion
from benchmarks._shapes import SIZES
from ckw import ops
from ckw.runtime.launch import geometry
from ckw.runtime.launch.call import Call
from tests.gpu_compilers.kernels import emit, fused, weights

CORES = 64
# A stage with fewer statements than this, over all its work-items, takes a few microseconds on one core.
LARGE = 2**14
KINDS = {"avx512": (64, {"avx2", "avx512", "f16c", "fma"}), "avx2": (32, {"avx2", "f16c", "fma"})}


def rows(square, tall, cube, image, deep):
    (m, k, n), channels = cube, deep[3]
    yield "add exp", fused(fusion.add_exp), [square, square], {}
    yield "bias gelu", fused(fusion.bias_gelu), [square, square[1:]], {}
    yield "softmax", fused(fusion.softmax), [tall], {}
    yield "layer norm", fused(fusion.layer_norm), [tall, tall[1:], tall[1:]], {}
    yield "column sum", fused(fusion.column_sum), [square], {}
    yield "squared error", fused(fusion.squared_error), [square, square], {}
    yield "transposed copy", fused(fusion.transposed_copy), [square], {}
    yield "matmul", ops.matmul, [(m, k), (k, n)], {}
    yield "conv", ops.conv2d, [image, weights(image[3], 3, 3, image[3])], {"padding": 1}
    yield "depthwise", ops.conv2d, [deep, weights(channels, 3, 3, 1)], {"padding": 1, "groups": channels}


CASES = {f"{name}, {kind}": rest for kind, shapes in SIZES.items() for name, *rest in rows(*shapes)}


@pytest.mark.parametrize("kind", ["avx512", pytest.param("avx2", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", CASES)
def test_every_large_stage_of_the_suite_has_a_group_for_each_core(name, kind):
    (function, given, keywords), (vector_bytes, x86) = CASES[name], KINDS[kind]
    described = [ckw.TensorInfo(np.float32, each) if isinstance(each, tuple) else each for each in given]
    with ckw.Context(paths="cpu") as context:
        quirks = {"vector_bytes": vector_bytes, "x86": frozenset(x86), "clang_vectors": True}
        context.target = dataclasses.replace(context.target, compute_units=CORES, **quirks)
        context.is_cpu = True
        kernel = emit(function, described, keywords, context.target)
    call = Call(context, kernel, [np.empty(each.info.shape, np.float32) for each in kernel.program.arguments])
    large = [step for step in call.recipe([]).steps if math.prod(step.counts) * step.work >= LARGE]
    assert large
    for step in large:
        group = geometry.group_for(context, step, geometry.limits(context, step, context.target.max_items))
        sizes = geometry.nd_range(context, step, group)
        assert math.prod(sizes.global_size) // math.prod(sizes.local_size) >= CORES, step.stage
