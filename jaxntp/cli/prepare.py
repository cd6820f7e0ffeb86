"""Turn text into a memory-mapped token store, which any command then takes as a SOURCE."""

from __future__ import annotations

import argparse
import typing

import jaxntp
from jaxntp.cli.flags import add_reader_flags, reader_flags
from jaxntp.cli.output import add_json_flag, print_json, stdout
from jaxntp.config import DataConfig, ModelConfig
from jaxntp.config.data import Packing
from jaxntp.training.corpus_summary import documents_lines, rows_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a file, folder or glob of text or token shards, here or in gs://; or hf: or tfds:NAME[/CONFIG][:SPLIT]",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder, or a gs:// path")
    tokenizer = parser.add_mutually_exclusive_group()
    tokenizer.add_argument(
        "--tokenizer", metavar="T", help="a file, a folder, a hub id or `bytes` (default: train one)"
    )
    tokenizer.add_argument(
        "--vocab-size",
        type=int,
        default=ModelConfig().vocabulary,
        metavar="N",
        help="the size of the tokenizer to train (default: %(default)s)",
    )
    parser.add_argument(
        "--seq-len",
        type=int,
        default=DataConfig.seq_len,
        metavar="N",
        help="the row length for which the summary gives truncation and padding (default: %(default)s)",
    )
    array = parser.add_mutually_exclusive_group()
    array.add_argument(
        "--share", type=_share, metavar="I/N", help="prepare only the I-th of N shares of the files, from 0"
    )
    array.add_argument("--join", action="store_true", help="make the corpus from its finished shares")
    add_reader_flags(parser)
    add_json_flag(parser)


def _share(text: str) -> tuple[int, int]:
    share, _, shares = text.partition("/")
    if not (share.isdecimal() and shares.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form I/N, such as 0/8")
    return int(share), int(shares)


def run(args: argparse.Namespace) -> None:
    tokenizer = {"vocab_size": args.vocab_size} if args.tokenizer is None else {"tokenizer": args.tokenizer}
    options = {"seq_len": args.seq_len, "share": args.share, "join": args.join, **tokenizer, **reader_flags(args)}
    made = jaxntp.prepare(args.sources, args.out, progress=True, **options)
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
