"""Some sources as a stream of documents."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxntp import progress
from jaxntp.config.data import DataConfig, reader_settings
from jaxntp.data.digests import digest_of
from jaxntp.data.documents import Cut, Document, make_document
from jaxntp.data.readers.finding import Part, absolute, find_parts, standard_library
from jaxntp.data.readers.plain_text import FEW_FILES
from jaxntp.data.readers.records import SKIP_HINT, Bad, CutFile
from jaxntp.data.readers.strings import Strings
from jaxntp.errors import UserError
from jaxntp.machine import cores

STANDARD_LIBRARY = "the standard library"


@dataclasses.dataclass
class LeftOut:
    """Records that gave no document."""

    empty: int = 0
    bad: int = 0
    first_bad: str | None = None

    @classmethod
    def together(cls, recorded: Iterable[dict[str, Any]]) -> LeftOut:
        each = [cls(**fields) for fields in recorded]
        first_bad = next(filter(None, (one.first_bad for one in each)), None)
        return cls(sum(one.empty for one in each), sum(one.bad for one in each), first_bad)


class Text:
    """The documents of some sources; of the standard library if there are none."""

    def __init__(self, sources: Sequence[str] | Strings, config: DataConfig) -> None:
        self.parts: Sequence[Part | Strings]
        self.sources: list[str] = []
        if isinstance(sources, Strings):
            self.name, self.config, self.parts = sources.name, DataConfig(skip_bad=config.skip_bad), [sources]
        elif sources:
            self.name, self.config, self.parts = ", ".join(sources), config, find_parts(sources, config)
            self.sources = [absolute(source) for source in sources]
        else:
            unit = "file" if config.documents == "auto" else config.documents
            self.name, self.config, self.parts = STANDARD_LIBRARY, DataConfig(documents=unit), standard_library()
        self.left_out = LeftOut()
        """In the latest pass."""
        self.cut_files: set[int] = set()
        """The content hashes that files which were cut into pieces have as wholes."""
        self.size = sum(part.size for part in self.parts)
        self._few, self._before = len(self.parts) < FEW_FILES, 0

    def only(self, start: int, stop: int, among: range) -> Text:
        """These parts, read as they are in the whole. Their progress is reported as that of the parts `among`."""
        text = copy.copy(self)
        vars(text).pop("part_digests", None)
        text.parts, text.cut_files = self.parts[start:stop], set()
        text._before, text.size = (
            sum(part.size for part in self.parts[among.start : end]) for end in (start, among.stop)
        )
        return text

    def digest(self, config: DataConfig | None = None) -> str:
        """Of the content and of how it is read, but not of its place or order."""
        return digest_of([self.contents, list(reader_settings(config or self.config).values())])

    @property
    def contents(self) -> list[str]:
        """The files' own digests, sorted."""
        return sorted(self.part_digests)

    @functools.cached_property
    def part_digests(self) -> list[str]:
        digests, done = [], self._before
        pool = ThreadPoolExecutor(cores())
        try:
            for part, digest in zip(self.parts, pool.map(lambda part: part.digest(), self.parts), strict=True):
                digests.append(digest)
                done += part.size
                progress.report("checking", done, self.size)
        finally:
            pool.shutdown(cancel_futures=True)
        return digests

    def documents(self, stage: str, *, may_be_empty: bool = False) -> Iterator[Document]:
        self.left_out = left_out = LeftOut()
        done, found = self._before, False

        def report(position: int) -> None:
            progress.report(stage, done + position, self.size)

        for part in self.parts:
            for record in part.records(self.config, self._few, report):
                if isinstance(record, Bad):
                    if not self.config.skip_bad:
                        raise UserError(f"{record.message} {SKIP_HINT}")
                    left_out.bad += 1
                    left_out.first_bad = left_out.first_bad or record.message
                elif isinstance(record, CutFile):
                    if whole := make_document(record.text, Cut.WHOLE):
                        self.cut_files.add(whole.content_hash)
                elif document := make_document(*record):
                    found = True
                    yield document
                else:
                    left_out.empty += 1
            done += part.size
            report(0)
        if not found and not may_be_empty:
            remedy = "Give a source with text."
            if left_out.bad:
                remedy = f"Every record is bad; the first: {left_out.first_bad}"
            elif any(isinstance(part, Strings) for part in self.parts):
                remedy = "Give strings with text in them; a generator that has been read once gives no more."
            raise UserError(f"The corpus is empty: {self.name} holds no documents. {remedy}")
