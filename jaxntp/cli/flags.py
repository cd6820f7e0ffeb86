"""Flags that several commands have: which checkpoint, which text, and how it is read."""

from __future__ import annotations

import argparse
import json
import typing
from typing import Any

from jaxntp.config.data import READER_KEYS, Format, Quoting, TextUnit


def add_step_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=int, metavar="N", help="the run's checkpoint to use (default: the newest)")


def add_interval_flags(parser: argparse.ArgumentParser, unit: str, limit: str) -> None:
    parser.add_argument("--delta", type=float, help="the chance that anything proved is false (default: 0.05)")
    parser.add_argument("--width", type=float, help=f"stop scoring once the interval is this narrow, in {unit}")
    parser.add_argument("--weight-limit", type=int, metavar="L", help=f"a document weighs as at most L {limit}")
    parser.add_argument("--length", type=int, metavar="TOKENS", help="the window (default: the run's, or 512)")
    parser.add_argument("--fsdp", type=int, default=1, metavar="N", help="split the weights over N devices")


def add_data_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", action="append", metavar="SOURCE", help="the same as data.train; may be repeated")


def data_override(args: argparse.Namespace) -> list[str]:
    return [f"data.train={json.dumps(args.data, ensure_ascii=False)}"] if args.data else []


def whole_numbers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers with commas between") from None


def add_reader_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading text")
    group.add_argument("--format", choices=typing.get_args(Format), help="how to read files (auto: by extension)")
    group.add_argument(
        "--field", help="the field that holds the text, as in doc.text, or a column's number (default: text)"
    )
    group.add_argument("--quoting", choices=typing.get_args(Quoting), help="none: the quotes in a table are text")
    group.add_argument("--encoding", help="the files' encoding (default: utf-8)")
    group.add_argument(
        "--documents",
        choices=typing.get_args(TextUnit),
        help="what a document is in plain text (auto: a file, but long files are cut when there are under 10)",
    )
    group.add_argument("--skip-bad", action="store_true", default=None, help="leave out and count unreadable records")


def reader_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {key: getattr(args, key) for key in READER_KEYS}
