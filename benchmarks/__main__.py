"""Runs the benchmark modules that are named, or all of them, and prints a table for each."""

import importlib
import pkgutil
import sys

from rich.console import Console
from rich.table import Table

import benchmarks
import ckw
from benchmarks.harness import cells


def main(names):
    modules = (each.name for each in pkgutil.iter_modules(benchmarks.__path__))
    known = [name for name in modules if not name.startswith("_") and name != "harness"]
    if unknown := set(names) - set(known):
        sys.exit(f"no benchmark named {', '.join(unknown)}; there are {', '.join(known)}")
    console = Console(width=None if sys.stdout.isatty() else 170)
    context = ckw.context()
    console.print(f"{context.device.name}, {context.device.platform.version}, path {context.target.path}", markup=False)
    for name in names or known:
        table = Table("work", "ckw", "peers", "ratio", "target", "note", title=name)
        try:
            for row in importlib.import_module(f"benchmarks.{name}").run():
                table.add_row(*cells(row))
        finally:  # A failure does not cost the rows before it.
            console.print(table)


main(sys.argv[1:])
