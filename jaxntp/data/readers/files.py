"""One file as a source of records: its compression and its format, both by extension."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from jaxntp.config.data import DataConfig
from jaxntp.data.digests import digest_of, file_digest
from jaxntp.data.readers import tables
from jaxntp.data.readers.plain_text import text_records
from jaxntp.data.readers.records import Record, TextFile
from jaxntp.errors import UserError


def _zstd(stream: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"))


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    **dict.fromkeys((".gz", ".gzip", ".dz"), gzip.open),
    **dict.fromkeys((".zst", ".zstd"), _zstd),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
}
_CONTAINERS = (".tar", ".tgz", ".zip", ".7z", ".arrow", ".pdf", ".docx", ".xls", ".xlsx")


class File:
    def __init__(self, path: Path) -> None:
        self._status = path.stat()
        self.path, self.name, self.size = path, os.fspath(path), self._status.st_size
        self._compression = path.suffix.lower() if path.suffix.lower() in _DECOMPRESSORS else None
        self._extension = (Path(path.stem) if self._compression else path).suffix.lower()
        self.format = _FORMATS.get(self._extension)
        """None if the extension names none; the file is then plain text."""

    def digest(self) -> str:
        return digest_of([self._compression, self._extension, file_digest(self.path)])

    def records(self, config: DataConfig, few: bool, report: Callable[[int], None]) -> Iterator[Record]:
        """`report` is told now and then how many of the file's bytes have been read."""
        with self.path.open("rb") as raw, self._decompressed(raw) as stream:
            for count, record in enumerate(self._records(stream, config, few)):
                yield record
                if count % 64 == 0 and not raw.closed:
                    report(raw.tell())
        now = self.path.stat()
        if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            raise UserError(f"{self.name} changed while it was being read. Try again once it is complete.")

    def _decompressed(self, raw: IO[bytes]) -> contextlib.AbstractContextManager[IO[bytes]]:
        return _DECOMPRESSORS[self._compression](raw) if self._compression else contextlib.nullcontext(raw)

    def _records(self, stream: IO[bytes], config: DataConfig, few: bool) -> Iterator[Record]:
        if config.format == "auto" and self._extension in _CONTAINERS:
            raise UserError(
                f"{self.name}: {self._extension} files are not read. "
                "Unpack or export it to plain text, JSON, CSV, TSV or Parquet."
            )
        match self.format if config.format == "auto" else config.format:
            case "parquet":
                return tables.parquet_records(stream, self.name, config.field, config.encoding)
            case "json":
                read = tables.json_array_records if self._is_array(config) else tables.json_lines_records
                return read(TextFile(stream, self.name, config.encoding), config.field)
            case "csv":
                return tables.csv_records(TextFile(stream, self.name, config.encoding, ""), config.field, ",;\t")
            case "tsv":
                return tables.csv_records(TextFile(stream, self.name, config.encoding, ""), config.field, "\t,;")
        return text_records(TextFile(stream, self.name, config.encoding), config.documents, few=few)

    def _is_array(self, config: DataConfig) -> bool:
        """Both layouts go by `.json`: C4's files hold lines, and the miniNTP authors' an array."""
        with self.path.open("rb") as raw, self._decompressed(raw) as stream:
            file = TextFile(stream, self.name, config.encoding)
            while (character := file.read(1)).isspace():
                pass
        return character == "["
