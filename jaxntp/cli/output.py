"""How commands print their results, on stdout."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from jaxntp.progress import printable

# Markup and emoji codes are off so that users' text, such as a path with brackets, prints as it is.
stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of text.")


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_list(title: str, lines: Sequence[str]) -> None:
    if lines:
        stdout.print(f"\n{title}:", style="bold")
        stdout.print(printable("\n".join(f"- {line}" for line in lines)))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A table whose first column is a label and whose others are right-aligned figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    stdout.print(table, soft_wrap=False)
