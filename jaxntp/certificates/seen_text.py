"""What a certificate must know of the text that its models have seen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxntp import data
from jaxntp.certificates.counted_documents import Counted
from jaxntp.certificates.sentences import NOTABLE_SHARE
from jaxntp.config import Config
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.language_model import LanguageModel


def other_text(models: Sequence[LanguageModel], store: data.Store, offered: data.HeldOut | None = None) -> data.Unseen:
    """Those of the documents `offered`, by default the whole store, that no model's run has seen."""
    found = data.unseen([model.run.path for model in models if model.run], store, offered)
    fits = [model.tokenizer.fit for model in models if model.tokenizer.fit]
    held_out = found.held_out.unless(
        any(store.cuts_otherwise(fit.content_digest, fit.text_fingerprint) for fit in fits),
        "A model's tokenizer was trained on these same files, cut into other documents.",
    )
    return found._replace(held_out=held_out)


def of_start(config: Config, corpus: data.Corpus, run: RunFolder | None = None) -> dict[str, Any]:
    """What the starting weights saw of a run's corpus, by the record or the summary of `run`, or by their own.

    A frozen base may have seen one stretch of the training documents, as a run on a `data.fraction` of them has. Those
    are then left out.
    """
    start, recorded = config.train.init_from, run and data.read_record(run.path)
    texts = recorded[1:] if recorded else data.training_history(start, corpus.train_store)
    test = data.overlap(texts, corpus.test_store, corpus.test)
    saw_test = bool(test.seen.any() or test.cut_otherwise)
    found: dict[str, Any] = {"start_saw_test": saw_test, "start_unknown": test.unknown}
    if config.train.freezes_base:
        train = data.overlap(texts, corpus.train_store, corpus.train)
        places = np.flatnonzero(train.seen)
        ends = tuple(int(corpus.train.hashes[place]) for place in (*places[:1], *places[-1:]))
        one_stretch = len(places) > 0 and places[-1] - places[0] + 1 == len(places)
        usable = one_stretch and Counted(corpus.train, corpus.tokenizer, (ends[0], ends[1])).size()[0] > 0
        found["base_saw_train"] = (len(places) > 0 and not usable) or train.cut_otherwise or bool(train.unknown)
        found["base_saw_hashes"] = [f"{end:016x}" for end in ends] if usable else None
    summary = run.read_json("summary.json") if start and run and run.is_finished() else {}
    before = summary.get("certificate", {}).get("start", {})
    return {key: before.get(key) or value for key, value in found.items()}


def on_copies(test: Counted) -> list[str]:
    if (copies := test.copies()) <= NOTABLE_SHARE:
        return []
    return [
        f"{copies:.1%} of the held-out documents are copies or near-copies of others, and count once. So the bounds "
        "describe distinct documents, and not the text with its repeats."
    ]
