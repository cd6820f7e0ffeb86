"""Digests of values and of files."""

from __future__ import annotations

import hashlib
import json
import os
from typing import Any

from jaxntp.data.places import Place, Stamp, in_bucket, stamp
from jaxntp.data.writes import write_file
from jaxntp.machine import cache_folder

_REMEMBER_ABOVE = 2**28


def digest_of(value: Any) -> str:
    """SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Place, known: Stamp | None = None) -> str:
    """SHA-256 of the content. A file that is large or far is read again only once its stamp has changed."""
    size, version = known or stamp(path)
    note = None
    if size > _REMEMBER_ABOVE or in_bucket(path):
        identity = [os.fspath(path), size, version]
        note = cache_folder() / "digests" / digest_of(identity)
        if note.exists() and len(noted := note.read_bytes()) == 64:
            return noted.decode()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if note is not None:
        write_file(note, digest.encode())
    return digest
