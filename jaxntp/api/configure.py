"""`configure`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from etils import epath

from jaxntp.api.arguments import user_facing
from jaxntp.config import Config
from jaxntp.config.checks import require
from jaxntp.config.loading import build_config, dotted, preset_settings


def configure(preset: epath.PathLike | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Build a run's config: the defaults, under a preset or a YAML file, under overrides.

    Args:
        preset: The name of a preset, or the path of a YAML file.
        overrides: Values by their dotted keys, such as `{"train.steps": 200}`, or in sections as in a file.

    Returns:
        The checked config, which `train` and `plan` take.
    """
    require(
        isinstance(preset, str | os.PathLike | None),
        "The first argument is a preset or a YAML file. Give settings as configure(overrides={...}).",
    )
    with user_facing(False):
        return build_config(preset_settings(None if preset is None else os.fspath(preset)), dotted(overrides))
