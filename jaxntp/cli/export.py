"""Write a `llama` or `gpt2` run, with its tokenizer, as a folder that transformers loads."""

from __future__ import annotations

import argparse

import jaxntp
from jaxntp.cli.flags import add_step_flag
from jaxntp.cli.output import add_json_flag, print_json, stdout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty local folder")
    add_step_flag(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    written = jaxntp.export(args.run, args.out, step=args.step, progress=True)
    if args.json:
        print_json(written)
    else:
        stdout.print(f"Wrote {written['out']}: {', '.join(written['files'])}")
