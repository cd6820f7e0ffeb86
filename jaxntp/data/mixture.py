"""`Mixture`: interleave the rows of several corpora by their weights, each with its own shuffled epochs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxntp.batch import Batch
from jaxntp.config.data import MIXTURE_PERIOD
from jaxntp.data.rows import Rows
from jaxntp.data.shuffle import shuffled


class Mixture:
    """The parts take turns, evenly spaced, and each walks through its own epochs. A plain corpus has one part."""

    def __init__(self, parts: Sequence[Rows], weights: Sequence[float]) -> None:
        self.parts = parts
        exact = np.array(weights, np.float64) / sum(weights) * MIXTURE_PERIOD
        self._counts = counts = np.floor(exact).astype(np.int64)
        counts[np.argsort(counts - exact, kind="stable")[: MIXTURE_PERIOD - counts.sum()]] += 1
        turns = np.concatenate(list(map(np.arange, counts)))
        order = np.argsort((turns + 0.5) / counts.repeat(counts), kind="stable")
        self._owners, self._turns = np.arange(len(parts)).repeat(counts)[order], turns[order]

    def take(self, places: np.ndarray, *, seed: int, limit: int | None) -> Batch:
        """From `limit` on, places hold padding."""
        periods, offsets = np.divmod(places, MIXTURE_PERIOD)
        owners, batches = self._owners[offsets], []
        for number in np.unique(owners).tolist():
            own, rows = owners == number, self.parts[number]
            in_part = periods[own] * self._counts[number] + self._turns[offsets[own]]
            chosen = shuffled(in_part, count=len(rows), seed=_part_seed(seed, number))
            batches.append(rows.take(chosen if limit is None else np.where(places[own] < limit, chosen, -1)))
        if len(batches) == 1:
            return batches[0]
        back = owners.argsort(kind="stable").argsort()
        return {key: np.concatenate([batch[key] for batch in batches])[back] for key in batches[0]}  # type: ignore[return-value]

    def reach(self, places: int, seed: int) -> list[np.ndarray | slice]:
        """For each part, which of its documents the rows at the first so many places hold some of."""
        return [
            rows.documents_in(shuffled(np.arange(drawn), count=len(rows), seed=_part_seed(seed, number)))
            if drawn < len(rows)
            else slice(None)
            for number, (rows, drawn) in enumerate(zip(self.parts, self.drawn(places), strict=True))
        ]

    def drawn(self, places: int) -> list[int]:
        """How many of the first so many places each part has."""
        periods, rest = divmod(places, MIXTURE_PERIOD)
        return (periods * self._counts + np.bincount(self._owners[:rest], minlength=len(self.parts))).tolist()


def _part_seed(seed: int, number: int) -> int:
    return seed + number * 1_000_003
