"""From tallies and a code length to certificates, as data that JSON can hold."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxntp.bounds import concentration
from jaxntp.certificates.protocols import Kind, Protocol
from jaxntp.certificates.scorer import Tally, widths


class _Inequality(NamedTuple):
    steps: int
    bits: float
    empirical: np.ndarray
    gap: Callable[[int, float], float]
    """Of a measure, at a delta."""
    chosen_on: np.ndarray
    """The training losses by which the smoothing is chosen."""
    measured: np.ndarray | None
    """On the test split, weighted as the target is."""


def code_length(protocol: Protocol, file_bytes: int) -> dict[str, float]:
    """K, in bits, term by term."""
    bits = 8 * file_bytes
    return {
        "file": bits,
        "length": concentration.prefix_free_bits(bits) - bits,
        "smoothing": math.log2(len(protocol.smoothings)),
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
    """Under the tallies' protocol, whose statements share `delta`. A guess is among the tokens `in_use`."""
    protocol, choices = train.protocol, in_use or vocab_size
    kind, ranges = protocol.kind(name), widths(protocol, vocab_size)
    inequality = _inequality(kind, train, test, sum(code_length(protocol, file_bytes).values()), ranges)
    best = min(
        range(len(protocol.smoothings)),
        key=lambda index: inequality.chosen_on[index] + inequality.gap(index, kind.delta("loss", delta)),
    )

    def statement(about: str, measure: int, guessing: float) -> dict[str, Any]:
        share = kind.delta(about, delta)
        terms = {"empirical": float(inequality.empirical[measure]), "gap": inequality.gap(measure, share)}
        value = sum(terms.values())
        measured = None if inequality.measured is None else float(inequality.measured[measure])
        return {
            "value": value,
            "vacuous": value >= guessing,
            "terms": terms,
            "guessing": guessing,
            "measured": measured,
            "delta": share,
        }

    errors = {
        f"top_{top}_error": statement(f"top_{top}_error", measure, max(0.0, 1 - top / choices))
        for measure, top in enumerate(protocol.tops, len(protocol.smoothings))
    }
    return {
        "name": name,
        "kind": "certificate",
        "target": kind.target,
        **statement("loss", best, math.log(choices)),
        "samples": inequality.steps,
        "bits": inequality.bits,
        "smoothing": protocol.smoothings[best],
        "width": ranges[best],
        **errors,
    }


def _inequality(kind: Kind, train: Tally, test: Tally | None, bits: float, ranges: list[float]) -> _Inequality:
    def hoeffding(steps: int, bits: float, empirical: np.ndarray, chosen_on: np.ndarray, measured: Any) -> _Inequality:
        def gap(measure: int, delta: float) -> float:
            return concentration.hoeffding_gap(ranges[measure], bits=bits, steps=steps, delta=delta)

        return _Inequality(steps, bits, empirical, gap, chosen_on, measured)

    def freedman_gap(measure: int, delta: float) -> float:
        surprises, bets = train.surprises[measure], train.protocol.bets
        return concentration.freedman_gap(
            ranges[measure], surprises, bits=bits, steps=train.tokens, delta=delta, bets=bets
        )

    match kind.inequality, kind.split, kind.target:
        case "hoeffding", "test", "fresh_documents":
            assert test is not None
            return hoeffding(test.documents, 0.0, test.by_document, train.by_document, test.by_document)
        case "hoeffding", "train", "fresh_documents":
            return hoeffding(train.documents, bits, train.by_document, train.by_document, test and test.by_document)
        case "azuma", "train", "training_contexts":
            bits += train.protocol.count_bits
            return hoeffding(train.tokens, bits, train.by_token, train.by_token, test and test.by_token)
        case "freedman", "train", "training_contexts":
            measured = None if test is None else test.by_token
            return _Inequality(train.tokens, bits, train.by_token, freedman_gap, train.by_token, measured)
    raise ValueError(f"Nothing proves {kind}.")
