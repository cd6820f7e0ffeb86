"""One writer to a run at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from etils import epath

from jaxntp.data import locks
from jaxntp.runs.folder import LOCK_NAME, is_remote


def sole_writer(folder: epath.Path) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Hold the run, or refuse. Yields a function that raises if another writer has since taken it."""
    folder.mkdir(parents=True, exist_ok=True)
    hold = locks.lease if is_remote(folder) else locks.exclusive
    return hold(
        folder / LOCK_NAME, f"Another process is training in {folder}. Stop it first, or give --out another folder."
    )
