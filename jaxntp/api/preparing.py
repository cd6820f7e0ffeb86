"""`prepare`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from jaxntp import data
from jaxntp.api import calling
from jaxntp.config import DataConfig
from jaxntp.config.checks import require, require_whole
from jaxntp.config.model import DEFAULT_VOCAB_SIZE


def prepare(
    sources: calling.Sources,
    out: str | os.PathLike[str],
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    vocab_size: int | None = None,
    seq_len: int | None = None,
    progress: bool = False,
    **reader: Any,
) -> dict[str, Any]:
    """Tokenize `sources` into a new or empty folder, which is then a source itself.

    Gives `{documents, tokens, fingerprint, ...}`, with truncation and padding at rows of `seq_len`. Without a
    `tokenizer`, one of `vocab_size` tokens is trained. `reader` is as for `evaluate`.
    """
    listed = calling.sources(sources)
    require(bool(listed), "There is nothing to prepare. Give a file, a folder, a glob or a tfds: name.")
    require("://" not in str(out), f"{out} is not a local folder. Prepare on a local disk and copy the result.")
    require(tokenizer is None or vocab_size is None, "A given tokenizer has its own size. Leave out vocab_size.")
    require_whole("vocab_size", vocab_size, 1, 2**63 - 1)
    config = calling.with_reader(DataConfig(), reader, seq_len=seq_len)
    with calling.calling(progress):
        chosen = int(vocab_size or DEFAULT_VOCAB_SIZE) if tokenizer is None else data.load_tokenizer(tokenizer)
        store = data.prepare(listed, Path(out).expanduser(), config, chosen)
        kept = {key: store.manifest[key] for key in ("fingerprint", "tokenizer", "left_out")}
        return data.describe_documents(store.documents) | kept | data.describe_packings(store.documents, config.seq_len)
