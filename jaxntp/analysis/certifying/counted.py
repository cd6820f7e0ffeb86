"""The documents of a split that a certificate may count."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxntp import data

_BLOCK = 2**16


@dataclasses.dataclass(frozen=True)
class Counted:
    """A split's documents in blocks, without copies and without any that the tokenizer can have been fitted on."""

    documents: data.Documents
    tokenizer: data.Tokenizer

    def __iter__(self) -> Iterator[data.Documents]:
        # A tokenizer of ours saw only documents from one content hash upwards, whichever corpus it was trained on.
        fit, hashes = self.tokenizer.fit, self.documents.hashes
        end = int(np.searchsorted(hashes, np.uint64(fit.first_hash))) if fit else len(hashes)
        for start in range(0, end, _BLOCK):
            block = self.documents.select(slice(start, min(start + _BLOCK, end)))
            copies = block.repeats
            copies[0] = start > 0 and hashes[start] == hashes[start - 1]
            if not copies.all():
                yield block.select(~copies)

    def size(self) -> tuple[int, int]:
        """The documents, and their predicted tokens."""
        sizes = [(len(block), block.tokens - len(block)) for block in self]
        return sum(documents for documents, _ in sizes), sum(tokens for _, tokens in sizes)
