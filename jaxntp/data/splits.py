"""Which documents are for testing, for training and for the tokenizer. Only their content hashes decide."""

from __future__ import annotations

import fractions
import math
from typing import Literal, NamedTuple, cast

import numpy as np

from jaxntp.config.data import DataConfig
from jaxntp.data.documents import HASHES
from jaxntp.data.store.format import Documents, Store, among
from jaxntp.data.tokenizers.kinds import ByteTokenizer, Tokenizer
from jaxntp.errors import UserError

Origin = Literal["not_fitted", "held_out", "saw_test", "saw_train", "unknown"]


class Splits(NamedTuple):
    train: Documents
    test: Documents
    tokenizer: Documents
    overlap: int
    """Documents of the training source that are in the test source too, and so not in `train`."""
    tokenizer_origin: Origin


def split(store: Store, test_store: Store | None, tokenizer: Tokenizer, config: DataConfig, name: str) -> Splits:
    """In the order of the hashes: the test split, the training split, then the tokenizer's part."""
    documents = store.documents

    def count_below(content_hash: int, side: Literal["left", "right"] = "left") -> int:
        return int(np.searchsorted(documents.hashes, np.uint64(content_hash), side))

    fit = tokenizer.fit if tokenizer.fit and tokenizer.fit.text_fingerprint == store.text_fingerprint else None
    end = count_below(fit.first_hash) if fit else len(documents)
    fitted, overlap = documents.select(slice(end, None)), 0
    if test_store is None:
        # In a tiny corpus chance may leave a split empty. It then gets one document, with that one's copies.
        least, most = count_below(documents.hashes[0], "right"), count_below(documents.hashes[max(end - 1, 0)])
        if least > most:
            raise _too_few(documents, name)
        start = min(max(count_below(int(config.test_share * HASHES)), least), most)
        test, train = documents.select(slice(start)), documents.select(slice(start, end))
    else:
        test, train = test_store.documents, documents.select(slice(end))
        if not len(train):
            raise _too_few(documents, name)
        if among(store.cut_files, test.hashes).any():
            raise UserError(
                f"The sources overlap: a document of data.test is a whole file of {name}, which is trained on "
                "in pieces. Take that file out of one of them."
            )
        shared = test_store.holds(train)
        if shared.all():
            raise UserError(
                f"The sources overlap wholly: every training document of {name} is in data.test too. "
                "Give data.test other text, or leave it out to hold out a share."
            )
        overlap = int(shared.sum())
        train = train.select(~shared) if overlap else train

    origin: Origin = "not_fitted" if isinstance(tokenizer, ByteTokenizer) else "unknown"
    if fit:
        origin = "saw_test" if test_store and test_store.holds(fitted).any() else "held_out"
    if tokenizer.fit and (seen := tokenizer.fit.content_digest):
        # The same files, cut into other documents: hashes no longer tell which of them the tokenizer saw.
        for part, verdict in ((test_store, "saw_test"), (store, "saw_train")):
            if (
                part
                and part.manifest.get("content_digest") == seen
                and part.text_fingerprint != tokenizer.fit.text_fingerprint
            ):
                origin = cast(Origin, verdict)
    train, test = (part.select(slice(config.max_documents)) for part in (train, test))
    kept = math.ceil(fractions.Fraction(str(config.fraction)) * len(train))
    return Splits(train.select(slice(kept)), test, fitted, overlap, origin)


def _too_few(documents: Documents, name: str) -> UserError:
    return UserError(
        f"There are too few different documents ({len(documents) - documents.repeats.sum()}) in {name}: training, "
        "testing and a trained tokenizer each need their own. Give more, or cut the text into shorter ones; "
        "data.documents=line or paragraph does that for plain text files."
    )
