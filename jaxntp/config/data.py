"""The `data` section: which text, and how it becomes rows."""

from __future__ import annotations

import dataclasses
import io
from typing import Literal

from jaxntp.config.checks import require, require_positive
from jaxntp.errors import UserError

Format = Literal["auto", "text", "json", "csv", "tsv", "parquet"]
TextUnit = Literal["auto", "file", "paragraph", "line"]
Packing = Literal["pack", "truncate"]

READER_KEYS = ("format", "field", "encoding", "documents", "skip_bad")
"""The keys that decide which documents a source holds."""


@dataclasses.dataclass(frozen=True)
class DataConfig:
    train: tuple[str, ...] = ()
    """Sources of training text. Empty: the running interpreter's standard library."""
    test: tuple[str, ...] = ()
    """Sources of test text. Empty: a share of `train`, chosen by content hash."""
    tokenizer: str | None = None
    """A tokenizer file, a hub id or `bytes`. Unset: a SentencePiece model is trained."""
    seq_len: int = 128
    """Predicted tokens in a training row (the paper's m)."""
    eval_len: int | None = None
    """The length at which both splits are scored. Unset: `seq_len`."""
    fraction: float = 1.0
    """The share of the training documents to use. Smaller shares are subsets of larger ones."""
    max_documents: int | None = None
    """At most this many documents in each split, taken before `fraction`. Unset: all."""
    packing: Packing = "pack"
    """`pack` fills rows with documents that cannot see each other; `truncate` keeps the start of one document a row."""
    test_share: float = 0.07
    """The share of the documents that is held out when `test` is empty."""
    split: Literal["document", "cluster"] = "document"
    """`cluster` keeps near-copies on one side of the split, and has certificates count each cluster of them once."""
    format: Format = "auto"
    """How files are read. `auto` goes by the extension; `json` is JSON Lines or one array of objects."""
    field: str = "text"
    """The field or column that holds a record's text. Its case does not matter."""
    encoding: str = "utf-8"
    """The encoding of the files."""
    documents: TextUnit = "auto"
    """What a document is in plain text. `auto` is `file`, but cuts long files into pieces when there are under 10."""
    skip_bad: bool = False
    """Leave out and count the records that cannot be read, instead of stopping at the first."""

    def __post_init__(self) -> None:
        require_positive("data", self, "seq_len", "eval_len", "max_documents")
        require(0 < self.fraction <= 1, f"data.fraction is {self.fraction}; it must be above 0 and at most 1.")
        require(
            0 < self.test_share <= 0.5, f"data.test_share is {self.test_share}; it must be above 0 and at most 0.5."
        )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, ValueError):
            raise UserError(
                f"{self.encoding!r} is not a text encoding. Give one such as utf-8, utf-16, cp1252 or gb18030."
            ) from None
