"""From tallies and a code length to the four certificates, as data that JSON can hold."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxntp.analysis.certifying.scoring import SMOOTHINGS, TOPS, Tally, widths
from jaxntp.bounds import concentration

TARGETS = {
    "document": "fresh_documents",
    "token": "training_contexts",
    "freedman": "training_contexts",
    "held_out": "fresh_documents",
}
BETS = (*(2 ** (-power / 2) for power in range(24, 1, -1)), 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.98)
"""The declared grid of Freedman's s."""
GRIDS = {"smoothing": list(SMOOTHINGS), "freedman": list(BETS), "top": list(TOPS)}
_STATEMENTS = len(TARGETS) * (1 + len(TOPS))
"""They share delta equally, issued or not, so that all hold together and the best may be quoted."""
_COUNT_BITS = 64
"""Azuma's inequality wants the number of tokens fixed, but it depends on the text. So it is coded like a choice."""


class _Inequality(NamedTuple):
    steps: int
    bits: float
    empirical: np.ndarray
    gap: Callable[[int], float]
    """Of a measure."""
    chosen_on: np.ndarray
    """The training losses by which the smoothing is chosen."""
    measured: np.ndarray | None
    """On the test split, weighted as the target is."""


def code_length(file_bytes: int) -> dict[str, float]:
    """K, in bits, term by term."""
    bits = 8 * file_bytes
    return {
        "file": bits,
        "length": concentration.prefix_free_bits(bits) - bits,
        "smoothing": math.log2(len(SMOOTHINGS)),
    }


def certificate(
    name: str,
    train: Tally,
    test: Tally | None,
    *,
    file_bytes: int,
    vocab_size: int,
    delta: float,
    in_use: int | None = None,
) -> dict[str, Any]:
    """`delta` is that of all four together. A guess is among the tokens `in_use`, if the model has spare ones."""
    choices = in_use or vocab_size
    ranges = widths(vocab_size)
    inequality = _inequality(name, train, test, sum(code_length(file_bytes).values()), ranges, delta / _STATEMENTS)
    best = min(range(len(SMOOTHINGS)), key=lambda index: inequality.chosen_on[index] + inequality.gap(index))

    def statement(measure: int, guessing: float) -> dict[str, Any]:
        terms = {"empirical": float(inequality.empirical[measure]), "gap": inequality.gap(measure)}
        value = sum(terms.values())
        measured = None if inequality.measured is None else float(inequality.measured[measure])
        return {
            "value": value,
            "vacuous": value >= guessing,
            "terms": terms,
            "guessing": guessing,
            "measured": measured,
            "delta": delta / _STATEMENTS,
        }

    errors = {
        f"top_{top}_error": statement(measure, max(0.0, 1 - top / choices))
        for measure, top in enumerate(TOPS, len(SMOOTHINGS))
    }
    return {
        "name": name,
        "kind": "certificate",
        "target": TARGETS[name],
        **statement(best, math.log(choices)),
        "samples": inequality.steps,
        "bits": inequality.bits,
        "smoothing": SMOOTHINGS[best],
        "width": ranges[best],
        **errors,
    }


def _inequality(
    name: str, train: Tally, test: Tally | None, bits: float, ranges: list[float], delta: float
) -> _Inequality:
    def hoeffding(steps: int, bits: float, empirical: np.ndarray, chosen_on: np.ndarray, measured: Any) -> _Inequality:
        def gap(measure: int) -> float:
            return concentration.hoeffding_gap(ranges[measure], bits=bits, steps=steps, delta=delta)

        return _Inequality(steps, bits, empirical, gap, chosen_on, measured)

    def freedman_gap(measure: int) -> float:
        surprises = train.surprises[measure]
        return concentration.freedman_gap(
            ranges[measure], surprises, bits=bits, steps=train.tokens, delta=delta, bets=BETS
        )

    if name == "held_out":
        assert test is not None
        return hoeffding(test.documents, 0.0, test.by_document, train.by_document, test.by_document)
    if name == "document":
        return hoeffding(train.documents, bits, train.by_document, train.by_document, test and test.by_document)
    by_token = hoeffding(train.tokens, bits + _COUNT_BITS, train.by_token, train.by_token, test and test.by_token)
    return by_token if name == "token" else by_token._replace(bits=bits, gap=freedman_gap)
