"""`ckw cache`: the stored tuning results and builds."""

from __future__ import annotations

import argparse
import json
from typing import Any

from ckw.cli.output import command, print_json, print_table
from ckw.runtime.device import binaries
from ckw.runtime.tuning import store
from ckw.runtime.tuning.display import duration


def _arguments(key: dict[str, Any]) -> str:
    return " ".join(
        f"{each['dtype']}{each['shape']}" if isinstance(each, dict) else str(each) for each in key["arguments"]
    )


def list_results(options: argparse.Namespace) -> None:
    """List the stored results."""
    results = store.tuning_results(options.kernel)
    if options.json:
        return print_json(
            [
                {"key": each.key, "best": each.config, "seconds": each.seconds, "default_seconds": each.default_seconds}
                for each in results
            ]
        )
    rows = [
        (
            each.kernel,
            _arguments(each.key),
            each.key["device"]["name"],
            json.dumps(each.config),
            duration(each.seconds) if each.seconds else "unfinished",
        )
        for each in results
    ]
    if rows:
        print_table(("kernel", "arguments", "device", "best", "time"), rows)
    else:
        print("No tuning results are stored.")
    if options.kernel is None and (builds := binaries.sizes()):
        used, limit = sum(builds.values()) / 2**20, binaries.LIMIT_BYTES // 2**20
        print(f"{len(builds)} builds take {used:.1f} of at most {limit} MiB in {binaries.folder()}.")
    return None


def export_results(options: argparse.Namespace) -> None:
    """Write the stored results to one file."""
    print(f"Exported {store.export_tuning(options.file, options.kernel)} results to {options.file}.")


def import_results(options: argparse.Namespace) -> None:
    """Merge exported files into the store."""
    print(f"Imported {store.import_tuning(*options.files)} results.")


def clear_results(options: argparse.Namespace) -> None:
    """Delete stored results and builds."""
    if not options.builds:
        print(f"Deleted {store.clear_tuning(options.kernel)} results.")
    if options.kernel is None:
        print(f"Deleted {binaries.clear()} builds.")


def register(commands: Any) -> None:
    about = "List, export, import or clear stored tuning results, and clear stored builds."
    parser = commands.add_parser("cache", help=about, description=about)
    parser.add_argument("--json", action="store_true", help="list them as JSON")
    parser.set_defaults(run=list_results, kernel=None)
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    exporting = command(actions, "export", export_results)
    exporting.add_argument("file")
    clearing = command(actions, "clear", clear_results).add_mutually_exclusive_group()
    clearing.add_argument("--builds", action="store_true", help="only the builds")
    for each in (command(actions, "list", list_results, json=True), exporting, clearing):
        each.add_argument("--kernel", metavar="NAME", help="only this kernel's")
    command(actions, "import", import_results).add_argument("files", nargs="+")
