"""`prepare`."""

from __future__ import annotations

import glob
import os
from typing import Any

from jaxntp import data
from jaxntp.api import arguments
from jaxntp.config import DataConfig
from jaxntp.config.checks import require, require_whole
from jaxntp.config.model import DEFAULT_VOCAB_SIZE
from jaxntp.data.dataset_splits import sources_by_split
from jaxntp.data.locations import located
from jaxntp.storage import in_bucket

_MOST_SHARES = 2**20


def prepare(
    sources: arguments.Sources,
    out: str | os.PathLike[str],
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    vocab_size: int | None = None,
    seq_len: int | None = None,
    share: tuple[int, int] | None = None,
    join: bool = False,
    progress: bool = False,
    **reader: Any,
) -> dict[str, Any]:
    """Tokenize `sources` into a new or empty folder, which is then a source itself.

    Gives `{documents, tokens, fingerprint, ...}`, with truncation and padding at rows of `seq_len`. Without a
    `tokenizer`, one of `vocab_size` tokens is trained. `reader` is as for `evaluate`.
    With `share=(i, n)`, only the i-th of n shares of the files is prepared, from 0. `join` then completes `out`.
    A dataset's own validation and test files are kept apart, and described under `held_out`.
    """
    listed = arguments.sources(sources)
    require(bool(listed), "There is nothing to prepare. Give a file, a folder, a glob, or an hf: or tfds: name.")
    require(tokenizer is None or vocab_size is None, "A given tokenizer has its own size. Leave out vocab_size.")
    require_whole("vocab_size", vocab_size, 1, 2**63 - 1)
    require(share is None or not join, "Prepare the shares first, and then join them without naming one.")
    require(
        tokenizer is not None or (share is None and not join),
        "Shares need one --tokenizer. To train it, prepare a sample of the text, and give that folder.",
    )
    if share is not None:
        require(isinstance(share, tuple | list) and len(share) == 2, "A share is a pair, such as (0, 8).")
        require_whole("The number of shares", share[1], 1, _MOST_SHARES)
        require_whole("The share, counted from 0,", share[0], 0, share[1] - 1)
    require(
        not (in_bucket(out) and glob.has_magic(os.fspath(out))),
        f"A bucket's client takes the * ? or [ in {out} for a pattern when it deletes files. Give another --out.",
    )
    config = arguments.with_reader(DataConfig(), reader, seq_len=seq_len)
    with arguments.calling(progress):
        chosen = int(vocab_size or DEFAULT_VOCAB_SIZE) if tokenizer is None else data.load_tokenizer(tokenizer)
        splits, folder = sources_by_split(listed, config), located(out)
        train = splits.pop("train")
        if isinstance(chosen, data.Tokenizer) and share is not None:
            return data.prepare_share(train, folder, config, chosen, *map(int, share))
        if isinstance(chosen, data.Tokenizer) and join:
            store = data.join_shares(train, folder, config, chosen)
        else:
            store = data.prepare(train, folder, config, chosen)
        held_out = {
            name: data.describe_documents(data.prepare(splits[name], folder / name, config, store.tokenizer).documents)
            for name in sorted(splits)
        }
        kept = {key: store.manifest[key] for key in ("fingerprint", "tokenizer", "left_out")} | {"held_out": held_out}
        return data.describe_documents(store.documents) | kept | data.describe_packings(store.documents, config.seq_len)
