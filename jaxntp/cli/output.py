"""Where commands print: results on stdout, progress and log messages on stderr."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

SECONDS_BETWEEN_LINES = 15
"""Of progress, where stderr is a file."""


class _ProgressConsole(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends the `tee` that a run prints to, and the run has yet to save."""
        self.quiet = True


# Markup and emoji codes are off so that users' text, such as a path with brackets, prints as it is.
stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = _ProgressConsole(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


class _Handler(logging.Handler):
    """Says each thing once, although every cell of a sweep opens the corpus and chooses a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        warning, message = record.levelno >= logging.WARNING, record.getMessage()
        if message not in self._said:
            stderr.print("warning: " * warning + message, style="yellow" if warning else None)
        self._said.add(message)


def log_to_stderr() -> None:
    """Show the library's log messages above any progress bar."""
    logger = logging.getLogger("jaxntp")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A table whose first column is a label and whose others are right-aligned figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    stdout.print(table, soft_wrap=False)


def printable(text: str) -> str:
    """Text from a model or a corpus, with the control characters that a terminal would obey spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class StageBar(contextlib.ExitStack):
    """A bar for one stage after another on a terminal, and elsewhere a line now and then."""

    def __init__(self, *, shown: bool = True, before: Callable[[], object] = lambda: None) -> None:
        super().__init__()
        self._shown, self._before, self._printed = shown, before, time.monotonic()

    def begin(self, stage: str, total: int) -> Callable[[int], None]:
        """The function returned is told of each part done."""
        self._before()
        self.close()
        bar = Progress(console=stderr, transient=True, refresh_per_second=2)
        task = bar.add_task(stage, total=total)
        if self._shown and stderr.is_terminal:
            self.enter_context(bar)

        def advance(done: int) -> None:
            bar.advance(task, done)
            if bar.finished:
                self.close()
            elif self._shown and not stderr.is_terminal and time.monotonic() - self._printed >= SECONDS_BETWEEN_LINES:
                stderr.print(f"{stage}: {bar.tasks[0].percentage:.0f}%")
                self._printed = time.monotonic()

        return advance
