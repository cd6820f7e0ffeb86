"""What a certificate must assume, and when it has to be withheld."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from jaxntp import data
from jaxntp.certificates.protocols import Protocol
from jaxntp.config import Config

FEW_DOCUMENTS = 1000
"""With fewer, which documents were held out matters more than how long they are."""
_DISTINCT = (
    "The source is that of distinct documents, each counted once, and a document's hash says nothing of its loss."
)
_CLUSTERED = ("near_copies", "token_cluster")
_CUT_OTHERWISE = "The tokenizer was fitted on these same files, cut into other documents. Train without it."
_FIXED_BEFORE = "The model was fixed before the held-out text was drawn. Nothing is assumed to be independent."


class Standing(NamedTuple):
    assumptions: list[str]
    refusal: str | None
    """Why the certificate would be false."""
    counted_as: Literal["clusters", "documents", "running_text", "near_copies"] = "documents"
    """What held-out text is. `near_copies` are distinct documents that have near-copies in training."""
    read_limit: int | None = None
    """Only so many of the source's first documents were read."""

    @property
    def in_contexts(self) -> bool:
        return self.counted_as == "running_text"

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
    common = ["The tokenizer and the split were fixed before any certificate was seen."]
    if record["held_out"]["target"] != "held_out_contexts":
        common.append(_DISTINCT)
    if record.get("split") in _CLUSTERED:
        common.append("Near-copies count as copies, so one document stands for each cluster of them.")
    if "parts" in record["stores"]["train"]:
        common.append("The source is the pool of the mixture's documents, each part by its size and not by its weight.")
    if record["tokenizer"]["origin"] == "unknown":
        common.append("The tokenizer came from elsewhere, and was not fitted on the certified text.")
    return common


def _supported(target: str | None, reason: str | None, method: str, independent: Standing) -> Standing:
    """From what `data.HeldOut` says of some text."""
    if target == "held_out_contexts":
        return Standing([_FIXED_BEFORE], None, "running_text")
    return Standing(independent.assumptions, reason, "clusters" if method in _CLUSTERED else "documents")


def held_out(
    protocol: Protocol, config: Config, record: dict[str, Any], start: dict[str, Any], *, test_documents: int
) -> Standing:
    """Of a certificate from a run's test split. `record` is the corpus's, and `start` what `seen.of_start` found."""
    origin, weights, split = record["tokenizer"]["origin"], config.train.init_from, record["held_out"]
    standing = _independent(record["splits"]["test"], "test", [])
    if protocol.headline is not None:
        method, whole_documents = record.get("split", "document"), standing.refusal is None
        standing = _supported(split["target"], split["reason"], method, standing)
        if split["target"] is None and whole_documents and method != "end":
            standing = Standing(standing.assumptions, None, "near_copies")
        standing = standing._replace(
            read_limit=record["stores"].get("test", record["stores"]["train"]).get("read_limit")
        )
    further = [*_common(record), "The test text had no say in the choice of this run or of its compression."]
    if config.data.test:
        further.append("The source is that of data.test, which may not be that of the training text.")
    elif split["tokenizer_took_clusters"]:
        further.append(
            "The source is that of the clusters which the tokenizer did not see. Large clusters are rarer among "
            "those than in the corpus."
        )
    if weights:
        further.append(f"The starting weights ({weights}) never saw the test text.")
    further.append("This is not the best of several runs, checkpoints or settings: the best of J needs delta/J.")
    return standing._replace(assumptions=standing.assumptions + further).unless(
        (start.get("start_unknown"), str(start.get("start_unknown"))),
        (origin == "saw_test", "The tokenizer was fitted on text that is in data.test too."),
        (start.get("start_saw_test"), f"The starting weights ({weights}) were trained on the test documents."),
        (not test_documents, "The tokenizer may have been fitted on every one of the test documents."),
        (origin == "saw_train", _CUT_OTHERWISE),
    )


def other_text(text: data.HeldOut, *, counted_documents: int) -> Standing:
    """Of a certificate from text that no model is known to have seen."""
    independent = _independent(data.describe_documents(text.documents), "scored", [_DISTINCT])
    standing = _supported(text.target, text.reason, text.method, independent)
    further = [
        "None of this text, or a near-copy, shaped the weights or the tokenizer. Only you can know that.",
        "It had no say in the choice of a model, the window or the weight limit: the best of J needs delta/J.",
    ]
    return standing._replace(assumptions=standing.assumptions + further).unless(
        (not counted_documents, "A model or its tokenizer may have been trained on every one of these documents.")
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
        "fresh_documents": _independent(record["splits"]["train"], "training", common).unless(*refusals),
        "training_contexts": Standing(common, None).unless(*refusals),
    }
    from_test = held_out(protocol, config, record, declared, test_documents=test_documents)
    return {kind.name: from_test if kind.split == "test" else by_claim[kind.target] for kind in protocol.kinds}


def on_left_out(seen_documents: int) -> list[str]:
    return [f"Documents left out because a model has seen them or a near-copy: {seen_documents:,}."] * (
        seen_documents > 0
    )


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
        f"Only betting and test_freedman cover the run's own weights. The others cover {covered}, "
        + ("which all but training_betting smooth." if changed else "with its predictions smoothed."),
        "training_contexts is the loss on a next token drawn anew after the training text's own contexts.",
    ]
    if counted["test"]["documents"] < FEW_DOCUMENTS and any("documents" in each["target"] for each in report["bounds"]):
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
