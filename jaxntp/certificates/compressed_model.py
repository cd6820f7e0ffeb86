"""Certify a run into a bundle, by a computation from the compressed file and the corpus. Every host calls."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.sharding import Mesh

import jaxntp
from jaxntp import data, hosts, progress
from jaxntp.certificates import (
    assumptions,
    bundle,
    compression_bounds,
    document_intervals,
    headline,
    own_weights,
    protocols,
)
from jaxntp.certificates.change_rounding import round_change
from jaxntp.certificates.compression import compress, default_steps
from jaxntp.certificates.counted_documents import Counted
from jaxntp.certificates.protocols import Protocol
from jaxntp.certificates.scorer import Scorer, Scores, Tally
from jaxntp.config import Config, MeshConfig
from jaxntp.config.checks import require
from jaxntp.errors import UserError
from jaxntp.hardware.attention import choose_execution
from jaxntp.hardware.memory import choose_dtype
from jaxntp.hardware.mesh import build_mesh, param_shardings
from jaxntp.model.changes import Change
from jaxntp.model.decoder import Params, count_params
from jaxntp.runs import compressed
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.language_model import LanguageModel
from jaxntp.runs.model_loader import Base, decoded, load_base, load_sharded

Report = dict[str, Any]


class Options(NamedTuple):
    train: Sequence[str] = ()
    test: Sequence[str] = ()
    """Where the run's text is now, if it has moved."""
    fsdp: int = 1
    base: str | None = None
    """The same for a frozen base."""
    weights: str | None = None
    """The same for the run's own weights, when a bundle is verified away from them."""


class Subject(NamedTuple):
    """What a run or its bundle names, found again."""

    config: Config
    corpus: data.Corpus
    mesh: Mesh
    base: Base | None

    def counted(self, declared: Report) -> dict[str, Counted]:
        corpus, ends = self.corpus, declared.get("base_saw_hashes")
        without = (int(ends[0], 16), int(ends[1], 16)) if ends else None
        return {
            "train": Counted(corpus.train, corpus.tokenizer, without),
            "test": Counted(corpus.test, corpus.tokenizer),
        }


def find_subject(folder: RunFolder, options: Options, corpus_of: RunFolder | None = None) -> Subject:
    """A bundle holds no tokens, so `corpus_of` may name the run that keeps them."""
    config = folder.read_config()
    require(bool(config.data.test) or not options.test, "This run has no data.test, so leave out --test-data.")
    require(config.train.freezes_base or not options.base, "This run has no frozen base, so leave out --base.")
    reading = dataclasses.replace(config.data, test=tuple(options.test) or config.data.test)
    corpus = hosts.together(lambda: data.reopen_corpus((corpus_of or folder).path, reading, sources=options.train))
    mesh, base = build_mesh(MeshConfig(fsdp=options.fsdp), config.model), None
    if config.train.freezes_base:
        config = dataclasses.replace(
            config, train=dataclasses.replace(config.train, init_from=options.base or config.train.init_from)
        )
        base = load_base(config.train.init_from, functools.partial(param_shardings, mesh=mesh))
    return Subject(config, corpus, mesh, base)


def certify(
    run: RunFolder,
    options: Options,
    settings: own_weights.Settings,
    *,
    step: int | None = None,
    steps: int | None = None,
) -> Report:
    """Write the bundle into `run`, and return what its `certificate.json` holds."""
    hosts.together(compressed.entropy_coder)
    config = run.read_config()
    count = count_params(config.model)
    require(
        count <= compressed.MOST_PARAMETERS or config.train.freezes_base,
        f"{count:,} parameters are more than the 2^33 that can be compressed. Give --no-compress.",
    )
    require(steps is None or not config.train.freezes_base, "A change is only rounded, so leave out --steps.")
    try:
        config, corpus, mesh, _ = subject = find_subject(run, options)
    except UserError as error:
        raise UserError(f"{error}{' To certify on other text, give --no-compress.' * bool(options.train)}") from None
    declared = own_weights.known_of_start(config, corpus, run)
    train = subject.counted(declared)["train"]
    require(
        train.size()[0] > 0,
        "The tokenizer may have been fitted on every training document, so nothing can be certified. "
        "Train without data.tokenizer, or with data.tokenizer=bytes.",
    )
    model = load_sharded(run.path, functools.partial(param_shardings, mesh=mesh), step)
    scorer = Scorer.exact(config.model, model.context, mesh, protocols.CURRENT)
    text = own_weights.of_run(protocols.CURRENT, config, corpus, declared)
    own, measured = own_weights.measure(model, scorer, text, settings)
    weights, search = _search(model, subject, train, scorer, steps)
    hosts.require_same("the compressed weights' hash", hashlib.sha256(weights).hexdigest())
    declared |= {
        "finished": model.step == config.train.steps,
        "step": model.step,
        "test_loss": own and own.loss,
        "own_weights": measured | own_weights.identity(model),
        "search": search,
        "jaxntp": jaxntp.__version__,
    }
    del model
    report = computed(weights, own, subject, protocols.CURRENT, settings.delta, declared)
    require(
        hosts.from_first(lambda: run.read_config().train.steps) == config.train.steps,
        f"{run.path} was lengthened meanwhile. The run that it held is in shorter/{config.train.steps}; certify that.",
    )
    hosts.on_first(lambda: bundle.write(run, config, corpus, weights, own, report))
    return report


def _search(
    model: LanguageModel, subject: Subject, train: Counted, scorer: Scorer, steps: int | None
) -> tuple[bytes, list[Report]]:
    config, execution = subject.config, scorer.execution
    if subject.base is not None and (change := Change.of(config.model, config.train)):
        return round_change(model, change, subject.base, train, scorer)
    if choose_dtype(config.model, subject.mesh.local_devices[0]) != execution.dtype:
        execution = choose_execution(config.model, model.context, subject.mesh)
    steps = default_steps(config) if steps is None else steps
    return compress(model, train, scorer, execution, batch_size=config.train.batch_size, steps=steps)


def computed(
    weights: bytes, own: Scores | None, subject: Subject, protocol: Protocol, delta: float, declared: Report
) -> Report:
    """`own` and `declared` are what only the run could tell. The second is passed on as it is."""
    config, corpus, mesh, base = subject
    shape, context, params = decoded(weights, base, functools.partial(param_shardings, mesh=mesh))
    vocab_size, in_use, splits = shape.vocabulary, corpus.tokenizer.vocab_size, subject.counted(declared)
    scorer, each = Scorer.exact(shape, context, mesh, protocol), None if base is None else list[Scores]()
    audit = scorer.audit(params)
    train = _tally(scorer, params, splits["train"], "the train split", each)
    test = _tally(scorer, params, splits["test"], "the test split")
    assert train is not None
    standings = assumptions.standings(
        protocol, config, corpus.record(), declared, test_documents=test.documents if test else 0
    )
    length = compression_bounds.code_length(protocol, len(weights))
    file: Report = {
        "bytes": len(weights),
        "sha256": hashlib.sha256(weights).hexdigest(),
        "parameters": count_params(shape),
        "code_length": length,
        "train_loss": float(train.by_token[-1]),
        "test_loss": test and float(test.by_token[-1]),
        "causal": audit.causal,
    }
    size: Report = {"file_bytes": len(weights), "vocab_size": vocab_size, "delta": delta, "in_use": in_use}
    provers = {
        kind.name: functools.partial(compression_bounds.certificate, kind.name, train, test, **size)
        for kind in protocol.kinds
        if kind.inequality != "betting" and kind.target != "held_out_contexts"
    }
    if base is not None and each is not None:
        unchanged = _tally(scorer, base.model.params, splits["train"], "the base", of_base := list[Scores]())
        assert unchanged is not None
        tuned, before = Scores.joined(each), Scores.joined(of_base)
        smoothed = unchanged.by_token[: len(protocol.smoothings)].tolist()
        file["base"] = {"sha256": base.sha256, "train_loss": before.loss, "smoothed_train_losses": smoothed}
        paid: Report = {"vocab_size": in_use, "delta": delta, "bits": length["file"] + length["length"]}
        provers["training_betting"] = functools.partial(
            document_intervals.certificate, protocol, "training_betting", tuned, **paid
        )
        provers["gain"] = functools.partial(document_intervals.gain, protocol, before, tuned, **paid)

    issued, withheld = {}, []
    for name, prove in provers.items():
        standing = assumptions.audited(standings[name], audit.leak)
        if standing.refusal is None:
            issued[name] = prove() | {"assumptions": standing.assumptions}
        else:
            withheld.append({"name": name, "target": protocol.kind(name).target, "reason": standing.refusal})
    gain = issued.pop("gain", None)
    report: Report = {
        "format_version": bundle.FORMAT_VERSION,
        "uniform": math.log(vocab_size),
        "unigram": own_weights.unigram_loss(corpus.train, corpus.test, vocab_size),
        "test_loss": declared.get("test_loss"),
        "delta": delta,
        "bounds": list(issued.values()),
        "withheld": withheld,
        **({"gain": gain} if gain else {}),
        "compressed": file,
        "counted": {name: split.counts() for name, split in splits.items()},
        "fingerprints": {"corpus": corpus.fingerprint, "tokenizer": corpus.tokenizer.fingerprint},
        "grids": {"smoothing": list(protocol.smoothings), "freedman": list(protocol.bets), "top": list(protocol.tops)},
        "protocol": protocol.record(),
        "declared": declared,
    }
    text = own_weights.of_run(protocol, config, corpus, declared)
    if protocol.covers_own_weights:
        fresh = own_weights.certificates(
            protocol, own, text.standing, declared["own_weights"], vocab_size=in_use, delta=delta
        )
        report |= fresh | {key: report[key] + fresh[key] for key in ("bounds", "withheld")}
        report["near_copies"] = text.near_copies
    report["notes"] = [*text.notes, *assumptions.notes(report, config)]
    return headline.leading(report) | report


def _tally(scorer: Scorer, params: Params, split: Counted, what: str, keep: list[Scores] | None = None) -> Tally | None:
    tokens = split.size()[1]
    return scorer.tally(params, split, progress.counter(f"scoring {what}", tokens), keep) if tokens else None
