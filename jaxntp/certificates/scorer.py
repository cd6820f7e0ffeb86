"""Score documents, each alone, into the sums that certificates need. A tally does not grow with their number."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxntp import data, hosts
from jaxntp.analysis.causality import Audit, audit_causality
from jaxntp.batch import Batch
from jaxntp.bounds import concentration
from jaxntp.certificates.protocols import Protocol
from jaxntp.config import ModelConfig
from jaxntp.config.checks import require
from jaxntp.hardware.attention import choose_execution
from jaxntp.hardware.mesh import host_rows, place_batch, replicated, row_sharding
from jaxntp.model.decoder import Params
from jaxntp.model.execution import Execution
from jaxntp.model.loss import map_logits
from jaxntp.scoring.evaluation import in_batches, one_ahead, rows_per_batch

Progress = Callable[[int], None] | None

_BATCHES_AT_ONCE = 16
_NOT_FINITE = "This model's predictions are NaN or infinite. Use an earlier checkpoint."


class Readings(NamedTuple):
    """Of each token. The last three are forecasts, which do not see it."""

    log_probability: Any
    rank: Any
    entropy: Any
    top_1_forecast: Any
    top_k_forecast: Any


Terms = Callable[[Readings], Float[np.ndarray, "terms tokens"]]
"""Further figures of each token, to be summed over each document."""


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


class Scores(NamedTuple):
    """Of each document, in the order in which they were scored."""

    sums: Float[np.ndarray, "documents columns"]
    """Its nats, its errors at each of the protocol's tops, and then the sums of any further terms."""
    tokens: Int[np.ndarray, "documents"]

    @classmethod
    def joined(cls, parts: Iterable[Scores]) -> Scores:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def loss(self) -> float:
        return float(self.sums[:, 0].sum() / self.tokens.sum())


def widths(protocol: Protocol, vocab_size: int) -> list[float]:
    """The range of each measure but the plain loss."""
    return [concentration.loss_width(alpha, vocab_size) for alpha in protocol.smoothings] + [1.0] * len(protocol.tops)


def add_up(parts: Iterable[tuple[Readings, np.ndarray]], protocol: Protocol, vocab_size: int) -> Tally:
    """Over all hosts, from each one's own tokens: their readings, and how many tokens each one's document predicts."""
    measures = len(protocol.smoothings) + len(protocol.tops)
    totals, sums, surprises = np.zeros(2), np.zeros((2, measures + 1)), np.zeros((measures, len(concentration.KNOTS)))
    for readings, sizes in _gathered(parts):
        if not np.isfinite(readings).all():  # refused below, once the other hosts have heard
            sums += np.nan
            continue
        values, histograms = _measures(readings, protocol, vocab_size)
        weights = np.stack([np.ones(len(sizes)), 1 / sizes])
        totals, sums, surprises = (
            totals + weights.sum(1),
            sums + (weights[:, None] * values).sum(2),
            surprises + histograms,
        )
    totals, sums, surprises = (np.sum(hosts.gather(each.tolist()), axis=0) for each in (totals, sums, surprises))
    require(np.isfinite(sums).all(), _NOT_FINITE)
    tokens, documents = map(round, totals)
    return Tally(protocol, documents, tokens, sums[0] / tokens, sums[1] / documents, surprises)


def by_document(
    parts: Iterable[tuple[Readings, np.ndarray]], block: data.Documents, protocol: Protocol, terms: Terms | None = None
) -> Scores:
    """Over all hosts, from each one's own tokens: their readings, and the index of each one's document."""
    no_tokens = Readings(*np.empty((len(Readings._fields), 0)))
    sums = np.zeros((len(_columns(no_tokens, protocol, terms)), len(block)))
    for readings, owners in _gathered(parts):
        _add_to_documents(sums, _columns(readings, protocol, terms), owners)
    return _over_hosts(sums, block)


def _columns(readings: Readings, protocol: Protocol, terms: Terms | None = None) -> list[np.ndarray]:
    errors = [readings.rank > top for top in protocol.tops]
    return [-readings.log_probability, *errors, *(terms(readings) if terms else ())]


def _add_to_documents(sums: np.ndarray, columns: list[np.ndarray], owners: np.ndarray) -> None:
    for total, values in zip(sums, columns, strict=True):
        np.add.at(total, owners, values.astype(np.float64))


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
        self._model, self._context, self._mesh, self.execution = model, context, execution.mesh, execution
        self._size = rows_per_batch(model, context, execution)
        self._own = host_rows(self._mesh, self._size)
        self._read = _reader(model, execution, protocol)

    @classmethod
    def exact(cls, model: ModelConfig, context: int, mesh: Mesh, protocol: Protocol) -> Scorer:
        """With every product in full float32."""
        shape = dataclasses.replace(model, dtype="float32")
        return cls(model, context, choose_execution(shape, context, mesh), protocol)

    def tally(
        self,
        params: Params,
        blocks: Iterable[data.Documents],
        progress: Progress = None,
        keep: list[Scores] | None = None,
    ) -> Tally:
        """`progress` is given the tokens of each batch, and `keep` the scores of each block."""

        def parts() -> Iterator[tuple[Readings, np.ndarray]]:
            for block in blocks:
                sums = np.zeros((1 + len(self.protocol.tops), len(block)))
                for readings, owners in self._parts(params, block, progress):
                    _add_to_documents(sums, _columns(readings, self.protocol), owners)
                    yield readings, block.lengths[owners] - 1
                if keep is not None:
                    keep.append(_over_hosts(sums, block))

        return add_up(parts(), self.protocol, self._model.vocabulary)

    def scores(
        self, params: Params, block: data.Documents, progress: Progress = None, terms: Terms | None = None
    ) -> Scores:
        return by_document(self._parts(params, block, progress), block, self.protocol, terms)

    def _parts(
        self, params: Params, block: data.Documents, progress: Progress
    ) -> Iterator[tuple[Readings, np.ndarray]]:
        """This host's tokens, and the index of each one's document."""
        rows = data.scoring_rows(block, self._context, "pack")
        batches = in_batches(range(len(rows)), self._size)
        queued = ((part, self._read(params, place_batch(rows.take(part[self._own]), self._mesh))) for part in batches)
        for part, found in one_ahead(queued):
            # Devices along the tensor axis hold the same rows.
            if shards := [shard for shard in found.addressable_shards if shard.replica_id == 0]:
                owners = rows.owners(np.concatenate([part[shard.index[0]] for shard in shards]))
                real = np.concatenate([np.asarray(shard.data) for shard in shards])[owners >= 0]
                yield Readings(*real.T), owners[owners >= 0]
                if progress is not None:
                    progress(len(real) * self._size // (len(shards) * len(shards[0].data)))

    def audit(self, params: Params) -> Audit:
        """Of the very program that scores: no forecast may move with the token that it forecasts, or a later one."""
        places = np.arange(self._context)
        # One document in a row, and two.
        later = places >= np.array([[self._context], [self._context // 3]])
        layouts = {"segment_ids": 1 + later, "positions": places - later * (self._context // 3)}

        def forecasts(ids: np.ndarray) -> np.ndarray:
            found = []
            for first in range(0, len(later), self._size):
                chosen = (first + np.arange(self._size)[self._own]) % len(later)
                batch = {key: values[chosen].astype(np.int32) for key, values in layouts.items()}
                for key, values in (("inputs", ids[:, :-1]), ("targets", ids[:, 1:])):
                    batch[key] = values.astype(np.int32).repeat(len(chosen), 0)
                batch["weights"] = np.ones_like(batch["inputs"], np.float32)
                readings = self._read(params, place_batch(cast(Batch, batch), self._mesh))
                found += list(np.asarray(_first_forecasts(self._mesh)(readings)))
            require(bool(np.isfinite(found).all()), _NOT_FINITE)
            return np.pad(np.hstack(found), ((0, 1), (0, 0)))[None]

        return audit_causality(
            forecasts, self._model.vocabulary, self._context + 1, rows=1, cuts=self.protocol.audit_cuts
        )


@functools.lru_cache(maxsize=4)
def _reader(model: ModelConfig, execution: Execution, protocol: Protocol) -> Callable[[Params, Batch], Array]:
    def read(params: Params, batch: Batch) -> Array:
        readings = functools.partial(_readings, protocol)
        return jnp.stack(map_logits(readings, params, model, batch, execution)[0], axis=-1)

    assert execution.mesh is not None
    return jax.jit(read, out_shardings=row_sharding(execution.mesh))


@functools.lru_cache(maxsize=4)
def _first_forecasts(mesh: Mesh) -> Callable[[Array], Array]:
    return jax.jit(lambda readings: readings[:2, :, 2:], out_shardings=replicated(mesh))


def _over_hosts(sums: np.ndarray, block: data.Documents) -> Scores:
    if jax.process_count() > 1:  # as words, since JAX would round float64
        sums = process_allgather(sums.view(np.uint32)).view(np.float64).sum(0)
    require(bool(np.isfinite(sums).all()), _NOT_FINITE)
    return Scores(sums.T, block.lengths.astype(np.int64) - 1)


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
        concentration.spread_on_knots((np.clip(forecast, low, low + width) - value) / width)
        for value, forecast, low, width in zip(values, forecasts, least, widths(protocol, vocab_size), strict=True)
    ]
    return np.array([*values, -readings.log_probability]), np.array(histograms)
