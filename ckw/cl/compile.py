"""The pipeline from a traced program to its source: simplify, lower, render."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckw import templates
from ckw.cl import resources, x86
from ckw.cl.alignment import Alignments, array_extent
from ckw.cl.code import Line
from ckw.cl.expressions import Speller
from ckw.cl.helpers import Helpers
from ckw.cl.kernel import Entry, Kernel, Parameter
from ckw.cl.lower import Lowering
from ckw.cl.names import Names
from ckw.cl.narrow import Widths, of_all
from ckw.cl.origins import Origins
from ckw.cl.schedule import Scheduler
from ckw.cl.split import split_vectors
from ckw.cl.syntax import extended_vectors, type_name, widest_vector
from ckw.cl.target import MAX_LANES, Target
from ckw.ir.dead import remove_dead
from ckw.ir.edges import split_edges
from ckw.ir.node import Node, postorder
from ckw.ir.ops import Op
from ckw.ir.program import Program, Stage
from ckw.ir.separate import Separator
from ckw.ir.simplify import simplify
from ckw.ir.statements import Atomic, Buffer, Intrinsic, Loop, Raw, operands, reads, synchronises, walk, writes
from ckw.ir.types import F64, U8

_COMPONENT_ORDER = ("value", "dim", "stride", "offset")


@dataclass(frozen=True)
class _Lowered:
    """One function, and the stages that it serves."""

    stages: list[Stage]
    lowering: Lowering
    lines: list[Line]
    widths: Widths
    alignments: Alignments
    has_own_vectors: bool  # And the compiler must be told so.

    @property
    def inputs(self) -> list[Buffer | Node]:
        memory = [buffer for buffer in self.lowering.buffers if buffer.space in ("global", "image")]
        return [*memory, *self.lowering.values.parameters]


def optimise(program: Program, target: Target) -> Program:
    done, separator = {}, Separator(program)
    for stage, *_ in _by_body(program):
        shared, requirements = stage.bindings.body, (*program.requirements, *stage.bindings.requirements)
        stage = simplify(stage, requirements)
        if (body := split_edges(stage.body)) is not stage.body:
            stage = simplify(replace(stage, body=body), requirements)
        done[shared] = replace(stage, body=remove_dead(split_vectors(separator.body(stage.body), target)))
    stages = (replace(done[each.bindings.body], name=each.name, bindings=each.bindings) for each in program.stages)
    return separator.program(replace(program, stages=tuple(stages)))


def _by_body(program: Program) -> list[list[Stage]]:
    groups: dict[object, list[Stage]] = {}
    for stage in program.stages:
        groups.setdefault(stage.bindings.body, []).append(stage)
    return list(groups.values())


def generate(program: Program, target: Target, choices: Mapping[str, tuple[Any, ...]], wide: bool = False) -> Kernel:
    """The kernel for an optimised program."""
    helpers, names, origins, groups = Helpers(target), Names(), Origins(), _by_body(program)
    distinct = [stages[0] for stages in groups]
    nodes = [set(postorder(node for each in walk(stage.body) for node in operands(each))) for stage in distinct]
    contracts = program.contract or not any(_must_round(node) for used in nodes for node in used)
    lowered = []
    for stages, used in zip(groups, nodes, strict=True):
        widths, alignments = Widths(wide), Alignments(wide, [stage.bindings for stage in stages])
        lowering = Lowering(target, Speller(target, helpers, contracts), helpers, widths, alignments)
        hinted = target.vectorises_items and not target.subgroups and any(node.lanes > 1 for node in used)
        lowered.append(_Lowered(stages, lowering, lowering.stage(stages[0], used), widths, alignments, hinted))
    titles = [names.take("_".join(filter(None, (program.name, stage.name)))) for stage in distinct]
    inputs = sorted({source: None for each in lowered for source in each.inputs}, key=_position)
    named = {source: names.take(_parameter_name(source)) for source in inputs}
    entries, functions = zip(
        *(_function(program, each, title, named, names, origins) for each, title in zip(lowered, titles, strict=True)),
        strict=True,
    )
    by_body = {stage.bindings.body: entry for stage, entry in zip(distinct, entries, strict=True)}
    uses = [(each.widths, stage.bindings) for each in lowered for stage in each.stages]

    types = {type for each in lowered for type in each.lowering.values.types}
    statements = [statement for stage in distinct for statement in walk(stage.body)]
    intrinsics = {each.helper for each in statements if isinstance(each, Intrinsic)}
    needs = {
        "subgroups": any("sub_group" in each for each in intrinsics),
        "subgroup_shuffle": "sub_group_shuffle" in intrinsics,
        "wgmma": "wgmma" in intrinsics,
        "float64": F64 in types,
        "int64_atomics": any(isinstance(each, Atomic) and each.value.type.size == 8 for each in statements),
        "images": any(isinstance(source, Buffer) and source.space == "image" for source in inputs),
    }
    code = templates.render(
        "source.cl.j2",
        builtins=x86.declarations("".join(helpers.definitions.values())) if target.lacks_x86_builtins else (),
        helpers=helpers.definitions.values(),
        contracts=contracts,
        functions=functions,
    )
    wide_vectors = widest_vector(code) > (target.vector_bytes if target.path == "cpu" else 32)
    unrolls = any(isinstance(each, Loop) and each.unroll for each in statements)
    extended = extended_vectors(code) if target.most_lanes(U8) > MAX_LANES else []
    source = templates.render("pragmas.cl.j2", **needs, unrolls=unrolls, wide_vectors=wide_vectors, extended=extended)
    source += code
    features = frozenset(name for name, needed in needs.items() if needed)
    widen = functools.partial(generate, program, target, choices, wide=True)
    kernel = Kernel(
        program,
        target,
        *origins.extract(source),
        tuple(by_body[stage.bindings.body].bound(stage.bindings) for stage in program.stages),
        features,
        of_all((widths.check, bindings) for widths, bindings in uses),
        widen,
        choices,
        of_all((widths.overflow_check, bindings) for widths, bindings in uses),
        frozenset(buffer for each in lowered for buffer in each.alignments.assumed),
    )
    sys.audit("ckw.kernel", kernel)  # `ckw check` listens, to find the kernels of a script.
    return kernel


def _must_round(node: Node) -> bool:
    """Whether a driver could fuse it with a neighbour, even one inside a function, unless told not to."""
    return node.type.kind == "f" and node.op in (Op.ADD, Op.SUB, Op.MUL)


def _components(node: Node) -> list[Node]:
    return [each for each in postorder([node]) if each.op is Op.PARAM]


def _position(source: Buffer | Node) -> tuple[float, ...]:
    """By argument: its pointer, its own components, then what is computed from them. Scratch comes last."""
    if isinstance(source, Buffer):
        return (float("inf") if source.argument is None else source.argument, -1)
    first = _components(source)[0].arg
    return first.argument, source.op is not Op.PARAM, _COMPONENT_ORDER.index(first.kind), first.axis


def _parameter_name(source: Buffer | Node) -> str:
    if isinstance(source, Buffer):
        return f"{source.name}_{'img2d' if source.space == 'image' else 'ptr'}"
    if source.op in (Op.PARAM, Op.HOISTED):
        return str(source.arg)
    inner = source.args[0]
    if source.op is Op.CAST and inner.op in (Op.PARAM, Op.HOISTED, Op.NAMED):
        return str(inner.arg)
    return source.hint or inner.hint or f"from_{'_'.join(str(each.arg) for each in _components(source))}"


def _function(
    program: Program, lowered: _Lowered, title: str, named: dict[Buffer | Node, str], names: Names, origins: Origins
) -> tuple[Entry, dict[str, Any]]:
    stage, lowering = lowered.stages[0], lowered.lowering
    leaves = lowering.buffers | lowering.values.parameters
    read = frozenset(place for each in walk(stage.body) for place in reads(each) if isinstance(place, Buffer))
    written = frozenset(place for each in walk(stage.body) for place in writes(each) if isinstance(place, Buffer))
    may_alias = {buffer for pair in program.in_place for buffer in pair}
    if any(map(synchronises, walk(stage.body))):  # `restrict` would promise that no other work-item writes them.
        may_alias |= written
    parameters = tuple(
        Parameter(name, leaves[source].type.stored.dtype, source) for source, name in named.items() if source in leaves
    )
    items = tuple(axis.count.arg for axis in stage.items) if stage.groups or stage.items else None
    with names.scope():
        for raw in (statement for statement in walk(stage.body) if isinstance(statement, Raw)):
            names.avoid(" ".join(part for part in raw.parts if isinstance(part, str)))
        arrays = {buffer: names.take(buffer.name) for buffer in lowering.buffers if buffer not in named}
        texts = {leaves[source]: name for source, name in (named | arrays).items() if source in leaves}
        body = Scheduler(names, texts, origins).block(lowered.lines)
    entry = Entry(
        title,
        parameters,
        tuple(axis.count for axis in stage.grid or stage.groups),
        items,
        read,
        written,
        resources.array_bytes(arrays, "local"),
        resources.array_bytes(arrays, "private") + resources.bytes_across_barriers(stage.body),
        resources.work(stage.body),
        lowering.offsets,
    )
    function = {
        "name": title,
        "has_own_vectors": lowered.has_own_vectors,
        "items": items if items is None else (*items[::-1], 1, 1, 1)[:3],
        "parameters": [
            {
                "name": each.name,
                "type": type_name(leaves[each.source].type),
                "space": each.source.space if isinstance(each.source, Buffer) else None,
                "written": each.source in written,
                "restrict": each.source not in may_alias,
            }
            for each in parameters
        ],
        "arrays": [
            {
                "name": name,
                "type": type_name(each.type),
                "space": each.space,
                **array_extent(each, lowering.target),
            }
            for each, name in arrays.items()
        ],
        "body": body,
    }
    return entry, function
