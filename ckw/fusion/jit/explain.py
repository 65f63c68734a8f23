"""A program as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ckw.fusion.emit.serial import SerialPlan
from ckw.fusion.graph import MicroOp
from ckw.fusion.graph.indices import Index
from ckw.fusion.graph.shapes import count
from ckw.fusion.graph.steps import Repeat
from ckw.fusion.jit.layout import FusedKernel
from ckw.fusion.lowering.chains.gathering import Chain
from ckw.fusion.lowering.code import Code, Control, Parts, Shared
from ckw.fusion.lowering.nests import Allocation, Nest, Place
from ckw.fusion.lowering.schedule import Schedule
from ckw.ir.sizes import Size, Symbolic, magnitude


def _bytes(size: Size) -> str:
    if isinstance(size, Symbolic):
        return f"{size!r} B"
    count = float(size)
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.4g} {unit}"


def traffic(nest: Nest) -> tuple[dict[Allocation, Size], dict[Allocation, Size]]:
    """The bytes that it reads and writes, taking the caches to hold whatever it reads twice."""

    def touched(accesses: list[tuple[Allocation, Size]]) -> dict[Allocation, Size]:
        counts: dict[Allocation, Size] = {}
        for buffer, size in accesses:
            counts[buffer] = min(counts.get(buffer, 0) + size, buffer.span, key=magnitude)
        return {buffer: size * buffer.dtype.itemsize for buffer, size in counts.items()}

    def elements(at: Index) -> Size:
        return count([var.size for var in at.vars])

    operands = [each for each in (nest.call.inputs if nest.call else ()) if isinstance(each, Place)]
    reads = [(x.buffer, count(x.shape)) for x in operands] + [(x.arg, elements(x.indices[0])) for x in nest.loads]
    landed = count([var.size for var in (*nest.rows, *nest.sweep)])
    return touched(reads), touched([(x.buffer, landed if x.scatters else elements(x.address)) for x in nest.stores])


def _factor(size: Size) -> str:
    return f"({size!r})" if " " in repr(size) else repr(size)


def _loops(step: Schedule) -> str:
    nest = step.nest
    if isinstance(nest, Chain):
        held = (f"{x} ({' x '.join(map(_factor, nest.tiling.shape(x)))})" for x in nest.tiling.windows)
        return f"{len(nest.tiling.nests)} nests, which keep {', '.join(held)} in cache"
    rows, sweep = (" x ".join(_factor(var.size) for var in each) or "1" for each in (nest.rows, nest.sweep))
    if nest.call:
        return f"operator result {rows}"
    if nest.sweep and nest.scatters:
        return f"{rows} rows of {sweep}, each in order"
    if nest.sweep:
        return f"{rows} rows of {sweep}, vectors {'along' if step.along else 'across'} the rows"
    return f"{rows} elements{', in transposed tiles' if step.down else ''}"


def loop_heading(loop: Repeat) -> str:
    rounds = "until it ends" if loop.count is None else f"{loop.count!r} times"
    return f"loop{f' at {loop.name}' * bool(loop.name)}, {rounds}"


def _in_order(plan: SerialPlan) -> list[str]:
    def loops(code: Code, depth: int) -> Iterator[str]:
        for item in (each for each in code if isinstance(each, Control) and not isinstance(each, Parts)):
            is_loop = isinstance(item.step, Repeat)
            if isinstance(item.step, Repeat):
                way = "in parallel" if item is plan.stage.grid or isinstance(item, Shared) else "inside the kernel"
                yield f"{'  ' * depth}{loop_heading(item.step)}: {way}"
            for inner in item.blocks:
                yield from loops(inner, depth + is_loop)

    count = sum(isinstance(each, Nest) for each in plan.stage.items)
    way = "in order" if plan.stage.grid is None else "for iterations that run side by side"
    way += f", shared by {plan.stage.members} cores" * (plan.stage.members > 1)
    return [f"{plan.name}: {count} statement{'s' * (count != 1)} {way}", *loops(plan.stage.code, 1)]


def describe(name: str, kernel: FusedKernel) -> str:
    program, launches = kernel.plan, len(kernel.entries) if kernel.plan.steps else 0
    lines: list[str] = []
    moved: Size = 0
    for step in program.steps:
        if isinstance(step, SerialPlan):
            lines += _in_order(step)
            continue
        nest = step.nest
        work = [
            node.arg.name if node.op is MicroOp.MAP else node.arg[0] if node.op is MicroOp.FOLD else "where"
            for node in nest.nodes
            if node.op in (MicroOp.MAP, MicroOp.FOLD, MicroOp.SELECT)
        ]
        fused = [f"{each} x{times}" if times > 1 else each for each, times in Counter(work).items()]
        title = "_".join(filter(None, (nest.call.name, nest.call.implementation.name))) if nest.call else step.name
        lines += [f"{title}: {_loops(step)}", f"  fused   {', '.join(fused) or 'nothing but the store'}"]
        for verb, sizes in zip(("reads ", "writes"), traffic(nest), strict=True):
            lines.append(
                f"  {verb}  {', '.join(f'{each} ({_bytes(size)})' for each, size in sizes.items()) or 'nothing'}"
            )
            moved += sum(sizes.values())
    scratch = sum(max((x.span for x in block), key=magnitude) * block[0].dtype.itemsize for block in program.scratch)
    made = f"{launches} kernel{'s' * (launches != 1)}"
    if not any(isinstance(each, SerialPlan) for each in program.steps):  # Else the work follows from the data.
        made = f"{program.micro_ops} micro-ops in {program.nests} loop nests became {made}, moving {_bytes(moved)}"
    heading = f"{name}: {made} with {_bytes(scratch)} of temporaries"
    heading += ", besides the operators' own" * any(isinstance(x, Schedule) and x.nest.call for x in program.steps)
    return "\n".join([heading, *lines])
