"""What a certificate must assume, and when it has to be withheld."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jaxntp import data
from jaxntp.analysis.audit import Audit
from jaxntp.analysis.certifying.protocols import Protocol
from jaxntp.config import Config
from jaxntp.runs.folder import RunFolder

FEW_DOCUMENTS = 1000
"""With fewer, the held-out gap is over half a nat."""


class Standing(NamedTuple):
    assumptions: list[str]
    refusal: str | None
    """Why the certificate would be false."""


def start_saw_test(config: Config, corpus: data.Corpus) -> bool:
    """Whether training began from a run, still at hand, whose training split held any of this run's test documents."""
    stores, start, seen = corpus.record()["stores"], config.train.init_from, set()
    text = stores.get("test", stores["train"])["text_fingerprint"]
    while start is not None and start not in seen and (run := RunFolder.at(start)).holds_run():
        record = run.read_json("data.json")
        first, last = (np.uint64(int(bound, 16)) for bound in record["splits"]["train"]["hashes"])
        inside = np.searchsorted(corpus.test.hashes, first) < np.searchsorted(corpus.test.hashes, last, "right")
        if record["stores"]["train"]["text_fingerprint"] == text and inside:
            return True
        seen.add(start)
        start = run.read_config().train.init_from
    return False


def standings(
    protocol: Protocol,
    config: Config,
    record: dict[str, Any],
    audit: Audit,
    *,
    test_documents: int,
    start_saw_test: bool,
) -> dict[str, Standing]:
    """For each certificate. `record` is the corpus's."""
    origin = record["tokenizer"]["origin"]
    common = [
        "The tokenizer and the split were fixed before any certificate was seen.",
        "The source is that of distinct documents, each counted once, and a document's hash says nothing of its loss.",
    ]
    if origin == "unknown":
        common.append("The tokenizer came from elsewhere, and was not fitted on the certified text.")

    def independent(split: str, source: str) -> Standing:
        counts = record["splits"][split]
        assumed = [f"The distinct {source} documents are independent draws from one source, as fresh ones will be."]
        if counts["lines_or_paragraphs"]:
            assumed.append("That includes the lines or paragraphs of one file, which data.documents declares to be so.")
        refusal = (
            f"{counts['dependent_pieces']:,} of the {source} documents are pieces of a long file, so they are not "
            "independent. Give the text as separate documents."
        )
        return Standing(assumed + common, refusal if counts["dependent_pieces"] else None)

    held_out = independent("test", "test")
    held_out.assumptions.append("The test documents had no say in the choice of this run or of its compression.")
    if config.data.test:
        held_out.assumptions.append("The source is that of data.test, which may not be that of the training text.")
    if config.train.init_from:
        held_out.assumptions.append(f"The starting weights ({config.train.init_from}) never saw the test documents.")
    for applies, reason in (
        (origin == "saw_test", "The tokenizer was fitted on text that is in data.test too."),
        (start_saw_test, f"The starting weights ({config.train.init_from}) were trained on the test documents."),
        (not test_documents, "The tokenizer may have been fitted on every one of the test documents."),
    ):
        held_out = held_out._replace(refusal=reason) if applies else held_out

    by_claim = {
        ("train", "fresh_documents"): independent("train", "training"),
        ("train", "training_contexts"): Standing(common, None),
        ("test", "fresh_documents"): held_out,
    }
    found = {kind.name: by_claim[kind.split, kind.target] for kind in protocol.kinds}
    refusal = None
    if origin == "saw_train":
        refusal = "The tokenizer was fitted on these same files, cut into other documents. Train without it."
    if audit.leak is not None:
        refusal = f"The causality audit failed: position {audit.leak.output} sees the token at {audit.leak.token}."
    return {name: standing._replace(refusal=refusal or standing.refusal) for name, standing in found.items()}


def notes(report: dict[str, Any], config: Config) -> list[str]:
    """What a reader of these certificates could otherwise take wrongly."""
    counted = report["counted"]
    found = [
        "The certificates cover the compressed model with its predictions smoothed, not the run's own weights.",
        "training_contexts is the loss on a next token drawn anew after the training text's own contexts.",
    ]
    if counted["test"]["documents"] < FEW_DOCUMENTS:
        found.append(
            f"With only {counted['train']['documents']:,} training and {counted['test']['documents']:,} test "
            "documents, the fresh_documents results are weak: they count documents, however long those are."
        )
    if left_out := counted["train"]["left_out"] + counted["test"]["left_out"]:
        found.append(f"Documents left out as copies, or because the tokenizer may have seen them: {left_out:,}.")
    if config.data.packing == "truncate":
        found.append("The run was trained on the starts of documents, but whole documents are certified.")
    if config.train.init_from:
        found.append("Every weight is in the file, so only held_out assumes anything of the starting weights.")
    if not report["declared"].get("finished"):
        found.append(
            f"The run was unfinished at the checkpoint that was compressed (step {report['declared'].get('step', '?')}"
            f" of {config.train.steps}). held_out does not hold if that was chosen for its test loss."
        )
    return found


def assumptions(bounds: list[dict[str, Any]]) -> list[str]:
    """Each once, with the certificates that make it."""
    lines = dict.fromkeys(line for each in bounds for line in each["assumptions"])
    return [f"{line} ({', '.join(each['name'] for each in bounds if line in each['assumptions'])})" for line in lines]
