"""The `ckw` command. It exits with 0 on success, 1 if the work failed or found a fault, and 2 for wrong usage."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from ckw.cli import cache, check, demo, devices, kernels, tools
from ckw.errors import Error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ckw", description="Write, read, check, tune and export OpenCL kernels.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (demo, devices, kernels, tools, check, cache):
        module.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options) or 0)
    except Error as error:
        print(f"ckw: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
