"""`sweep`."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from jaxntp.api.arguments import Sources, calling, sources
from jaxntp.config.checks import require, require_whole
from jaxntp.config.loading import dotted
from jaxntp.runs.folder import RunFolder
from jaxntp.study.sweeps.design import load_sweep, read_sweep

_log = logging.getLogger(__name__)


def sweep(
    design: epath.PathLike,
    out: epath.PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: Sources = None,
    seeds: Iterable[int] | None = None,
    cell: int | None = None,
    list: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Train the runs of a sweep preset or YAML file in `out`, and write their report. The same call again resumes.

    Gives `{cells: [{index, name, seed, folder, status}]}`; a cell that failed has its `reason`, and stops no other.
    One that is finished has a `headline`, as a run's summary does, with its `delta`; together they hold at 95%.
    `overrides` are for all runs that do not set their own. `cell` runs one alone, and `list` none.
    """
    with calling(progress):
        given = dotted(overrides) | ({"data.train": listed} if (listed := sources(data)) else {})
        planned = load_sweep(os.fspath(design), given, None if seeds is None else [*seeds])
        require_whole("--cell", cell, 0, len(planned.cells) - 1)
        rows: dict[int, dict[str, Any]] = {
            index: {"index": index, "name": each.name, "seed": each.config.train.seed, "folder": each.folder}
            for index, each in enumerate(planned.cells)
            if cell in (None, index)
        }
        if not list:
            require(out is not None, "Give --out DIR, the folder for the sweep's runs.")
            assert out is not None

            from jaxntp import hosts  # A list of the cells needs no JAX.
            from jaxntp.study.report import write_report
            from jaxntp.study.sweeps.runner import run_sweep

            folder = RunFolder.at(out)
            for row, status in zip(rows.values(), run_sweep(folder, planned, rows), strict=True):
                row |= status
            if cell is None and any(row["status"] != "failed" for row in rows.values()):
                hosts.on_first(lambda: _log.info("The report is %s", write_report(folder)))
            hosts.together(lambda: _add_headlines(rows.values(), folder))
    return {"cells": [*rows.values()]}


def _add_headlines(rows: Iterable[dict[str, Any]], folder: RunFolder) -> None:
    from jaxntp.study.sweeps import proved

    share = proved.share(read_sweep(folder))
    for row in rows:
        if row["status"] != "failed":
            row["headline"] = proved.read(RunFolder(folder.path / row["folder"]), share)
