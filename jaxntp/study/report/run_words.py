"""The sentences of a run's report."""

from __future__ import annotations

import math
from typing import Any

from jaxntp.analysis.certifying import sentences
from jaxntp.analysis.certifying.assumptions import FEW_DOCUMENTS
from jaxntp.analysis.certifying.sentences import rounded_down, rounded_up
from jaxntp.analysis.premises import outside_the_class
from jaxntp.config import Config
from jaxntp.model.decoder import count_params
from jaxntp.study.history import History

Json = dict[str, Any]


def answer(config: Config, history: History, summary: Json | None, proved: Json | None) -> str:
    """For a reader who has seen neither paper."""
    test = history.evaluations[-1]["eval/test_loss"]
    name, baseline = "guessing", math.log(config.model.vocabulary)
    if summary is not None:
        name, baseline = "a model that knows only how common each token is", summary["unigram_loss"]
    words = (
        f"On text that it was not trained on, this model does {'better' if test < baseline else 'no better'} than "
        f"{name}: its loss is {test:.3f} nats per token, against {baseline:.3f}. Lower is better."
    )
    if proved is None:
        return words
    interval = sentences.intervals(proved)[1]
    words = (
        f"{words} {sentences.with_probability(proved['delta'])}, its loss on new text from the same source is between "
        f"{rounded_down(interval['lower'], 3)} and {rounded_up(interval['value'], 3)}. That too is an average over "
        "tokens; “What is proved” has the one over documents, which the command line prints, and the assumptions."
    )
    if interval["lower"] <= test <= interval["value"]:
        return words
    return (
        f"{words} The {test:.3f} lies outside the interval, because the proof counts copies once, no document for more "
        f"than {interval['weight_limit']:,} tokens, and none as worse than guessing. Counted so, the test loss is "
        f"{interval['measured']:.3f}."
    )


def on_own_weights(proved: Json | None) -> str | None:
    if proved is None or ("compressed" in proved and not sentences.intervals(proved)):
        return None
    lines = [sentences.statement(proved, proved["unigram"]), *sentences.on_halving(proved)]
    if "declared" in proved and not proved["declared"]["finished"]:
        lines.append(f"That is for the checkpoint of step {proved['declared']['step']:,}.")
    if near := proved["near_copies"]:
        lines.append(f"Of the test documents, {near['share']:.1%} have a near-copy among the training documents.")
    return " ".join(lines)


def on_training(config: Config, record: Json, history: History, summary: Json | None) -> list[str]:
    step, splits = history.last["step"], record["splits"]
    lines = [
        f"A {config.model.description} model of {count_params(config.model):,} parameters took {step:,} steps"
        + ("" if summary else f" of {config.train.steps:,}, and is unfinished,")
        + f" on {splits['train']['documents']:,} documents."
    ]
    if not history.evaluations:
        return [*lines, "It has not been evaluated yet."]
    last = history.evaluations[-1]
    train, test = last["eval/train_loss"], last["eval/test_loss"]
    lines.append(
        f"At step {last['step']:,}, on rows of {config.eval_len:,} tokens, its loss is {train:.3f} on training text "
        f"and {test:.3f} on test text, a gap of {test - train:+.3f}."
    )
    best = min(history.evaluations, key=lambda row: row["eval/test_loss"])
    if best["eval/test_loss"] < test - 0.05 and best["eval/test_tokens"] == last["eval/test_tokens"]:
        lines.append(f"The test loss was lower at step {best['step']:,}: {best['eval/test_loss']:.3f}.")
    if config.data.mixture:
        lines.append("These losses are of the mixture's documents pooled, each part by its size and not by its weight.")
    if config.data.test:
        lines.append("The test text is another corpus, so the gap includes the difference between the two.")
    elif splits["test"]["documents"] < FEW_DOCUMENTS:
        lines.append(
            f"The test split has only {splits['test']['documents']:,} documents, and which ones they are can by itself "
            "open a gap of either sign."
        )
    return lines


def on_theorem(measured: Json | None, config: Config) -> str:
    if reason := outside_the_class(config.model):
        return f"Li et al.'s Theorem 4.22 says nothing about this model, so its value is not given. {reason}"
    if not config.train.track_norms:
        return (
            "This run tracked no norms (train.track_norms=false), so Li et al.'s formulas are left out. "
            "`jaxntp bound` measures the norms of its last weights and evaluates them."
        )
    if not (measured and measured["bounds"]):
        return "`jaxntp bound` evaluates Li et al.'s formula (Theorem 4.22) for these weights."
    formula, guessing = measured["bounds"][0], math.log(config.model.vocabulary)
    verdict = "with no guarantee"
    if formula["vacuous"]:
        verdict = f"{formula['value'] / guessing:,.1f} times the loss of guessing: it is vacuous, and says nothing here"
    return (
        "Li et al.'s formula (Theorem 4.22) is meant to limit, from the size of the weights, how far this model's loss "
        f"can be above the best one's. It gives {formula['value']:,.0f} nats, {verdict}."
    )


def on_certificates(certified: Json | None, config: Config) -> str:
    if certified is None:
        return "`jaxntp certify` compresses the model, and adds bounds from its training text alone to this page."
    if on_change := sentences.on_change(certified):
        return " ".join(on_change)
    about: dict[str, tuple[str, ...]] = {
        "after the training text's own contexts": ("token", "freedman"),
        "on fresh documents": ("document", "held_out"),
    }
    if config.data.test:
        about |= {"on fresh documents": ("document",), "on fresh documents like those of data.test": ("held_out",)}
    clauses = []
    for where, names in about.items():
        useful = [each for each in certified["bounds"] if each["name"] in names and not each["vacuous"]]
        best = min(useful, key=lambda each: each["value"], default=None)
        clause = f"at most {rounded_up(best['value'], 3)} {where}" if best else f"not certified {where}"
        verdict = best and sentences.verdict(best, certified["unigram"])
        clauses.append(f"{clause} (which {verdict})" if verdict else clause)
    return (
        f"Compressed to {certified['compressed']['bytes']:,} bytes and smoothed, the model's expected loss is "
        f"{', and '.join(clauses)}. That holds with probability at least 1 − {certified['delta']:g}, under the "
        "assumptions below."
    )
