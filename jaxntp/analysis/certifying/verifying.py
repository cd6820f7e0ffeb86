"""Recompute a bundle's figures from its compressed file and the corpus. Every host calls."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxntp import hosts, progress
from jaxntp.analysis.certifying import bundle, protocols
from jaxntp.analysis.certifying.counted import Counted
from jaxntp.analysis.certifying.issuing import Options, Report, Subject, computed, find_subject
from jaxntp.analysis.certifying.scoring import Scorer, Scores
from jaxntp.runs import compressed
from jaxntp.runs.checkpoints import saved_steps
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.loading import load_sharded
from jaxntp.training.mesh import param_shardings

TOLERANCE = 1e-4
"""In nats, and in shares of tokens for an error rate."""
_EXACT = re.compile(r"grids\..*|.*delta|bounds\..*\.smoothing")
"""Figures that no rounding moves, and that may be smaller than the tolerance."""
_NOT_CLAIMS = ("statement", "assumptions", "reason", "notes", "more_to_halve")
"""Prose, which a later release may word otherwise, and a forecast."""


class Verification(NamedTuple):
    problems: list[str]
    recomputed: Report | None = None
    largest_difference: float | None = None
    own_weights_rescored: bool = False


def verify(folder: RunFolder, options: Options) -> Verification:
    """The bundle's hashes are checked first, then its protocol, then every figure that file and corpus determine."""
    if changed := hosts.gather(bundle.changed_files(folder))[0]:
        return Verification([f"{name} does not match {bundle.SUMS}." for name in changed])
    stored = bundle.read_report(folder)
    delta, declared, recorded = stored.get("delta"), stored.get("declared"), stored.get("protocol")
    if not (isinstance(delta, float) and 0 < delta < 1 and isinstance(declared, dict)):
        return Verification([f"{bundle.REPORT} lacks its delta or its declarations."])
    if not (isinstance(recorded, dict) and isinstance(recorded.get("name"), str)):
        return Verification([f"{bundle.REPORT} does not name its protocol."])
    protocol = protocols.named(recorded["name"])
    if edits := _edits(recorded, protocol):
        return Verification(edits)
    hosts.together(compressed.entropy_coder)
    weights, subject = (folder.path / compressed.NAME).read_bytes(), find_subject(folder, options)
    shape = subject.base.model.config if subject.base else compressed.decode(weights).config
    splits = subject.counted(declared)
    if shape.vocabulary < subject.corpus.tokenizer.vocab_size or not splits["train"].size()[0]:
        return Verification(["The compressed model does not fit the tokenizer and the corpus."])

    own, problems, rescored = None, [], None
    if protocol.covers_own_weights:
        own = _stored_scores(folder, splits["test"], protocol)
        if (own is None and splits["test"].size()[0]) or not _declares_own_weights(declared):
            return Verification([f"{bundle.SCORES} or its declarations do not fit the test documents."])
        if own and (rescored := _rescored(folder, subject, protocol, declared, len(own.tokens))):
            nats, *errors = abs(rescored.sums - own.sums).T
            if (nats > TOLERANCE * own.tokens).any() or np.sum(errors, 1).max() > 2 + TOLERANCE * own.tokens.sum():
                problems.append(f"{bundle.SCORES} is not what the run's weights of step {declared['step']} score.")
    report = computed(weights, own, subject, protocol, delta, declared)

    largest, claims, figures = 0.0, dict(_figures(stored)), dict(_figures(report))
    for name in sorted(claims.keys() | figures.keys()):
        claim, found = claims.get(name), figures.get(name)
        if isinstance(claim, float) and isinstance(found, float) and not _EXACT.fullmatch(name):
            largest = max(largest, abs(claim - found))
            if abs(claim - found) <= _tolerance(name, report):
                continue
        if claim != found:
            problems.append(f"{name} is {claim} in the bundle, but comes out as {found}.")
    return Verification(problems, report, largest, rescored is not None)


def _declares_own_weights(declared: Report) -> bool:
    match declared.get("own_weights"):
        case {"weight_limit": int(limit), "leak": None | [int(), int()]}:
            return limit > 0
    return False


def _stored_scores(folder: RunFolder, test: Counted, protocol: protocols.Protocol) -> Scores | None:
    """None unless they can be those of the first test documents."""
    file, columns = folder.path / bundle.SCORES, 1 + len(protocol.tops)
    content = file.read_bytes() if file.exists() else b""
    count, rest = divmod(len(content), 8 * columns)
    if rest or not 0 < count <= test.size()[0]:
        return None
    sums = np.frombuffer(content, "<f8").reshape(count, columns)
    tokens = np.concatenate([block.lengths for block in test])[:count].astype(np.int64) - 1
    return Scores(sums, tokens) if (sums >= 0).all() and (tokens >= sums[:, 1:].T).all() else None


def _rescored(
    folder: RunFolder, subject: Subject, protocol: protocols.Protocol, declared: Report, count: int
) -> Scores | None:
    """The first `count` test documents, if the bundle lies in a run that still has the certified checkpoint."""
    run, parts = RunFolder(folder.path.parent), []
    if not hosts.gather(folder.path.name == bundle.FOLDER and declared.get("step") in saved_steps(run.path))[0]:
        return None
    model = load_sharded(run.path, functools.partial(param_shardings, mesh=subject.mesh), declared["step"])
    scorer, test = Scorer.exact(model.config, model.context, subject.mesh, protocol), subject.counted(declared)["test"]
    advance = progress.counter("scoring the run's own weights", test.size()[1])
    for block in test:
        if count > 0:
            parts.append(scorer.scores(model.params, block.select(slice(count)), advance))
        count -= len(block)
    return Scores.joined(parts)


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
