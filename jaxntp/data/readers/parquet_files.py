"""Documents of files that store columns: Parquet and Arrow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import IO, Any

from jaxntp.data.readers.records import (
    Record,
    chat_messages,
    field_text,
    find_path,
    is_chat_message,
    missing_field,
    record_text,
)
from jaxntp.errors import UserError

_BLOCK = 2**20


def parquet_records(stream: IO[bytes], name: str, field: str, encoding: str) -> Iterator[Record]:
    def batches() -> Iterator[Any]:
        import pyarrow.parquet

        table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BLOCK, pre_buffer=False)
        column, _ = _column(name, table.schema_arrow, field)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        yield from table.iter_batches(min(max(_BLOCK // (row_bytes + 1), 1), 1024), columns=[column], use_threads=False)

    return batch_records(batches(), name, field, encoding, "Parquet")


def arrow_records(stream: IO[bytes], name: str, field: str, encoding: str) -> Iterator[Record]:
    """Of an Arrow stream, as the `datasets` library saves."""

    def batches() -> Iterator[Any]:
        import pyarrow

        yield from pyarrow.ipc.open_stream(stream)

    return batch_records(batches(), name, field, encoding, "Arrow")


def batch_records(batches: Iterable[Any], name: str, field: str, encoding: str, kind: str) -> Iterator[Record]:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            column, inner = _column(name, batch.schema, field)
            values, codec = batch.column(column), encoding
            if values.type in (pyarrow.string(), pyarrow.large_string()):
                # As bytes, so that a bad one is found in its own row.
                values, codec = values.cast(pyarrow.large_binary()), "utf-8"
            for value in values.to_pylist():
                number += 1
                where = f"{name}, row {number}"
                yield (
                    record_text(where, {column: value}, field, codec)
                    if inner
                    else field_text(where, value, column, codec)
                )
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(
            f"{name}, row {number + 1}: this is not a whole {kind} file ({error}). Download or write it again."
        ) from None


def _column(name: str, schema: Any, field: str) -> tuple[str, str]:
    if (found := find_path(schema.names, field)) is not None:
        return found
    for column in schema:
        entry = getattr(column.type, "value_type", None)
        if entry is not None and is_chat_message(entry.field(index).name for index in range(entry.num_fields)):
            texts = [each.name for each in schema if each.type in ("string", "large_string")]
            raise UserError(chat_messages(name, f"the column {column.name[:40]!r}", texts))
    raise UserError(missing_field(name, schema.names, field))
