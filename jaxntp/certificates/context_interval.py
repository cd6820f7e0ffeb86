"""The interval for the expected loss of a next token after each of the held-out text's own contexts.

It assumes no independence, only that the model was fixed before the text was drawn: read in order, each token's capped
loss less its expectation given the text before it is a bounded martingale difference.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxntp.bounds import concentration
from jaxntp.certificates import document_intervals
from jaxntp.certificates.protocols import HeadlineRules, Protocol
from jaxntp.certificates.scorer import Readings, Scores

NAME = "test_freedman"


def terms(protocol: Protocol, vocab_size: int, readings: Readings) -> Float[np.ndarray, "terms tokens"]:
    """Each token's capped loss, whether the cap cut it, and Freedman's variation for the upper and the lower end."""
    cap, bets, losses = _cap(protocol, vocab_size), _rules(protocol).bets, -readings.log_probability
    capped = losses.clip(0, cap)
    surprises = (readings.entropy.clip(0, cap) - capped) / cap
    variations = (concentration.freedman_variation(sign * surprises, bets) for sign in (1, -1))
    return np.vstack([capped, losses >= cap, *variations])


def count_terms(protocol: Protocol) -> int:
    return 2 + 2 * len(_rules(protocol).bets)


def certificate(protocol: Protocol, scores: Scores, *, vocab_size: int, delta: float) -> dict[str, Any]:
    """From scores that have the sums of `terms`. It has every key that `statements.certificate` gives."""
    kind, cap, tokens = protocol.kind(NAME), _cap(protocol, vocab_size), int(scores.tokens.sum())
    errors, (capped, cut), variations = np.split(scores.sums.sum(0)[1:] / tokens, len(protocol.tops) + np.array([0, 2]))
    above, below = (
        concentration.freedman_gap_from_variation(
            cap, variation, bits=0, steps=tokens, delta=kind.delta(side, delta), bets=_rules(protocol).bets
        )
        for side, variation in zip(("loss", "lower"), np.split(variations, 2), strict=True)
    )

    def error(top: int, rate: float) -> dict[str, Any]:
        share = kind.delta(f"top_{top}_error", delta)
        gap = concentration.hoeffding_gap(1, bits=protocol.count_bits, steps=tokens, delta=share)
        return document_intervals.upper_side(rate, rate + gap, guessing=max(0.0, 1 - top / vocab_size), delta=share)

    mean, share = float(capped), kind.delta("loss", delta)
    found = {
        "name": NAME,
        "kind": "certificate",
        "target": kind.target,
        "per": "token",
        **document_intervals.upper_side(mean, min(mean + above, cap), guessing=math.log(vocab_size), delta=share),
        "lower": max(0.0, mean - below),
        "samples": tokens,
        "documents": len(scores.tokens),
        "bits": 0.0,
        "smoothing": 0.0,
        "width": cap,
        "capped": round(cut * tokens),
        **{f"top_{top}_error": error(top, float(rate)) for top, rate in zip(protocol.tops, errors, strict=True)},
    }
    return found | document_intervals.without_cap(_rules(protocol), found, scores, scores.tokens, delta)


def _cap(protocol: Protocol, vocab_size: int) -> float:
    return math.log(vocab_size * _rules(protocol).token_cap_ratio)


def _rules(protocol: Protocol) -> HeadlineRules:
    assert protocol.headline is not None
    return protocol.headline
