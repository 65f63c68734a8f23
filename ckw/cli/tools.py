"""`ckw debug`, `ckw profile` and `ckw assembly`: the subcommands that look inside one call."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from ckw.cl.kernel import Kernel
from ckw.cli import loading
from ckw.cli.output import command, console, print_code, print_json
from ckw.errors import ArgumentError
from ckw.ir.arguments import TensorInfo
from ckw.runtime.device.context import context
from ckw.runtime.tools.assembly import of_kernel


def debug(options: argparse.Namespace) -> None:
    """Print one work-item's values beside a kernel's lines, and the accesses that went astray."""
    subject, data, keywords = loading.runnable(options)
    with loading.users_code():
        print(subject.debug(*data, **keywords | {"item": options.item}))


def _item(text: str) -> int | tuple[int, ...]:
    try:
        return tuple(map(int, text.split(","))) if "," in text else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or coordinates such as 2,5") from None


def profile(options: argparse.Namespace) -> None:
    """Print each stage's time, bytes and operations, against the device's bandwidth and peak."""
    subject, data, keywords = loading.runnable(options)
    with loading.users_code():
        found = subject.profile(*data, **keywords)
    if options.json:
        print_json(dataclasses.asdict(found) | {"seconds": found.seconds})
    else:
        console().print(found)
    if options.plot:
        try:
            found.plot().figure.savefig(options.plot)
        except (OSError, ValueError) as error:
            raise ArgumentError(f"cannot write the plot to {options.plot}: {error}") from None


def assembly(options: argparse.Namespace) -> None:
    """Print the machine code or PTX that the default device's driver makes of a kernel."""
    subject, values, keywords = loading.call(options)
    with loading.users_code():
        if isinstance(subject, Kernel):
            text = of_kernel(context(), subject)
        else:
            static = not any(isinstance(each, TensorInfo) and each.has_dynamic_axes for each in values)
            text = subject.assembly(*(loading.with_data(values) if static else values), **keywords)
    print_code(text, "ptx" if "\n.target " in text else "c-objdump")


def register(commands: Any) -> None:
    loading.add_call(parser := command(commands, "debug", debug))
    parser.add_argument("--item", type=_item, default=0, help="the work-item's number, or its coordinates as in 2,5")
    loading.add_call(parser := command(commands, "profile", profile, json=True))
    parser.add_argument("--plot", metavar="FILE", help="also draw the roofline, into a .png, .svg or .pdf file")
    loading.add_call(command(commands, "assembly", assembly))
