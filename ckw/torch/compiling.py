"""The back end. PyTorch makes forward and backward graphs of its core operators, and each is split and run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from ckw.errors import ArgumentError
from ckw.runtime.api import context
from ckw.torch import table
from ckw.torch.segments import Segment
from ckw.torch.splitting import Split
from ckw.torch.weights import Weight

Role = Literal["inference", "forward", "backward"]


def backend(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="ckw")` calls. Every `mode` does the same.

    With `options={"freeze": True}`, weights are taken not to change wherever checking that would take time.

    >>> import torch
    >>> torch.compile(lambda x: (x * 2).relu(), backend=backend)(torch.tensor([-1.0, 2.0]))
    tensor([0., 4.])
    """
    if unknown := {*(options or {})} - {"freeze"}:
        raise ArgumentError(f"the ckw back end has no option {min(unknown)!r}; its only one is 'freeze'")
    compiler = functools.partial(_Graph, frozen=bool((options or {}).get("freeze")), lacking=set())
    compile_all: Callable[..., Callable[..., Any]] = aot_autograd(
        inference_compiler=lambda graph, _: compiler(graph, "inference"),
        fw_compiler=lambda graph, _: compiler(graph, "forward"),
        bw_compiler=lambda graph, _: compiler(graph, "backward"),
        decompositions=table.decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )
    return compile_all(module, inputs)


def _weights(module: GraphModule) -> Iterator[Node]:
    """The inputs that are a model's parameters or buffers, and that the graph leaves as they are."""
    about, inputs = TracingContext.get().fw_metadata, module.graph.find_nodes(op="placeholder")
    if len(inputs) == len(about.input_info):  # Tensor subclasses and effects bring further inputs.
        yield from (inputs[at] for at in about.static_input_indices if not about.input_info[at].mutates_data)


class _Graph:
    """A forward graph and its backward one share the set of operators that are `lacking`."""

    def __init__(self, module: GraphModule, role: Role, frozen: bool, lacking: set[str]) -> None:
        visible = TracingContext.get().fw_metadata.num_forward if role == "forward" else None
        split = Split(module, context().target.float64, visible, takes_saved=role == "backward")
        self._weights = {each: Weight(each, frozen) for each in _weights(module)} if role == "inference" else {}
        lacking.update(split.lacking)
        self._lacking = sorted(lacking)
        self._boxed_call = True  # PyTorch then calls it with one list.
        self._has_segments = split.has_segments
        self._run = split.joined(lambda part: Segment(role, part, self._weights)).forward

    @functools.cached_property
    def _advisories(self) -> tuple[str, ...]:
        found = []
        if self._lacking:
            found.append(
                f"PyTorch runs {', '.join(self._lacking)}, so the device waits for it and nothing fuses across it"
            )
        if count := sum(each.is_compared for each in self._weights.values()):
            found.append(
                f"{count} weights are compared with copies on every call, as their memory is not PyTorch's alone; "
                "clone them, or compile with options={'freeze': True}"
            )
        return tuple(found)

    def __call__(self, values: list[Any]) -> Any:
        results, current = self._run(*values), context()
        # Those that start with a name are about a segment or its arguments, which are not the user's.
        others = [each for each in current.advisories if self._has_segments and not each.startswith("'")]
        current.advisories = (*others, *self._advisories)
        return results
