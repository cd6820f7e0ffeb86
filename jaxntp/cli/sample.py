"""Continue a prompt with a model."""

from __future__ import annotations

import argparse

import jaxntp
from jaxntp.cli.devices import keep_compiled_programs
from jaxntp.cli.flags import add_step_flag
from jaxntp.cli.output import add_json_flag, print_json
from jaxntp.progress import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a Hugging Face folder or a hub id")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the start of a document (default: none)")
    parser.add_argument("--tokens", type=int, default=128, help="the most tokens to add (default: 128)")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token (default: 0.8)")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw among the K likeliest tokens only")
    parser.add_argument("--seed", type=int, default=0, help="of the random tokens (default: 0)")
    add_step_flag(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    keep_compiled_programs()
    model = jaxntp.load(args.model, step=args.step, progress=True)
    text = model.sample(args.prompt, tokens=args.tokens, temperature=args.temperature, top_k=args.top_k, seed=args.seed)
    if args.json:
        print_json({"prompt": args.prompt, "text": text})
    else:
        print(printable(text))
