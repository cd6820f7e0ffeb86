"""What every function of the API does around its work, and the arguments that several of them take."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from jaxntp import progress
from jaxntp.config import DataConfig
from jaxntp.config.checks import require
from jaxntp.config.data import READER_KEYS
from jaxntp.config.loading import build_config
from jaxntp.errors import explaining_failures

Sources = epath.PathLike | Iterable[epath.PathLike] | None
"""One SOURCE of the command line, or several."""


@contextlib.contextmanager
def calling(show: bool, less_memory: str | None = None) -> Iterator[None]:
    """Show progress if asked, and raise whatever the user can mend as a `UserError`."""
    with contextlib.ExitStack() as stack:
        # Orbax logs through absl, which would set up a root logger that has no handler, and so disarm `basicConfig`.
        if not logging.root.handlers:
            logging.root.addHandler(handler := logging.lastResort or logging.NullHandler())
            stack.callback(logging.root.removeHandler, handler)
        if show:
            stack.enter_context(progress.shown())
        stack.enter_context(explaining_failures(less_memory))
        yield


def as_json(result: dict[str, Any]) -> dict[str, Any]:
    """As `--json` gives it: lists for tuples, and sharing nothing with the library."""
    return json.loads(json.dumps(result, allow_nan=False))


def sources(given: Sources) -> list[str]:
    listed = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given] * (given is not None)
    )
    require(
        all(isinstance(each, str | os.PathLike) for each in listed),
        "Data is given as a file, a folder, a glob or a tfds: name, or as a list of those.",
    )
    return [os.fspath(each) for each in listed]  # type: ignore[arg-type]


def with_reader(config: DataConfig, reader: dict[str, Any], **settings: Any) -> DataConfig:
    """`config`, with those of a function's `**reader` and of `settings` that are not None in place of its keys."""
    for name in reader.keys() - READER_KEYS:
        raise TypeError(f"unexpected keyword argument {name!r}")
    given = {key: value for key, value in (reader | settings).items() if value is not None}
    checked = build_config({f"data.{key}": value for key, value in given.items()}).data
    return dataclasses.replace(config, **{key: getattr(checked, key) for key in given})
