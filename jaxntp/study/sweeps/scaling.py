"""Gaps with their uncertainty, and how they scale. docs/sweeps.md has the method."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from jaxntp.study.sweeps.results import Axis, Run

CONFIDENCE = 0.95
NO_GAP = "no measurable gap"


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, margin: float) -> Interval:
        return cls(float(value), float(value - margin), float(value + margin))


class Exponent(NamedTuple):
    interval: Interval | None
    theory: float
    verdict: str


def gap(run: Run) -> Interval:
    """Test loss less training loss at the training length."""
    return Interval.around(_gaps(run).mean(), margin([_gaps(run)], [run], [1.0]))


def exponent(runs: Sequence[Run], axis: Axis) -> Exponent:
    """The least-squares slope of ln gap on ln size. Leaving out the runs without a gap would bias it, so none is."""
    if len(runs) < 2:
        return Exponent(None, axis.theory, "no runs differ in this alone")
    # Packed rows are fewer as they are longer, so N m stays the corpus's tokens.
    packed = axis.symbol == "m" and runs[0].config.data.packing == "pack"
    theory = 0.0 if packed else axis.theory
    if runs[0].config.data.test:
        return Exponent(None, theory, "not fitted: the test text is another corpus")
    gaps = list(map(gap, runs))
    if lacking := [f"{axis.size(run):,}" for run, each in zip(runs, gaps, strict=True) if not each.low > 0]:
        finding = "a negative gap" if all(each.low > 0 or each.high < 0 for each in gaps) else NO_GAP
        return Exponent(None, theory, f"{finding} at {axis.symbol} = {'; '.join(lacking)}")
    sizes, means = np.log([axis.size(run) for run in runs]), np.array([each.value for each in gaps])
    weights = (sizes - sizes.mean()) / np.square(sizes - sizes.mean()).sum()
    terms = [weight * _gaps(run) for run, weight in zip(runs, weights / means, strict=True)]
    interval = Interval.around(weights @ np.log(means), margin(terms, runs, weights / means))
    verdict = _verdict(interval, theory) + " (rows are packed, so N falls as m grows)" * packed
    if len(steps := sorted({run.seeds[0].summary["steps"] for run in runs})) > 1:
        verdict += f"; but the steps also vary, from {steps[0]:,} to {steps[-1]:,}, so this is not {axis.symbol} alone"
    return Exponent(interval, theory, verdict)


def _verdict(slope: Interval, theory: float) -> str:
    if slope.low <= 0 <= slope.high:
        return f"{NO_GAP} between these runs, so no trend"
    if slope.low <= theory <= slope.high:
        return "agrees with the theory"
    if slope.value * theory <= 0:
        return "opposite to the theory" if theory else "a trend where the theory has none"
    return f"the theory's sign, but {'steeper' if abs(slope.value) > abs(theory) else 'shallower'}"


def _gaps(run: Run) -> np.ndarray:
    return run.loss("test") - run.loss("train")


def margin(
    terms: Sequence[np.ndarray],
    runs: Sequence[Run],
    weights: Sequence[float] | np.ndarray,
    splits: Sequence[str] = ("train", "test"),
) -> float:
    """Half the interval of a sum of independent `terms`, each a mean over seeds, that weighs these runs' `splits`.

    Which documents a split holds is chance too. Runs share them, so each group is left out of all runs at once (the
    jackknife). The variances are joined with Welch and Satterthwaite's degrees of freedom.
    """
    parts = [(term.var(ddof=1) / len(term), len(term) - 1) for term in terms if len(term) > 1]
    if not (parts or splits):
        return math.inf
    for split in splits:
        tokens = np.array([run.sums(split, "tokens").mean(0) for run in runs])
        nats = np.array([run.sums(split, "nats").mean(0) for run in runs])
        if (np.count_nonzero(tokens, axis=1) < 2).any():
            return math.inf
        without = (nats.sum(1, keepdims=True) - nats) / (tokens.sum(1, keepdims=True) - tokens)
        sums = (np.asarray(weights) @ without)[tokens.any(0)]
        parts.append(((len(sums) - 1) * sums.var(), len(sums) - 1))
    variance = sum(part for part, _ in parts)
    if not variance:
        return 0.0
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * math.sqrt(variance))
