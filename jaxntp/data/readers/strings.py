"""Read the strings that a caller gives as `documents=` in Python."""

from __future__ import annotations

import contextlib
import hashlib
import os
import reprlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO

from jaxntp.config.data import DataConfig
from jaxntp.data.digests import digest_of
from jaxntp.data.readers.records import Record, field_text
from jaxntp.errors import UserError
from jaxntp.machine import cache_folder
from jaxntp.storage import writing

_LENGTH_BYTES = 8


@contextlib.contextmanager
def spooled(documents: Iterable[str]) -> Iterator[Strings]:
    """Text is read more than once and a generator only once, so the strings wait in a nameless file in the cache."""
    folder, digest = cache_folder(), hashlib.sha256()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        for text in _checked(documents):  # An error of the caller's iterator is no failed write.
            content = text.encode(errors="surrogatepass")
            entry = len(content).to_bytes(_LENGTH_BYTES) + content
            digest.update(entry)
            with writing(folder):
                file.write(entry)
        with writing(folder):
            file.flush()
        yield Strings(file, digest.hexdigest())
    finally:
        with contextlib.suppress(OSError):  # Closing repeats a write that has failed.
            file.close()


class Strings:
    name = "the `documents` argument"

    def __init__(self, file: IO[bytes], digest: str) -> None:
        self._file, self._digest, self.size = file, digest, file.tell()

    def digest(self) -> str:
        return digest_of(["strings", self._digest])

    def records(self, config: DataConfig, few: bool, report: Callable[[int], None]) -> Iterator[Record]:
        self._file.seek(0)
        for index, length in enumerate(iter(lambda: self._file.read(_LENGTH_BYTES), b"")):
            text = self._file.read(int.from_bytes(length)).decode(errors="surrogatepass")
            yield field_text(f"documents[{index}]", text, "text", "utf-8")
            if index % 64 == 0:
                report(self._file.tell())


def _checked(documents: Iterable[str]) -> Iterator[str]:
    kind = type(documents).__name__
    if isinstance(documents, str | bytes | os.PathLike):
        raise UserError(
            f"`documents` is a single {kind}. Give a list with a string for each document, or name files in data.train."
        )
    # These can be iterated, but give the names of their columns.
    if isinstance(documents, Mapping) or len(getattr(documents, "shape", ())) > 1:
        raise UserError(f"`documents` is a whole {kind}. Give its column of text, as in documents=table['text'].")
    try:
        items = iter(documents)
    except TypeError:
        raise UserError(f"`documents` is of type {kind}. Give a list or another iterable of strings.") from None
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise UserError(
                f"documents[{index}] is {reprlib.repr(item)}, of type {type(item).__name__}, and not a string. "
                "Give each document's text alone: decode bytes, take the field of a record, and drop missing values."
            )
        yield item
