"""Turn text into a memory-mapped token store, which any command then takes as a SOURCE."""

from __future__ import annotations

import argparse
from pathlib import Path

from jaxntp.cli.corpus import PreparingBar, add_reader_flags, documents_lines, rows_line, with_reader_flags
from jaxntp.cli.output import add_json_flag, print_json, stdout
from jaxntp.config import DataConfig, ModelConfig
from jaxntp.config.checks import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a file, folder, glob or tfds:NAME[/CONFIG][:SPLIT]"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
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
    add_reader_flags(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from jaxntp.data import describe_documents, describe_packings, load_tokenizer, prepare

    require("://" not in args.out, f"{args.out} is not a local folder. Prepare on a local disk and copy the result.")
    config = with_reader_flags(DataConfig(seq_len=args.seq_len), args)
    tokenizer = args.vocab_size if args.tokenizer is None else load_tokenizer(args.tokenizer)
    with PreparingBar() as bar:
        store = prepare(args.sources, Path(args.out).expanduser(), config, tokenizer, bar)
    described, manifest = describe_documents(store.documents), store.manifest
    packings = describe_packings(store.documents, config.seq_len)
    if args.json:
        print_json(described | {key: manifest[key] for key in ("fingerprint", "tokenizer", "left_out")} | packings)
        return
    lines = [
        *documents_lines(args.out, described),
        f"tokenizer: {manifest['tokenizer']['kind']}, {manifest['tokenizer']['vocab_size']:,} tokens",
        *(rows_line(rows, packing) for packing, rows in packings.items()),
        f"fingerprint: {store.fingerprint}",
    ]
    stdout.print("\n".join(lines))
