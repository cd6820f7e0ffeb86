"""Digests of values and of files."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from jaxntp.data.writes import write_file
from jaxntp.machine import cache_folder

_REMEMBER_ABOVE = 2**28


def digest_of(value: Any) -> str:
    """SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """SHA-256 of the content. A large file is read again only once the file system says that it has changed."""
    status = path.stat()
    note = None
    if status.st_size > _REMEMBER_ABOVE:
        identity = [os.fspath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        note = cache_folder() / "digests" / digest_of(identity)
        if note.exists() and len(known := note.read_bytes()) == 64:
            return known.decode()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if note is not None:
        write_file(note, digest.encode())
    return digest
