"""Turn text into a memory-mapped token store, which any command then takes as a SOURCE."""

from __future__ import annotations

import argparse
import typing

import jaxntp
from jaxntp.cli.flags import add_flags, add_positionals, arguments
from jaxntp.cli.output import add_json_flag, print_json, stdout
from jaxntp.config.data import Packing
from jaxntp.training.corpus_summary import documents_lines, rows_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_positionals(parser, jaxntp.prepare, "sources")
    add_flags(parser, jaxntp.prepare, "out")
    add_flags(parser.add_mutually_exclusive_group(), jaxntp.prepare, "tokenizer", "vocab_size")
    add_flags(parser.add_mutually_exclusive_group(), jaxntp.prepare, "share", "join")
    add_flags(parser, jaxntp.prepare)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    if args.tokenizer is not None:
        args.vocab_size = None  # its default is for a tokenizer that is trained
    made = jaxntp.prepare(**arguments(args, jaxntp.prepare))
    if args.json:
        print_json(made)
        return
    if args.share:
        counts = ", ".join(f"{made[key]:,} {key}" for key in ("files", "documents", "tokens"))
        stdout.print(f"share {made['share']} of {made['shares']}: {counts}. When all are done, give --join instead.")
        return
    lines = [
        *documents_lines(args.out, made),
        *(line for name, each in made["held_out"].items() for line in documents_lines(f"{args.out}:{name}", each)),
        f"tokenizer: {made['tokenizer']['kind']}, {made['tokenizer']['vocab_size']:,} tokens",
        *(rows_line(made[packing], packing) for packing in typing.get_args(Packing)),
        f"fingerprint: {made['fingerprint']}",
    ]
    stdout.print("\n".join(lines))
