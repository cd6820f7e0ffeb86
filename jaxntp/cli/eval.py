"""Score a model on its run's test split or on other text, in nats per predicted token."""

from __future__ import annotations

import argparse
import typing

import jaxntp
from jaxntp.cli.devices import add_cluster_flags, set_up_process
from jaxntp.cli.flags import add_reader_flags, add_step_flag, reader_flags, whole_numbers
from jaxntp.cli.output import add_json_flag, print_json, print_table, stdout
from jaxntp.config.data import Packing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a Hugging Face folder or a hub id")
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="SOURCE",
        help="text to score, a plain text file as one stream; of the run's own corpus, the test split. May be repeated",
    )
    parser.add_argument(
        "--lengths", type=whole_numbers, metavar="64,128", help="window lengths (default: the model's whole context)"
    )
    parser.add_argument("--stride", type=int, metavar="N", help="start a window every N tokens (default: its length)")
    parser.add_argument("--packing", choices=typing.get_args(Packing), help="truncate scores only documents' starts")
    parser.add_argument("--keep-seen", action="store_true", help="also score text that the run was trained on")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="of the products (default: by model.dtype)"
    )
    parser.add_argument("--batch-size", type=int, metavar="ROWS", help="changes the memory used, not the result")
    parser.add_argument("--fsdp", type=int, default=1, metavar="N", help="split the weights over N devices")
    add_step_flag(parser)
    add_json_flag(parser)
    add_reader_flags(parser)
    add_cluster_flags(parser)


def run(args: argparse.Namespace) -> None:
    from jaxntp import hosts

    set_up_process(args)
    names = ("stride", "step", "packing", "keep_seen", "dtype", "batch_size", "fsdp")
    options = {name: getattr(args, name) for name in names}
    scored = jaxntp.evaluate(args.model, args.data, args.lengths, progress=True, **options, **reader_flags(args))
    if hosts.is_first() and args.json:
        print_json(scored)
    elif hosts.is_first():
        formats = {
            "length": ",",
            "loss": ".4f",
            "perplexity": ",.2f",
            "bits_per_byte": ".4f",
            "tokens": ",",
            "dtype": "",
        }
        rows = [
            ["-" if row[key] is None else format(row[key], form) for key, form in formats.items()]
            for row in scored["results"]
        ]
        print_table(("length", "loss (nats)", "perplexity", "bits per byte", "tokens", "products"), rows)
        for row in scored["results"]:
            stdout.print(row["cut"])
