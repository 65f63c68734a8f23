"""`ckw show`, `ckw tune` and `ckw export`: the subcommands that write, tune and export a kernel."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from ckw.cl.export import export as export_kernel
from ckw.cl.kernel import Kernel
from ckw.cli import loading
from ckw.cli.output import command, console, print_code, print_json, print_table, progress_bar
from ckw.ir.arguments import ScalarArgument, TensorInfo
from ckw.ir.dump import dump
from ckw.ir.node import Node
from ckw.ir.ops import Op


def _components(kernel: Kernel) -> Iterator[dict[str, Any]]:
    """What became of each component of each argument, then the parameters that are computed from them."""
    numbers = {each.source: each.name for each in kernel.parameters if isinstance(each.source, Node)}
    passed = {
        (node.arg.argument, node.arg.kind, node.arg.axis): name for node, name in numbers.items() if node.op is Op.PARAM
    }
    pointers = {each.source: each.name for each in kernel.parameters}
    named: dict[str, str] = {}
    for position, argument in enumerate(kernel.program.arguments):
        declared: list[tuple[str, int, Any]] = [("value", 0, None)]
        if not isinstance(argument, ScalarArgument):
            info = argument.info
            yield {
                "argument": argument.name,
                "component": "data",
                "folded": None,
                "parameter": pointers.get(argument.buffer),
            }
            declared = [("dim", axis, size) for axis, size in enumerate(info.shape)]
            declared += [("stride", axis, stride) for axis, stride in enumerate(info.strides or ())]
            declared.append(("offset", 0, None if info.dynamic_offset else 0))
        for kind, axis, value in declared:
            parameter = passed.get((position, kind, axis))
            if isinstance(value, str):
                parameter = named.setdefault(value, parameter or "") or None
            folded = value if isinstance(value, int) and not parameter else None
            component = f"{kind}{axis}" if kind in ("dim", "stride") else kind
            yield {"argument": argument.name, "component": component, "folded": folded, "parameter": parameter}
    for node, name in numbers.items():
        if node.op is not Op.PARAM:
            yield {"argument": "", "component": f"computed: {node.args[0]!r}", "folded": None, "parameter": name}


def show(options: argparse.Namespace) -> None:
    """Print a kernel's source, and which components folded. It needs no driver."""
    subject, values, keywords = loading.call(options)
    with loading.users_code():
        kernel = subject if isinstance(subject, Kernel) else subject.emit(*values, **keywords)
    components = list(_components(kernel))
    if options.json:
        parameters = [{"name": each.name, "dtype": each.dtype.name} for each in kernel.parameters]
        data = {"name": kernel.name, "source": kernel.source, "parameters": parameters, "components": components}
        return print_json(data | ({"ir": dump(kernel.program)} if options.ir else {}))
    print_code(*((dump(kernel.program) + "\n", "text") if options.ir else (kernel.source, "c")))

    def fate(each: dict[str, Any]) -> str:
        if each["folded"] is not None:
            return f"folded to {each['folded']}"
        return f"parameter {each['parameter']}" if each["parameter"] else "not passed"

    return print_table(
        ("argument", "component", "became"), [(each["argument"], each["component"], fate(each)) for each in components]
    )


def tune(options: argparse.Namespace) -> None:
    """Find and store the fastest configuration, on random data or .npy files."""
    subject, data, keywords = loading.runnable(options)
    with loading.users_code():
        with progress_bar(options.kernel) as progress:
            report = subject.tune(*data, mode=options.mode, budget=options.budget, progress=progress, **keywords)
    if not options.json:
        return console().print(report)
    trials = {"best": vars(report.best), "default": vars(report.default), "trials": list(map(vars, report.trials))}
    return print_json(
        {"kernel": report.kernel, "device": report.device, "speedup": report.speedup, "notes": report.notes, **trials}
    )


def export(options: argparse.Namespace) -> None:
    """Write a kernel's .cl source, a JSON manifest and a C header that launches it."""
    subject, values, keywords = loading.call(options)
    with loading.users_code():
        if isinstance(subject, Kernel):
            paths = export_kernel(subject, options.output)
        else:
            static = not any(isinstance(each, TensorInfo) and each.has_dynamic_axes for each in values)
            paths = subject.export(
                options.output, *(loading.with_data(values) if options.device and static else values), **keywords
            )
    if options.json:
        return print_json(paths)
    return print(*paths, sep="\n")


def register(commands: Any) -> None:
    parsers = {run.__name__: command(commands, run.__name__, run, json=True) for run in (show, tune, export)}
    for name, parser in parsers.items():
        loading.add_call(parser)
        if name != "tune":
            parser.add_argument("--device", action="store_true", help="write it for the default device, not portably")
    parsers["show"].add_argument("--ir", action="store_true", help="print the simplified IR instead of the source")
    parsers["tune"].add_argument("--mode", choices=("rapid", "normal", "exhaustive"), default="normal")
    parsers["tune"].add_argument("--budget", type=float, metavar="SECONDS", help="the most time to spend")
    parsers["export"].add_argument(
        "-o", "--output", default=".", metavar="FOLDER", help="where to write (default: here)"
    )
