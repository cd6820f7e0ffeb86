"""Statistics of a corpus: document lengths, padding and truncation, and the loss of a unigram baseline."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxntp.data.documents import Cut
from jaxntp.data.rows import Rows
from jaxntp.data.store.format import Documents

_PERCENTILES = (0, 10, 50, 90, 99, 100)
_BLOCK = 2**20
_UNIGRAM_TOKENS = 2**24


def describe_documents(documents: Documents) -> dict[str, Any]:
    """In blocks, so that memory does not grow with their number. Lengths count predicted tokens."""
    histogram, cuts, duplicates = np.zeros(documents.lengths.max(initial=0), np.int64), np.zeros(len(Cut), np.int64), 0
    for start in range(0, len(documents), _BLOCK):
        block = documents.select(slice(start, start + _BLOCK))
        histogram += np.bincount(block.lengths - 1, minlength=len(histogram))
        cuts += np.bincount(block.cuts, minlength=len(Cut))
        duplicates += int(documents.select(slice(start, start + _BLOCK + 1)).repeats.sum())
    ranks = {f"p{percent}": max(-(-percent * len(documents) // 100), 1) for percent in _PERCENTILES if len(documents)}
    at_most = histogram.cumsum()
    return {
        "documents": len(documents),
        "tokens": documents.tokens,
        "duplicates": duplicates,
        "dependent_pieces": int(cuts[Cut.PIECE]),
        "lines_or_paragraphs": int(cuts[Cut.BY_OPTION]),
        "hashes": [f"{int(documents.hashes[index]):016x}" for index in (0, -1) if len(documents)],
        "lengths": {name: int(np.searchsorted(at_most, rank)) for name, rank in ranks.items()},
    }


def describe_packings(documents: Documents, length: int) -> dict[str, dict[str, Any]]:
    """What `training_rows` makes of them under each packing, without the memory that building the rows takes."""
    predicted = documents.tokens - len(documents)
    blocks = (documents.lengths[start : start + _BLOCK] for start in range(0, len(documents), _BLOCK))
    kept = sum(int(np.minimum(lengths - 1, length, dtype=np.int64).sum()) for lengths in blocks)
    return {
        packing: {
            "row_length": length,
            "rows": rows,
            "real_tokens": tokens,
            "truncated_share": 1 - tokens / predicted,
            "padding_share": 1 - tokens / (rows * length),
        }
        for packing, rows, tokens in (("pack", -(-predicted // length), predicted), ("truncate", len(documents), kept))
    }


def unigram_loss(train: Rows, test: Rows, vocab_size: int) -> float:
    """Nats per test target under the training targets' frequencies, with one added to each count.

    The frequencies are those of a random sample of at most 2^24 tokens, so the time does not grow with the corpus.
    """
    counts = _target_counts(train.sample(max(_UNIGRAM_TOKENS // train.length, 1)), vocab_size) + 1
    test_counts = _target_counts(test, vocab_size)
    return float(test_counts @ np.log(counts.sum() / counts) / test_counts.sum())


def _target_counts(rows: Rows, vocab_size: int) -> np.ndarray:
    counts, step = np.zeros(vocab_size, np.int64), max(_BLOCK // rows.length, 1)
    for start in range(0, len(rows), step):
        batch = rows.take(np.arange(start, min(start + step, len(rows))))
        counts += np.bincount(batch["targets"][batch["weights"] > 0], minlength=vocab_size)
    return counts
