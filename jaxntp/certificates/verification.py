"""Check a bundle as far as what is at hand allows, and say exactly how far that was. Every host calls."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxntp import data, hosts, progress
from jaxntp.certificates import bundle, context_interval, headline, own_weights, protocols, sentences
from jaxntp.certificates.assumptions import Standing
from jaxntp.certificates.compressed_model import Options, Report, Subject, computed, find_subject
from jaxntp.certificates.protocols import Protocol
from jaxntp.certificates.scorer import Scorer, Scores
from jaxntp.config.checks import require
from jaxntp.errors import UserError
from jaxntp.hardware.mesh import param_shardings
from jaxntp.runs import compressed
from jaxntp.runs.checkpoints import saved_steps
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.model_loader import load_sharded

TOLERANCE = 1e-4
"""In nats, and in shares of tokens for an error rate."""
_EXACT = re.compile(r"grids\..*|.*delta|bounds\..*\.smoothing")
"""Figures that no rounding moves, and that may be smaller than the tolerance."""
_NOT_CLAIMS = ("statement", "assumptions", "reason", "notes", "more_to_halve", "near_copies")
"""Prose, which a later release may word otherwise, a forecast, and a count that no bound rests on."""
_DECLARED = (
    "that the assumptions hold, which documents the tokenizer and any starting weights saw, that a prepared corpus is "
    "the text that its manifest names, or that delta and the weight limit were chosen beforehand"
)
_ARITHMETIC = f"the intervals for the run's own weights follow from {bundle.SCORES}"


@dataclasses.dataclass
class Verification:
    problems: list[str] = dataclasses.field(default_factory=list)
    """What was checked and is wrong."""
    checked: list[str] = dataclasses.field(default_factory=list)
    """What was checked and is right."""
    unchecked: list[str] = dataclasses.field(default_factory=list)
    """What the bundle's statements rest on, and could not be checked with what is at hand."""
    trusted: str = _DECLARED
    """What no check can show."""
    recomputed: Report | None = None
    largest_difference: float | None = None
    own_weights_rescored: bool = False

    @property
    def verified(self) -> bool:
        return not self.problems and not self.unchecked

    def record(self, what: str, problems: list[str]) -> bool:
        """Note one check, and say whether it passed."""
        self.problems += problems
        self.checked += [] if problems else [what]
        return not problems

    def compare(self, what: str, stored: Report, recomputed: Report, counted: Report) -> None:
        """Note the check that two reports have the same figures."""
        problems, largest = [], self.largest_difference or 0.0
        claims, figures = dict(_figures(stored)), dict(_figures(recomputed))
        for name in sorted(claims.keys() | figures.keys()):
            claim, found = claims.get(name), figures.get(name)
            if isinstance(claim, float) and isinstance(found, float) and not _EXACT.fullmatch(name):
                largest = max(largest, abs(claim - found))
                if abs(claim - found) <= _tolerance(name, counted):
                    continue
            if claim != found:
                problems.append(f"{name} is {claim} in the bundle, but comes out as {found}.")
        self.largest_difference = largest
        self.record(what, problems)


def verify(folder: RunFolder, options: Options) -> Verification:
    """The hashes and the protocol need only the bundle, the compressed model the corpus, and the scores the weights."""
    outcome, changed = Verification(), hosts.gather(bundle.changed_files(folder))[0]
    if not outcome.record(f"every file matches {bundle.SUMS}", [f"{x} does not match {bundle.SUMS}." for x in changed]):
        return outcome
    stored = bundle.read_report(folder)
    if not outcome.record("the protocol is a released one, unedited", _faults_of_form(stored)):
        return outcome
    protocol, run = protocols.named(stored["protocol"]["name"]), _run_around(folder, options)
    require(protocol.covers_own_weights or not options.weights, "This bundle has no scores, so leave out --weights.")
    hosts.together(compressed.entropy_coder)
    keeps_tokens = run is not None and not options.train and not folder.read_config().data.training_sources
    try:
        subject = find_subject(folder, options, run if keeps_tokens else None)
    except UserError as error:
        if options.train or options.test or options.base:
            raise
        _check_arithmetic(outcome, folder, stored, protocol)
        outcome.unchecked.append(f"No text was scored, so no loss in the bundle is confirmed. {error}")
    else:
        _check_against_corpus(outcome, folder, stored, subject, str(run.path) if run else options.weights)
    if protocol.headline and not outcome.problems:
        outcome.record("the headline says what those figures do", _faults_of_headline(stored))
    return outcome


def _run_around(folder: RunFolder, options: Options) -> RunFolder | None:
    """The run that `options` names, or else the one that the bundle lies in."""
    run = RunFolder.at(options.weights) if options.weights else RunFolder(folder.path.parent)
    return (
        run if hosts.gather(bool(options.weights or folder.path.name == bundle.FOLDER) and run.holds_run())[0] else None
    )


def _faults_of_form(stored: Report) -> list[str]:
    match stored:
        case {"delta": float(delta), "declared": dict(declared), "bounds": list()} if 0 < delta < 1:
            pass
        case _:
            return [f"{bundle.REPORT} lacks its delta, its bounds or its declarations."]
    match stored.get("protocol"):
        case {"name": str(name)}:
            protocol = protocols.named(name)
        case _:
            return [f"{bundle.REPORT} does not name its protocol."]
    match declared.get("own_weights"):
        case {"weight_limit": int(limit), "leak": None | [int(), int()]} if limit > 0:
            pass
        case _ if protocol.covers_own_weights:
            return [f"{bundle.REPORT} lacks its declarations of the run's own weights."]
    return _edits(stored["protocol"], protocol)


def _faults_of_headline(stored: Report) -> list[str]:
    """Against the stored figures, since recomputed ones may round to another last digit."""
    try:
        wanted = headline.leading(stored)
    except (KeyError, TypeError, ValueError) as error:
        return [f"{bundle.REPORT} lacks a figure of its headline ({error!r})."]
    return [
        f"The {key} in the bundle is not what its figures give." for key in wanted if stored.get(key) != wanted[key]
    ]


def _check_arithmetic(outcome: Verification, folder: RunFolder, stored: Report, protocol: Protocol) -> None:
    """Without the corpus. Earlier bundles do not say how long their documents are, so theirs cannot be checked."""
    if protocol.headline is None or not (claimed := sentences.intervals(stored)):
        return
    standing = Standing([], None, stored.get("counted_as", "documents"))
    if (scores := _stored_scores(folder, protocol, standing)) is None:
        outcome.problems.append(f"{bundle.SCORES} and {bundle.TERMS} cannot be the scores of any documents.")
        return
    options: Report = {"vocab_size": data.load_tokenizer(folder.path).vocab_size, "delta": stored["delta"]}
    found = own_weights.certificates(protocol, scores, standing, stored["declared"]["own_weights"], **options)
    counted = {split: {"tokens": scores.tokens.sum()} for split in ("train", "test")}
    outcome.compare(_ARITHMETIC, {"bounds": claimed}, {"bounds": found["bounds"]}, counted)


def _check_against_corpus(
    outcome: Verification, folder: RunFolder, stored: Report, subject: Subject, own: str | None
) -> None:
    """`own` is where the run's own weights may be."""
    protocol, declared = protocols.named(stored["protocol"]["name"]), stored["declared"]
    weights = (folder.path / compressed.NAME).read_bytes()
    shape = subject.base.model.config if subject.base else compressed.decode(weights).config
    fits = shape.vocabulary >= subject.corpus.tokenizer.vocab_size and subject.counted(declared)["train"].size()[0]
    misfit = [] if fits else ["The compressed model does not fit the tokenizer and the corpus."]
    if not outcome.record("the corpus and the tokenizer have the recorded fingerprints", misfit):
        return
    scores, text = None, own_weights.of_run(protocol, subject.config, subject.corpus, declared)
    if protocol.covers_own_weights and text.test.size()[0]:
        lengths = np.concatenate([block.lengths for block in text.test]).astype(np.int64) - 1
        if (scores := _stored_scores(folder, protocol, text.standing, lengths)) is None:
            outcome.problems.append(f"{bundle.SCORES} does not fit the test documents.")
            return
        _check_scores(outcome, scores, own, subject, text, stored)
        declared = declared | {"test_loss": scores.loss}
    outcome.recomputed = report = computed(weights, scores, subject, protocol, stored["delta"], declared)
    what = "the compressed model, decoded, audited and scored again, gives its bounds" + f"; {_ARITHMETIC}" * bool(
        scores
    )
    claims, figures = ({key: each[key] for key in each.keys() - headline.KEYS} for each in (stored, report))
    outcome.compare(what, claims, figures, report["counted"])


def _stored_scores(
    folder: RunFolder, protocol: Protocol, standing: Standing, lengths: np.ndarray | None = None
) -> Scores | None:
    """None unless they can be those of documents whose first ones predict `lengths` tokens."""

    def table(name: str, columns: int) -> np.ndarray:
        content = (folder.path / name).read_bytes() if (folder.path / name).exists() else b""
        return np.frombuffer(b"" if len(content) % (8 * columns) else content, "<f8").reshape(-1, columns)

    sums = table(bundle.SCORES, 1 + len(protocol.tops))
    if protocol.headline is None:
        assert lengths is not None
        terms = lengths[: len(sums), None]
    else:
        terms = table(bundle.TERMS, 1 + standing.in_contexts * context_interval.count_terms(protocol))
    if not 0 < len(sums) == len(terms) or not all(((x >= 0) & (x < 2**53)).all() for x in (sums, terms)):
        return None
    tokens = terms[:, 0].astype(np.int64)
    if lengths is not None and not np.array_equal(terms[:, 0], lengths[: len(sums)]):
        return None
    return Scores(np.hstack([sums, terms[:, 1:]]), tokens) if (tokens >= sums[:, 1:].T).all() and tokens.all() else None


def _check_scores(
    outcome: Verification, scores: Scores, own: str | None, subject: Subject, text: own_weights.Text, stored: Report
) -> None:
    """Score the same documents again with the run's own weights, from a checkpoint or an export."""
    protocol, declared = protocols.named(stored["protocol"]["name"]), stored["declared"]
    step = declared.get("step") if own and RunFolder.at(own).holds_run() else None
    if own is None or (step and not hosts.gather(step in saved_steps(RunFolder.at(own).path))[0]):
        outcome.unchecked.append(
            f"{bundle.SCORES}, and so the headline: the run's own weights of step {declared.get('step')} are not at "
            "hand. Verify the bundle inside its run, or give the run or its export with --weights."
        )
        return
    model = load_sharded(own, functools.partial(param_shardings, mesh=subject.mesh), step)
    model = dataclasses.replace(model, context=subject.config.data.seq_len)
    if any(declared["own_weights"].get(key) != value for key, value in own_weights.identity(model).items()):
        outcome.problems.append(f"{own} does not hold the weights that the bundle declares.")
        return
    scorer, parts, count = Scorer.exact(model.config, model.context, subject.mesh, protocol), [], len(scores.tokens)
    advance, terms = (
        progress.counter("scoring the run's own weights", scores.tokens.sum()),
        own_weights.terms(protocol, text),
    )
    for block in text.test:
        if count > 0:
            parts.append(scorer.scores(model.params, block.select(slice(count)), advance, terms))
        count -= len(block)
    outcome.own_weights_rescored = True
    problems = (
        []
        if _alike(scores, Scores.joined(parts), protocol)
        else [f"{bundle.SCORES} is not what the run's weights of step {declared.get('step')} score."]
    )
    if (scorer.audit(model.params).leak is None) != (declared["own_weights"]["leak"] is None):
        problems.append("The causality audit of the run's own weights does not come out as declared.")
    outcome.record(f"the run's own weights, audited and scored again, give {bundle.SCORES}", problems)


def _alike(stored: Scores, rescored: Scores, protocol: Protocol) -> bool:
    """Rounding may change the rank of a token or two."""
    nats, errors, terms = np.split(abs(stored.sums - rescored.sums).T, [1, 1 + len(protocol.tops)])
    slack = TOLERANCE * stored.tokens
    if (nats > slack).any() or errors.sum(1).max() > 2 + slack.sum():
        return False
    # Freedman's variations are far below the tolerance, yet they set the width.
    return bool((terms.sum(1) <= TOLERANCE * rescored.sums.sum(0)[1 + len(errors) :] + 1e-12).all())


def _edits(recorded: dict[str, Any], protocol: Protocol) -> list[str]:
    claims, fixed = (dict(_figures(each, "protocol")) for each in (recorded, protocol.record()))
    return [
        f"{name} is {claims.get(name)} in the bundle, but {protocol.name} fixes it at {fixed.get(name)}."
        for name in sorted(claims.keys() | fixed.keys())
        if claims.get(name) != fixed.get(name)
    ]


def _tolerance(name: str, counted: Report) -> float:
    """Rounding may change the rank of a token or two, which shows in an error rate if there are few."""
    tokens = counted["test" if "held_out" in name or name.endswith("measured") else "train"]["tokens"]
    return TOLERANCE + ("_error" in name) * 2 / max(tokens, 1)


def _figures(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every claim under its dotted path."""
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            name = key
            if isinstance(value, list) and isinstance(each, dict):
                name = f"{each.get('name', key)}" + (f".{each['per']}" if "per" in each else "")
            if key not in _NOT_CLAIMS:
                yield from _figures(each, f"{path}.{name}".lstrip("."))
    else:
        yield path, value
