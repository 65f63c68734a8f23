"""The kernels that every GPU compiler must take. A row is a name, a function, and its arguments and keywords."""

from functools import partial

import numpy as np

import ckw
from benchmarks import attention, fusion
from benchmarks._pipelines import harris
from benchmarks._shapes import GPU_SIZES
from ckw import ops
from ckw.runtime.jit import configure

# The bytes that the gpu path's sweep still spills. Any more is a fault.
KNOWN_SPILLS = {
    ("attention, masked", "sm_90 gpu"): 8,
    ("attention, 128 features", "sm_80 nvidia"): 24,
    ("attention, masked", "dg2 gpu"): 32,
    ("attention, masked", "dg2 subgroups"): 32,
    ("nearest", "sm_80 nvidia"): 16,
    ("nearest", "dg2 gpu"): 64,
    ("nearest", "dg2 subgroups"): 64,
}


def array(*shape, dtype=np.float32):
    """Described as a call on a device array would."""
    return ckw.TensorInfo(dtype, shape, dynamic_offset=True)


def weights(*shape):
    return ckw.constant(np.zeros(shape, np.float32))


def fused(function):
    return ckw.fuse(lambda *arrays: function(np, *arrays))


def row(name, function, *arguments, **keywords):
    """`function` is a kernel, a fused function or an operator."""
    return name, partial(emit, function, arguments, keywords)


def emit(function, arguments, keywords, target):
    if not isinstance(function, ckw.KernelFunction):
        bound = function.bind(*arguments, **keywords)
        function, arguments, keywords = bound.function, bound.arguments, {}
    return configure.emit(target, function._request(None, arguments, keywords), None)[0]


def rows(square, tall, cube, image, deep):
    (m, k, n), features, channels = cube, array(tall[1]), deep[3]
    yield row("add exp", fused(fusion.add_exp), array(*square), array(*square))
    yield row("bias gelu", fused(fusion.bias_gelu), array(*square), array(square[1]))
    yield row("softmax", fused(fusion.softmax), array(*tall))
    yield row("softmax, any rows", fused(fusion.softmax), array("rows", tall[1]))
    yield row("layer norm", fused(fusion.layer_norm), array(*tall), features, features)
    yield row("column sum", fused(fusion.column_sum), array(*square))
    yield row("squared error", fused(fusion.squared_error), array(*square), array(*square))
    yield row("transposed copy", fused(fusion.transposed_copy), array(*square))
    yield row("invert bytes", ckw.fuse(lambda x: ~x), array(*square, dtype=np.uint8))
    yield row("add float16", ckw.fuse(lambda a, b: a + b), *[array(*square, dtype=np.float16)] * 2)
    yield row("matmul", ops.matmul, array(m, k), array(k, n))
    yield row("matmul float16", ops.matmul, array(m, k, dtype=np.float16), array(k, n, dtype=np.float16))
    yield row("conv 3x3", ops.conv2d, array(*image), weights(image[3], 3, 3, image[3]), padding=1)
    yield row("depthwise 3x3", ops.conv2d, array(*deep), weights(channels, 3, 3, 1), padding=1, groups=channels)


def other_rows():
    for dtype in ("float32", "float16"):
        yield row(f"matmul {dtype}, ragged", ops.matmul, array(2001, 1003, dtype=dtype), array(1003, 2005, dtype=dtype))
        yield row(f"matmul {dtype}, any size", ops.matmul, array("m", "k", dtype=dtype), array("k", "n", dtype=dtype))
        heads, cache = array(8, 4096, 64, dtype=dtype), array(8, "keys", 128, dtype=dtype)
        yield row(f"attention {dtype}, causal", ops.attention, heads, heads, heads, causal=True)
        yield row(f"attention {dtype}, one token", ops.attention, array(32, 1, 128, dtype=dtype), cache, cache)
    for a, b in (("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8")):
        yield row(f"qmatmul {a} by {b}", ops.qmatmul, array(4096, 4096, dtype=a), array(4096, 4096, dtype=b))
    yield row("matmul bfloat16", ops.matmul, *[array(4096, 4096, dtype="bfloat16")] * 2)
    yield row("dot_bfloat16", dot_bfloat16, *[array(4096, 4, dtype=np.int32)] * 2, array(4096, 4))
    for bits in (8, 4):
        packed = ckw.quantize(np.zeros((768, 3072), np.float32), bits)
        yield row(f"{bits}-bit weights, one token", ops.matmul, array(1, 768), packed)
        yield row(f"{bits}-bit weights, transposed", ops.matmul, array(1, 3072), packed.T)
        yield row(f"{bits}-bit weights, many tokens", ops.matmul, array(1024, 768), packed)
    heads = array(8, 1001, 128)
    yield row("attention, masked", ops.attention, heads, heads, heads, array(1001, 1001, dtype=bool))
    yield row("attention, 128 features", ops.attention, heads, heads, heads, causal=True)
    yield row("attention in NumPy", ckw.fuse(attention.attention), *[array(8, 2048, 64)] * 3)
    yield row("nearest", ckw.fuse(attention.nearest_by_broadcast), array(4096, 100), array(8192, 100))
    yield row("conv 3x3, 3 channels", ops.conv2d, array(32, 224, 224, 3), weights(64, 3, 3, 3), padding=1)
    yield row("conv 3x3, 256 channels", ops.conv2d, array(32, 28, 28, 256), weights(256, 3, 3, 256), padding=1)
    yield row("running sum", ckw.fuse(lambda x: x.cumsum()), array(2**24))
    yield row("running maximum of columns", ckw.fuse(lambda x: np.maximum.accumulate(x)), array(4096, 4096))
    yield row("sort", ckw.fuse(lambda x: np.sort(x)), array(2**14))
    yield row("argsort of rows", ckw.fuse(lambda x: np.argsort(x)), array(32768, 1000))
    yield row("searchsorted", ckw.fuse(lambda a, v: np.searchsorted(a, v)), array(1000), array(2**24))
    yield row("stencil chain", ckw.fuse(harris), array(3, 1536, 2560))
    yield row("loop in one group", ckw.fuse(factorise), array(100, 100))


@ckw.kernel
def dot_bfloat16(w, a, b, out):
    at = w.grid(a.dim(0)), 0
    out.store(ckw.dot_bfloat16(a.load(at, 4), b.load(at, 4), out.load(at, 4)), at)


def factorise(a):
    for k in range(len(a)):
        a[k:, k] -= a[k:, :k] @ a[k, :k]
        if a[k, k] <= 0:
            break
        a[k:, k] /= np.sqrt(np.abs(a[k:, k]).max())
        for j in range(1, k):
            a[j, k] += a[j - 1, k]


# By name, a function from a target to the kernel.
KERNELS = {f"{name}, {kind}": write for kind, shapes in GPU_SIZES.items() for name, write in rows(*shapes)}
KERNELS |= other_rows()
