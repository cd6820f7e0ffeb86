"""Paths of runs: any name is taken literally, and one that checkpoints cannot be stored under is refused."""

from __future__ import annotations

import fnmatch
import os
import re
import sys
from collections.abc import Iterator
from typing import Self

from etils import epath

from jaxntp.errors import UserError
from jaxntp.storage import in_bucket

_CHECKPOINT_BYTES = 200
"""What the name of a checkpoint's file adds to the run's path, at most."""
_UNUSABLE = {
    r"\\": "a backslash, which TensorStore reads as a separator of folders",
    r"[\ud800-\udfff]": "bytes that are not UTF-8, which TensorStore cannot take",
    r"\.__lock(/|$)": "a name that ends in .__lock, which TensorStore keeps for itself",
    r"gs:(/(?!/)|$)": "a name that ends in gs:, which Orbax takes for the start of a bucket's address",
}
_UNUSABLE_IN_BUCKETS = {
    r"[*?\[]": "one of * ? [, which a bucket's client takes for a pattern when it moves or deletes files",
    r"[#\t\r\n]": "a #, a tab or a line break, which Orbax drops from a bucket's address",
}


class LiteralPath(type(epath.Path())):  # type: ignore[misc]
    """A path whose `glob` finds wildcards only in the pattern, as pathlib's does.

    epath joins the folder to the pattern, so under `run[1]` Orbax would find none of the files that it has just
    written. Orbax keeps the type of the path that it is given.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        for entry in self.iterdir() if self.is_dir() else ():
            if fnmatch.fnmatchcase(entry.name, first):
                yield from entry.glob(rest) if rest else [entry]


def require_usable(path: epath.Path) -> None:
    """Refuse an absolute path under which checkpoints would be lost, or could not be written."""
    name = os.fspath(path).replace(os.sep, "/")
    rules = _UNUSABLE | (_UNUSABLE_IN_BUCKETS if in_bucket(path) else {})
    problems = [problem for pattern, problem in rules.items() if re.search(pattern, name)]
    longest = (4096 if sys.platform == "linux" and not in_bucket(path) else 1024) - _CHECKPOINT_BYTES
    if len(os.fsencode(name)) > longest:
        problems.append(f"more than {longest:,} bytes")
    if problems:
        shown = name.encode(errors="backslashreplace").decode()
        raise UserError(f"Checkpoints cannot be stored in {shown}: the path has {problems[0]}. Give another --out.")
