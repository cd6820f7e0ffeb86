"""Compress a run's model into one file, and prove bounds on the loss of the model decoded from it.

The exit status is 1 if --verify finds a difference, or if every certificate had to be withheld.
"""

from __future__ import annotations

import argparse
from typing import Any

import jaxntp
from jaxntp.cli.devices import add_cluster_flags, set_up_process
from jaxntp.cli.flags import add_step_flag
from jaxntp.cli.output import add_json_flag, print_json, print_table, stdout
from jaxntp.config import Config
from jaxntp.config.checks import require
from jaxntp.errors import UserError
from jaxntp.progress import printable
from jaxntp.runs.folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder; with --verify, a copy of its certificate/ will do")
    moved: dict[str, Any] = {"action": "append", "default": [], "metavar": "SOURCE"}
    parser.add_argument("--data", help="where the run's corpus is now; its fingerprint is checked", **moved)
    parser.add_argument("--test-data", help="the same for a run's data.test", **moved)
    parser.add_argument("--verify", action="store_true", help="recompute a bundle's figures, and write nothing")
    parser.add_argument("--delta", type=float, help="the chance that any of the certificates fails (default: 0.05)")
    parser.add_argument("--steps", type=int, help="of the fine-tune (default: half of the run's, from 50 to 2,000)")
    parser.add_argument("--fsdp", type=int, default=1, metavar="N", help="split the weights over N devices")
    add_step_flag(parser)
    add_json_flag(parser)
    add_cluster_flags(parser)


def run(args: argparse.Namespace) -> int:
    from jaxntp import hosts

    given = {name: value for name in ("step", "delta", "steps") if (value := getattr(args, name)) is not None}
    require(not (args.verify and given), "--verify takes neither --delta nor --steps nor --step.")
    set_up_process(args, *(_configs(RunFolder.at(args.run)) if args.fsdp == 1 else ()))
    action: Any = jaxntp.verify if args.verify else jaxntp.certify
    report = action(args.run, args.data, test_data=args.test_data, fsdp=args.fsdp, progress=True, **given)
    if hosts.is_first():
        (print_json if args.json else _print_verification if args.verify else _print_report)(report)
    return 0 if report["verified" if args.verify else "bounds"] else 1


def _configs(folder: RunFolder) -> list[Config]:
    """None if it cannot be read, which the work itself will explain."""
    try:
        return [folder.read_config()]
    except UserError:
        return []


def _print_verification(report: dict[str, Any]) -> None:
    if report["problems"]:
        stdout.print(printable("\n  ".join(["Not verified:", *report["problems"]])))
        return
    _print_report(report)
    largest = report["largest_difference"]
    stdout.print(f"\nVerified: every hash matches, and no figure differs by more than {largest:.1e}.")


def _print_report(report: dict[str, Any]) -> None:
    from jaxntp.analysis.certifying.assumptions import assumptions
    from jaxntp.study.report.page import rounded_up

    model = report["compressed"]

    def row(bound: dict[str, Any]) -> list[str]:
        errors = (
            "vacuous" if each["vacuous"] else f"{rounded_up(100 * each['value'], 1)}%"
            for each in (bound["top_1_error"], bound["top_10_error"])
        )
        loss = rounded_up(bound["value"], 3 if bound["value"] < 100 else 0) + " vacuous" * bound["vacuous"]
        return [bound["name"], bound["target"], loss, *errors]

    stdout.print(
        f"{model['parameters']:,} parameters in {model['bytes']:,} bytes, "
        f"{8 * model['bytes'] / model['parameters']:.2f} bits each. Losses are nats per token. "
        f"With probability at least 1 - {report['delta']:g}, all of these upper bounds hold:"
    )
    print_table(("certificate", "target", "loss", "top-1 error", "top-10 error"), map(row, report["bounds"]))
    measured = {
        "guessing": min([report["uniform"], *(each["guessing"] for each in report["bounds"])]),
        "unigram model, test split": report["unigram"],
        "the run's own weights, test split": report["test_loss"],
        "compressed model, test split": model["test_loss"],
        "compressed model, training split": model["train_loss"],
    }
    print_table(("measured", "loss"), [(name, f"{loss:.3f}") for name, loss in measured.items() if loss is not None])
    for each in report["bounds"]:
        terms, unit = each["terms"], "documents" if each["target"] == "fresh_documents" else "tokens"
        stdout.print(
            f"{each['name']}: {terms['empirical']:.3f} measured + {terms['gap']:.3f}, from {each['samples']:,} {unit}, "
            f"K = {each['bits']:,.0f} bits, alpha = {each['smoothing']:g}, delta = {each['delta']:.3g}"
        )
    for each in report["withheld"]:
        stdout.print(printable(f"{each['name']} is withheld. {each['reason']}"))
    for title, lines in (("Assumed", assumptions(report["bounds"])), ("Notes", report["notes"])):
        stdout.print(f"\n{title}:", style="bold")
        stdout.print(printable("\n".join(f"- {line}" for line in lines)))
