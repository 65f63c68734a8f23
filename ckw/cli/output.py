"""How the subcommands declare themselves and print."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.syntax import Syntax
from rich.table import Table


def command(
    commands: Any, name: str, run: Callable[[argparse.Namespace], Any], json: bool = False
) -> argparse.ArgumentParser:
    """A subcommand that is described by the docstring of its function."""
    parser: argparse.ArgumentParser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def console() -> Console:
    """Names and messages are users' text, so nothing is read as markup."""
    plain = Console(markup=False, highlight=False, emoji=False)
    plain.width = plain.width if plain.is_terminal else 160
    return plain


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console().print(table)


def print_code(code: str, language: str = "c") -> None:
    if console().is_terminal:
        console().print(Syntax(code.rstrip(), language, theme="ansi_dark", word_wrap=True), "")
    else:
        print(code)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields the function to call with (done, total). The bar goes to stderr, which keeps stdout for results."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
