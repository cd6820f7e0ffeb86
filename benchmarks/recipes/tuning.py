"""The same greedy search, of the same number of trials, for the recipe and for its baseline."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Settings = dict[str, Any]
Move = Sequence[Settings]
"""Alternatives to the best settings so far. All are tried, and the best is kept if it is better."""


class Times(NamedTuple):
    """In place of a value: the one so far, multiplied."""

    factor: float


class Search(NamedTuple):
    steps: int
    """About as many as the settings will be judged at."""
    start: Settings
    moves: Sequence[Move]


def _either(key: str, *values: Any) -> Move:
    return [{key: value} for value in values]


def _around(key: str, factor: float) -> Move:
    return _either(key, Times(factor), Times(1 / factor))


_START = {"train.schedule": "wsd", "model.rope_base": 1000.0, "train.warmup_steps": 20, "train.beta2": 0.95}
_START |= {"model.init_variance": 1.0}
_UNTIED = {"model.tie_embeddings": False, "model.embedding_std": 1.0, "train.embedding_rate_ratio": 8.0}
_SMALLER_START = _either("model.embedding_std", 0.02), _either("model.init_variance", 1 / 3)

SEARCHES = {
    "adamw": Search(
        1000,
        _START | {"train.learning_rate": 0.01},
        [
            [_UNTIED, _UNTIED | {"model.zero_init": True}],
            _either("model.heads", 2),
            _around("train.learning_rate", 1.6),
            _either("train.weight_decay", 0.02, 0.25),
            _either("train.warmup_steps", 100),
            _either("train.beta1", 0.8),
            _either("train.beta2", 0.99),
            _either("train.decay_share", 0.4, 1.0),
            _around("train.learning_rate", 1.3),
            *_SMALLER_START,
            _either("train.embedding_rate_ratio", 3.2, 20.0),
            _either("model.rope_base", 100.0),
            _either("train.schedule", "cosine"),
        ],
    ),
    "recipe": Search(
        400,
        _START
        | {"model.block": "modern", "model.mlp_width": 184, "train.optimizer": "muon", "train.warmup_steps": 5}
        | {"train.learning_rate": 0.015, "train.embedding_rate_ratio": 8.0, "train.beta1": 0.8}
        | {"model.embedding_std": 1.0}
        | {"train.muon_learning_rate": 0.03, "train.muon_momentum": 0.9, "train.weight_decay": 0.05},
        [
            _either("model.heads", 2),
            _around("train.muon_learning_rate", 1.6),
            _around("train.learning_rate", 1.6),
            _either("train.weight_decay", 0.01, 0.12),
            _either("train.muon_momentum", 0.8, 0.95),
            _around("train.embedding_rate_ratio", 2.5),
            _either("train.beta2", 0.99),
            _either("train.decay_share", 0.4, 1.0),
            *_SMALLER_START,
            _around("train.muon_learning_rate", 1.4),
            _either("model.rope_base", 100.0),
            _either("train.learning_rate", Times(1.4)),
        ],
    ),
}


def tune(search: Search, loss_of: Callable[[Settings], float]) -> Settings:
    best, least = search.start, loss_of(search.start)
    for move in search.moves:
        for candidate in [_changed(best, change) for change in move]:
            if (loss := loss_of(candidate)) < least or math.isnan(least):
                best, least = candidate, loss
    return best


def steps_to(loss: float, curve: dict[int, float]) -> float | None:
    """The fewest steps at which `curve` reaches it, along straight lines in the log of the steps. None if never."""
    points = sorted(curve.items())
    if points[0][1] <= loss:
        return points[0][0]
    for (few, above), (many, below) in itertools.pairwise(points):
        if below <= loss:
            return few * (many / few) ** ((above - loss) / (above - below))
    return None


def _changed(settings: Settings, change: Settings) -> Settings:
    return settings | {
        key: float(f"{settings[key] * value.factor:.2g}") if isinstance(value, Times) else value
        for key, value in change.items()
    }
