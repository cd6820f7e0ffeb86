"""Take a `wsd` run back to the start of its decay, so that it can go on as a longer one."""

from __future__ import annotations

import logging

from etils import epath

from jaxntp import data
from jaxntp.config import Config
from jaxntp.runs import metrics
from jaxntp.runs.checkpoints import saved_steps
from jaxntp.runs.folder import RunFolder, write_whole
from jaxntp.training import attention, optimizer_record

_log = logging.getLogger(__name__)

_COPIED = (metrics.NAME, attention.RECORD, optimizer_record.RECORD)
_MOVED = ("summary.json", "scores.json", "certificate", "report.html", "report", "sample.txt")
"""All that describes the last weights. The summary goes first, because it marks a run as finished."""


def rewind(run: RunFolder, stored: Config, corpus: data.Corpus) -> None:
    """What the decay gave becomes a run of its own, in `shorter/STEPS`. If this is killed, it can be done again."""
    flat = stored.train.last_flat_step or 0
    decayed = [f"checkpoints/{step}" for step in saved_steps(run.path) if step > flat]
    if not decayed and not run.is_finished():
        return
    shorter = RunFolder(run.path / "shorter" / str(stored.train.steps))
    (shorter.path / "checkpoints").mkdir(parents=True, exist_ok=True)
    write_whole(shorter.path / "checkpoints" / ".keep", b"")  # an object store has no empty folders to move into
    corpus.save(shorter.path)
    shorter.write_config(stored)
    for name in _COPIED:
        if (run.path / name).exists() and not shorter.is_finished():
            write_whole(shorter.path / name, (run.path / name).read_bytes())
    for name in (*_MOVED, *decayed):
        if (run.path / name).exists():
            _replace(shorter.path / name, run.path / name)
    _log.info(
        "lengthening the run from before its decay; the run of %d steps is in %s", stored.train.steps, shorter.path
    )


def _replace(old: epath.Path, new: epath.Path) -> None:
    """An `old` one is left by a rewind that was killed, after which the same steps were taken again."""
    if old.is_dir():
        old.rmtree()
    new.replace(old)
