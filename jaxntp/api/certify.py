"""`certify`, `verify` and `compare`."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
from typing import Any

from etils import epath

from jaxntp import hosts
from jaxntp.api.arguments import Sources, as_json, calling, sources, with_reader
from jaxntp.api.models import Model, loaded
from jaxntp.certificates import bundle, comparison, compressed_model, own_weights, verification
from jaxntp.config import MeshConfig
from jaxntp.config.checks import require, require_whole
from jaxntp.hardware.mesh import build_mesh, param_shardings
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.language_model import LanguageModel
from jaxntp.study.report import write_after

_log = logging.getLogger(__name__)
_MOST_STEPS = 10**7
_LESS_MEMORY = "Lower --length, or raise --fsdp."


def certify(
    model: Model,
    data: Sources = None,
    *,
    compress: bool = True,
    delta: float = 0.05,
    width: float | None = None,
    weight_limit: int | None = None,
    length: int | None = None,
    step: int | None = None,
    steps: int | None = None,
    test_data: Sources = None,
    base: epath.PathLike | None = None,
    fsdp: int = 1,
    progress: bool = False,
    **reader: Any,
) -> dict[str, Any]:
    """Measure a model's loss on a run's test split or on `data`, and prove an interval for it.

    Gives `{statement, headline: {statement, target, measured, lower, upper, documents}, error_bar, bounds, withheld,
    ...}`. The headline holds with probability 1 - `delta`, and so does each of the other `bounds`, by itself. Scoring
    stops once the intervals are no wider than `width`. By token, a document weighs as at most `weight_limit` tokens.
    `length` is the window, and `reader` is as for `evaluate`.

    Unless `compress` is false, a run that is given by its folder is also compressed into its `certificate/`, by a
    fine-tune of `steps`, for bounds from training text alone. `data`, `test_data` and `base` then only say where the
    run's own text and frozen base are, if they have moved. Otherwise nothing is written.
    """
    _check(delta, width, weight_limit, length, fsdp)
    require_whole("--steps", steps, 0, _MOST_STEPS)
    settings = own_weights.Settings(float(delta), width, weight_limit and int(weight_limit))
    with calling(progress, _LESS_MEMORY):
        folder = RunFolder.at(model) if compress and isinstance(model, str | os.PathLike) else None
        if folder is None or not folder.holds_run():
            require(steps is None and base is None, "Nothing is compressed here, so leave out --steps and --base.")
            model = _placed(model, step, fsdp, length)
            reading = with_reader(model.run_config().data, reader)
            require(bool(reading.test) or not test_data, "This model has no data.test, so leave out --test-data.")
            reading = dataclasses.replace(reading, test=tuple(sources(test_data)) or reading.test)
            text = own_weights.find_text(model, sources(data), reading)
            return as_json(own_weights.certify(model, text, build_mesh(MeshConfig(fsdp=fsdp), model.config), settings))
        require(
            bundle.find(folder) != folder, f"{folder.path} is a certificate's bundle. Add --verify, or give the run."
        )
        trained = folder.read_config().data
        require(
            length is None and with_reader(trained, reader) == trained,
            "A run is compressed for its own window and text. Leave out --length and the flags for reading, or give "
            "--no-compress.",
        )
        report = compressed_model.certify(
            folder, _options(data, test_data, fsdp, base), settings, step=step, steps=steps
        )
        hosts.on_first(lambda: write_after(folder))
        _log.info("The bundle is in %s", folder.path / bundle.FOLDER)
    return as_json(report)


def compare(
    a: Model,
    b: Model,
    data: Sources = None,
    *,
    delta: float = 0.05,
    until_decided: bool = False,
    width: float | None = None,
    weight_limit: int | None = None,
    length: int | None = None,
    clipped: bool = False,
    fsdp: int = 1,
    progress: bool = False,
    **reader: Any,
) -> dict[str, Any]:
    """Prove an interval for the bits per byte that `b` saves over `a` on fresh documents, whatever their tokenizers.

    Gives `{statement, gain, lower, upper, winner, ...}`. The winner is "A", "B", or None if that is undecided, which
    does not mean that they are equal. Without `data`, the first run's test split is scored. Scoring stops when all
    that `until_decided` and `width` ask for is reached. A document weighs as at most `weight_limit` bytes (8,192).
    `clipped` adds `clipped_gain`, which takes half of `delta`.
    """
    _check(delta, width, weight_limit, length, fsdp)
    limit = int(weight_limit or comparison.DEFAULT_WEIGHT_LIMIT)
    settings = comparison.Settings(float(delta), limit, width, bool(until_decided), bool(clipped))
    with calling(progress, _LESS_MEMORY):
        models = [_placed(model, None, fsdp, length) for model in (a, b)]
        reading = with_reader(next((model for model in models if model.run), models[0]).run_config().data, reader)
        mesh = build_mesh(MeshConfig(fsdp=fsdp), models[0].config)
        return as_json(comparison.compare(models, sources(data), reading, mesh, settings))


def verify(
    run: epath.PathLike,
    data: Sources = None,
    *,
    test_data: Sources = None,
    base: epath.PathLike | None = None,
    weights: epath.PathLike | None = None,
    fsdp: int = 1,
    progress: bool = False,
) -> dict[str, Any]:
    """Recompute the figures of a run's `certificate/`, or of a copy of that, and write nothing.

    That takes the corpus and the run's own weights. For a copy, `weights` is the run or its export. Gives `verified`,
    the lists `checked`, `unchecked` and `problems`, and `trusted`, `largest_difference` and `own_weights_rescored`;
    with the corpus at hand, also what `certify` does. `verified` is true only if nothing is wrong or unchecked.
    """
    require(isinstance(run, str | os.PathLike), f"A {type(run).__name__} is not a run. Give a Run, or its folder.")
    require_whole("--fsdp", fsdp, 1, 2**20)
    with calling(progress):
        folder = RunFolder.at(run)
        found = bundle.find(folder)
        require(
            found is not None, f"{folder.path} holds no {bundle.SUMS}. Give a run that was certified, or its bundle."
        )
        assert found is not None
        options = _options(data, test_data, fsdp, base)._replace(weights=_located(weights))
        outcome = verification.verify(found, options)
    findings = {key: value for key, value in vars(outcome).items() if key != "recomputed"}
    return as_json({**(outcome.recomputed or {}), "verified": outcome.verified, **findings})


def _check(delta: float, width: float | None, weight_limit: int | None, length: int | None, fsdp: int) -> None:
    require(1e-100 <= delta < 1, f"--delta is {delta}; it must be at least 1e-100 and below 1.")
    require(width is None or 0 < width < math.inf, f"--width is {width}; it must be above 0.")
    require_whole("--weight-limit", weight_limit, 1, 2**40)
    require_whole("--length", length, 1, 2**20)
    require_whole("--fsdp", fsdp, 1, 2**20)


def _placed(model: Model, step: int | None, fsdp: int, length: int | None) -> LanguageModel:
    """Over the devices, and with the window that it is scored in: by default its run's, or at most 512 tokens."""
    model = loaded(model, step, lambda shape: param_shardings(shape, build_mesh(MeshConfig(fsdp=fsdp), shape)))
    length = int(length or (model.context if model.run else model.run_config().data.seq_len))
    model.config.check_length(length)
    return dataclasses.replace(model, context=length)


def _options(data: Sources, test_data: Sources, fsdp: int, base: epath.PathLike | None) -> compressed_model.Options:
    return compressed_model.Options(sources(data), sources(test_data), fsdp, _located(base))


def _located(model: epath.PathLike | None) -> str | None:
    """A folder by its absolute path, and a hub id as it is."""
    return os.fspath(path if (path := RunFolder.at(model).path).exists() else model) if model else None
