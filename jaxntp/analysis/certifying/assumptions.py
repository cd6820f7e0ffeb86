"""What a certificate must assume, and when it has to be withheld."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxntp import data
from jaxntp.analysis.certifying import seen
from jaxntp.analysis.certifying.protocols import Protocol
from jaxntp.config import Config
from jaxntp.runs.language_model import LanguageModel

FEW_DOCUMENTS = 1000
"""With fewer, the held-out gap is over half a nat."""
_DISTINCT = (
    "The source is that of distinct documents, each counted once, and a document's hash says nothing of its loss."
)
_CUT_OTHERWISE = "The tokenizer was fitted on these same files, cut into other documents. Train without it."


class Standing(NamedTuple):
    assumptions: list[str]
    refusal: str | None
    """Why the certificate would be false."""

    def unless(self, *reasons: tuple[Any, str]) -> Standing:
        """Refused for the last reason that applies."""
        return self._replace(refusal=next((reason for applies, reason in reasons[::-1] if applies), self.refusal))


def audited(standing: Standing, leak: Sequence[int] | None) -> Standing:
    output, token = leak or (None, None)
    return standing.unless((leak, f"The causality audit failed: position {output} sees the token at {token}."))


def _independent(counts: dict[str, Any], source: str, further: list[str]) -> Standing:
    assumed = [f"The distinct {source} documents are independent draws from one source, as fresh ones will be."]
    if counts["lines_or_paragraphs"]:
        assumed.append("That includes the lines or paragraphs of one file, which you declared to be documents.")
    refusal = (
        f"{counts['dependent_pieces']:,} of the {source} documents are pieces of a long file, so they are not "
        "independent. Give the text as separate documents."
    )
    return Standing(assumed + further, refusal if counts["dependent_pieces"] else None)


def _common(record: dict[str, Any]) -> list[str]:
    common = ["The tokenizer and the split were fixed before any certificate was seen.", _DISTINCT]
    if record.get("split") == "cluster":
        common.append("Near-copies count as copies, so one document stands for each cluster of them.")
    if "parts" in record["stores"]["train"]:
        common.append("The source is the pool of the mixture's documents, each part by its size and not by its weight.")
    if record["tokenizer"]["origin"] == "unknown":
        common.append("The tokenizer came from elsewhere, and was not fitted on the certified text.")
    return common


def held_out(config: Config, record: dict[str, Any], *, test_documents: int, start_saw_test: bool) -> Standing:
    """Of a certificate from a run's test split. `record` is the corpus's."""
    origin, start = record["tokenizer"]["origin"], config.train.init_from
    further = [
        *_common(record),
        "The test documents had no say in the choice of this run or of its compression.",
    ]
    if config.data.test:
        further.append("The source is that of data.test, which may not be that of the training text.")
    elif record.get("split") == "cluster" and origin == "held_out":
        further.append(
            "The source is that of the clusters which the tokenizer did not see. Large clusters are rarer among "
            "those than in the corpus."
        )
    if start:
        further.append(f"The starting weights ({start}) never saw the test documents.")
    further.append("This is not the best of several runs, checkpoints or settings: the best of J needs delta/J.")
    return _independent(record["splits"]["test"], "test", further).unless(
        (origin == "saw_test", "The tokenizer was fitted on text that is in data.test too."),
        (start_saw_test, f"The starting weights ({start}) were trained on the test documents."),
        (not test_documents, "The tokenizer may have been fitted on every one of the test documents."),
        (origin == "saw_train", _CUT_OTHERWISE),
    )


def other_text(models: Sequence[LanguageModel], store: data.Store, documents: data.Documents) -> Standing:
    """Of a certificate from `documents` of a store, which the models are not known to have seen."""
    further = [
        _DISTINCT,
        "None of these documents, or a near-copy, shaped the weights or the tokenizer. Only you can know that.",
        "They had no say in the choice of a model, the window or the weight limit: the best of J needs delta/J.",
    ]
    fits = [model.tokenizer.fit for model in models if model.tokenizer.fit]
    cut_otherwise = any(store.cuts_otherwise(fit.content_digest, fit.text_fingerprint) for fit in fits)
    cut_otherwise = cut_otherwise or any(seen.cut_otherwise(model.run and model.run.path, store) for model in models)
    unfitted = len(documents) and all(documents.hashes[0] < fit.first_hash for fit in fits)
    return _independent(data.describe_documents(documents), "scored", further).unless(
        (cut_otherwise, "A model or its tokenizer was trained on these same files, cut into other documents."),
        (not unfitted, "A model or its tokenizer may have been trained on every one of these documents. Give others."),
    )


def standings(
    protocol: Protocol, config: Config, record: dict[str, Any], declared: dict[str, Any], *, test_documents: int
) -> dict[str, Standing]:
    """For each of a run's certificates, before the audit. `declared` has what `seen.of_start` found."""
    common, base = _common(record), config.train.init_from
    if config.train.freezes_base:
        common.append(
            f"The base ({base}) and its tokenizer are independent of the counted training text, and were chosen "
            "before it was seen: the best of J bases needs delta/J."
        )
    refusals = (
        (declared.get("base_saw_train"), f"The base ({base}) was trained on the training documents."),
        (record["tokenizer"]["origin"] == "saw_train", _CUT_OTHERWISE),
    )
    by_claim = {
        ("train", "fresh_documents"): _independent(record["splits"]["train"], "training", common).unless(*refusals),
        ("train", "training_contexts"): Standing(common, None).unless(*refusals),
        ("test", "fresh_documents"): held_out(
            config, record, test_documents=test_documents, start_saw_test=bool(declared.get("start_saw_test"))
        ),
    }
    return {kind.name: by_claim[kind.split, kind.target] for kind in protocol.kinds}


def unfinished(step: object, config: Config) -> str:
    return (
        f"The run was unfinished at this checkpoint (step {step} of {config.train.steps}). Bounds from the test "
        "documents do not hold if it was chosen for its test loss."
    )


def notes(report: dict[str, Any], config: Config) -> list[str]:
    """What a reader of these certificates could otherwise take wrongly."""
    counted, changed = report["counted"], "base" in report["compressed"]
    covered = "the base plus the rounded change" if changed else "the compressed model"
    found = [
        f"Only betting covers the run's own weights. The others cover {covered}, "
        + ("which all but training_betting smooth." if changed else "with its predictions smoothed."),
        "training_contexts is the loss on a next token drawn anew after the training text's own contexts.",
    ]
    if counted["test"]["documents"] < FEW_DOCUMENTS:
        found.append(
            f"With only {counted['train']['documents']:,} training and {counted['test']['documents']:,} test "
            "documents, the fresh_documents results are weak: they count documents, however long those are."
        )
    if left_out := counted["train"]["left_out"] + counted["test"]["left_out"]:
        seer = "the base or the tokenizer" if changed else "the tokenizer"
        found.append(f"Documents left out as copies, or because {seer} may have seen them: {left_out:,}.")
    if config.data.packing == "truncate":
        found.append("The run was trained on the starts of documents, but whole documents are certified.")
    if config.train.init_from and not changed:
        found.append("Every weight is in the file, so only test documents' bounds assume anything of the start.")
    if not report["declared"].get("finished"):
        found.append(unfinished(report["declared"].get("step", "?"), config))
    return found


def assumptions(bounds: list[dict[str, Any]]) -> list[str]:
    """Each once, with the certificates that make it unless all do."""
    names, lines = dict.fromkeys(each["name"] for each in bounds), []
    for line in dict.fromkeys(line for each in bounds for line in each["assumptions"]):
        makers = dict.fromkeys(each["name"] for each in bounds if line in each["assumptions"])
        lines.append(line if makers == names else f"{line} ({', '.join(makers)})")
    return lines
