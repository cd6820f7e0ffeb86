"""`load` and `export`."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, TypeAlias

import jax
from etils import epath

from jaxntp.api.arguments import calling
from jaxntp.config.checks import require
from jaxntp.hf.pretrained import Placement
from jaxntp.runs.language_model import LanguageModel
from jaxntp.runs.loading import load_sharded

Model: TypeAlias = epath.PathLike | LanguageModel
"""Whatever `load` takes, which a `Run` is, or what it gives."""


def load(model: epath.PathLike, *, step: int | None = None, progress: bool = False) -> LanguageModel:
    """A run, a certificate's bundle, a Hugging Face folder or a hub id, on one device.

    `step` chooses among a run's checkpoints. The default is the newest.
    """
    with calling(progress):
        return loaded(model, step)


def export(run: Model, out: epath.PathLike, *, step: int | None = None, progress: bool = False) -> dict[str, Any]:
    """Write a model and its tokenizer into a new or empty folder that transformers loads. Gives `{out, files}`."""
    from jaxntp.hf import export as exporting

    with calling(progress):
        folder = exporting.free_folder(out)
        exporting.export(loaded(run, step), folder)
        return {"out": str(folder), "files": sorted(file.name for file in folder.iterdir())}


def loaded(model: Model, step: int | None, placement: Placement | None = None) -> LanguageModel:
    if not isinstance(model, LanguageModel):
        require(
            isinstance(model, str | os.PathLike),
            f"A {type(model).__name__} is not a model. Give a Run, a folder, a hub id, or what jaxntp.load returns.",
        )
        return load_sharded(model, placement, step)
    require(step in (None, model.step), f"This model is already loaded. Give jaxntp.load(RUN, step={step}) instead.")
    if placement is None:
        return model
    return dataclasses.replace(model, params=jax.device_put(model.params, placement(model.config)))
