"""What certificates prove, in words that a reader could put in a paper."""

from __future__ import annotations

import math
from typing import Any

Report = dict[str, Any]


def rounded_up(bound: float, digits: int) -> str:
    """An upper bound that is still one when it is printed."""
    return f"{math.ceil(bound * 10**digits) / 10**digits:,.{digits}f}"


def rounded_down(bound: float, digits: int) -> str:
    return f"{math.floor(bound * 10**digits) / 10**digits:,.{digits}f}"


def with_probability(delta: float) -> str:
    return "With probability at least " + (f"{100 - 100 * delta:.12g}%" if delta >= 1e-5 else f"1 − {delta:g}")


def intervals(report: Report) -> list[Report]:
    """Of the model's own weights: by document and by token, or none."""
    return [each for each in report["bounds"] if each["name"] == "betting"]


def label(bound: Report) -> str:
    return f"betting by {bound['per']}" if bound["name"] == "betting" else bound["name"]


def verdict(bound: Report, unigram: float | None) -> str:
    """Nothing if the bound is below both baselines."""
    if bound["vacuous"]:
        return "vacuous"
    return "beats guessing, but not a unigram model" if unigram is not None and bound["value"] >= unigram else ""


def statement(report: Report, unigram: float | None) -> str:
    """The lead: one sentence on the model's own weights, or else on the best that was proved."""
    opening, fresh = with_probability(report["delta"]), intervals(report)
    if fresh:
        best = fresh[0]
        claim = (
            f"this model's expected loss on a fresh document from the held-out text's source is between "
            f"{rounded_down(best['lower'], 3)} and {rounded_up(best['value'], 3)} nats per token "
            f"({_documents(best['samples'])} held out, none counted as worse than guessing, {best['guessing']:.3f})"
        )
    elif report["bounds"]:
        best = min(report["bounds"], key=lambda each: each["value"])
        claim = f"the compressed model's {_claim(best)}"
    else:
        return f"Nothing is proved about this model. {report['withheld'][-1]['reason']}"
    return f"{opening}, {claim}{_shortfall(best, unigram)}."


def on_change(report: Report) -> list[str]:
    """What a fine-tune's training text alone proves."""
    file = report.get("compressed") or {}
    bounds = [each for each in report["bounds"] if each["target"] == "training_contexts"]
    if "base" not in file or not bounds:
        return []
    best, base = min(bounds, key=lambda each: each["value"]), file["base"]
    alike = base["smoothed_train_losses"][report["grids"]["smoothing"].index(best["smoothing"])]
    found = [
        f"{with_probability(report['delta'])}, from its training text alone and with its change rounded to "
        f"{8 * file['bytes']:,} bits, the fine-tuned model's {_claim(best)}{_shortfall(best, report['unigram'])}. "
        f"The base model measures {base['train_loss']:.3f} on that text, or {alike:.3f} if smoothed alike."
    ]
    if (gain := report.get("gain")) and gain["lower"] > 0:
        found.append(
            "Taking the better of the base and the fine-tuned model for each fresh document saves at least "
            f"{rounded_down(gain['lower'], 3)} nats per token over the base. Their equal mixture saves that, less "
            "ln 2 nats a document."
        )
    return found


def on_halving(report: Report) -> list[str]:
    if not (fresh := intervals(report)):
        return []
    document, token = fresh
    return [
        f"Weighting documents by their tokens, up to {token['weight_limit']:,} each, it is between "
        f"{rounded_down(token['lower'], 3)} and {rounded_up(token['value'], 3)}. About "
        f"{document['more_to_halve']:,} more held-out documents would halve the first interval, and "
        f"{token['more_to_halve']:,} the second."
    ]


def worded(report: Report) -> Report:
    return {"statement": statement(report, report["unigram"])} | report


def _claim(bound: Report) -> str:
    fresh = bound["target"] == "fresh_documents"
    where = "a fresh document from the same source" if fresh else "a new token after the training text's own contexts"
    alpha = bound["smoothing"]
    how = f"predictions smoothed with α = {alpha:g}" if alpha else "no document counted as worse than guessing"
    return f"expected loss on {where} is at most {rounded_up(bound['value'], 3)} nats per token ({how})"


def _shortfall(bound: Report, unigram: float | None) -> str:
    if bound["vacuous"]:
        return "; that upper bound is no better than guessing"
    return f"; that upper bound {words} ({unigram:.3f})" if (words := verdict(bound, unigram)) else ""


def _documents(count: int) -> str:
    return f"{count:,} document{'s' * (count != 1)}"
