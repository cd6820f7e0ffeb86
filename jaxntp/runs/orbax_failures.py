"""Turn the many reports of one failure in Orbax and TensorStore into one cause."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

_PATIENCE_SECONDS = 10
_ECHOING = ("absl", "asyncio")


def cause_of(error: Exception) -> str:
    """TensorStore puts it last, after long paths, and appends pages of context in brackets."""
    if code := re.search(r"\[os_error_code='(\d+)'\]", str(error)):
        return os.strerror(int(code[1]))
    return (str(error).strip() or type(error).__name__).splitlines()[0].partition(" [source locations")[0][:400]


class FailureFilter:
    """Until it is closed, a failed save is only raised.

    Orbax's threads and tasks would each log its traceback too, and pending writes would find their event loop closed.
    """

    def __init__(self) -> None:
        self._failed = False
        self._hook, sys.unraisablehook = sys.unraisablehook, self._unraisable
        for logger in _ECHOING:
            logging.getLogger(logger).addFilter(self)

    @contextlib.contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            self._failed = True
            raise OSError(cause_of(error)) from error

    def close(self) -> None:
        """After a failure the filter stays, since the echoes of pending writes come at any later time."""
        if self._failed:
            for thread in threading.enumerate():
                if type(thread).__module__.startswith("orbax."):
                    with contextlib.suppress(Exception):  # its `join` raises the failure again
                        thread.join(_PATIENCE_SECONDS)
        else:
            sys.unraisablehook = self._hook
            for logger in _ECHOING:
                logging.getLogger(logger).removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        frames = traceback.walk_tb(record.exc_info[2] if record.exc_info else None)
        return not any(frame.f_globals.get("__name__", "").startswith("orbax.") for frame, _ in frames)

    def _unraisable(self, event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            self._hook(event)
