"""Compress a run's model into one file, and prove bounds on the loss of the model decoded from it.

The exit status is 1 if --verify finds a difference, or if every certificate had to be withheld.
"""

from __future__ import annotations

import argparse
from typing import Any

from jaxntp.cli.corpus import PreparingBar
from jaxntp.cli.devices import add_cluster_flags, join_hosts, keep_compiled_programs
from jaxntp.cli.output import StageBar, add_json_flag, print_json, print_table, printable, stderr, stdout
from jaxntp.config.checks import require

_MOST_STEPS = 10**7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder; with --verify, a copy of its certificate/ will do")
    moved: dict[str, Any] = {"action": "append", "default": [], "metavar": "SOURCE"}
    parser.add_argument("--data", help="where the run's corpus is now; its fingerprint is checked", **moved)
    parser.add_argument("--test-data", help="the same for a run's data.test", **moved)
    parser.add_argument("--verify", action="store_true", help="recompute a bundle's figures, and write nothing")
    parser.add_argument("--delta", type=float, help="the chance that any of the certificates fails (default: 0.05)")
    parser.add_argument("--steps", type=int, help="of the fine-tune (default: half of the run's, from 50 to 2,000)")
    parser.add_argument("--fsdp", type=int, default=1, metavar="N", help="split the weights over N devices")
    add_json_flag(parser)
    add_cluster_flags(parser)


def run(args: argparse.Namespace) -> int:
    delta = 0.05 if args.delta is None else args.delta
    require(1e-100 <= delta < 1, f"--delta is {delta}; it must be at least 1e-100 and below 1.")
    require(0 <= (args.steps or 0) <= _MOST_STEPS, f"--steps is {args.steps}; it must be from 0 to {_MOST_STEPS:,}.")
    require(args.fsdp > 0, f"--fsdp is {args.fsdp}; it must be above 0.")
    require(not args.verify or args.delta is args.steps is None, "--verify takes neither --delta nor --steps.")

    from jaxntp import hosts
    from jaxntp.analysis.certifying import bundle, issuing
    from jaxntp.runs.folder import RunFolder
    from jaxntp.study.report import write_after
    from jaxntp.training.cores import use_cores

    folder = RunFolder.at(args.run)
    found = bundle.find(folder)
    if args.verify:
        require(found is not None, f"{args.run} holds no {bundle.SUMS}. Give a run that was certified, or its bundle.")
    else:
        require(found != folder, f"{args.run} is a certificate's bundle. Add --verify, or give the run.")
        require(folder.holds_run(), f"{args.run} is not a run. Give the --out of a `jaxntp train`.")
    join_hosts(args)
    if args.fsdp == 1 and not (found and args.verify and bundle.changed_files(found)):
        use_cores((found if found and args.verify else folder).read_config())
    keep_compiled_programs()
    with PreparingBar() as preparing, StageBar(shown=hosts.is_first(), before=preparing.close) as bar:
        options = issuing.Options(args.data, args.test_data, args.fsdp, preparing, bar.begin)
        if found is not None and args.verify:
            return _print_verification(issuing.verify(found, options), args.json, hosts.is_first())
        report = issuing.certify(folder, options, delta=delta, steps=args.steps)
    hosts.on_first(lambda: write_after(folder))
    if hosts.is_first():
        (print_json if args.json else _print_report)(report)
        stderr.print(f"The bundle is in {folder.path / bundle.FOLDER}")
    return 0 if report["bounds"] else 1


def _print_verification(verification: Any, as_json: bool, first: bool) -> int:
    problems, report, largest = verification
    if first and as_json:
        print_json({**(report or {}), "verified": not problems, "problems": problems, "largest_difference": largest})
    elif first and problems:
        stdout.print(printable("\n  ".join(["Not verified:", *problems])))
    elif first:
        _print_report(report)
        stdout.print(f"\nVerified: every hash matches, and no figure differs by more than {largest:.1e}.")
    return 1 if problems else 0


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
