"""Test that no output of a model depends on a later token. The exit status is 1 if one does."""

from __future__ import annotations

import argparse
import functools
import logging

import jaxntp
from jaxntp.cli.devices import keep_compiled_programs
from jaxntp.cli.output import add_json_flag, print_json, stdout
from jaxntp.config.checks import require

_log = logging.getLogger(__name__)

_LENGTH = 512
_WORK = 1e12
"""Parameters times tokens, which sets how many positions are tried by default."""
_LEAST_CUTS = 16
_MAX_LOGITS = 2**28


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A run folder, a Hugging Face folder or a hub id.")
    parser.add_argument(
        "--length", type=int, help=f"Tokens in a sequence. By default, the model's context, up to {_LENGTH}."
    )
    parser.add_argument(
        "--cuts", type=int, metavar="K", help="How many positions to try. By default all, unless the model is big."
    )
    parser.add_argument(
        "--attention",
        choices=("auto", "reference", "blocked", "pallas", "cudnn", "splash"),
        help="The attention kernel. By default, the model's own.",
    )
    parser.add_argument("--seed", type=int, default=0, help="Seeds the random tokens. Default: 0.")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    import jax

    from jaxntp.analysis.causality import audit_causality
    from jaxntp.model import decoder
    from jaxntp.model.execution import Execution

    keep_compiled_programs()
    model = jaxntp.load(args.model, progress=True)
    config, length = model.config, min(max(model.context, 2), _LENGTH) if args.length is None else args.length
    longest = _MAX_LOGITS // max(config.vocabulary, 2**13)
    require(2 <= length <= longest, f"--length is {length}; for this model it must be from 2 to {longest}.")
    config.check_length(length)
    cuts = max(_LEAST_CUTS, int(_WORK / (decoder.count_params(config) * length))) if args.cuts is None else args.cuts
    logits = jax.jit(
        functools.partial(decoder.logits, config=config, execution=Execution(args.attention or config.attention))
    )

    _log.info("changing later tokens in a row of %d", length)
    audit = audit_causality(
        lambda ids: logits(model.params, ids=ids), config.vocabulary, length, rows=1, cuts=cuts, seed=args.seed
    )
    if args.json:
        leak = audit.leak and audit.leak._asdict()
        print_json({"causal": audit.causal, "length": length, **vars(audit), "leak": leak})
    elif audit.leak is not None:
        stdout.print(
            f"Not causal: the output at position {audit.leak.output} depends on the token at position "
            f"{audit.leak.token}, counting from 0. It moved by {audit.largest_change:.2g} of its size."
        )
    else:
        moved = f"by more than rounding ({audit.largest_change:.2g} of its size)" if audit.largest_change else "at all"
        stdout.print(f"Causal: no earlier output moved {moved}, at {audit.cuts} of {length - 1} positions tried.")
        if audit.cuts < length - 1:
            stdout.print(f"A leak between two neighbours could lie elsewhere; --cuts {length - 1} tries them all.")
    return 0 if audit.causal else 1
