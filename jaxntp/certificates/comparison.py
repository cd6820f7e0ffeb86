"""Which of two models is better on fresh documents, in bits per byte, whatever their tokenizers. Every host calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxntp import data, hosts, progress
from jaxntp.bounds import mean_interval
from jaxntp.certificates import assumptions, document_intervals, own_weights, protocols, seen_text
from jaxntp.certificates.counted_documents import Counted, unfitted
from jaxntp.certificates.scorer import Scorer
from jaxntp.certificates.sentences import population, rounded_down, rounded_up, with_probability
from jaxntp.config import DataConfig
from jaxntp.config.checks import require
from jaxntp.data.documents import Cut, make_document
from jaxntp.runs.language_model import LanguageModel

Report = dict[str, Any]

CAP = 8.0
"""Bits per byte: what it costs to copy the text."""
CLIP = 0.25
DEFAULT_WEIGHT_LIMIT = 8192
_TOKENS_AT_ONCE = 2**22


class Settings(NamedTuple):
    delta: float
    weight_limit: int
    width: float | None
    until_decided: bool
    clipped: bool


def compare(
    models: Sequence[LanguageModel], sources: Sequence[str], reading: DataConfig, mesh: Mesh, settings: Settings
) -> Report:
    text, store, standing, left_out = hosts.together(lambda: _held_out(models, sources, reading))
    hosts.require_same("the text to score", [store.text_fingerprint, *text.size()])
    scorers = [Scorer.exact(model.config, model.context, mesh, protocols.CURRENT) for model in models]
    for name, scorer, model in zip("AB", scorers, models, strict=True):
        refusal = assumptions.audited(assumptions.Standing([], None), scorer.audit(model.params).leak).refusal
        require(refusal is None, f"{name} cannot be compared. {refusal}")

    sizes, costs, lost = np.empty(0), np.empty((2, 0)), np.zeros(2, int)
    advance, stopping = progress.counter("scoring both", text.size()[1]), settings.width or settings.until_decided
    for block in text.growing():
        for chosen in np.array_split(np.arange(len(block)), min(len(block), 1 + block.tokens // _TOKENS_AT_ONCE)):
            part = block.select(chosen)
            texts = _texts(part, store, text.tokenizer)
            size = np.array([len(each.encode()) for each in texts])
            bits = np.array([_bits(*each, texts, part) for each in zip(models, scorers, strict=True)])
            sizes, costs = np.append(sizes, size), np.hstack([costs, bits / size])
            lost += np.isinf(bits).sum(1)
            advance(part.tokens - len(part))
        if stopping and hosts.gather(_is_enough(_gains(costs, sizes, settings), settings))[0]:
            break

    w, found = document_intervals.weights(sizes, settings.weight_limit), _gains(costs, sizes, settings)
    sides = {
        name: {
            "bits_per_byte": float(np.average(np.minimum(cost, CAP), weights=w)),
            "capped": int((cost >= CAP).sum()),
            "not_round_tripped": int(count),
            "step": model.step,
            **own_weights.identity(model),
        }
        for name, model, cost, count in zip("AB", models, costs, lost, strict=True)
    }
    report = found | {
        "kind": "certificate",
        "delta": settings.delta,
        "documents": len(sizes),
        "bytes": int(sizes.sum()),
        "unscored": text.size()[0] - len(sizes),
        "left_out": left_out,
        "weight_limit": settings.weight_limit,
        "share_past_limit": float(np.maximum(sizes - settings.weight_limit, 0).sum() / sizes.sum()),
        "models": sides,
        "fingerprint": store.text_fingerprint,
        "assumptions": standing.assumptions,
        "counted_as": standing.counted_as,
        "read_limit": store.manifest.get("read_limit"),
        "near_copies": None,
        "notes": seen_text.on_copies(text) + _notes(w, sides),
    }
    return {"statement": _statement(report)} | report


def _held_out(
    models: Sequence[LanguageModel], sources: Sequence[str], reading: DataConfig
) -> tuple[Counted, data.Store, assumptions.Standing, int]:
    """What no model or tokenizer is known to have seen; its store; the assumptions; how many documents are left out."""
    if sources:
        store = data.prepared_store(sources) or data.open_store(
            sources, reading, _reading_tokenizer(models, sources, reading)
        )
        tokenizer, unseen = store.tokenizer, seen_text.other_text(models, store)
    else:
        first = next((model for model in models if model.run), None)
        require(first is not None, "Neither model was trained here, so there is no test split. Give --data SOURCE.")
        assert first is not None and first.run is not None
        corpus = data.reopen_corpus(first.run.path, first.run_config().data)
        store, tokenizer = corpus.test_store, corpus.tokenizer
        unseen = seen_text.other_text(models, store, corpus.held_out)
    require(
        unseen.held_out.target != "held_out_contexts",
        "The text is pieces of a long file, which are not independent. Give it as separate documents.",
    )
    documents = unseen.held_out.documents
    for model in models:
        documents = documents.select(slice(unfitted(documents, model.tokenizer)))
    text = Counted(documents, tokenizer)
    standing = assumptions.other_text(unseen.held_out, counted_documents=text.size()[0])
    require(standing.refusal is None, f"{standing.refusal}")
    return text, store, standing, unseen.left_out + len(unseen.held_out.documents) - text.size()[0]


def _reading_tokenizer(models: Sequence[LanguageModel], sources: Sequence[str], reading: DataConfig) -> data.Tokenizer:
    """Text is read as bytes, which lose nothing. Token ids mean something only to the models' own tokenizer."""
    if not (shards := data.token_shards(sources, reading)):
        return data.ByteTokenizer()
    require(
        len({model.tokenizer.fingerprint for model in models}) == 1,
        f"{shards[0]} holds token ids, and the models have different tokenizers. Run `jaxntp prepare` on it with its "
        "--tokenizer, and give that folder.",
    )
    return models[0].tokenizer


def _texts(documents: data.Documents, store: data.Store, tokenizer: data.Tokenizer) -> list[str]:
    texts = [tokenizer.decode(documents[index][1:-1]) for index in range(len(documents))]
    if isinstance(tokenizer, data.ByteTokenizer):
        return texts
    for text, content_hash in zip(texts, store.content_hashes(documents), strict=True):
        require(
            getattr(make_document(text, Cut.WHOLE), "content_hash", None) == content_hash,
            "The text cannot be read back from its tokens, since the tokenizer changed it. Give it with --data.",
        )
    return texts


def _encoded(tokenizer: data.Tokenizer, texts: list[str], documents: data.Documents) -> data.Documents:
    """`documents`, whose text is `texts`, in another tokenizer's tokens."""
    bodies = tokenizer.encode_batch(texts)
    ids = [np.concatenate([[tokenizer.bos_id], body, [tokenizer.eos_id]]).astype(np.uint32) for body in bodies]
    lengths = np.array([len(each) for each in ids])
    return data.Documents(np.concatenate(ids), documents.hashes, lengths.cumsum() - lengths, lengths, documents.cuts)


def _bits(model: LanguageModel, scorer: Scorer, texts: list[str], documents: data.Documents) -> np.ndarray:
    """Each text's code length; infinite if its tokens do not give it back, so that dropping text gains nothing."""
    own = _encoded(model.tokenizer, texts, documents)
    kept = [model.tokenizer.decode(own[index][1:-1]) == text for index, text in enumerate(texts)]
    return np.where(kept, scorer.scores(model.params, own).sums[:, 0] / math.log(2), np.inf)


def _gains(costs: np.ndarray, sizes: np.ndarray, settings: Settings) -> Report:
    x, w = np.subtract(*costs.clip(0, CAP)), document_intervals.weights(sizes, settings.weight_limit)

    def interval(limit: float) -> Report:
        values, delta = x.clip(-limit, limit), settings.delta / (1 + settings.clipped)
        lower, upper = mean_interval(values, w, low=-limit, high=limit, delta=delta)
        winner = "B" if lower > 0 else "A" if upper < 0 else None
        return {"gain": float(np.average(values, weights=w)), "lower": lower, "upper": upper, "winner": winner}

    return interval(CAP) | ({"clipped_gain": interval(CLIP) | {"clip": CLIP}} if settings.clipped else {})


def _is_enough(found: Report, settings: Settings) -> bool:
    decided = found["winner"] is not None or not settings.until_decided
    return decided and found["upper"] - found["lower"] <= (settings.width or math.inf)


def _statement(report: Report) -> str:
    opening = with_probability(report["delta"])
    lost = sum(side["not_round_tripped"] for side in report["models"].values())
    basis = (
        f"({report['documents']:,} held-out documents, each weighing as at most "
        f"{report['weight_limit']:,} bytes and "
        f"costing at most {CAP:g} bits per byte"
        + (f", which is charged in the {lost:,} cases where a tokenizer loses text)" if lost else ")")
    )
    if report["winner"] is None:
        return (
            f"Undecided: {opening.lower()}, over {population(report)} B saves between "
            f"{rounded_down(report['lower'], 4)} and {rounded_up(report['upper'], 4)} bits per byte over A {basis}, "
            "so either may be the better."
        )
    loser, least, most = "A", report["lower"], report["upper"]
    if report["winner"] == "A":
        loser, least, most = "B", -most, -least
    return (
        f"{opening}, over {population(report)} {report['winner']} beats {loser} by at least "
        f"{rounded_down(least, 4)} and at most {rounded_up(most, 4)} bits per byte {basis}."
    )


def _notes(w: np.ndarray, sides: Report) -> list[str]:
    found = [
        f"{name}'s tokenizer does not give back {side['not_round_tripped']:,} of the documents, which cost it "
        f"{CAP:g} bits per byte."
        for name, side in sides.items()
        if side["not_round_tripped"]
    ]
    if w.mean() < 0.1:
        found.append(
            "The documents are short beside --weight-limit, which widens the interval. It must be chosen from what "
            "you know of the source: if you try G values, divide --delta by G."
        )
    return found
