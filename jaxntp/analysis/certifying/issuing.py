"""Certify a run, and verify a bundle, by one computation from the compressed file and the corpus. Every host calls."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

import jaxntp
from jaxntp import data, hosts, progress
from jaxntp.analysis.certifying import assumptions, bundle, protocols, statements
from jaxntp.analysis.certifying.compression import compress, default_steps
from jaxntp.analysis.certifying.counted import Counted
from jaxntp.analysis.certifying.scoring import Scorer, Tally
from jaxntp.config import Config, MeshConfig, ModelConfig
from jaxntp.config.checks import require
from jaxntp.model.decoder import Params, count_params
from jaxntp.model.execution import Execution
from jaxntp.runs import compressed
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.loading import load_sharded
from jaxntp.training.attention import choose_execution
from jaxntp.training.hardware import choose_dtype
from jaxntp.training.mesh import build_mesh, param_shardings

Report = dict[str, Any]

TOLERANCE = 1e-4
"""In nats, and in shares of tokens for an error rate."""
_EXACT = re.compile(r"grids\..*|.*delta|bounds\..*\.smoothing")
"""Figures that no rounding moves, and that may be smaller than the tolerance."""
_BLOCK = 2**16


class Options(NamedTuple):
    train: Sequence[str] = ()
    test: Sequence[str] = ()
    """Where the run's text is now, if it has moved."""
    fsdp: int = 1


class Verification(NamedTuple):
    problems: list[str]
    recomputed: Report | None
    largest_difference: float | None


def certify(
    run: RunFolder, options: Options, *, step: int | None = None, delta: float = 0.05, steps: int | None = None
) -> Report:
    """Write the bundle into `run`, and return what its `certificate.json` holds."""
    hosts.together(compressed.entropy_coder)
    config = run.read_config()
    count = count_params(config.model)
    require(count <= compressed.MOST_PARAMETERS, f"{count:,} parameters are more than the 2^33 that can be compressed.")
    corpus, mesh = _corpus(run, config, options), build_mesh(MeshConfig(fsdp=options.fsdp), config.model)
    train = Counted(corpus.train, corpus.tokenizer)
    require(
        train.size()[0] > 0,
        "The tokenizer may have been fitted on every training document, so nothing can be certified. "
        "Train without data.tokenizer, or with data.tokenizer=bytes.",
    )
    start_saw_test = any(hosts.gather(hosts.together(lambda: assumptions.start_saw_test(config, corpus))))
    model = load_sharded(run.path, lambda shape: param_shardings(shape, mesh), step)
    exact = _exact_execution(config.model, model.context, mesh)
    scorer = Scorer(config.model, model.context, exact, protocols.CURRENT)
    weights, search = compress(
        model,
        train,
        scorer,
        exact
        if choose_dtype(config.model, mesh.local_devices[0]) == exact.dtype
        else _execution(config.model, model.context, mesh),
        batch_size=config.train.batch_size,
        steps=default_steps(config) if steps is None else steps,
    )
    hosts.require_same("the compressed weights' hash", hashlib.sha256(weights).hexdigest())
    own = _tally(scorer, model.params, Counted(corpus.test, corpus.tokenizer), "the run's own weights")
    declared = {
        "start_saw_test": start_saw_test,
        "finished": model.step == config.train.steps,
        "step": model.step,
        "test_loss": own and float(own.by_token[-1]),
        "search": search,
        "jaxntp": jaxntp.__version__,
    }
    report = _computed(weights, config, corpus, scorer, mesh, delta, declared, options)
    hosts.on_first(lambda: bundle.write(run, config, corpus, weights, report))
    return report


def verify(folder: RunFolder, options: Options) -> Verification:
    """The bundle's hashes are checked first, then its protocol, then every figure that file and corpus determine."""
    if changed := hosts.gather(bundle.changed_files(folder))[0]:
        return Verification([f"{name} does not match {bundle.SUMS}." for name in changed], None, None)
    stored, config = bundle.read_report(folder), folder.read_config()
    delta, declared, recorded = stored.get("delta"), stored.get("declared"), stored.get("protocol")
    if not (isinstance(delta, float) and 0 < delta < 1 and isinstance(declared, dict)):
        return Verification([f"{bundle.REPORT} lacks its delta or its declarations."], None, None)
    if not (isinstance(recorded, dict) and isinstance(recorded.get("name"), str)):
        return Verification([f"{bundle.REPORT} does not name its protocol."], None, None)
    protocol = protocols.named(recorded["name"])
    if edits := _edits(recorded, protocol):
        return Verification(edits, None, None)
    weights = (folder.path / compressed.NAME).read_bytes()
    shape, context, _ = compressed.decode(weights)
    corpus, mesh = _corpus(folder, config, options), build_mesh(MeshConfig(fsdp=options.fsdp), shape)
    if shape.vocabulary < corpus.tokenizer.vocab_size or not Counted(corpus.train, corpus.tokenizer).size()[0]:
        return Verification(["The compressed model does not fit the tokenizer and the corpus."], None, None)
    scorer = Scorer(shape, context, _exact_execution(shape, context, mesh), protocol)
    report = _computed(weights, config, corpus, scorer, mesh, delta, declared, options)

    problems, largest, claims = [], 0.0, dict(_figures(stored))
    figures = dict(_figures(report))
    for name in sorted(claims.keys() | figures.keys()):
        claim, found = claims.get(name), figures.get(name)
        if isinstance(claim, float) and isinstance(found, float) and not _EXACT.fullmatch(name):
            largest = max(largest, abs(claim - found))
            if abs(claim - found) <= _tolerance(name, report):
                continue
        if claim != found:
            problems.append(f"{name} is {claim} in the bundle, but comes out as {found}.")
    return Verification(problems, report, largest)


def _edits(recorded: dict[str, Any], protocol: protocols.Protocol) -> list[str]:
    claims, fixed = (dict(_figures(each, "protocol")) for each in (recorded, protocol.record()))
    return [
        f"{name} is {claims.get(name)} in the bundle, but {protocol.name} fixes it at {fixed.get(name)}."
        for name in sorted(claims.keys() | fixed.keys())
        if claims.get(name) != fixed.get(name)
    ]


def _tolerance(name: str, report: Report) -> float:
    """Rounding may change the rank of a token or two, which shows in an error rate if there are few."""
    tokens = report["counted"]["test" if "held_out" in name or name.endswith("measured") else "train"]["tokens"]
    return TOLERANCE + ("_error" in name) * 2 / max(tokens, 1)


def _figures(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every entry under its dotted path, but for prose, which a later release may word otherwise."""
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            name = each.get("name", key) if isinstance(value, list) and isinstance(each, dict) else key
            if key not in ("assumptions", "reason", "notes"):
                yield from _figures(each, f"{path}.{name}".lstrip("."))
    else:
        yield path, value


def _corpus(folder: RunFolder, config: Config, options: Options) -> data.Corpus:
    require(bool(config.data.test) or not options.test, "This run has no data.test, so leave out --test-data.")
    reading = dataclasses.replace(config.data, test=tuple(options.test) or config.data.test)
    return hosts.together(lambda: data.reopen_corpus(folder.path, reading, sources=options.train))


def _execution(model: ModelConfig, context: int, mesh: Mesh) -> Execution:
    return choose_execution(dataclasses.replace(model, attention="auto"), context, mesh)


def _exact_execution(model: ModelConfig, context: int, mesh: Mesh) -> Execution:
    return _execution(dataclasses.replace(model, dtype="float32"), context, mesh)


def _tally(scorer: Scorer, params: Params, split: Counted, what: str) -> Tally | None:
    tokens = split.size()[1]
    return scorer.tally(params, split, progress.counter(f"scoring {what}", tokens)) if tokens else None


def _computed(
    weights: bytes,
    config: Config,
    corpus: data.Corpus,
    scorer: Scorer,
    mesh: Mesh,
    delta: float,
    declared: dict[str, Any],
    options: Options,
) -> Report:
    """`declared` is what only the run could tell, and is passed on as it is."""
    model, protocol = compressed.decode(weights), scorer.protocol
    vocab_size, params = model.config.vocabulary, jax.device_put(model.params(), param_shardings(model.config, mesh))
    splits = {name: Counted(getattr(corpus, name), corpus.tokenizer) for name in ("train", "test")}
    audit = scorer.audit(params)
    train, test = (_tally(scorer, params, split, f"the {name} split") for name, split in splits.items())
    assert train is not None
    standings = assumptions.standings(
        protocol,
        config,
        corpus.record(),
        audit,
        test_documents=test.documents if test else 0,
        start_saw_test=bool(declared.get("start_saw_test")),
    )
    size: dict[str, Any] = {"file_bytes": len(weights), "vocab_size": vocab_size, "delta": delta}
    report = {
        "format_version": bundle.FORMAT_VERSION,
        "uniform": math.log(vocab_size),
        "unigram": data.unigram_loss(_tables(corpus.train), _tables(corpus.test), vocab_size),
        "test_loss": declared.get("test_loss"),
        "delta": delta,
        "bounds": [
            statements.certificate(name, train, test, **size, in_use=corpus.tokenizer.vocab_size)
            | {"assumptions": standing.assumptions}
            for name, standing in standings.items()
            if standing.refusal is None
        ],
        "withheld": [
            {"name": name, "target": protocol.kind(name).target, "reason": standing.refusal}
            for name, standing in standings.items()
            if standing.refusal is not None
        ],
        "compressed": {
            "bytes": len(weights),
            "sha256": hashlib.sha256(weights).hexdigest(),
            "parameters": count_params(model.config),
            "code_length": statements.code_length(protocol, len(weights)),
            "train_loss": float(train.by_token[-1]),
            "test_loss": test and float(test.by_token[-1]),
            "causal": audit.causal,
        },
        "counted": {name: _counts(split) for name, split in splits.items()},
        "fingerprints": {"corpus": corpus.fingerprint, "tokenizer": corpus.tokenizer.fingerprint},
        "grids": {"smoothing": list(protocol.smoothings), "freedman": list(protocol.bets), "top": list(protocol.tops)},
        "protocol": protocol.record(),
        "declared": declared,
    }
    return report | {"notes": assumptions.notes(report, config)}


def _counts(split: Counted) -> dict[str, int]:
    documents, tokens = split.size()
    return {"documents": documents, "tokens": tokens, "left_out": len(split.documents) - documents}


def _tables(documents: data.Documents) -> Iterator[data.Rows]:
    for start in range(0, len(documents), _BLOCK):
        yield data.training_rows(documents.select(slice(start, start + _BLOCK)), 1024, "pack")
