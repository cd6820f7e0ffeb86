"""Write report.html for a run or a sweep, with its figures as PNG and PDF and its tables as CSV in report/."""

from __future__ import annotations

import argparse

import jaxntp
from jaxntp.cli.flags import add_positionals
from jaxntp.cli.output import stdout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_positionals(parser, jaxntp.report, "folder")


def run(args: argparse.Namespace) -> None:
    stdout.print(f"The report is {jaxntp.report(args.folder, progress=True)}")
