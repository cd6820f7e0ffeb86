"""Documents that are read from their source once, and then from a nameless file in the cache."""

from __future__ import annotations

import hashlib
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator

from jaxntp import progress
from jaxntp.data.digests import digest_of
from jaxntp.data.documents import Document
from jaxntp.data.writes import writing
from jaxntp.machine import cache_folder


class DocumentSpool:
    def __init__(self, documents: Iterable[Document], advance: Callable[[int], None]) -> None:
        folder, digest = cache_folder(), hashlib.sha256()
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.count = 0
        for document in documents:
            text = document.text.encode()
            ids = b"" if document.ids is None else document.ids.astype("<u4").tobytes()
            digest.update(f"{document.cut.value} {len(text)} {len(ids)} ".encode() + text + ids)
            with writing(folder):
                pickle.dump(document, self._file)
                self._file.flush()
            self.count += 1
            advance(1)
        self.digest = digest_of(["documents", digest.hexdigest()])

    def documents(self, stage: str) -> Iterator[Document]:
        advance = progress.counter(stage, self.count)
        self._file.seek(0)
        for _ in range(self.count):
            yield pickle.load(self._file)
            advance(1)
