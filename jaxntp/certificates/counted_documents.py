"""The documents of a split that a certificate may count."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxntp import data

_BLOCK = 2**16
_FIRST_BLOCK = 64


@dataclasses.dataclass(frozen=True)
class Counted:
    """A split's documents in blocks, without copies and without any that the tokenizer can have been fitted on."""

    documents: data.Documents
    tokenizer: data.Tokenizer
    without: tuple[int, int] | None = None
    """The first and last hash of documents that a frozen base was trained on."""

    def __iter__(self) -> Iterator[data.Documents]:
        hashes, end = self.documents.hashes, unfitted(self.documents, self.tokenizer)
        for start in range(0, end, _BLOCK):
            block = self.documents.select(slice(start, min(start + _BLOCK, end)))
            left_out = block.repeats
            left_out[0] = start > 0 and hashes[start] == hashes[start - 1]
            if self.without is not None:
                left_out |= (block.hashes >= np.uint64(self.without[0])) & (block.hashes <= np.uint64(self.without[1]))
            if not left_out.all():
                yield block.select(~left_out)

    def growing(self) -> Iterator[data.Documents]:
        """The same documents, in blocks after each of which one may stop: each adds a quarter to those before."""
        done = 0
        for block in self:
            while len(block):
                size = max(_FIRST_BLOCK, done // 4)
                yield (part := block.select(slice(size)))
                block, done = block.select(slice(size, None)), done + len(part)

    def first(self, tokens: int) -> Counted:
        """As many of the first documents as hold no more than `tokens`, and at least one.

        Their number depends on their lengths, so use a bound that holds at all sample sizes at once.
        """
        last = self.documents.hashes[:0]
        for block in self:
            fitting = int(np.searchsorted((block.lengths - 1).cumsum(), tokens, "right"))
            last = block.hashes[: max(fitting, 1)] if fitting or not len(last) else last
            if fitting < len(block):
                end = np.searchsorted(self.documents.hashes, last[-1], "right")
                return dataclasses.replace(self, documents=self.documents.select(slice(end)))
            tokens -= block.tokens - len(block)
        return self

    def size(self) -> tuple[int, int]:
        """The documents, and their predicted tokens."""
        sizes = [(len(block), block.tokens - len(block)) for block in self]
        return sum(documents for documents, _ in sizes), sum(tokens for _, tokens in sizes)

    def counts(self) -> dict[str, int]:
        documents, tokens = self.size()
        return {"documents": documents, "tokens": tokens, "left_out": len(self.documents) - documents}

    def copies(self) -> float:
        """The share of the split's documents that repeat another."""
        return float(self.documents.repeats.mean()) if len(self.documents) else 0.0


def unfitted(documents: data.Documents, tokenizer: data.Tokenizer) -> int:
    """How many come before the hash from which on a tokenizer of ours saw documents, whichever corpus they were in."""
    fit = tokenizer.fit
    return int(np.searchsorted(documents.hashes, np.uint64(fit.first_hash))) if fit else len(documents)
