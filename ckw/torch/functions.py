"""`ckw.torch.function`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ckw.errors import ArgumentError
from ckw.fusion.api import Fused, vjp
from ckw.fusion.jit.witness import witness


def function(fused: Callable[..., Any], backward: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A function of tensors that PyTorch's autograd goes through, from a fused function or an operator.

    With `backward(g, *arguments)`, any function of tensors will do, such as one that launches your own kernel. `g` is
    nested like its result. `backward` gives a gradient or None for each positional argument, and gets the keywords too.

    >>> import ckw
    >>> cube = function(ckw.fuse(lambda x: x * x * x))
    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> torch.autograd.grad(cube(x).sum(), x)
    (tensor([ 3., 12.]),)
    """
    if not callable(fused) or not (backward is None or callable(backward)):
        raise ArgumentError(f"ckw.torch.function takes functions, but got {fused!r} and backward={backward!r}")
    if backward is None and not isinstance(fused, Fused):
        raise ArgumentError(f"{fused!r} is not fused, so it needs backward=, a function that gives its gradients")

    def call(*args: Any, **keywords: Any) -> Any:
        leaves, nesting = pytree.tree_flatten((args, keywords))
        record = _Call(fused, backward, nesting, torch.is_grad_enabled())
        results = _Node.apply(record, *leaves)
        return pytree.tree_unflatten(results, record.result_nesting)

    # Tracing ckw's own Python would gain nothing, so a compiled model's graph ends here.
    return torch.compiler.disable(functools.update_wrapper(call, fused, updated=()))  # type: ignore[no-any-return]


@dataclass
class _Call:
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None
    nesting: Any
    is_recorded: bool  # By autograd.
    result_nesting: Any = None


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _versions(leaves: Sequence[Any]) -> list[int]:
    return [each._version for each in leaves if isinstance(each, torch.Tensor) and not each.is_inference()]


class _Node(torch.autograd.Function):  # type: ignore[misc]
    """Takes the leaves of the arguments, and gives those of the result."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *leaves: Any) -> tuple[Any, ...]:
        (args, keywords), versions = pytree.tree_unflatten([*map(_detached, leaves)], call.nesting), _versions(leaves)
        with torch.set_grad_enabled(call.is_recorded):  # So that a parameter which is no argument shows up.
            results, call.result_nesting = pytree.tree_flatten(call.forward(*args, **keywords))
        if call.is_recorded and any(getattr(each, "requires_grad", False) for each in results):
            raise ArgumentError("the function used a tensor that requires a gradient; pass that as an argument")
        if not (call.is_recorded and any(ctx.needs_input_grad)):
            return tuple(results)
        if versions != _versions(leaves):
            raise ArgumentError("the function wrote to an argument, which its gradient needs as it was; pass a copy")
        ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in leaves))
        ctx.others = [
            x.copy("K") if type(x) is np.ndarray else None if isinstance(x, torch.Tensor) else x for x in leaves
        ]
        ctx.floats = [at for at, x in enumerate(results) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        ctx.call = call
        if isinstance(call.forward, Fused) and call.backward is None:
            given = [
                _detached(x) if isinstance(x, torch.Tensor) else y for x, y in zip(leaves, ctx.others, strict=True)
            ]
            ctx.holds = witness(call.forward, *pytree.tree_unflatten(given, call.nesting))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        call, saved = ctx.call, zip(ctx.saved_tensors, ctx.others, strict=True)
        leaves = [other if tensor is None else tensor.detach() for tensor, other in saved]
        wanted = [at for at, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        args, keywords = pytree.tree_unflatten(leaves, call.nesting)
        if call.backward is None:
            if not ctx.holds(args, keywords):
                raise ArgumentError(
                    "something that the function reads has changed since its call; pass it as an argument"
                )
            pullback = _pullback(call.forward, call.nesting, tuple(wanted), tuple(ctx.floats))
            found = dict(zip(wanted, pullback([cotangents[at].detach() for at in ctx.floats], *leaves), strict=True))
        else:
            g = pytree.tree_unflatten([*map(_detached, cotangents)], call.result_nesting)
            found = _by_leaf(call.backward(g, *args, **keywords), args, wanted)
        return None, *map(found.get, range(len(leaves)))


def _by_leaf(gradients: Any, args: Sequence[Any], wanted: Sequence[int]) -> dict[int, Any]:
    """What a hand-written backward returned, for the wanted leaves of the arguments."""
    gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
    if len(gradients) != len(args):
        raise ArgumentError(
            f"backward must give a gradient for each of {len(args)} arguments, but gave {len(gradients)}"
        )
    leaves: list[Any] = []
    for gradient, argument in zip(gradients, args, strict=True):
        nesting = pytree.tree_structure(argument)
        leaves += [None] * nesting.num_leaves if gradient is None else nesting.flatten_up_to(gradient)
    if max(wanted) >= len(leaves):
        raise ArgumentError("a keyword argument needs a gradient, which backward cannot give; pass it by position")
    return {at: torch.as_tensor(leaves[at]) for at in wanted if leaves[at] is not None}


class _Pullback(Fused[..., Any]):
    """From the gradients of the result's `floats` and the leaves of the arguments, to those of the `wanted` leaves."""

    def __init__(self, forward: Fused, nesting: Any, wanted: Sequence[int], floats: Sequence[int]) -> None:
        super().__init__(forward, f"grad_{forward.__name__}")
        self._nesting, self._wanted, self._floats = nesting, wanted, floats
        self._parameters = ["g"]

    def _body(self, cotangents: Any, *leaves: Any) -> Any:
        def of_wanted(*chosen: Any) -> list[Any]:
            swapped = dict(zip(self._wanted, chosen, strict=True))
            args, keywords = pytree.tree_unflatten([swapped.get(*each) for each in enumerate(leaves)], self._nesting)
            results = pytree.tree_leaves(Fused._body(self, *args, **keywords))
            return [results[at] for at in self._floats]

        return vjp(of_wanted, *(leaves[at] for at in self._wanted))[1](cotangents)


_pullback = functools.lru_cache(maxsize=256)(_Pullback)
