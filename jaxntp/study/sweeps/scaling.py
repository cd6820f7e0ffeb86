"""Gaps with their uncertainty, how they scale, and which tracked measures order them. docs/sweeps.md has the method."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from jaxntp.study.sweeps.results import Axis, Run

CONFIDENCE = 0.95
NO_GAP = "no measurable gap"
NORMS: dict[str, Callable[[dict[str, Any]], float]] = {
    "largest B": lambda row: max(row["norms/B"]),
    "largest spectral B": lambda row: max(row["norms/B_spectral_estimate"]),
    "largest C": lambda row: max(row["norms/C"]),
    "R": lambda row: row["norms/R"],
    "rho": lambda row: row["norms/rho_L"],
    "log s_L": lambda row: row["norms/log_s_L"],
    "spectral log s_L": lambda row: row["norms/log_s_L_spectral_estimate"],
    "tau": lambda row: row["norms/tau"],
    "Frobenius norm of all matrices": lambda row: math.hypot(
        *(norm for key, value in row.items() if key.startswith("norms/frobenius/") for norm in np.ravel(value))
    ),
}
"""Of the last row of `metrics.jsonl`, if the run tracked them."""


class Interval(NamedTuple):
    value: float
    low: float
    high: float


class Exponent(NamedTuple):
    interval: Interval | None
    theory: float
    verdict: str


def gap(run: Run) -> Interval:
    """Test loss less training loss at the training length."""
    mean = _gaps(run).mean()
    margin = _margin([run], [1.0])
    return Interval(float(mean), float(mean - margin), float(mean + margin))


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
    slope, margin = float(weights @ np.log(means)), _margin(runs, weights / means)
    interval = Interval(slope, slope - margin, slope + margin)
    return Exponent(interval, theory, _verdict(interval, theory) + " (rows are packed, so N falls as m grows)" * packed)


def _verdict(slope: Interval, theory: float) -> str:
    if slope.low <= 0 <= slope.high:
        return f"{NO_GAP} between these runs, so no trend"
    if slope.low <= theory <= slope.high:
        return "agrees with the theory"
    if slope.value * theory <= 0:
        return "opposite to the theory" if theory else "a trend where the theory has none"
    return f"the theory's sign, but {'steeper' if abs(slope.value) > abs(theory) else 'shallower'}"


def rank_correlations(runs: Sequence[Run]) -> dict[str, tuple[float, float]]:
    """Kendall's coefficient of each measure with the gap, and its p-value. Seeds are averaged, not counted as runs."""
    tracked = all(run.config.train.track_norms for run in runs)
    measures = (NORMS if tracked else {}) | {"gradient norm": lambda row: row["train/gradient_norm"]}
    columns: dict[str, list[Any]] = {
        name: [np.mean([measure(seed.history.last) for seed in run.seeds]) for run in runs]
        for name, measure in measures.items()
    }
    rate = [math.sqrt(run.parameters / run.record["rows"] / run.config.data.seq_len) for run in runs]
    columns |= {"parameters": [run.parameters for run in runs], "the theory's rate, √(Θ/(N m))": rate}
    gaps = [_gaps(run).mean() for run in runs]
    return {
        name: tuple(map(float, stats.kendalltau(values, gaps)))  # type: ignore[misc]
        for name, values in columns.items()
        if len(runs) > 2 and len(set(values)) > 1 and len(set(gaps)) > 1
    }


def _gaps(run: Run) -> np.ndarray:
    return run.loss("test") - run.loss("train")


def _margin(runs: Sequence[Run], weights: Sequence[float] | np.ndarray) -> float:
    """Half the interval of a weighted sum of mean gaps, from seeds and from which documents the splits happen to hold.

    Runs share their documents, so each group is left out of all of them at once (the jackknife). The variances are
    joined with Welch and Satterthwaite's degrees of freedom.
    """
    parts = [
        (weight**2 * _gaps(run).var(ddof=1) / len(run.seeds), len(run.seeds) - 1)
        for run, weight in zip(runs, weights, strict=True)
        if len(run.seeds) > 1
    ]
    for split in ("train", "test"):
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
