"""Documents of files that hold records with fields: JSON, CSV, TSV and Parquet."""

from __future__ import annotations

import importlib.util
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from jaxntp.data.documents import Cut
from jaxntp.data.readers.records import (
    RECORD_LIMIT,
    Bad,
    Record,
    TextFile,
    field_text,
    find_field,
    missing_field,
    too_long,
)
from jaxntp.errors import UserError

_BLOCK = 2**20
_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"[^ \t\r\n]")


def _own_csv_module() -> Any:
    """A second instance of the standard parser. Its limit on a field is set for a module, not for a reader."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(RECORD_LIMIT)
    return module


_CSV = _own_csv_module()


def json_lines_records(file: TextFile, field: str) -> Iterator[Record]:
    for number, line in file.lines():
        if not line.isspace():
            yield file.fault(line, number) or _json_line(line, file, number, field)


def _json_line(line: str, file: TextFile, number: int, field: str) -> Record:
    try:
        value = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return Bad(f"{file.at(number)}: this is not JSON ({_reason(error)}). Each line must hold one whole object.")
    return _json_record(value, file.at(number), field)


def _reason(error: Exception) -> str:
    return (
        error.msg.removesuffix(" at").removesuffix(" starting")
        if isinstance(error, json.JSONDecodeError)
        else str(error)
    )


def _json_record(value: Any, where: str, field: str) -> Record:
    if not isinstance(value, dict):
        return Bad(f'{where}: the record is not an object. Write it as {{"{field}": "..."}}.')
    name = field if field in value else find_field(value, field)
    return Bad(missing_field(where, value, field)) if name is None else field_text(where, value[name], name, "utf-8")


class _JsonCursor:
    """Hands the standard decoder one value at a time, since it cannot stream an array itself.

    ijson can, but it gives no line, refuses the NaN that Python writes, and turns half a surrogate pair into "?".
    """

    def __init__(self, file: TextFile) -> None:
        self.line = 1
        self._file, self._text, self._index = file, "", 0

    def peek(self) -> str:
        """Move to the next character that is not white space. Empty at the end of the file."""
        while not (match := _NOT_SPACE.search(self._text, self._index)):
            self.advance(len(self._text) - self._index)
            if not self._read_more():
                return ""
        self.advance(match.start() - self._index)
        return match[0]

    def advance(self, count: int) -> None:
        self.line += self._text.count("\n", self._index, self._index + count)
        self._index += count

    def record(self, field: str) -> Record:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._index)
                break
            except (ValueError, RecursionError) as error:
                position = getattr(error, "pos", self._index)
                unfinished = "Unterminated string" in str(error) or position > len(self._text) - 16
                if unfinished and len(self._text) - self._index > RECORD_LIMIT:
                    raise UserError(too_long(self._file.at(self.line))) from None
                if not (unfinished and self._read_more()):
                    self.advance(position - self._index)
                    raise self.broken(_reason(error)) from None
        raw, line = self._text[self._index : end], self.line
        self.advance(len(raw))
        return self._file.fault(raw, line) or _json_record(value, self._file.at(line), field)

    def broken(self, reason: str) -> UserError:
        return UserError(f"{self._file.at(self.line)}: the JSON array is broken or cut off ({reason}). Mend it there.")

    def _read_more(self) -> bool:
        more = self._file.read(max(_BLOCK, len(self._text) - self._index))
        if more:
            self._text, self._index = self._text[self._index :] + more, 0
        return bool(more)


def json_array_records(file: TextFile, field: str) -> Iterator[Record]:
    cursor = _JsonCursor(file)
    while cursor.peek() == "[":
        cursor.advance(1)
        while cursor.peek() != "]":
            yield cursor.record(field)
            if (separator := cursor.peek()) not in (",", "]"):
                raise cursor.broken("Expecting ',' or ']'")
            cursor.advance(separator == ",")
        cursor.advance(1)
    if cursor.peek():
        raise cursor.broken("there is more after its end")


def csv_records(file: TextFile, field: str, delimiters: str) -> Iterator[Record]:
    """The first line that is not blank names the columns. The delimiter is the one with which it names `field`.

    pyarrow's reader would take a file that is cut off inside quotes for a whole one.
    """
    faults: list[Bad] = []

    def checked_lines() -> Iterator[str]:
        for number, line in file.lines():
            if fault := file.fault(line, number):
                if len(line) > RECORD_LIMIT:
                    raise UserError(fault.message)
                faults.append(fault)
            yield line

    lines = checked_lines()
    first = next((line for line in lines if line.strip(delimiters + " \r\n") not in ("", "sep=")), None)
    if first is None:
        return
    if faults:
        raise UserError(faults[0].message)
    dialect, header, column = _csv_header(first, field, delimiters, file.at(file.line))
    rows, skipped = _CSV.reader(lines, strict=True, **dialect), file.line
    quoting = 'Put text that holds delimiters, quotes or line ends in "quotes", and double the quotes inside it.'
    while True:
        line = skipped + rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except _CSV.Error as error:
            # Where the next record starts is unknown after this, so it cannot be skipped.
            long = "field limit" in str(error)
            problem = too_long(file.at(line)) if long else f"{file.at(line)}: the quoting is broken ({error})."
            raise UserError(f"{problem} {quoting}") from None
        if faults:
            yield faults[0]
            faults.clear()
        elif not any(map(str.strip, row)):
            continue
        elif len(row) < len(header) or any(row[len(header) :]):
            yield Bad(f"{file.at(line)}: the record has {len(row)} fields and the header {len(header)}. {quoting}")
        else:
            yield row[column], Cut.WHOLE


def _csv_header(line: str, field: str, delimiters: str, where: str) -> tuple[dict[str, Any], list[str], int]:
    """The file's dialect, its columns' names and the index of `field`."""
    most: list[str] = []
    for delimiter in delimiters:
        spaced = line.count(delimiter + " ") == line.count(delimiter) > 0
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
        names = next(_CSV.reader([line], **dialect))
        if name := find_field(names, field):
            if names.count(name) > 1:
                raise UserError(f"{where}: two columns are named {name!r}. Rename one of them.")
            return dialect, names, names.index(name)
        most = max(most, names, key=len)
    raise UserError(missing_field(where, most, field) + " The first line must name the columns.")


def parquet_records(stream: IO[bytes], name: str, field: str, encoding: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BLOCK, pre_buffer=False)
        names = table.schema_arrow.names
        if (column := find_field(names, field)) is None:
            raise UserError(missing_field(name, names, field))
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        for batch in table.iter_batches(
            min(max(_BLOCK // (row_bytes + 1), 1), 1024), columns=[column], use_threads=False
        ):
            values, codec = batch.column(0), encoding
            if values.type in (pyarrow.string(), pyarrow.large_string()):
                # As bytes, so that a bad one is found in its own row.
                values, codec = values.cast(pyarrow.large_binary()), "utf-8"
            for value in values.to_pylist():
                number += 1
                yield field_text(f"{name}, row {number}", value, column, codec)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(
            f"{name}, row {number + 1}: this is not a whole Parquet file ({error}). Download or write it again."
        ) from None
