"""The one evaluator: it scores the training and the test split, during a run and after it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxntp import hosts, progress
from jaxntp.batch import Batch
from jaxntp.config import ModelConfig
from jaxntp.config.checks import require
from jaxntp.hardware.memory import rows_per_pass
from jaxntp.hardware.mesh import host_rows, place_batch, replicated
from jaxntp.model.decoder import Params
from jaxntp.model.execution import Execution
from jaxntp.model.loss import token_losses

T = TypeVar("T")


class Table(Protocol):
    """Rows with random access, such as `jaxntp.data.Rows`. Index -1 is a row of padding."""

    def __len__(self) -> int: ...

    def take(self, indices: np.ndarray, /) -> Batch: ...


class Score(NamedTuple):
    loss: float
    """Nats per predicted token."""
    tokens: int
    by_position: np.ndarray
    """The mean loss at each position of a window, as far as any reaches."""
    text_nats: float
    """The total loss of the targets that the rows' `text_weights` choose; without those, of all."""


def evaluate(
    params: Params,
    model: ModelConfig,
    rows: Table,
    execution: Execution,
    *,
    batch_size: int | None = None,
    stage: str | None = None,
) -> Score:
    """The mean loss on `rows`. Every host calls it and gets the result.

    Each row is summed on the device and the rows are summed here in float64, so the batch size changes nothing.
    Progress is reported under the name `stage`.
    """
    mesh = execution.mesh
    assert mesh is not None
    chosen = np.arange(len(rows))
    length = rows.take(chosen[:1])["inputs"].shape[1]
    size = rows_per_batch(model, length, execution, batch_size)
    own, score_rows = host_rows(mesh, size), _row_scorer(model, execution)

    def placed(indices: np.ndarray) -> Batch:
        batch = rows.take(indices[own])
        batch.setdefault("text_weights", batch["weights"])
        return place_batch(batch, mesh)

    sums, by_position = np.zeros(3), np.zeros((2, length))
    queued = (score_rows(params, placed(indices)) for indices in in_batches(chosen, size))
    for done, scored in enumerate(one_ahead(queued), 1):
        by_row, positions = jax.device_get(scored)
        sums += by_row.sum(1, dtype=np.float64)
        by_position += positions
        if stage is not None:
            progress.report(stage, done, -(-len(chosen) // size))
    position_nats, position_tokens = by_position[:, by_position[1] > 0]
    nats, tokens, text_nats = sums.tolist()
    require(
        bool(np.isfinite(nats)) or execution.dtype != jnp.float16,
        f"The loss is {nats} in float16: a value in the model passed 65,504, or the weights have diverged. Give `eval` "
        "--dtype float32, or `train` model.dtype=float32, with which a run resumes.",
    )
    return Score(nats / tokens, round(tokens), position_nats / position_tokens, text_nats)


def rows_per_batch(model: ModelConfig, length: int, execution: Execution, asked: int | None = None) -> int:
    """Over all devices, and the same on every host."""
    shards = execution.row_shards
    return min(hosts.gather(-(-asked // shards) if asked else rows_per_pass(model, length, execution))) * shards


def in_batches(indices: np.ndarray | range, size: int) -> Iterator[np.ndarray]:
    """The last batch is filled up with -1."""
    for start in range(0, len(indices), size):
        part = np.asarray(indices[start : start + size])
        yield np.pad(part, (0, size - len(part)), constant_values=-1)


def one_ahead(queued: Iterable[T]) -> Iterator[T]:
    """Each item once the next has been started, so that the device does not wait while the host reads."""
    started: Iterable[Any] = itertools.chain(queued, [None])
    return (current for current, _ in itertools.pairwise(started))


@functools.lru_cache(maxsize=4)  # not all, or every cell of a sweep would stay in memory
def _row_scorer(model: ModelConfig, execution: Execution) -> jax.stages.Wrapped:
    def score_rows(params: Params, batch: Batch) -> tuple[Array, Array]:
        losses, _ = token_losses(params, model, batch, execution)
        weighted = jnp.stack([losses * batch["weights"], batch["weights"]])
        by_position = jnp.zeros((2, losses.shape[1])).at[:, batch["positions"]].add(weighted)
        return jnp.stack([*weighted, losses * batch["text_weights"]]).sum(2), by_position

    assert execution.mesh is not None
    return jax.jit(score_rows, out_shardings=replicated(execution.mesh))
