"""Exports a kernel as OpenCL C, a JSON manifest and a C header that runs it with no Python."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ckw import templates
from ckw.cl import includes, pieces
from ckw.cl.alignment import BOUNDARY
from ckw.cl.folder import Folder, marked
from ckw.cl.host import HostCode, host_type
from ckw.cl.kernel import Entry, Handwritten, Kernel, local_sizes, merged, supplied
from ckw.cl.names import Names
from ckw.cl.narrow import NARROW_LIMIT, WIDE_LIMIT, Magnitude, fits
from ckw.cl.options import build_options
from ckw.cl.syntax import NARROW_NAMES, comment_lines, string_literal
from ckw.errors import ArgumentError, LimitError
from ckw.ir.arguments import Component, ScalarArgument
from ckw.ir.node import Node, postorder
from ckw.ir.ops import Op
from ckw.ir.statements import Buffer
from ckw.ir.types import BF16, BY_NAME, INDEX

MANIFEST_VERSION = 1
# What the header's own code, or a C++ compiler, would mistake for something else.
_HEADER_WORDS = """
k queue status wide stage new delete class this template namespace operator public protected friend virtual
using try catch throw export mutable explicit typename and or not xor bitand bitor compl nullptr errno assert I y0 y1
"""


def _cpu_features(kernel: Kernel) -> list[str]:
    target = kernel.target
    vnni = "avx512_vnni" if "avx512" in target.x86 and "avx512_vnni" in target.dots else "avx_vnni"
    used = {
        name for name, instruction in ((vnni, "vpdpbusd"), ("avx512_bf16", "dpbf16ps")) if instruction in kernel.source
    }
    return sorted(target.x86 | used)


def export(
    kernel: Kernel,
    folder: str | os.PathLike[str],
    work_groups: Mapping[str, Sequence[int]] | None = None,
    config: Mapping[str, Any] | None = None,
    *,
    data: Mapping[str, NDArray[Any]] | None = None,
    anonymous: bool = False,
) -> list[Path]:
    """Writes NAME.cl, NAME.json and NAME.h into `folder`, and returns their paths.

    `work_groups` has sizes by stage name, in NumPy order; the driver chooses for the rest. `config` is recorded in the
    manifest. `data` has the memory of some arguments by name, which goes into .bin files. An `anonymous` kernel, such
    as a lambda's, is named after its contents.

    >>> import ckw, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     [path.name for path in export(ckw.KernelWriter("nothing").emit(), folder)]
    ['nothing.cl', 'nothing.json', 'nothing.h']
    """
    if "wgmma" in kernel.features:
        raise LimitError(f"'{kernel.name}' uses wgmma, which only ckw's runtime can load; export it for the gpu path")
    if isinstance(kernel, Handwritten):
        kernel = _self_contained(kernel)
    data, claims = data or {}, Folder(Path(folder))
    if anonymous or kernel.name == "<lambda>":
        described = repr([(each["name"], each.get("shape"), each.get("strides")) for each in _inputs(kernel, {})])
        name = marked(kernel.name, [kernel.source.encode(), described.encode(), *(x.tobytes() for x in data.values())])
    else:
        name = claims.stem(kernel.name)
    files = claims.data_files(name, data)
    inputs = _inputs(kernel, files)
    padded = not isinstance(kernel, Handwritten) or kernel.padded
    code = HostCode(_leaves(kernel, inputs))
    scratch = [
        each.source for each in kernel.parameters if isinstance(each.source, Buffer) and each.source.argument is None
    ]
    memory = {buffer: f"k->scratch[{number}]" for number, buffer in enumerate(scratch)}
    memory |= {each["buffer"]: each["name"] for each in inputs if "buffer" in each}
    offsets = [
        f"{each['name']} % {BOUNDARY // (buffer.type.size * buffer.parts)} == 0"
        for each in inputs
        for buffer in kernel.aligned
        if each.get("component") == (buffer.argument, "offset", 0)
    ]
    wide = kernel.wide if any(kernel.size_check) or offsets or not fits(kernel.size_check, {}) else kernel
    wide = wide if wide.source != kernel.source else kernel
    stages: list[dict[str, Any]] = [
        _stage(stage.name, entry, wide_entry, (work_groups or {}).get(stage.name), code, memory) | {"padded": padded}
        for stage, entry, wide_entry in zip(kernel.program.stages, kernel.entries, wide.entries, strict=True)
    ]
    for stage in stages:
        stage["parameters"] = merged(stage["parameters"], _supplied(kernel, inputs, code))
    checks = [(code(each.condition), each.message) for each in kernel.program.requirements]
    sizes = [
        {"name": each.name, "dtype": each.type.dtype.name, "bytes": f"{code(each.size)} * {each.type.size}"}
        for each in scratch
        if each.size
    ]
    usual = " && ".join([f"{_magnitude(kernel.size_check, code) or 0} < {NARROW_LIMIT}.0", *offsets])
    if any(wide.overflow_check):
        checks.append((f"{_magnitude(wide.overflow_check, code)} < {WIDE_LIMIT}.0", "no index may overflow 64 bits"))
    sources = [each.source for each in dict.fromkeys((kernel, wide))]
    options = [{"option": each.text, "if": each.needs} for each in build_options(kernel.source)]
    header = templates.render(
        "export.h.j2",
        name=name,
        inputs=inputs,
        sources=[[string_literal(line) for line in source.splitlines(keepends=True)] for source in sources],
        stages=stages,
        options=options,
        pieces=pieces,
        definitions=code.definitions,
        checks=[(test, " ".join(comment_lines(message))) for test, message in checks + code.checks],
        scratch=sizes,
        apart=_apart(kernel, inputs),
        bfloat=BF16 in code.types,
        needs_wide=f"!({usual})" if wide is not kernel else None,
    )
    manifest = {
        "format": "ckw-export",
        "version": MANIFEST_VERSION,
        "name": name,
        "kernel": kernel.name,
        "source": f"{name}.cl",
        "paths": kernel.target.paths,
        "cpu_features": _cpu_features(kernel),
        "build_options": options,
        "config": dict(config or {}),
        "arguments": [
            {key: value for key, value in each.items() if key not in ("buffer", "component")} for each in inputs
        ],
        "definitions": {name: value for _, name, value in code.definitions},
        "requirements": [{"condition": test, "message": message} for test, message in checks + code.checks],
        "source_check": usual if wide is not kernel else None,
        "scratch": sizes,
        "stages": stages,
    }
    texts = {"cl": kernel.source, "json": json.dumps(manifest, indent=2, default=str) + "\n", "h": header}
    paths = [Path(folder, f"{name}.{suffix}") for suffix in texts]
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path, text in zip(paths, texts.values(), strict=True):
            path.write_text(text, "utf-8")
        for argument, file in files.items():
            paths.append(Path(folder, file))
            data[argument].tofile(paths[-1])
    except OSError as error:
        raise ArgumentError(f"cannot export to {folder}: {error.strerror}") from None
    return paths


def _self_contained(kernel: Handwritten) -> Handwritten:
    if includes.other_options(kernel.options):
        raise ArgumentError(f"'{kernel.name}' has build options, which an export cannot carry; use constants=")
    made = replace(kernel, source=includes.inlined(kernel.source, kernel.options), options=(), widen=lambda: made)
    return made


def _apart(kernel: Kernel, inputs: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """The pairs of tensors that would overlap if they were given one buffer, and must not."""
    arguments = kernel.program.arguments
    used = {each.source for each in kernel.parameters}
    whole = {x.buffer for x in arguments if not isinstance(x, ScalarArgument) and not x.info.dynamic_offset}
    tensors = [each for each in inputs if each.get("buffer") in used & whole and 0 not in each["shape"]]
    return [
        (a["name"], b["name"])
        for a, b in itertools.combinations(tensors, 2)
        if (a["written"] or b["written"])
        and kernel.program.in_place.isdisjoint([(a["buffer"], b["buffer"]), (b["buffer"], a["buffer"])])
    ]


def _magnitude(bound: Magnitude, code: HostCode) -> str:
    terms = ([repr(float(factor)), *(f"fabs((double){code(atom)})" for atom in term)] for term, factor in bound.items())
    return " + ".join(map(" * ".join, terms))


def _inputs(kernel: Kernel, files: Mapping[str, str]) -> list[dict[str, Any]]:
    """The parameters of the launch function: each argument, and after a tensor, whatever it declares to be dynamic."""
    names, found, axes_seen = Names(), [], set()
    names.avoid(_HEADER_WORDS)
    written = {buffer for entry in kernel.entries for buffer in entry.writes}

    def add(wish: str, type: str, **details: Any) -> None:
        found.append({"name": names.take(wish), "type": type, **details})

    for position, argument in enumerate(kernel.program.arguments):
        name = argument.name
        if isinstance(argument, ScalarArgument):
            add(
                name,
                "const void *" if argument.type.kind == "V" else host_type(argument.type),
                component=(position, "value", 0),
            )
            continue
        info, buffer = argument.info, argument.buffer
        layout = {
            "dtype": info.dtype.name,
            "shape": info.shape,
            "strides": info.strides,
            "image": buffer.space == "image",
        }
        add(name, "cl_mem", buffer=buffer, **layout, written=buffer in written)
        found[-1] |= {"file": files[name]} if name in files else {}
        for axis, size in enumerate(info.shape):
            if size is None or (isinstance(size, str) and size not in axes_seen):
                axes_seen.add(size)
                add(size or f"{name}_dim{axis}", "int64_t", component=(position, "dim", axis))
        for axis, stride in enumerate(info.strides or ()):
            if stride is None:
                add(f"{name}_stride{axis}", "int64_t", component=(position, "stride", axis))
        if info.dynamic_offset:
            add(f"{name}_offset", "int64_t", component=(position, "offset", 0))
    for each in supplied(kernel).values():
        if not isinstance(each.value, Node):
            add(each.name, "cl_sampler", sampler=asdict(each.value))
    return found


def _supplied(kernel: Kernel, inputs: list[dict[str, Any]], code: HostCode) -> dict[int, dict[str, Any]]:
    samplers = (each["name"] for each in inputs if "sampler" in each)
    return {
        position: {
            "name": each.name,
            "type": "local",
            "bytes": f"{code(each.value)} ? {code(each.value)} : 1",
            "value": "NULL",
        }
        if isinstance(each.value, Node)
        else {"name": each.name, "type": "cl_sampler", "value": next(samplers)}
        for position, each in supplied(kernel).items()
    }


def _leaves(kernel: Kernel, inputs: list[dict[str, Any]]) -> dict[Node, str]:
    given = {each["component"]: each["name"] for each in inputs if "component" in each}
    roots = [each.source if isinstance(each.source, Node) else each.source.size for each in kernel.parameters]
    roots += [count for entry in kernel.entries for count in entry.counts]
    roots += [each.condition for each in kernel.program.requirements] + local_sizes(kernel)

    def spell(node: Node) -> str:
        component: Component = node.arg
        argument = kernel.program.arguments[component.argument]
        name = given.get((component.argument, component.kind, component.axis))
        if isinstance(argument, ScalarArgument):
            return f"ckw_round_{NARROW_NAMES[node.type]}({name})" if node.type.is_narrow else str(name)
        return str(name or argument.info.shape[component.axis])  # A static size that was left unfolded.

    return {node: spell(node) for node in postorder(filter(None, roots)) if node.op is Op.PARAM}


def _stage(
    name: str, entry: Entry, wide: Entry, group: Sequence[int] | None, code: HostCode, memory: Mapping[Buffer, str]
) -> dict[str, Any]:
    parameters: list[dict[str, Any]] = []
    for each, widened in zip(entry.parameters, wide.parameters, strict=True):
        if isinstance(each.source, Buffer):
            parameters.append({"name": each.name, "type": "cl_mem", "value": memory[each.source]})
            continue
        type, value = each.source.type, code(each.source)
        if type.kind in "cV":  # C cannot cast to these, so they go by address.
            address = f"&{value}" if type.kind == "c" else value
            parameters.append({"name": each.name, "type": "bytes", "bytes": type.size, "value": address})
            continue
        value = f"ckw_{NARROW_NAMES[type]}_bits({value})" if type.is_narrow else value
        parameters.append({"name": each.name, "type": host_type(BY_NAME[each.dtype.name]), "value": value})
        if widened.dtype != each.dtype:
            parameters[-1]["wide_type"] = host_type(INDEX)
    return {
        "stage": name,
        "function": entry.name,
        "parameters": parameters,
        "counts": [code(count) for count in entry.counts],
        "counts_are": "work-items" if entry.items is None else "groups",
        "work_group": list(entry.items if entry.items is not None else group or ()),
        "offsets": entry.offsets,
    } | ({"wide_offsets": wide.offsets} if wide.offsets != entry.offsets else {})
