"""Products of int8, of bfloat16 and with quantized weights, against PyTorch, ONNX Runtime and float32."""

import itertools
from functools import partial

import ml_dtypes
import numpy as np

import ckw
from benchmarks.harness import optional, race
from ckw import ops

SIZES = [(1024, 1024, 1024), (1021, 1031, 1019)]
# Rows, depth, columns, and how many such matrices take turns. Twelve layers' weights do not fit in the caches.
WEIGHTS = [(1, 768, 3072, 1), (1, 768, 3072, 12), (1, 768, 50257, 1), (256, 768, 3072, 1)]
quick_race = partial(race, seconds=0.1, pause=0.1, settled=False)


def matmul_integer(a, b):
    onnx, runtime = optional("onnx"), optional("onnxruntime")
    if not (onnx and runtime):
        return None
    make = onnx.helper
    names, dtypes = "abc", map(make.np_dtype_to_tensor_dtype, (a.dtype, b.dtype, np.dtype(np.int32)))
    values = list(map(make.make_tensor_value_info, names, dtypes, (a.shape, b.shape, None)))
    graph = make.make_graph([make.make_node("MatMulInteger", ["a", "b"], ["c"])], "product", values[:2], values[2:])
    model = make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 13)])
    return partial(runtime.InferenceSession(model.SerializeToString()).run, None, {"a": a, "b": b})


def narrow_products(rng, m, k, n):
    torch, size = optional("torch"), f"{m}x{k}x{n}"
    widened, plain = ckw.fuse(lambda a, b: a.astype(np.int32) @ b.astype(np.int32)), ckw.fuse(lambda a, b: a @ b)
    a, b = rng.integers(-128, 128, (m, k), np.int8), rng.integers(-128, 128, (k, n), np.int8)
    floats, halves = ([each.astype(dtype) for each in (a, b)] for dtype in (np.float32, ml_dtypes.bfloat16))
    for found in (widened(a, b), plain(*halves)):
        np.testing.assert_array_equal(found, floats[0] @ floats[1])
    tensors = torch and [torch.from_numpy(each) for each in (a, b)]
    peers = {
        "PyTorch": torch and partial(torch._int_mm, *tensors),
        "ONNX Runtime": matmul_integer(a.view(np.uint8), b),  # With two signed operands it is far slower.
    }
    yield quick_race(f"int8 {size}", partial(widened, a, b), peers, 1.1)
    yield quick_race(f"int8 {size}", partial(widened, a, b), {"our float32": partial(ops.matmul, *floats)}, 3)
    peers = {"PyTorch": torch and partial(torch.matmul, *(each.bfloat16() for each in tensors))}
    yield quick_race(f"bfloat16 {size}", partial(plain, *halves), peers, 1.1)


def in_turns(function, x, matrices):
    turns = itertools.cycle(matrices)
    return lambda: function(x, next(turns))


def quantized_products(rng, m, k, n, count):
    x, dense = rng.standard_normal((m, k), np.float32), list(rng.random((count, k, n), np.float32) - 0.5)
    peers = {"NumPy float32": in_turns(np.matmul, x, dense)}
    if m > 1:
        peers["our float32"] = in_turns(ops.matmul, x, map(ckw.constant, dense))
    for bits, axis in ((8, 0), (4, 0), (8, 1)):
        packed, product = [ckw.quantize(each, bits, axis=axis) for each in dense], ckw.fuse(lambda x, q: x @ q)
        np.testing.assert_allclose(product(x, packed[0]), x @ np.asarray(packed[0]), atol=1e-3)
        work = f"{m}x{k}x{n}, {bits} bits along axis {axis}" + f", {count} in turn" * (count > 1)
        yield quick_race(work, in_turns(product, x, packed), peers, 2.5 if m == 1 else 1)


def run():
    rng = np.random.default_rng(0)
    for size in SIZES:
        yield from narrow_products(rng, *size)
    for size in WEIGHTS:
        yield from quantized_products(rng, *size)
