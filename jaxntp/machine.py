"""This machine: its cores, and where it keeps what can be made again."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$JAXNTP_CACHE`, or `jaxntp` in the user's cache folder. Deleting it loses nothing."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxntp"
    return Path(os.environ.get("JAXNTP_CACHE") or default).expanduser()


def cores() -> int:
    """Those that this process may use, which under a scheduler are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
