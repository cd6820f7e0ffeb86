"""What the commands that read text share: the reader's flags, the progress display and the summary of a corpus."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import time
import typing
from typing import Any

from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from jaxntp.cli.output import SECONDS_BETWEEN_LINES, stderr
from jaxntp.config.data import READER_KEYS, DataConfig, Format, TextUnit


def add_reader_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading text")
    group.add_argument("--format", choices=typing.get_args(Format), help="how to read files (auto: by extension)")
    group.add_argument("--field", help="the field or column that holds the text (default: text)")
    group.add_argument("--encoding", help="the files' encoding (default: utf-8)")
    group.add_argument(
        "--documents",
        choices=typing.get_args(TextUnit),
        help="what a document is in plain text (auto: a file, but long files are cut when there are under 10)",
    )
    group.add_argument("--skip-bad", action="store_true", default=None, help="leave out and count unreadable records")


def with_reader_flags(config: DataConfig, args: argparse.Namespace) -> DataConfig:
    """`config`, with the flags that were given in place of its keys."""
    given = {key: getattr(args, key) for key in READER_KEYS if getattr(args, key) is not None}
    return dataclasses.replace(config, **given)


class PreparingBar(contextlib.ExitStack):
    """A `jaxntp.data.Progress`: a bar on a terminal until it is closed, and elsewhere a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: Progress | None = None
        self._stage: str | None = None
        self._printed = time.monotonic()

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stderr.is_terminal:
            self._draw(stage, done, total)
        elif time.monotonic() - self._printed >= SECONDS_BETWEEN_LINES:
            stderr.print(f"{stage}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB")
            self._printed = time.monotonic()

    def _draw(self, stage: str, done: int, total: int) -> None:
        if self._bar is None or not self._bar.live.is_started:
            columns = TextColumn("{task.description}"), BarColumn(20), DownloadColumn(), TimeRemainingColumn()
            self._bar = self.enter_context(Progress(*columns, console=stderr, transient=True, refresh_per_second=4))
            self._task, self._stage = self._bar.add_task(stage, total=total), stage
        if stage != self._stage:
            self._bar.reset(self._task, description=stage)
            self._stage = stage
        self._bar.update(self._task, completed=done, total=total)


def documents_lines(name: str, described: dict[str, Any]) -> list[str]:
    """Of one entry of a corpus record's `splits`."""
    lengths = described["lengths"]
    lines = [
        f"{name}: {described['documents']:,} documents, {described['tokens']:,} tokens; "
        f"length p10 {lengths['p10']:,}, median {lengths['p50']:,}, p90 {lengths['p90']:,}, "
        f"p99 {lengths['p99']:,}, longest {lengths['p100']:,}"
    ]
    if described["duplicates"]:
        lines.append(f"  exact copies of another document: {described['duplicates']:,}")
    if described["dependent_pieces"]:
        lines.append(f"  pieces of a long file, which are not independent: {described['dependent_pieces']:,}")
    return lines


def rows_line(described: dict[str, Any], packing: str) -> str:
    return (
        f"rows ({packing}): {described['rows']:,} of {described['row_length']:,} tokens; "
        f"{described['truncated_share']:.1%} of the tokens lost to truncation, {described['padding_share']:.1%} padding"
    )


def print_corpus(record: dict[str, Any]) -> None:
    """Summarize `Corpus.record()` on stderr."""
    tokenizer, splits = record["tokenizer"], record["splits"]
    own = splits["tokenizer"]["documents"]
    lines = [
        f"tokenizer: {tokenizer['kind']}, {tokenizer['vocab_size']:,} tokens"
        + f", trained on {own:,} documents set aside for it" * bool(own),
        *documents_lines("train", splits["train"]),
        *documents_lines("test", splits["test"]),
        rows_line(record, record["packing"]),
    ]
    stderr.print("\n".join(lines))
