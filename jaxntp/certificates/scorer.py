"""Score documents, each alone, into the sums that certificates need. A tally does not grow with their number."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, cast

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jaxntp import data, hosts
from jaxntp.analysis.causality import Audit, audit_causality
from jaxntp.batch import Batch
from jaxntp.bounds import concentration
from jaxntp.certificates.protocols import Protocol
from jaxntp.config import ModelConfig
from jaxntp.config.checks import require
from jaxntp.hardware.attention import choose_execution
from jaxntp.model.decoder import Params
from jaxntp.model.execution import Execution
from jaxntp.scoring import scorer as scoring
from jaxntp.scoring.scorer import NOT_FINITE, DocumentSums, Thresholds, TokenScores

Progress = Callable[[int], None] | None
Readings = TokenScores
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
    for readings, sizes in parts:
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
    require(np.isfinite(sums).all(), NOT_FINITE)
    tokens, documents = map(round, totals)
    return Tally(protocol, documents, tokens, sums[0] / tokens, sums[1] / documents, surprises)


def by_document(
    parts: Iterable[tuple[Readings, np.ndarray]], block: data.Documents, protocol: Protocol, terms: Terms | None = None
) -> Scores:
    """Over all hosts, from each one's own tokens: their readings, and the index of each one's document."""
    sums = DocumentSums(len(block), lambda scores: _columns(scores, protocol, terms))
    for readings, owners in parts:
        sums.add(readings, owners)
    return Scores(sums.over_hosts(), block.lengths.astype(np.int64) - 1)


def _columns(readings: Readings, protocol: Protocol, terms: Terms | None = None) -> list[np.ndarray]:
    errors = [readings.rank > top for top in protocol.tops]
    return [-readings.log_probability, *errors, *(terms(readings) if terms else ())]


class Scorer:
    """The scorer under a protocol."""

    def __init__(self, model: ModelConfig, context: int, execution: Execution, protocol: Protocol) -> None:
        self.protocol, self.execution = protocol, execution
        self._scorer = scoring.Scorer(model, context, execution, thresholds=Thresholds(protocol.tie, protocol.unlikely))

    @classmethod
    def exact(cls, model: ModelConfig, context: int, mesh: Mesh, protocol: Protocol) -> Scorer:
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
                sums = DocumentSums(len(block), lambda scores: _columns(scores, self.protocol))
                for readings, owners in self._scorer.token_scores(params, block, progress):
                    sums.add(readings, owners)
                    yield readings, block.lengths[owners] - 1
                if keep is not None:
                    keep.append(Scores(sums.over_hosts(), block.lengths.astype(np.int64) - 1))

        return add_up(parts(), self.protocol, self._scorer.vocab_size)

    def scores(
        self, params: Params, block: data.Documents, progress: Progress = None, terms: Terms | None = None
    ) -> Scores:
        return by_document(self._scorer.token_scores(params, block, progress), block, self.protocol, terms)

    def audit(self, params: Params) -> Audit:
        """Of the very program that scores: no forecast may move with the token that it forecasts, or a later one."""
        scorer, length = self._scorer, self._scorer.length
        places = np.arange(length)
        # One document in a row, and two.
        later = places >= np.array([[length], [length // 3]])
        layouts = {"segment_ids": 1 + later, "positions": places - later * (length // 3)}

        def forecasts(ids: np.ndarray) -> np.ndarray:
            found = []
            for first in range(0, len(later), scorer.batch_size):
                chosen = (first + np.arange(scorer.batch_size)[scorer.host_rows]) % len(later)
                batch = {key: values[chosen].astype(np.int32) for key, values in layouts.items()}
                for key, values in (("inputs", ids[:, :-1]), ("targets", ids[:, 1:])):
                    batch[key] = values.astype(np.int32).repeat(len(chosen), 0)
                batch["weights"] = np.ones_like(batch["inputs"], np.float32)
                found += list(scorer.first_forecasts(params, cast(Batch, batch)))
            require(bool(np.isfinite(found).all()), NOT_FINITE)
            return np.pad(np.hstack(found), ((0, 1), (0, 0)))[None]

        return audit_causality(forecasts, scorer.vocab_size, length + 1, rows=1, cuts=self.protocol.audit_cuts)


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
