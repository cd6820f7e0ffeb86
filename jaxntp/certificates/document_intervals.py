"""From documents' scores to betting certificates for fresh documents, as data that JSON can hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxntp import data
from jaxntp.bounds import betting
from jaxntp.certificates.protocols import HeadlineRules, Kind, Protocol
from jaxntp.certificates.scorer import Scores

DEFAULT_WEIGHT_LIMIT = 2048
_LEAST_MEAN_WEIGHT = 1 / 3
_LENGTHS_READ = 2**16


def weight_limit(train: data.Documents | None) -> int:
    """L: the largest power of two at which training documents have a mean weight of a third. No test text has a say."""
    if train is None:
        return DEFAULT_WEIGHT_LIMIT
    tokens, limit = train.lengths[:_LENGTHS_READ].astype(np.int64) - 1, 1
    while weights(tokens, 2 * limit).mean() >= _LEAST_MEAN_WEIGHT:
        limit *= 2
    return limit


def weights(sizes: np.ndarray, limit: int) -> np.ndarray:
    return np.minimum(sizes, limit) / limit


def capped_losses(scores: Scores, vocab_size: int) -> np.ndarray:
    """x: no document counts as worse than guessing."""
    return (scores.sums[:, 0] / scores.tokens).clip(0, np.log(vocab_size))


def widest(protocol: Protocol, scores: Scores, *, vocab_size: int, limit: int, delta: float) -> float:
    """Of the intervals by document and by token."""
    x, kind, widths = capped_losses(scores, vocab_size), protocol.kind("betting"), []
    for per, w in (("document", np.ones(len(x))), ("token", weights(scores.tokens, limit))):
        lower, upper = (
            bound(x, w, low=0, high=np.log(vocab_size), delta=kind.delta(f"{per}_{side}", delta))
            for bound, side in ((betting.lower_bound, "lower"), (betting.upper_bound, "loss"))
        )
        widths.append(upper - lower)
    return max(widths)


def certificate(
    protocol: Protocol,
    name: str,
    scores: Scores,
    *,
    vocab_size: int,
    delta: float,
    limit: int | None = None,
    bits: float = 0.0,
) -> dict[str, Any]:
    """By token if there is a `limit`, and else by document. It has every key that `statements.certificate` gives."""
    kind, per, cap = protocol.kind(name), "token" if limit else "document", float(np.log(vocab_size))
    x, w = capped_losses(scores, vocab_size), weights(scores.tokens, limit or 1)

    def statement(about: str, values: np.ndarray, high: float, guessing: float) -> dict[str, Any]:
        share, mean = kind.delta(f"{per}_{about}", delta), float(np.average(values, weights=w))
        value = betting.upper_bound(values, w, low=0, high=high, delta=share, bits=bits)
        found = upper_side(mean, value, guessing=guessing, delta=share)
        return found if kind.split == "test" else found | {"measured": None}

    errors = {
        f"top_{top}_error": statement(f"top_{top}_error", missed / scores.tokens, 1.0, max(0.0, 1 - top / vocab_size))
        for top, missed in zip(protocol.tops, scores.sums.T[1:], strict=True)
    }
    found = {
        "name": name,
        "kind": "certificate",
        "target": kind.target,
        "per": per,
        **statement("loss", x, cap, cap),
        **_lower_side(kind, f"{per}_lower", x, w, cap, delta),
        "samples": len(x),
        "bits": bits,
        "smoothing": 0.0,
        "width": cap,
        "capped": int((x >= cap).sum()),
    }
    if protocol.headline and kind.split == "test":
        found |= without_cap(protocol.headline, found, scores, w, delta)
    if limit:
        past = np.maximum(scores.tokens - limit, 0).sum() / scores.tokens.sum()
        found |= {"weight_limit": limit, "share_past_limit": float(past)}
    return found | errors


def upper_side(measured: float, value: float, *, guessing: float, delta: float) -> dict[str, Any]:
    return {
        "value": value,
        "vacuous": value >= guessing,
        "terms": {"empirical": measured, "gap": value - measured},
        "guessing": guessing,
        "measured": measured,
        "delta": delta,
    }


def without_cap(
    rules: HeadlineRules, bound: dict[str, Any], scores: Scores, w: np.ndarray, delta: float
) -> dict[str, Any]:
    """The weighted mean of the documents' losses as they are, its error bar by Student's t, and the upper end to show.

    A bound's `value` is about capped losses. A reader would take it for one on the loss itself, so it is shown only
    where the cap makes little difference. Leaving a side out costs no confidence.
    """
    from scipy import special

    losses, count = scores.sums[:, 0] / scores.tokens, len(w)
    mean, error_bar = float(np.average(losses, weights=w)), None
    if count > 1:
        error = np.sqrt(np.sum((w * (losses - mean)) ** 2) * count / (count - 1)) / w.sum()
        margin = float(-special.stdtrit(count - 1, delta / 2) * error)
        error_bar = {"kind": "estimate", "lower": max(0.0, mean - margin), "upper": mean + margin}
    cut_too_much = bound["capped"] and mean - bound["measured"] > rules.most_cut * bound["terms"]["gap"]
    return {"uncapped": mean, "upper": None if cut_too_much else bound["value"], "error_bar": error_bar}


def _lower_side(kind: Kind, statement: str, x: np.ndarray, w: np.ndarray, cap: float, delta: float) -> dict[str, Any]:
    if statement not in dict(kind.shares):
        return {}
    options: dict[str, Any] = {"low": 0, "high": cap, "delta": kind.delta(statement, delta)}
    return {"lower": betting.lower_bound(x, w, **options), "more_to_halve": betting.items_to_halve(x, w, **options)}


def gain(
    protocol: Protocol, base: Scores, tuned: Scores, *, vocab_size: int, delta: float, bits: float
) -> dict[str, Any]:
    """A lower bound on what the better of the two models, document by document, saves over the base."""
    kind, x = protocol.kind("gain"), np.maximum(0, capped_losses(base, vocab_size) - capped_losses(tuned, vocab_size))
    share = kind.delta("lower", delta)
    return {
        "name": kind.name,
        "kind": "certificate",
        "target": kind.target,
        "lower": betting.lower_bound(x, np.ones(len(x)), low=0, high=np.log(vocab_size), delta=share, bits=bits),
        "empirical": float(x.mean()),
        "delta": share,
        "samples": len(x),
        "bits": bits,
    }
