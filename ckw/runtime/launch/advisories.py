"""What makes a call slow, each with its remedy. They are kept in `Context.advisories`, and never printed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ckw.runtime.values.staging import Binding

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context


def about_arguments(context: Context, bindings: Sequence[Binding]) -> Iterator[str]:
    for binding in bindings:
        name, view = binding.name, binding.view
        if binding.repacked:
            yield (
                f"'{name}' was copied into the layout that the kernel declares; "
                "pass an aligned array in that layout, or declare it with strided=True"
            )
        elif binding.on_host and not context.shares_host_memory:
            yield f"'{name}' was copied between host and device; keep it on the device with ckw.to_device"
        if view.shape and view.shape[-1] > 1 and abs(view.strides[-1]) > 1:
            yield (
                f"'{name}' has a strided inner axis, so its elements are accessed one by one; pass a C-contiguous array"
            )
        if (type := binding.argument.buffer.type).is_narrow:
            yield (
                f"'{name}' is {type}, which is emulated: each operation converts to float32 and back; "
                "cast tiles to float32 once, after loading"
            )


def about_overlap(name: str) -> str:
    return f"'{name}' was copied because it overlaps another argument; write to a separate array"


def about_constants(size: int) -> str:
    return (
        f"{size} bytes that follow from constants found no room in ckw.constant_cache, "
        "so the constants gain nothing over ordinary arrays; raise ckw.constant_cache.limit"
    )


def about_host(name: str) -> str:
    return f"{name} runs on the host, so the device waits for it and nothing fuses across it; call it less often"


def about_refusal(name: str, refusal: str) -> str:
    lines = [line.strip() for line in refusal.splitlines()]
    cause = next((line for line in lines if "error" in line), lines[0])
    return f"the driver refused the default configuration of '{name}' ({cause}), so another runs; tune to find the best"


def note_builds(context: Context, before: int, name: str) -> None:
    """Adds an advisory if the call that has just ended built anything."""
    if context.stats.builds != before:
        remedy = "if shapes or constants keep changing, use dynamic dimensions and run-time scalars"
        context.advisories = (*context.advisories, f"'{name}' was built for these arguments; {remedy}")


def about_tracing(name: str, doubt: str) -> str:
    return f"'{name}' is traced again on every call, because it {doubt}; do that outside, and pass the result in"
