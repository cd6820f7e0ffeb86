"""Score documents, each alone, into the sums that certificates need. Memory does not grow with their number."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxntp import data, hosts
from jaxntp.analysis.audit import Audit, audit_causality
from jaxntp.analysis.certifying.protocols import Protocol
from jaxntp.batch import Batch
from jaxntp.bounds import concentration
from jaxntp.config import ModelConfig
from jaxntp.config.checks import require
from jaxntp.model.decoder import Params
from jaxntp.model.execution import Execution
from jaxntp.model.loss import map_logits
from jaxntp.training.evaluation import in_batches, one_ahead, rows_per_batch
from jaxntp.training.mesh import host_rows, place_batch, replicated, row_sharding

_BATCHES_AT_ONCE = 16


class Readings(NamedTuple):
    """Of each token. The last three are forecasts, which do not see it."""

    log_probability: Any
    rank: Any
    entropy: Any
    top_1_forecast: Any
    top_k_forecast: Any


@dataclasses.dataclass(frozen=True)
class Tally:
    """A measure is the loss at each of the protocol's smoothings, the error at each of its tops, or the plain loss."""

    protocol: Protocol
    documents: int
    tokens: int
    by_token: Float[np.ndarray, "measures"]
    by_document: Float[np.ndarray, "measures"]
    """The mean over documents of each one's own mean."""
    surprises: Float[np.ndarray, "bounded_measures knots"]


def widths(protocol: Protocol, vocab_size: int) -> list[float]:
    """The range of each measure but the plain loss."""
    return [concentration.loss_width(alpha, vocab_size) for alpha in protocol.smoothings] + [1.0] * len(protocol.tops)


def add_up(parts: Iterable[tuple[Readings, np.ndarray]], protocol: Protocol, vocab_size: int) -> Tally:
    """Over all hosts, from each one's own tokens: their readings, and how many tokens each one's document predicts."""
    measures = len(protocol.smoothings) + len(protocol.tops)
    totals, sums, surprises = np.zeros(2), np.zeros((2, measures + 1)), np.zeros((measures, len(concentration.KNOTS)))
    for readings, sizes in _gathered(parts):
        values, histograms = _measures(readings, protocol, vocab_size)
        weights = np.stack([np.ones(len(sizes)), 1 / sizes])
        totals, sums, surprises = (
            totals + weights.sum(1),
            sums + (weights[:, None] * values).sum(2),
            surprises + histograms,
        )
    totals, sums, surprises = (np.sum(hosts.gather(each.tolist()), axis=0) for each in (totals, sums, surprises))
    require(np.isfinite(sums).all(), "This model's predictions are NaN or infinite. Use an earlier checkpoint.")
    tokens, documents = map(round, totals)
    return Tally(protocol, documents, tokens, sums[0] / tokens, sums[1] / documents, surprises)


def _gathered(parts: Iterable[tuple[Readings, np.ndarray]]) -> Iterator[tuple[Readings, np.ndarray]]:
    """In float64, and several batches at once, since a CPU's are too small to repay NumPy's calls."""
    remaining = iter(parts)
    while some := list(itertools.islice(remaining, _BATCHES_AT_ONCE)):
        readings, sizes = zip(*some, strict=True)
        yield Readings(*np.concatenate(readings, axis=1, dtype=np.float64)), np.concatenate(sizes)


class Scorer:
    """One compiled program for models of one shape. Every host makes the same calls and gets the same results."""

    def __init__(self, model: ModelConfig, context: int, execution: Execution, protocol: Protocol) -> None:
        assert execution.mesh is not None
        self.protocol = protocol
        self._model, self._context, self._mesh = model, context, execution.mesh
        self._size = rows_per_batch(model, context, execution)
        self._own = host_rows(self._mesh, self._size)

        def read(params: Params, batch: Batch) -> Array:
            readings = functools.partial(_readings, protocol)
            return jnp.stack(map_logits(readings, params, model, batch, execution)[0], axis=-1)

        self._read = jax.jit(read, out_shardings=row_sharding(self._mesh))

    def tally(
        self, params: Params, blocks: Iterable[data.Documents], progress: Callable[[int], None] | None = None
    ) -> Tally:
        """`progress` is given the tokens of each batch."""
        return add_up(self._parts(params, blocks, progress), self.protocol, self._model.vocabulary)

    def _parts(
        self, params: Params, blocks: Iterable[data.Documents], progress: Callable[[int], None] | None
    ) -> Iterator[tuple[Readings, np.ndarray]]:
        for block in blocks:
            rows = data.scoring_rows(block, self._context, "pack")
            parts = (indices[self._own] for indices in in_batches(range(len(rows)), self._size))
            queued = ((part, self._read(params, place_batch(rows.take(part), self._mesh))) for part in parts)
            for part, readings in one_ahead(queued):
                owners = rows.owners(part)
                real = _local_rows(readings)[owners >= 0]
                yield Readings(*real.T), block.lengths[owners[owners >= 0]] - 1
                if progress is not None:
                    progress(len(real) * jax.process_count())

    def audit(self, params: Params) -> Audit:
        """Of the very program that scores: no forecast may move with the token that it forecasts, or a later one."""
        first_row = jax.jit(lambda readings: readings[0, :, 2:], out_shardings=replicated(self._mesh))
        places = np.arange(self._context)

        def in_a_row(ids: np.ndarray, second_document: int) -> np.ndarray:
            later = places >= second_document
            row = {
                "inputs": ids[:-1],
                "targets": ids[1:],
                "segment_ids": 1 + later,
                "positions": places - later * second_document,
            }
            batch = {key: np.tile(values.astype(np.int32), (self._size, 1))[self._own] for key, values in row.items()}
            batch["weights"] = np.ones_like(batch["inputs"], np.float32)
            return np.asarray(first_row(self._read(params, place_batch(cast(Batch, batch), self._mesh))))

        def forecasts(ids: np.ndarray) -> np.ndarray:
            found = np.hstack([in_a_row(ids[0], second) for second in (self._context, self._context // 3)])
            return np.pad(found, ((0, 1), (0, 0)))[None]

        return audit_causality(
            forecasts, self._model.vocabulary, self._context + 1, rows=1, cuts=self.protocol.audit_cuts
        )


def _readings(protocol: Protocol, logits: Float[Array, "rows length vocab"], targets: Array) -> Readings:
    logits = logits - logits.max(-1, keepdims=True)
    odds, chosen = jnp.exp(logits), jnp.take_along_axis(logits, targets[..., None], -1)
    total = odds.sum(-1)
    return Readings(
        log_probability=chosen[..., 0] - jnp.log(total),
        rank=jnp.where(logits >= chosen - protocol.tie, 1.0, 0.0).sum(-1),
        entropy=jnp.log(total) - (odds * logits).sum(-1) / total,
        top_1_forecast=1 - 1 / total,
        top_k_forecast=jnp.where(odds < protocol.unlikely * total[..., None], odds, 0).sum(-1) / total,
    )


def _measures(
    readings: Readings, protocol: Protocol, vocab_size: int
) -> tuple[Float[np.ndarray, "measures tokens"], np.ndarray]:
    """Each measure of each token, and a histogram of how each bounded one differed from its forecast."""
    values = [concentration.smoothed_loss(readings.log_probability, alpha, vocab_size) for alpha in protocol.smoothings]
    values += [readings.rank > top for top in protocol.tops]
    forecasts = [readings.entropy - np.log1p(-alpha) for alpha in protocol.smoothings]
    forecasts += [readings.top_1_forecast if top == 1 else readings.top_k_forecast for top in protocol.tops]
    least = [concentration.least_loss(alpha, vocab_size) for alpha in protocol.smoothings] + [0.0] * len(protocol.tops)
    histograms = [
        concentration.spread_on_knots(np.nan_to_num(np.clip(forecast, low, low + width) - value) / width)
        for value, forecast, low, width in zip(values, forecasts, least, widths(protocol, vocab_size), strict=True)
    ]
    return np.array([*values, -readings.log_probability]), np.array(histograms)


def _local_rows(array: Array) -> np.ndarray:
    """This host's rows, in order. No two devices hold the same, since certifying uses no tensor axis."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([np.asarray(shard.data) for shard in shards])
