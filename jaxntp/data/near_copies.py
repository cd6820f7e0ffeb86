"""Find documents that share most of their phrases, by MinHash over runs of tokens. docs/data.md gives the method.

A run with `data.split=cluster` finds its splits again through this module, so nothing here may change its results.
"""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt16

from jaxntp import progress
from jaxntp.config.checks import require
from jaxntp.data.digests import digest_of
from jaxntp.data.store.format import Documents, Store
from jaxntp.data.tokenizers.kinds import Tokenizer
from jaxntp.data.writes import write_file
from jaxntp.machine import cache_folder

Signatures = UInt16[np.ndarray, "documents hashes"]

MOST_CLUSTERED = 2**24
"""Documents. Their signatures take 2 GiB."""
_BANDS, _PER_BAND = 21, 3
_LEAST_AGREEING = 32
"""Of the 63 hashes. Each agrees with the probability that a phrase of either document is in both."""
_PHRASE_BYTES, _LEAST_PHRASE_TOKENS = 16, 4
_ODD = np.frombuffer(hashlib.shake_256(b"jaxntp near-copies").digest(4 * _BANDS * _PER_BAND), "<u4") | np.uint32(1)
_MIX = np.uint64(0x9E3779B97F4A7C15)
_TOKENS_AT_ONCE = 2**16
_DOCUMENTS_AT_ONCE = 2**16


def have_near_copies(documents: Documents, among: Documents, tokenizer: Tokenizer) -> Bool[np.ndarray, "documents"]:
    """Memory grows with `documents` alone."""
    own, found = signatures(documents, tokenizer), np.zeros(len(documents), bool)
    for start in range(0, len(among), _DOCUMENTS_AT_ONCE):
        others = signatures(among.select(slice(start, start + _DOCUMENTS_AT_ONCE)), tokenizer)
        for keys, other_keys in zip(_band_keys(own), _band_keys(others), strict=True):
            order = other_keys.argsort(kind="stable")
            candidates = order[np.searchsorted(other_keys, keys, sorter=order).clip(max=len(order) - 1)]
            found |= _alike(own, others[candidates])
    return found


def clusters(stores: Sequence[Store], tokenizer: Tokenizer) -> Int[np.ndarray, "documents"]:
    """A number for each document of the stores in turn, shared by those that a chain of near-copies joins."""
    count = sum(len(store.documents) for store in stores)
    require(
        count <= MOST_CLUSTERED,
        f"data.split=cluster takes at most {MOST_CLUSTERED:,} documents, and there are {count:,}. Remove near-copies "
        "beforehand, and leave that key out.",
    )
    key = digest_of([tokenizer.fingerprint, [[store.fingerprint, store.text_fingerprint] for store in stores]])
    note = cache_folder() / "clusters" / f"{key[:32]}.npy"
    if not note.exists():
        np.save(content := io.BytesIO(), _joined(np.concatenate([signatures(s.documents, tokenizer) for s in stores])))
        write_file(note, content.getvalue())
    return np.load(note)


def _joined(signed: Signatures) -> np.ndarray:
    """Within a band's bucket, each document is compared with the one before it."""
    from scipy.sparse import coo_array, csgraph

    labels = np.arange(len(signed), dtype=np.int32)
    for keys in _band_keys(signed):
        order = keys.argsort(kind="stable")
        pairs = np.stack([order[:-1], order[1:]])[:, np.diff(keys[order]) == 0]
        pairs = pairs[:, labels[pairs[0]] != labels[pairs[1]]]
        links = labels[pairs[:, _alike(signed[pairs[0]], signed[pairs[1]])]]
        graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(len(signed), len(signed)))
        labels = csgraph.connected_components(graph, directed=False)[1][labels]
    return labels


def signatures(documents: Documents, tokenizer: Tokenizer) -> Signatures:
    """For each hash function, 16 bits of its least value on any phrase of the document."""
    phrase = max(_LEAST_PHRASE_TOKENS, round(_PHRASE_BYTES / max(tokenizer.byte_lengths.mean(), 1)))
    signed, ends = np.empty((len(documents), len(_ODD)), np.uint16), documents.lengths.cumsum(dtype=np.int64)
    first = 0
    while first < len(documents):
        last = max(first + 1, int(np.searchsorted(ends, ends[first] + _TOKENS_AT_ONCE)))
        hashes, starts = _phrase_hashes(documents.select(slice(first, last)), phrase)
        for column, odd in enumerate(_ODD):
            signed[first:last, column] = np.minimum.reduceat(hashes * odd, starts)
        progress.report("looking for near-copies", int(ends[last - 1]), documents.tokens)
        first = last
    return signed


def _phrase_hashes(documents: Documents, phrase: int) -> tuple[np.ndarray, np.ndarray]:
    """Of every run of `phrase` tokens, and where each document's begin. A short one is filled up with its end token."""
    sizes = np.maximum(documents.lengths, phrase).astype(np.int64)
    places = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
    ids = documents.ids[documents.starts.repeat(sizes) + np.minimum(places, documents.lengths.repeat(sizes) - 1)]
    hashes = np.zeros(len(ids) - phrase + 1, np.uint64)
    for shift in range(phrase):
        hashes += ids[shift : shift + len(hashes)]
        hashes *= _MIX
        hashes ^= hashes >> np.uint64(29)
    counts = sizes - phrase + 1
    inside = (places < counts.repeat(sizes))[: len(hashes)]
    return (hashes[inside] * _MIX >> np.uint64(32)).astype(np.uint32), counts.cumsum() - counts


def _band_keys(signed: Signatures) -> Iterator[np.ndarray]:
    for band in np.split(signed, _BANDS, axis=1):
        yield band.astype(np.int64) @ 2 ** (16 * np.arange(_PER_BAND))


def _alike(one: Signatures, other: Signatures) -> np.ndarray:
    return (one == other).sum(1) >= _LEAST_AGREEING
