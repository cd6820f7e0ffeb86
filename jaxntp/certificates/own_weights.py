"""The interval for a model's own weights, from one pass over held-out text. Every host calls."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxntp import data, hosts, progress
from jaxntp.certificates import (
    assumptions,
    bundle,
    context_interval,
    document_intervals,
    headline,
    protocols,
    seen_text,
)
from jaxntp.certificates.assumptions import Standing
from jaxntp.certificates.counted_documents import Counted
from jaxntp.certificates.protocols import Protocol
from jaxntp.certificates.scorer import Scorer, Scores, Terms
from jaxntp.config import Config, DataConfig
from jaxntp.config.checks import require
from jaxntp.errors import UserError, explaining_failures
from jaxntp.runs.compressed_change import weights_digest
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.language_model import LanguageModel

Report = dict[str, Any]

_log = logging.getLogger(__name__)
_LEAST_SUMMARY_TOKENS = 2**17
"""However short a run is, its summary may score this many."""
_NOT_INDEPENDENT = "There is no interval for new documents, because the held-out text is not independent documents."


class Settings(NamedTuple):
    delta: float = 0.05
    width: float | None = None
    """Stop once the intervals are this narrow."""
    weight_limit: int | None = None


class Text(NamedTuple):
    test: Counted
    train: data.Documents | None
    standing: Standing
    fingerprint: str
    near_copies: Report | None = None
    notes: Sequence[str] = ()
    left_out: int = 0
    """Documents that are not in `test`, because the model has seen them or a near-copy."""


def known_of_start(config: Config, corpus: data.Corpus, run: RunFolder | None) -> Report:
    """What any host knows."""
    found = hosts.gather(hosts.together(lambda: seen_text.of_start(config, corpus, run)))
    return {key: next((each[key] for each in found if each[key]), value) for key, value in found[0].items()}


def of_run(protocol: Protocol, config: Config, corpus: data.Corpus, start: Report) -> Text:
    test = Counted(corpus.test, corpus.tokenizer)
    standing = assumptions.held_out(protocol, config, corpus.record(), start, test_documents=test.size()[0])
    near = {"share": corpus.near_copy_share, "test_documents": len(corpus.test), "searched_share": 1.0}
    why_not_fresh = [str(corpus.held_out.reason)] if standing.counted_as == "near_copies" else []
    return Text(test, corpus.train, standing, corpus.fingerprint, near, why_not_fresh + seen_text.on_copies(test))


def find_text(model: LanguageModel, sources: Sequence[str], reading: DataConfig) -> Text:
    """The test split of the model's run; or else all of `sources` that the model is not known to have seen."""
    run = model.run
    require(run is not None or bool(sources), "This model was not trained here, so it has no test split. Give --data.")
    store = (
        hosts.together(lambda: data.store_to_score(sources, reading, model.tokenizer, run and run.path))
        if sources
        else None
    )
    stores = run.read_json("data.json")["stores"] if run else {}
    own = {each["text_fingerprint"]: split for split, each in stores.items()}
    if run is not None and (store is None or store.text_fingerprint in own):
        if store is not None and own[store.text_fingerprint] == "test":
            reading, sources = dataclasses.replace(reading, test=tuple(sources)), ()
        corpus = hosts.together(lambda: data.reopen_corpus(run.path, reading, sources=sources))
        config = run.read_config()
        text = of_run(protocols.CURRENT, config, corpus, known_of_start(config, corpus, run))
    else:
        assert store is not None
        unseen = hosts.together(lambda: seen_text.other_text([model], store))
        test = Counted(unseen.held_out.documents, model.tokenizer)
        standing = assumptions.other_text(unseen.held_out, counted_documents=test.size()[0])
        notes = seen_text.on_copies(test) + assumptions.on_left_out(unseen.left_out)
        text = Text(test, None, standing, store.fingerprint, None, notes, unseen.left_out)
    hosts.require_same("the text to score", [text.fingerprint, *text.test.size()])
    return text


def terms(protocol: Protocol, text: Text) -> Terms | None:
    """What the interval for this text needs of each token, beside its loss and its errors."""
    vocab_size = text.test.tokenizer.vocab_size
    return functools.partial(context_interval.terms, protocol, vocab_size) if text.standing.in_contexts else None


def measure(model: LanguageModel, scorer: Scorer, text: Text, settings: Settings) -> tuple[Scores | None, Report]:
    """The scores of a prefix of the documents, and what a report declares beside them."""
    limit, parts = settings.weight_limit or document_intervals.weight_limit(text.train), []
    leak = scorer.audit(model.params).leak
    advance = progress.counter("scoring the model's own weights", text.test.size()[1])
    options: Report = {"vocab_size": model.tokenizer.vocab_size, "delta": settings.delta}

    def width(scores: Scores) -> float:
        if not text.standing.in_contexts:
            return document_intervals.widest(scorer.protocol, scores, limit=limit, **options)
        bound = context_interval.certificate(scorer.protocol, scores, **options)
        return bound["value"] - bound["lower"]

    for block in text.test.growing() if settings.width else text.test:
        parts.append(scorer.scores(model.params, block, advance, terms(scorer.protocol, text)))
        if hosts.gather(bool(settings.width and width(Scores.joined(parts)) <= settings.width))[0]:
            break
    return Scores.joined(parts) if parts else None, {"weight_limit": limit, "leak": leak and list(leak)}


def certificates(
    protocol: Protocol, scores: Scores | None, standing: Standing, declared: Report, *, vocab_size: int, delta: float
) -> Report:
    """A report's `bounds` and `withheld`, and how the text was counted."""
    standing, withheld = assumptions.audited(standing, declared["leak"]), {}
    options: Report = {"vocab_size": vocab_size, "delta": delta}
    if standing.refusal is not None or scores is None:
        bounds, withheld = [], {context_interval.NAME if standing.in_contexts else "betting": standing.refusal}
    elif standing.in_contexts:
        bounds, withheld = [context_interval.certificate(protocol, scores, **options)], {"betting": _NOT_INDEPENDENT}
    else:
        limits = (None, declared["weight_limit"])
        bounds = [
            document_intervals.certificate(protocol, "betting", scores, limit=limit, **options) for limit in limits
        ]
        if standing.counted_as == "near_copies":
            bounds = [bound | {"target": "distinct_documents"} for bound in bounds]
    return {
        "bounds": [bound | {"assumptions": standing.assumptions} for bound in bounds],
        "withheld": [
            {"name": name, "target": protocol.kind(name).target, "reason": reason} for name, reason in withheld.items()
        ],
        **({"counted_as": standing.counted_as, "read_limit": standing.read_limit} if protocol.headline else {}),
    }


def certify(model: LanguageModel, text: Text, mesh: Mesh, settings: Settings) -> Report:
    """The report of `certify` where nothing is compressed. No file is written."""
    vocab_size, protocol = model.tokenizer.vocab_size, protocols.CURRENT
    report, scores, declared = _interval(model, text, mesh, settings)
    scored, counts = text.test.documents, text.test.counts()
    report = {
        "format_version": bundle.FORMAT_VERSION,
        "uniform": math.log(model.config.vocabulary),
        "unigram": unigram_loss(text.train or scored, scored, vocab_size) if len(scored) else None,
        "test_loss": scores and scores.loss,
        **report,
        "counted": {"test": counts | {"left_out": counts["left_out"] + text.left_out}},
        "fingerprints": {"corpus": text.fingerprint, "tokenizer": model.tokenizer.fingerprint},
        "protocol": protocol.record(),
        "declared": {"step": model.step, "own_weights": declared | identity(model)},
    }
    if model.run is not None and model.step not in (None, model.run_config().train.steps):
        report["notes"].append(assumptions.unfinished(model.step, model.run_config()))
    if text.train is None:
        report["notes"].append("The unigram model was fitted to the scored text itself.")
    return headline.leading(report) | report


def identity(model: LanguageModel) -> Report:
    return {"sha256": weights_digest(model.params), "length": model.context}


def for_summary(model: LanguageModel, config: Config, corpus: data.Corpus, mesh: Mesh, delta: float = 0.05) -> Report:
    """A summary's `headline`, `error_bar` and `certificate`, from about as much text as the last evaluation scores.

    Nothing that goes wrong here may keep the run from finishing.
    """
    try:
        with explaining_failures("Try `jaxntp certify --no-compress`."):
            start = known_of_start(config, corpus, model.run)
            text = of_run(protocols.CURRENT, config, corpus, start)
            first = text.test.first(max(config.last_eval_rows * config.eval_len, _LEAST_SUMMARY_TOKENS))
            report = _interval(model, text._replace(test=first), mesh, Settings(delta))[0]
            report["unscored"] = text.test.size()[0] - first.size()[0]
            report |= {"start": start} if config.train.init_from else {}
    except UserError as error:
        _log.warning("the run has no proved interval: %s", error)
        withheld = {"name": "betting", "target": "fresh_documents", "reason": str(error)}
        report = {"delta": delta, "bounds": [], "withheld": [withheld], "near_copies": None, "notes": []}
    leading = headline.leading(report)
    return {"headline": leading["headline"], "error_bar": leading["error_bar"], "certificate": report}


def _interval(model: LanguageModel, text: Text, mesh: Mesh, settings: Settings) -> tuple[Report, Scores | None, Report]:
    protocol, scores = protocols.CURRENT, None
    declared: Report = {"leak": None}
    if text.standing.refusal is None:
        scorer = Scorer.exact(model.config, model.context, mesh, protocol)
        scores, declared = measure(model, scorer, text, settings)
    options: Report = {"vocab_size": model.tokenizer.vocab_size, "delta": settings.delta}
    report = {
        "delta": settings.delta,
        **certificates(protocol, scores, text.standing, declared, **options),
        "near_copies": text.near_copies,
        "notes": list(text.notes),
    }
    return report, scores, declared


def unigram_loss(train: data.Documents, test: data.Documents, vocab_size: int) -> float:
    fitted, scored = (data.training_rows(documents, 1024, "pack") for documents in (train, test))
    return data.unigram_loss(fitted, scored, vocab_size)
