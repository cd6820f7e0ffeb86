"""Train a list or grid of runs over seeds, and write their report. The same command again resumes.

The exit status is 1 if a cell failed.
"""

from __future__ import annotations

import argparse
import contextlib
import signal
from typing import Any

from jaxntp.cli.devices import add_cluster_flags, join_hosts, keep_compiled_programs
from jaxntp.cli.output import add_json_flag, print_json, print_table, printable, stderr, stdout
from jaxntp.cli.train import add_data_flag, data_override
from jaxntp.config.checks import require
from jaxntp.runs.folder import RunFolder
from jaxntp.study.sweeps.design import Sweep, load_sweep, record_sweep
from jaxntp.training.compilers import overlap_collectives


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", metavar="PRESET|FILE.yaml", help="the presets are paper and paper-small")
    parser.add_argument("words", nargs="*", metavar="key=value", help="settings for all runs that do not set their own")
    parser.add_argument("--out", metavar="DIR", help="the sweep's folder or gs:// path")
    add_data_flag(parser)
    parser.add_argument("--seeds", type=_seeds, metavar="0,1,2", help="instead of the file's")
    parser.add_argument("--cell", type=int, metavar="I", help="run this cell alone, from 0, and write no report")
    parser.add_argument("--list", action="store_true", help="print the cells with their indices, and run none")
    add_json_flag(parser)
    add_cluster_flags(parser)


def run(args: argparse.Namespace) -> int:
    sweep = load_sweep(args.sweep, [*args.words, *data_override(args)], args.seeds)
    count = len(sweep.cells)
    require(0 <= (args.cell or 0) < count, f"--cell is {args.cell}, but the cells are 0 to {count - 1}.")
    rows = {
        index: {"index": index, "name": cell.name, "seed": cell.config.train.seed, "folder": cell.folder}
        for index, cell in enumerate(sweep.cells)
        if args.cell in (None, index)
    }
    if args.list:
        _print_cells(list(rows.values()), args.json)
        return 0
    require(args.out is not None, "Give --out DIR, the folder for the sweep's runs.")

    from jaxntp import hosts
    from jaxntp.study.report import write_report
    from jaxntp.study.sweeps.running import Stopped
    from jaxntp.training.cores import use_cores
    from jaxntp.training.inputs import with_absolute_paths

    overlap_collectives()
    join_hosts(args)
    use_cores(*(cell.config for cell in sweep.cells))
    keep_compiled_programs()
    folder = RunFolder.at(args.out)
    sweep = sweep._replace(cells=[cell._replace(config=with_absolute_paths(cell.config, None)) for cell in sweep.cells])
    hosts.on_first(lambda: record_sweep(folder, sweep))
    try:
        for index, row in rows.items():
            row |= _run_cell(folder, sweep, index)
    except Stopped as stop:
        stderr.print("Stopped and saved. The same command resumes.")
        return 128 + (stop.signal or signal.SIGTERM)
    if hosts.is_first():
        _print_cells(list(rows.values()), args.json)
    if args.cell is None and any(row["status"] != "failed" for row in rows.values()):
        hosts.on_first(lambda: stderr.print(f"The report is {write_report(folder)}"))
    return int(any(row["status"] == "failed" for row in rows.values()))


def _run_cell(folder: RunFolder, sweep: Sweep, index: int) -> dict[str, Any]:
    import jax

    from jaxntp import hosts
    from jaxntp.cli.training_progress import ProgressBar
    from jaxntp.study.sweeps.running import is_done, run_cell

    cell = sweep.cells[index]
    if is_done(folder, cell, sweep.lengths):
        return {"status": "skipped"}
    if index and cell.name != sweep.cells[index - 1].name:
        jax.clear_caches()  # or every run's programs would stay in memory
    with ProgressBar(printable(cell.name), brief=True) if hosts.is_first() else contextlib.nullcontext() as bar:
        if hosts.is_first():
            stderr.print(printable(f"cell {index} of 0 to {len(sweep.cells) - 1}: {cell.folder}"), style="bold")
        reason = run_cell(folder, cell, sweep.lengths, bar)
    if reason is not None and hosts.is_first():
        stderr.print(printable(f"cell {index} failed: {reason}"), style="yellow")
    return {"status": "finished"} if reason is None else {"status": "failed", "reason": reason}


def _print_cells(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        return print_json({"cells": rows})
    columns = [key for key in ("name", "seed", "index", "status") if key in rows[0]]
    print_table(columns, [[printable(str(row[key])) for key in columns] for row in rows])
    for row in (row for row in rows if "reason" in row):
        stdout.print(printable(f"Cell {row['index']} ({row['name']}, seed {row['seed']}) failed: {row['reason']}"))
    return None


def _seeds(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers, such as 0,1,2") from None
