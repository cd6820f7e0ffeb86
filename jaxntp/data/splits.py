"""Which documents are for testing, for training and for the tokenizer. Only their content hashes decide.

With `data.split=cluster`, near-copies first take the hash of one of their number, and are copies from then on.
"""

from __future__ import annotations

import dataclasses
import fractions
import math
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from jaxntp.config.data import DataConfig
from jaxntp.data.documents import HASHES
from jaxntp.data.near_copies import clusters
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

    texts = [each["text_fingerprint"] for each in store.texts]
    fit = tokenizer.fit if tokenizer.fit and tokenizer.fit.text_fingerprint in texts else None
    end = count_below(fit.first_hash) if fit else len(documents)
    fitted, overlap = documents.select(slice(end, None)), 0
    first_trained = int(config.test_share * HASHES)
    labels = clusters([store, *filter(None, [test_store])], tokenizer) if config.split == "cluster" else None
    if test_store is None:
        if labels is not None and end:
            documents = _clustered(documents.select(slice(end)), labels[:end], labels[end:], first_trained)
        # In a tiny corpus chance may leave a split empty. It then gets one document, with that one's copies.
        least, most = count_below(documents.hashes[0], "right"), count_below(documents.hashes[max(end - 1, 0)])
        if least > most:
            raise _too_few(documents, name, config)
        start = min(max(count_below(first_trained), least), most)
        test, train = documents.select(slice(start)), documents.select(slice(start, end))
    else:
        test, train = test_store.documents, documents.select(slice(end))
        if not len(train):
            raise _too_few(documents, name, config)
        if among(store.cut_files, test.hashes).any():
            raise UserError(
                f"The sources overlap: a document of data.test is a whole file of {name}, which is trained on "
                "in pieces. Take that file out of one of them."
            )
        shared = test_store.holds(train)
        if labels is not None:
            shared |= np.isin(labels[:end], labels[len(documents) :])
        if shared.all():
            raise UserError(
                f"The sources overlap wholly: every training document of {name} is in data.test too"
                f"{', or nearly' * (labels is not None)}. "
                "Give data.test other text, or leave it out to hold out a share."
            )
        overlap = int(shared.sum())
        train = train.select(~shared) if overlap else train
        if labels is not None:
            train, test = _clustered(train, labels[:end][~shared]), _clustered(test, labels[len(documents) :])

    origin: Origin = "not_fitted" if isinstance(tokenizer, ByteTokenizer) else "unknown"
    if fit:
        origin = "saw_test" if test_store and test_store.holds(fitted).any() else "held_out"
    for part, verdict in ((test_store, "saw_test"), (store, "saw_train")):
        if part and tokenizer.fit and part.cuts_otherwise(tokenizer.fit.content_digest, tokenizer.fit.text_fingerprint):
            origin = cast(Origin, verdict)
    train, test = (part.select(slice(config.max_documents)) for part in (train, test))
    kept = math.ceil(fractions.Fraction(str(config.fraction)) * len(train))
    return Splits(train.select(slice(kept)), test, fitted, overlap, origin)


def _clustered(documents: Documents, labels: np.ndarray, for_training: Any = (), first_trained: int = 0) -> Documents:
    """Each under the hash of a member of its cluster. Not the least, or large clusters would all be test documents.

    The clusters `for_training`, which the tokenizer has seen, get a hash from `first_trained` upwards.
    """
    shuffled = (documents.hashes * np.uint64(0x9E3779B97F4A7C15)).argsort(kind="stable")
    _, firsts, cluster = np.unique(labels[shuffled], return_index=True, return_inverse=True)
    hashes = np.empty_like(documents.hashes)
    hashes[shuffled] = documents.hashes[shuffled[firsts]][cluster]
    if (room := int(documents.hashes[-1]) - first_trained) > 0:
        moved = np.isin(labels, for_training) & (hashes < first_trained)
        hashes[moved] = np.uint64(first_trained) + hashes[moved] % np.uint64(room)
    return dataclasses.replace(documents, hashes=hashes).select(hashes.argsort(kind="stable"))


def _too_few(documents: Documents, name: str, config: DataConfig) -> UserError:
    what = "clusters of near-copies" if config.split == "cluster" else "different documents"
    return UserError(
        f"There are too few {what} ({len(documents) - documents.repeats.sum()}) in {name}: training, "
        "testing and a trained tokenizer each need their own. Give more, or cut the text into shorter ones; "
        "data.documents=line or paragraph does that for plain text files."
    )
