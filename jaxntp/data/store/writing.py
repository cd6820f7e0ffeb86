"""Tokenize a stream of documents into the arrays of a store, in memory that does not grow with the corpus."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxntp.data.documents import Document
from jaxntp.data.store.format import ARRAY_FILES, COLUMNS
from jaxntp.data.tokenizers.kinds import Tokenizer
from jaxntp.machine import cores

_ENTRY = np.dtype([*COLUMNS.items(), ("digest", "S16")])
_BUCKET_BITS = 6
"""The index is sorted in 64 parts, by the first bits of the hash."""
_BATCHES_AT_ONCE = 2
_CHARACTERS_PER_CORE = 2**18
_LONG_DOCUMENT = 2**22
"""A tokenizer may need hundreds of megabytes for one of these, so only one is encoded at a time."""


def write_arrays(folder: Path, documents: Iterable[Document], tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns what the manifest says about them."""
    token_type = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    digests = {name: hashlib.sha256() for name in ARRAY_FILES}
    fingerprint, count, tokens = hashlib.sha256(), 0, 0
    with contextlib.ExitStack() as held:
        files = {name: held.enter_context((folder / name).open("wb")) for name in ARRAY_FILES}
        buckets = [held.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(2**_BUCKET_BITS)]

        def append(name: str, array: np.ndarray) -> None:
            content = array.tobytes()
            files[f"{name}.bin"].write(content)
            digests[f"{name}.bin"].update(content)

        for ids, entries in held.enter_context(contextlib.closing(_encoded(documents, tokenizer, token_type))):
            entries["starts"] += tokens
            append("tokens", ids)
            _scatter(entries, buckets)
            count, tokens = count + len(entries), tokens + len(ids)
        for bucket in buckets:
            bucket.seek(0)
            entries = np.frombuffer(bucket.read(), _ENTRY)
            entries = entries[np.lexsort((entries["cuts"], entries["digest"], entries["hashes"]))]
            fingerprint.update(entries["digest"].tobytes())
            for name in COLUMNS:
                append(name, entries[name])
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    return {
        "documents": count,
        "tokens": tokens,
        "fingerprint": fingerprint.hexdigest(),
        "text_fingerprint": digests["hashes.bin"].hexdigest(),
        "token_type": token_type,
        "files": {name: digest.hexdigest() for name, digest in digests.items()},
    }


def _scatter(entries: np.ndarray, buckets: Sequence[IO[bytes]]) -> None:
    numbers = (entries["hashes"] >> np.uint64(64 - _BUCKET_BITS)).astype(np.uint8)
    ends = np.bincount(numbers, minlength=len(buckets)).cumsum()
    for bucket, part in zip(buckets, np.split(entries[numbers.argsort(kind="stable")], ends[:-1]), strict=True):
        bucket.write(part.tobytes())


def _encoded(
    documents: Iterable[Document], tokenizer: Tokenizer, token_type: str
) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
    """Batches in order. The tokenizer's own threads encode one while Python reads the next and packs the last."""
    waiting: collections.deque[Future[tuple[np.ndarray, np.ndarray]]] = collections.deque()
    pool = ThreadPoolExecutor(_BATCHES_AT_ONCE)
    try:
        for batch in _batches(documents, _CHARACTERS_PER_CORE * min(cores(), 16)):
            waiting.append(pool.submit(_encode, batch, tokenizer, token_type))
            alone = len(batch[-1].text) > _LONG_DOCUMENT
            while len(waiting) > (0 if alone else _BATCHES_AT_ONCE):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _batches(documents: Iterable[Document], characters: int) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document.text)
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(batch: list[Document], tokenizer: Tokenizer, token_type: str) -> tuple[np.ndarray, np.ndarray]:
    texts, hashes, cuts = zip(*batch, strict=True)
    bodies = tokenizer.encode_batch(list(map(tokenizer.body, texts)))
    lengths = np.fromiter(map(len, bodies), np.int64, len(bodies)) + 2
    ends = lengths.cumsum()
    starts = ends - lengths
    ids, is_text = np.empty(ends[-1], token_type), np.ones(ends[-1], bool)
    ids[starts], ids[ends - 1] = tokenizer.bos_id, tokenizer.eos_id
    is_text[starts] = is_text[ends - 1] = False
    ids[is_text] = np.concatenate(bodies)

    entries = np.empty(len(batch), _ENTRY)
    entries["hashes"], entries["cuts"] = np.array(hashes, np.uint64), cuts
    entries["starts"], entries["lengths"] = starts, lengths
    view, spans = ids.data, zip(starts.tolist(), ends.tolist(), strict=True)
    entries["digest"] = [hashlib.sha256(view[start:end]).digest()[:16] for start, end in spans]
    return ids, entries
