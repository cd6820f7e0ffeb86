"""`certify` and `verify`."""

from __future__ import annotations

import logging
import os
from typing import Any

from etils import epath

from jaxntp import hosts
from jaxntp.analysis.certifying import bundle, issuing
from jaxntp.api.calling import Sources, as_json, calling, sources
from jaxntp.config.checks import require, require_whole
from jaxntp.runs.folder import RunFolder
from jaxntp.study.report import write_after

_log = logging.getLogger(__name__)
_MOST_STEPS = 10**7


def certify(
    run: epath.PathLike,
    data: Sources = None,
    *,
    test_data: Sources = None,
    step: int | None = None,
    delta: float = 0.05,
    steps: int | None = None,
    fsdp: int = 1,
    progress: bool = False,
) -> dict[str, Any]:
    """Compress a run's model into its `certificate/`, and prove bounds on the loss of the model decoded from there.

    Gives `{uniform, unigram, bounds: [{name, kind, target, value, ...}], withheld, ...}`. All the bounds hold together
    with probability 1 - `delta`. `data` and `test_data` say where the run's text is, if it has moved. `step` chooses
    the checkpoint, and `steps` is the length of the fine-tune.
    """
    require(1e-100 <= delta < 1, f"--delta is {delta}; it must be at least 1e-100 and below 1.")
    require_whole("--steps", steps, 0, _MOST_STEPS)
    with calling(progress):
        folder, options = _folder(run), _options(data, test_data, fsdp)
        require(
            bundle.find(folder) != folder, f"{folder.path} is a certificate's bundle. Add --verify, or give the run."
        )
        require(folder.holds_run(), f"{folder.path} is not a run. Give the --out of a `jaxntp train`.")
        report = issuing.certify(folder, options, step=step, delta=float(delta), steps=steps)
        hosts.on_first(lambda: write_after(folder))
        _log.info("The bundle is in %s", folder.path / bundle.FOLDER)
    return as_json(report)


def verify(
    run: epath.PathLike, data: Sources = None, *, test_data: Sources = None, fsdp: int = 1, progress: bool = False
) -> dict[str, Any]:
    """Recompute the figures of a run's `certificate/`, or of a copy of that, and write nothing.

    Gives what `certify` does, with `verified`, `problems` and `largest_difference`.
    """
    with calling(progress):
        folder, options = _folder(run), _options(data, test_data, fsdp)
        found = bundle.find(folder)
        require(
            found is not None, f"{folder.path} holds no {bundle.SUMS}. Give a run that was certified, or its bundle."
        )
        assert found is not None
        problems, report, largest = issuing.verify(found, options)
    return as_json({**(report or {}), "verified": not problems, "problems": problems, "largest_difference": largest})


def _folder(run: epath.PathLike) -> RunFolder:
    require(isinstance(run, str | os.PathLike), f"A {type(run).__name__} is not a run. Give a Run, or its folder.")
    return RunFolder.at(run)


def _options(data: Sources, test_data: Sources, fsdp: int) -> issuing.Options:
    require_whole("--fsdp", fsdp, 1, 2**20)
    return issuing.Options(sources(data), sources(test_data), fsdp)
