"""A run's corpus: its tokenizer, its two splits, and the record by which the run finds them again."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from jaxntp.config.data import READER_KEYS, DataConfig
from jaxntp.data.digests import digest_of
from jaxntp.data.readers.sources import STANDARD_LIBRARY, absolute
from jaxntp.data.readers.strings import Strings, spooled
from jaxntp.data.splits import split
from jaxntp.data.statistics import describe_documents, describe_packings
from jaxntp.data.store.format import ARRAY_FILES, FORMAT_VERSION, MANIFEST, Store
from jaxntp.data.store.preparing import open_store, prepared_store
from jaxntp.data.tokenizers.kinds import Tokenizer
from jaxntp.data.tokenizers.loading import load_tokenizer
from jaxntp.data.tokenizers.training import check_vocabulary
from jaxntp.data.writes import copy_file, write_file
from jaxntp.errors import UserError

_log = logging.getLogger(__name__)

RECORD_FILE = "data.json"
TOKENS_FOLDER = "corpus"
"""Where a run keeps a corpus that no source could give again: the standard library, or strings from Python."""


class Corpus:
    """`train` and `test` share no document. `fingerprint` covers all the sources' tokens, whatever `fraction` is."""

    def __init__(
        self, config: DataConfig, tokenizer: Tokenizer, store: Store, test_store: Store | None, *, from_strings: bool
    ) -> None:
        self.tokenizer, self.from_strings = tokenizer, from_strings
        self._config = absolute_sources(config)
        self._stores = {"train": store} | ({"test": test_store} if test_store else {})
        self.train_store, self.test_store = store, test_store or store
        self._splits = split(store, test_store, tokenizer, config, text_name(config.train, from_strings))
        self.train, self.test = self._splits.train, self._splits.test
        self.fingerprint = digest_of([store.fingerprint, test_store.fingerprint]) if test_store else store.fingerprint
        if self._splits.overlap:
            _log.warning(
                "data.train and data.test overlap. Training documents that are test documents too, and left out of "
                "training: %d",
                self._splits.overlap,
            )
        if self._splits.tokenizer_origin == "saw_test":
            _log.warning("data.train and data.test overlap in the documents that the tokenizer was trained on")

    def record(self) -> dict[str, Any]:
        """What `data.json` holds. A split is named by its range of content hashes, so this stays small."""
        config, tokenizer = self._config, self.tokenizer
        return {
            "format_version": FORMAT_VERSION,
            "sources": {"train": list(config.train), "test": list(config.test)},
            "from_strings": self.from_strings,
            "reader": {key: getattr(config, key) for key in READER_KEYS},
            "fingerprint": self.fingerprint,
            "stores": {name: {key: store.manifest[key] for key in _STORE_KEYS} for name, store in self._stores.items()},
            "tokenizer": {
                "kind": tokenizer.kind,
                "vocab_size": tokenizer.vocab_size,
                "fingerprint": tokenizer.fingerprint,
                "origin": self._splits.tokenizer_origin,
            },
            "splits": {
                name: describe_documents(getattr(self._splits, name)) for name in ("train", "test", "tokenizer")
            },
            **({"split": config.split} if config.split != "document" else {}),
            "overlap": self._splits.overlap,
            "packing": config.packing,
            **describe_packings(self.train, config.seq_len)[config.packing],
        }

    def save(self, run_folder: epath.PathLike) -> None:
        """Write the tokenizer, the tokens if no source holds the training text, and last `data.json`."""
        folder = epath.Path(run_folder)
        self.tokenizer.save(folder)
        if not self._config.train:
            self.tokenizer.save(folder / TOKENS_FOLDER)
            for name in (*ARRAY_FILES, MANIFEST):
                copy_file(self.train_store.folder / name, folder / TOKENS_FOLDER / name)
        write_file(folder / RECORD_FILE, json.dumps(self.record(), indent=2).encode() + b"\n")


_STORE_KEYS = ("fingerprint", "text_fingerprint", "documents", "tokens", "left_out", "files_digest", "reader")


def text_name(sources: Sequence[str], from_strings: bool) -> str:
    return ", ".join(sources) or (Strings.name if from_strings else STANDARD_LIBRARY)


def training_text(
    config: DataConfig, documents: Iterable[str] | None
) -> contextlib.AbstractContextManager[Sequence[str] | Strings]:
    """`config.train`, or the strings that stand in for it."""
    if documents is None:
        return contextlib.nullcontext(config.train)
    if config.train:
        raise UserError(
            f"Both `documents` and data.train ({', '.join(config.train)}) give the training text. Leave one out."
        )
    return spooled(documents)


def absolute_sources(config: DataConfig) -> DataConfig:
    """The same data, named so that the working directory does not matter."""
    tokenizer = config.tokenizer
    if tokenizer and tokenizer != "bytes" and Path(tokenizer).expanduser().exists():
        tokenizer = absolute(tokenizer)
    train, test = tuple(map(absolute, config.train)), tuple(map(absolute, config.test))
    return dataclasses.replace(config, train=train, test=test, tokenizer=tokenizer)


def open_corpus(
    config: DataConfig,
    *,
    vocab_size: int,
    tokenizer: Tokenizer | None = None,
    documents: Iterable[str] | None = None,
) -> Corpus:
    """Prepare the corpus through this machine's cache. Every machine gets the same one.

    The tokenizer is the first of: `tokenizer`, `config.tokenizer`, that of a prepared corpus, and one that is trained
    to at most `vocab_size` tokens. `documents` stands in for `config.train`, and is iterated once.
    """
    check_vocabulary(vocab_size)
    if tokenizer is None and config.tokenizer is not None:
        tokenizer = load_tokenizer(config.tokenizer)
    with training_text(config, documents) as text:
        store = open_store(text, config, tokenizer or vocab_size)
    # A bare copy of a tokenizer that was trained here still must not be given its own documents to train on.
    if tokenizer is None or (tokenizer.fit is None and prepared_store(config.train)):
        tokenizer = store.tokenizer
    test_store = open_store(config.test, config, tokenizer) if config.test else None
    return Corpus(config, tokenizer, store, test_store, from_strings=documents is not None)
