"""Train and score one cell of a sweep. Every host calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxntp import data, hosts
from jaxntp.config import Config
from jaxntp.errors import UserError
from jaxntp.runs.folder import RunFolder, write_whole
from jaxntp.runs.language_model import LanguageModel
from jaxntp.study.sweeps.design import FORMAT_VERSION, Cell
from jaxntp.study.sweeps.results import FAILURE, GROUPS, SCORES
from jaxntp.training.attention import choose_execution
from jaxntp.training.evaluation import evaluate
from jaxntp.training.mesh import build_mesh
from jaxntp.training.run import Watcher, train
from jaxntp.training.scoring import score_lengths

_GAP_TOKENS = 2**23
"""Of each split. A larger one is sampled."""


class Stopped(Exception):
    """A signal stopped a cell, which has been saved."""

    def __init__(self, signal: int | None) -> None:
        self.signal = signal


def is_done(sweep: RunFolder, cell: Cell, lengths: Sequence[int]) -> bool:
    def look() -> bool:
        run = RunFolder(sweep.path / cell.folder)
        return (run.path / SCORES).exists() and set(lengths) <= set(run.read_json(SCORES)["asked_lengths"])

    return all(hosts.gather(hosts.together(look)))


def run_cell(sweep: RunFolder, cell: Cell, lengths: Sequence[int], watcher: Watcher | None) -> str | None:
    """Why the cell failed, if it did. The reason is kept beside its folder until it succeeds."""
    run, failure = RunFolder(sweep.path / cell.folder), sweep.path / f"{cell.folder}{FAILURE}"
    try:
        outcome = train(cell.config, run.path, watcher)
        if outcome.summary is None:
            raise Stopped(outcome.signal)
        scores = _scores(outcome.model, run.read_config(), cell.config, lengths)
        hosts.on_first(lambda: run.write_json(SCORES, scores))
    except (UserError, OSError, RuntimeError, ValueError, MemoryError) as error:
        # A device or a disk fails on one host alone, and the others would be left waiting in a step.
        if jax.process_count() > 1 and (not isinstance(error, UserError) or isinstance(error.__cause__, OSError)):
            raise
        reason = str(error).strip()[:1000] or type(error).__name__
        hosts.on_first(lambda: _note_failure(failure, reason))
        return reason
    hosts.on_first(lambda: failure.unlink(missing_ok=True))
    if any(hosts.gather(outcome.signal)):
        raise Stopped(outcome.signal)
    return None


def _note_failure(file: Any, reason: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    write_whole(file, reason.encode(errors="replace") + b"\n")


def _scores(model: LanguageModel, config: Config, asked: Config, lengths: Sequence[int]) -> dict[str, Any]:
    """The test loss at each length, and both splits at the training length, in groups of documents."""
    assert model.run is not None
    folder, mesh = model.run.path, build_mesh(asked.mesh, config.model)
    corpus = hosts.together(lambda: data.reopen_corpus(folder, config.data))
    readable = [
        length for length in sorted({*lengths, config.eval_len}) if length <= (config.model.max_positions or length)
    ]
    # The model that `score_lengths` compiles for, so that the training length is compiled once.
    shape = dataclasses.replace(config.model, attention="auto")
    execution = choose_execution(shape, config.data.seq_len, mesh)

    def by_group(documents: data.Documents) -> dict[str, list[float]]:
        total = data.training_rows(documents, config.data.seq_len, config.data.packing).tokens
        documents = documents.select(slice(max(GROUPS, len(documents) * _GAP_TOKENS // total)))
        nats, tokens = np.zeros((2, GROUPS))
        for group in np.unique(groups := documents.hashes % np.uint64(GROUPS)):
            rows = data.scoring_rows(documents.select(groups == group), config.data.seq_len, config.data.packing)
            score = evaluate(model.params, shape, rows, execution)
            nats[group], tokens[group] = score.loss * score.tokens, score.tokens
        return {"nats": nats.tolist(), "tokens": tokens.tolist()}

    return {
        "format_version": FORMAT_VERSION,
        "asked_lengths": list(lengths),
        "results": score_lengths(model, corpus.test, readable, config.data, mesh),
        "train": by_group(corpus.train),
        "test": by_group(corpus.test),
    }
