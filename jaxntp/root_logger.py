"""Keep the libraries that log through absl from configuring the caller's logging."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
    """absl calls `logging.basicConfig` if the root has no handler, after which the caller's own call does nothing."""
    if logging.root.handlers:
        yield
        return
    logging.root.addHandler(placeholder := logging.lastResort or logging.NullHandler())  # warnings show as before
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
