"""From the SOURCEs that a user names to a stream of documents."""

from __future__ import annotations

import dataclasses
import functools
import glob
import logging
import os
import sysconfig
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxntp import progress
from jaxntp.config.data import READER_KEYS, DataConfig
from jaxntp.data.digests import digest_of
from jaxntp.data.documents import Cut, Document, make_document
from jaxntp.data.readers import tfds
from jaxntp.data.readers.files import File
from jaxntp.data.readers.plain_text import FEW_FILES
from jaxntp.data.readers.records import SKIP_HINT, Bad, CutFile
from jaxntp.data.readers.strings import Strings
from jaxntp.data.store.format import holds_store
from jaxntp.errors import UserError
from jaxntp.machine import cores

_log = logging.getLogger(__name__)

STANDARD_LIBRARY = "the standard library"
_NOT_IN_STDLIB = {
    *("site-packages", "dist-packages", "test", "tests", "idle_test"),
    *("encodings", "pydoc_data", "sitecustomize.py", "__pycache__"),
}


class MissingSource(UserError):
    """Nothing is there, as opposed to something that cannot be read."""


def absolute(source: str) -> str:
    if source.startswith(tfds.PREFIX) or "://" in source or not source:
        return source
    path = Path(source).expanduser()
    if not path.exists() and not path.is_absolute() and glob.has_magic(source):
        return os.path.normpath(Path(glob.escape(os.fspath(Path.cwd()))) / path)
    return os.fspath(path.absolute() if ".." not in path.parts else path.resolve())


@dataclasses.dataclass
class LeftOut:
    """Records that gave no document."""

    empty: int = 0
    bad: int = 0
    first_bad: str | None = None


class Text:
    """The documents of some sources; of the standard library if there are none."""

    def __init__(self, sources: Sequence[str] | Strings, config: DataConfig) -> None:
        self._parts: Sequence[File | tfds.Dataset | Strings]
        self.sources: list[str] = []
        if isinstance(sources, Strings):
            self.name, self.config, self._parts = sources.name, DataConfig(skip_bad=config.skip_bad), [sources]
        elif sources:
            self.name, self.config, self._parts = ", ".join(sources), config, _parts(sources, config)
            self.sources = [absolute(source) for source in sources]
        else:
            unit = "file" if config.documents == "auto" else config.documents
            self.name, self.config, self._parts = STANDARD_LIBRARY, DataConfig(documents=unit), _standard_library()
        self.left_out = LeftOut()
        """In the latest pass."""
        self.cut_files: set[int] = set()
        """The content hashes that files which were cut into pieces have as wholes."""
        self._size = sum(part.size for part in self._parts)

    def digest(self) -> str:
        """Of the content and of how it is read, but not of its place or order."""
        return digest_of([self.contents, [getattr(self.config, key) for key in READER_KEYS]])

    @functools.cached_property
    def contents(self) -> list[str]:
        """The files' own digests, sorted."""
        digests, done = [], 0
        pool = ThreadPoolExecutor(cores())
        try:
            for part, digest in zip(self._parts, pool.map(lambda part: part.digest(), self._parts), strict=True):
                digests.append(digest)
                done += part.size
                progress.report("checking", done, self._size)
        finally:
            pool.shutdown(cancel_futures=True)
        return sorted(digests)

    def documents(self, stage: str) -> Iterator[Document]:
        self.left_out = left_out = LeftOut()
        done, found = 0, False

        def report(position: int) -> None:
            progress.report(stage, done + position, self._size)

        for part in self._parts:
            for record in part.records(self.config, len(self._parts) < FEW_FILES, report):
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
        if not found:
            remedy = "Give a source with text."
            if left_out.bad:
                remedy = f"Every record is bad; the first: {left_out.first_bad}"
            elif any(isinstance(part, Strings) for part in self._parts):
                remedy = "Give strings with text in them; a generator that has been read once gives no more."
            raise UserError(f"The corpus is empty: {self.name} holds no documents. {remedy}")


def _parts(sources: Sequence[str], config: DataConfig) -> list[File | tfds.Dataset]:
    """A file that two sources name is read once."""
    parts: dict[object, File | tfds.Dataset] = {}
    for source in sources:
        if source.startswith(tfds.PREFIX):
            parts[source] = tfds.Dataset(source)
            continue
        for path in _matches(source):
            for file in _folder_files(path, config) if path.is_dir() else [File(path)]:
                parts.setdefault(file.path.resolve(), file)
    if not parts:
        raise MissingSource(f"The corpus is empty: {', '.join(sources)} holds no files. Check the path.")
    return list(parts.values())


def _matches(source: str) -> list[Path]:
    if "://" in source:
        raise UserError(f"{source} is not on this machine. Copy it to a local disk, on every host, and name the copy.")
    path = Path(source).expanduser()
    found = glob.glob(os.fspath(path), recursive=True) if not path.exists() else [source and path]  # noqa: PTH207
    paths = sorted(Path(name) for name in found if name)
    if not paths:
        raise MissingSource(f"No file or folder matches {source!r}. Check the path.")
    for path in paths:
        if holds_store(path):
            raise UserError(
                f"{path} is a prepared corpus, which must be the only source. Prepare all the text at once."
            )
        if not path.is_file() and not path.is_dir():
            raise UserError(f"{path} is not a regular file, and text is read more than once. Write it to a file first.")
    return paths


def _folder_files(folder: Path, config: DataConfig) -> list[File]:
    """Those with a known extension, or all if none has one. A dataset's README is not part of it."""
    files = []
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(parent)
        folders[:] = sorted(name for name in folders if _may_hold_text(here / name))
        files += [File(here / name) for name in sorted(names) if name[0] != "." and (here / name).is_file()]
    known = [file for file in files if file.format and config.format in ("auto", "text", file.format)]
    if any(file.format != "text" for file in known):
        known = [file for file in known if not file.path.name.lower().startswith(("readme", "license"))]
    if config.format == "text" or len(known) in (0, len(files)):
        return files
    others = sorted({file.name for file in files} - {file.name for file in known})
    _log.warning(
        "left out %d of the %d files in %s, such as %s. Name them with a glob to have them read.",
        *(len(others), len(files), folder, Path(others[0]).name),
    )
    return known


def _may_hold_text(folder: Path) -> bool:
    """Not hidden, not written by jaxntp, and not a link back up the tree."""
    is_run = (folder / "config.yaml").exists() and (folder / "data.json").exists()
    loops = folder.is_symlink() and any(folder.samefile(parent) for parent in folder.absolute().parents)
    return not (folder.name.startswith((".", "__MACOSX", "__pycache__")) or holds_store(folder) or is_run or loops)


def _raise(error: OSError) -> None:
    raise error


def _standard_library() -> list[File | tfds.Dataset]:
    files: list[File | tfds.Dataset] = []
    for parent, folders, names in os.walk(sysconfig.get_paths()["stdlib"]):
        folders[:] = sorted(name for name in folders if name not in _NOT_IN_STDLIB and not name.startswith("config-"))
        wanted = (name for name in sorted(set(names) - _NOT_IN_STDLIB) if not name.startswith("_sysconfigdata"))
        files += [File(Path(parent, name)) for name in wanted if name.endswith(".py")]
    return files
