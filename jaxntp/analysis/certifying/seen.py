"""Which documents a model is known to have been trained on, and which are near-copies of those."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath

from jaxntp import data
from jaxntp.analysis.certifying.counted import Counted
from jaxntp.config import Config
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.language_model import LanguageModel

_log = logging.getLogger(__name__)
NOTABLE_SHARE = 0.01
"""Of copies or near-copies."""
BRIEFLY_SEARCHED = 2**28
"""Training tokens, where a search for near-copies is not the job that was asked for."""


def lineage(start: epath.PathLike | None) -> Iterator[RunFolder]:
    """The run in `start`, the run that it began from, and so on, as far as they are still at hand."""
    visited = set()
    while start is not None and start not in visited and (run := RunFolder.at(start)).holds_run():
        yield run
        visited.add(start)
        start = run.read_config().train.init_from


def seen_by(
    start: epath.PathLike | None, documents: data.Documents, text_fingerprint: str, split: str = "document"
) -> np.ndarray:
    """True for each document that a run of the lineage may well have trained on."""
    seen = np.zeros(len(documents), bool)
    for run in lineage(start):
        seen |= data.trained_on(run.path, documents.hashes, text_fingerprint, split)
    return seen


def unseen(models: Iterable[LanguageModel], documents: data.Documents, store: data.Store) -> data.Documents:
    """Those of a store's `documents` that none of the models is known to have trained on."""
    for run in filter(None, (model.run for model in models)):
        known = seen_by(run.path, documents, store.text_fingerprint)
        documents = documents.select(~known) if known.any() else documents
    return documents


def cut_otherwise(start: epath.PathLike | None, store: data.Store) -> bool:
    """Whether a run of the lineage was trained on the store's files, cut into other documents."""
    return any(data.trained_on_files(run.path, store) for run in lineage(start))


def unchecked(models: Iterable[LanguageModel], text_fingerprint: str) -> list[str]:
    """A warning, which is logged too, for each run whose training text cannot be compared with this text."""
    found = [
        f"The tokens that {run.path} was trained on are not at hand, so documents that it has seen were NOT left "
        "out. `jaxntp eval` on that run prepares them again."
        for model in models
        for run in lineage(model.run and model.run.path)
        if all(store["text_fingerprint"] != text_fingerprint for store in run.read_json("data.json")["stores"].values())
        and data.trained_documents(run.path) is None
    ]
    return _logged(list(dict.fromkeys(found)))


def of_start(config: Config, corpus: data.Corpus, run: RunFolder | None = None) -> dict[str, Any]:
    """What the starting weights saw of a run's corpus, as is found now or as the summary of `run` says.

    A frozen base may have seen one stretch of the training documents, as a run on a `data.fraction` of them has. Those
    are then left out.
    """
    start, split, train, test = config.train.init_from, config.data.split, corpus.train_store, corpus.test_store
    saw_test = seen_by(start, corpus.test, test.text_fingerprint, split).any() or cut_otherwise(start, test)
    found: dict[str, Any] = {"start_saw_test": bool(saw_test)}
    if config.train.freezes_base:
        places = np.flatnonzero(seen_by(start, corpus.train, train.text_fingerprint, split))
        ends = tuple(int(corpus.train.hashes[place]) for place in (*places[:1], *places[-1:]))
        one_stretch = len(places) > 0 and places[-1] - places[0] + 1 == len(places)
        usable = one_stretch and Counted(corpus.train, corpus.tokenizer, (ends[0], ends[1])).size()[0] > 0
        found["base_saw_train"] = (len(places) > 0 and not usable) or cut_otherwise(start, train)
        found["base_saw_hashes"] = [f"{end:016x}" for end in ends] if usable else None
    summary = run.read_json("summary.json") if start and run and run.is_finished() else {}
    recorded = summary.get("certificate", {}).get("start", {})
    return {key: recorded.get(key) or value for key, value in found.items()}


def near_copies(test: Counted, train: data.Documents, most_tokens: int | None = None) -> dict[str, Any] | None:
    """The share of the first 65,536 test documents that have a near-copy among the training documents searched."""
    if (block := next(iter(test), None)) is None:
        return None
    searched = train.select(slice(most_tokens and max(1, len(train) * most_tokens // train.tokens)))
    share = float(data.have_near_copies(block, searched, test.tokenizer).mean())
    return {"share": share, "test_documents": len(block), "searched_share": len(searched) / len(train)}


def near_copies_in_run(model: LanguageModel, test: Counted) -> dict[str, Any] | None:
    """The same for any text in the model's tokens, if its run's are at hand."""
    trained = model.run and data.trained_documents(model.run.path)
    return near_copies(test, trained, BRIEFLY_SEARCHED) if trained else None


def warnings(test: Counted, near: dict[str, Any] | None, split: str | None) -> list[str]:
    """They are logged too. Text that is not a run's own has no `split`."""
    found = []
    if (copies := test.copies()) > NOTABLE_SHARE:
        kind = "copies or near-copies" if split == "cluster" else "copies"
        found.append(
            f"{copies:.1%} of the held-out documents are {kind} of others, and count once. So the bounds describe "
            "distinct documents, and not the text with its repeats."
        )
    if near and near["share"] > NOTABLE_SHARE:
        found.append(
            f"{'At least ' * (near['searched_share'] < 1)}{near['share']:.1%} of the test documents have a near-copy "
            "among the training documents, so the test loss and the bounds reward memorizing. "
            + ("Training with data.split=cluster keeps near-copies on one side." if split else "Give other text.")
        )
    return _logged(found)


def _logged(lines: list[str]) -> list[str]:
    for line in lines:
        _log.warning("%s", line)
    return lines
