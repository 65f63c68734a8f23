"""Runs PyTorch's own operator samples through the back end, and compares results and gradients with eager PyTorch.

python -m tests.pytorch.opinfo [NAME ...] [--dtype float32] [--most N] [--interpreted] [--dynamic] [--part 0/2]
"""

import argparse
import collections
import contextlib
import functools
import logging
import warnings
from dataclasses import dataclass
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import ckw
from ckw.torch import compiling
from tests.fusion.interpreted import interpreting

OPERATORS = {each.full_name: each for each in op_db}
# Their results are random, or memory that nothing has written. `test_random.py` checks distributions.
_ARBITRARY = ("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "cauchy", "exponential", "geometric")
_ARBITRARY += ("multinomial", "rrelu", "fractional_max_pool", "lowrank", "resize_", "multi_head_attention")
# The order of equal values is left open, so positions are not compared, nor gradients in 16 bits, where ties abound.
_TIED = ("topk", "sort", "msort", "kthvalue", "mode", "median", "nanmedian")
# Their entries set a seed first, which `torch.compile` does not trace.
_DIRECT = {"nn.functional.scaled_dot_product_attention": torch.nn.functional.scaled_dot_product_attention}
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclass
class Outcome:
    """`kind` is "ckw" if only our kernels ran, and "mixed" if PyTorch ran operators too.

    It is "none" for views and for work that never reaches a back end, "refused" if eager PyTorch raises or its own
    tracing back end fails, and "wrong" for any other difference or error.
    """

    kind: str
    lacking: tuple[str, ...] = ()
    message: str = ""


def samples(operator, dtype, most=None):
    """All of them, or so many that are spread over the list."""
    torch.manual_seed(0)
    found = list(operator.sample_inputs("cpu", dtype, requires_grad=_has_gradient(operator, dtype)))
    found = [each for each in found if not each.kwargs.get("dropout_p")]
    if most is None or len(found) <= most:
        return found
    return [found[(2 * at + 1) * len(found) // (2 * most)] for at in range(most)]


def _has_gradient(operator, dtype):
    if operator.name in _TIED and dtype.itemsize == 2:
        return False
    return operator.supports_autograd and dtype in operator.supported_backward_dtypes("cpu") and dtype.is_floating_point


def _results(function, operator, sample, widened=False):
    """The tensors that it gives, and then the gradients of a weighted sum of them."""

    def copy(x):
        own = x.detach().double() if widened and x.is_floating_point() else x.detach()
        if own.layout is torch.strided and not widened:
            own = own.new_empty(0).set_(own.untyped_storage().clone(), own.storage_offset(), own.shape, own.stride())
        return own.requires_grad_(x.requires_grad)

    given = tree_map_only(torch.Tensor, copy, ((sample.input, *sample.args), sample.kwargs))
    found = [
        x if isinstance(x, torch.Tensor) else torch.tensor(x) for x in tree_leaves(function(*given)) if x is not None
    ]
    found = found[:1] if operator.name in _TIED else found
    inputs = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not (outputs := [x for x in found if x.requires_grad and not x.is_complex()]) or not inputs:
        return found
    weights = [(torch.arange(x.numel()).view(x.shape) * 5 % 7 / 4 - 0.625).to(x.dtype) for x in outputs]
    gradients = torch.autograd.grad(outputs, inputs, weights, allow_unused=True, materialize_grads=True)
    return [*found, *gradients]


def _compare_one(ours, theirs):
    tolerance = _TOLERANCES.get(ours.real.dtype, 0)
    is_scaled = tolerance and theirs.numel() and theirs.layout is torch.strided
    scale = max(float(theirs.detach().abs().nan_to_num(0, 0, 0).max()), 1) if is_scaled else 1
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * min(scale, 1e3) / 10, equal_nan=True)


def _compare(found, expected, exact):
    """Where eager PyTorch rounds at each step, its `exact` results in float64 decide."""
    for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        try:
            _compare_one(ours, theirs)
        except AssertionError:
            if not theirs.is_floating_point():
                raise
            _compare_one(ours, exact()[at].to(theirs.dtype))


def check(operator, sample, dynamic=False):
    function = _DIRECT.get(operator.name, operator.op)

    def call(args, keywords):
        return function(*args, **keywords)

    def compiled(backend):
        torch._dynamo.reset()
        return _results(torch.compile(call, backend=backend, dynamic=dynamic), operator, sample)

    try:
        expected = _results(call, operator, sample)
    except Exception:
        return Outcome("refused")
    splits, segments = [], mock.Mock(wraps=compiling.Segment)

    def split(*args, make=compiling.Split, **options):
        splits.append(make(*args, **options))
        return splits[-1]

    exact = functools.partial(_results, call, operator, sample, widened=True)
    try:
        with mock.patch.multiple(compiling, Split=split, Segment=segments):
            _compare(compiled(ckw.torch.backend), expected, exact)
    except Exception as error:
        try:
            _compare(compiled("aot_eager"), expected, exact)
        except Exception:
            return Outcome("refused")
        return Outcome("wrong", message=f"{sample.summary()}\n{type(error).__name__}: {error}")
    lacking = tuple(name for each in splits for name in each.lacking)
    return Outcome("mixed" if lacking else "ckw" if segments.called else "none", lacking)


def comparable(dtype):
    """The names of the operators that can be compared in this dtype."""
    known = (name for name, each in OPERATORS.items() if dtype in each.supported_dtypes("cpu"))
    return [name for name in known if not any(word in name for word in _ARBITRARY)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--most", type=int, help="samples of each operator")
    parser.add_argument("--interpreted", action="store_true", help="evaluate the graphs in NumPy, and build nothing")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--part", default="0/1", help="every nth operator, from the ith")
    options, totals = parser.parse_args(), collections.Counter()
    dtype, (part, parts) = getattr(torch, options.dtype), map(int, options.part.split("/"))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with interpreting() if options.interpreted else contextlib.nullcontext():
        for name in [each for each in comparable(dtype) if each in (options.names or OPERATORS)][part::parts]:
            outcomes = [
                check(OPERATORS[name], x, options.dynamic) for x in samples(OPERATORS[name], dtype, options.most)
            ]
            totals.update(counts := collections.Counter(each.kind for each in outcomes))
            print(name, dict(counts), *sorted({x for each in outcomes for x in each.lacking}), flush=True)
            for each in [each for each in outcomes if each.kind == "wrong"][:2]:
                print("   ", each.message[:900].replace("\n", "\n    "), flush=True)
    print(dict(totals))
    raise SystemExit(totals["wrong"] > 0)


if __name__ == "__main__":
    main()
