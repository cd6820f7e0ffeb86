"""The interval for a model's own weights on fresh documents, from one pass over held-out ones. Every host calls."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxntp import data, hosts, progress
from jaxntp.analysis.certifying import assumptions, bundle, intervals, protocols, seen, sentences
from jaxntp.analysis.certifying.assumptions import Standing
from jaxntp.analysis.certifying.counted import Counted
from jaxntp.analysis.certifying.protocols import Protocol
from jaxntp.analysis.certifying.scoring import Scorer, Scores
from jaxntp.config import Config, DataConfig
from jaxntp.config.checks import require
from jaxntp.errors import UserError, explaining_failures
from jaxntp.runs.compressed_change import weights_digest
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.language_model import LanguageModel

Report = dict[str, Any]

_log = logging.getLogger(__name__)


class Settings(NamedTuple):
    delta: float = 0.05
    width: float | None = None
    """Stop once both intervals are this narrow."""
    weight_limit: int | None = None


class Text(NamedTuple):
    test: Counted
    train: data.Documents | None
    standing: Standing
    fingerprint: str
    split: str | None = None
    notes: Sequence[str] = ()


def known_of_start(config: Config, corpus: data.Corpus, run: RunFolder | None) -> Report:
    """What any host knows."""
    found = hosts.gather(hosts.together(lambda: seen.of_start(config, corpus, run)))
    return {key: next((each[key] for each in found if each[key]), value) for key, value in found[0].items()}


def of_run(config: Config, corpus: data.Corpus, start: Report) -> Text:
    test, saw_test = Counted(corpus.test, corpus.tokenizer), start["start_saw_test"]
    standing = assumptions.held_out(config, corpus.record(), test_documents=test.size()[0], start_saw_test=saw_test)
    return Text(test, corpus.train, standing, corpus.fingerprint, config.data.split)


def find_text(model: LanguageModel, sources: Sequence[str], reading: DataConfig) -> Text:
    """The test split of the model's run; or else all of `sources` that the model is not known to have seen."""
    run = model.run
    require(run is not None or bool(sources), "This model was not trained here, so it has no test split. Give --data.")
    store = hosts.together(lambda: data.open_store(sources, reading, model.tokenizer)) if sources else None
    own = run and run.read_json("data.json")["stores"]["train"]["text_fingerprint"]
    if run is not None and (store is None or store.text_fingerprint == own):
        corpus = hosts.together(lambda: data.reopen_corpus(run.path, reading, sources=sources))
        config = run.read_config()
        text = of_run(config, corpus, known_of_start(config, corpus, run))
    else:
        assert store is not None
        documents = seen.unseen([model], store.documents, store)
        standing = assumptions.other_text([model], store, documents)
        notes = seen.unchecked([model], store.text_fingerprint)
        text = Text(Counted(documents, model.tokenizer), None, standing, store.fingerprint, notes=notes)
    hosts.require_same("the text to score", [text.fingerprint, *text.test.size()])
    return text


def measure(
    model: LanguageModel, scorer: Scorer, text: Text, settings: Settings, *, brief: bool = False
) -> tuple[Scores | None, Report]:
    """The scores of a prefix of the documents, and what a report declares beside them. If `brief`, of one block."""
    limit, parts = settings.weight_limit or intervals.weight_limit(text.train), []
    leak = scorer.audit(model.params).leak
    advance = progress.counter("scoring the model's own weights", text.test.size()[1])
    options: Report = {"vocab_size": model.tokenizer.vocab_size, "limit": limit, "delta": settings.delta}
    for block in text.test.growing() if settings.width else text.test:
        parts.append(scorer.scores(model.params, block, advance))
        narrow = settings.width and intervals.widest(scorer.protocol, Scores.joined(parts), **options) <= settings.width
        if hosts.gather(bool(narrow))[0] or brief:
            break
    return Scores.joined(parts) if parts else None, {"weight_limit": limit, "leak": leak and list(leak)}


def certificates(
    protocol: Protocol, scores: Scores | None, standing: Standing, declared: Report, *, vocab_size: int, delta: float
) -> Report:
    """A report's `bounds` and `withheld`."""
    standing = assumptions.audited(standing, declared["leak"])
    if standing.refusal is not None or scores is None:
        target = protocol.kind("betting").target
        return {"bounds": [], "withheld": [{"name": "betting", "target": target, "reason": standing.refusal}]}
    bounds = [
        intervals.certificate(protocol, "betting", scores, vocab_size=vocab_size, delta=delta, limit=limit)
        | {"assumptions": standing.assumptions}
        for limit in (None, declared["weight_limit"])
    ]
    return {"bounds": bounds, "withheld": []}


def certify(model: LanguageModel, text: Text, mesh: Mesh, settings: Settings) -> Report:
    """The report of `certify` where nothing is compressed. No file is written."""
    vocab_size, protocol = model.tokenizer.vocab_size, protocols.CURRENT
    report, scores, declared = _interval(model, text, mesh, settings)
    scored = text.test.documents
    report = {
        "format_version": bundle.FORMAT_VERSION,
        "uniform": math.log(model.config.vocabulary),
        "unigram": unigram_loss(text.train or scored, scored, vocab_size) if len(scored) else None,
        "test_loss": scores and scores.loss,
        **report,
        "counted": {"test": text.test.counts()},
        "fingerprints": {"corpus": text.fingerprint, "tokenizer": model.tokenizer.fingerprint},
        "protocol": protocol.record(),
        "declared": {"step": model.step, "own_weights": declared | identity(model)},
    }
    if model.run is not None and model.step not in (None, model.run_config().train.steps):
        report["notes"].append(assumptions.unfinished(model.step, model.run_config()))
    if text.train is None:
        report["notes"].append("The unigram model was fitted to the scored text itself.")
    return sentences.worded(report)


def identity(model: LanguageModel) -> Report:
    return {"sha256": weights_digest(model.params), "length": model.context}


def for_summary(model: LanguageModel, config: Config, corpus: data.Corpus, mesh: Mesh) -> Report:
    """What a finished run says of itself. Nothing that goes wrong here may keep it from finishing."""
    try:
        with explaining_failures("Try `jaxntp certify --no-compress`."):
            start = known_of_start(config, corpus, None)
            report = _interval(model, of_run(config, corpus, start), mesh, Settings(), brief=True)[0]
            return report | ({"start": start} if config.train.init_from else {})
    except UserError as error:
        _log.warning("the run has no proved interval: %s", error)
        withheld = {"name": "betting", "target": "fresh_documents", "reason": str(error)}
        return {"delta": Settings().delta, "bounds": [], "withheld": [withheld], "near_copies": None, "notes": []}


def _interval(
    model: LanguageModel, text: Text, mesh: Mesh, settings: Settings, *, brief: bool = False
) -> tuple[Report, Scores | None, Report]:
    protocol, scores = protocols.CURRENT, None
    declared: Report = {"leak": None}
    if text.standing.refusal is None:
        scorer = Scorer.exact(model.config, model.context, mesh, protocol)
        scores, declared = measure(model, scorer, text, settings, brief=brief)
    if text.train is None:
        near = seen.near_copies_in_run(model, text.test)
    else:
        near = seen.near_copies(text.test, text.train, seen.BRIEFLY_SEARCHED if brief else None)
    options: Report = {"vocab_size": model.tokenizer.vocab_size, "delta": settings.delta}
    report = {
        "delta": settings.delta,
        **certificates(protocol, scores, text.standing, declared, **options),
        "near_copies": near,
        "notes": [*text.notes, *seen.warnings(text.test, near, text.split)],
    }
    return report, scores, declared


def unigram_loss(train: data.Documents, test: data.Documents, vocab_size: int) -> float:
    fitted, scored = (data.training_rows(documents, 1024, "pack") for documents in (train, test))
    return data.unigram_loss(fitted, scored, vocab_size)
