"""A finished model on text: loss, perplexity and bits per byte at each length."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxntp import data, hosts
from jaxntp.config import DataConfig
from jaxntp.config.checks import require
from jaxntp.runs.language_model import LanguageModel
from jaxntp.training.attention import choose_execution
from jaxntp.training.evaluation import evaluate

_TOKENS_PER_COUNT = 2**20
_LARGEST_EXPONENT = 700


def held_out_documents(model: LanguageModel, sources: Sequence[str], config: DataConfig) -> data.Documents:
    """The documents of `sources`, or without any the test split of the model's run. Each host prepares its own."""

    def find() -> data.Documents:
        run = model.run and model.run.path
        if sources:
            return data.documents_to_score(sources, model.tokenizer, config, run_folder=run)
        require(run is not None, "This model was not trained here, so it has no test split. Give --data SOURCE.")
        assert run is not None
        return data.reopen_corpus(run, config).test

    documents = hosts.together(find)
    hashes = int(documents.hashes.sum(dtype=np.uint64))
    hosts.require_same("the text to score (documents, tokens, hash)", [len(documents), documents.tokens, hashes])
    return documents


def score_lengths(
    model: LanguageModel,
    documents: data.Documents,
    lengths: Sequence[int],
    config: DataConfig,
    mesh: Mesh,
    *,
    dtype: str | None = None,
    batch_size: int | None = None,
) -> list[dict[str, Any]]:
    settings: dict[str, Any] = {"dtype": dtype or model.config.dtype}
    shape = dataclasses.replace(model.config, **settings)
    execution = choose_execution(shape, max(lengths), mesh)
    results = []
    for length in lengths:
        rows = data.scoring_rows(documents, length, config.packing)
        score = evaluate(model.params, shape, rows, execution, batch_size=batch_size, stage=f"length {length}")
        require(math.isfinite(score.loss), f"The loss at length {length} is {score.loss}. The weights have diverged.")
        size = _text_bytes(rows, model.tokenizer)
        results.append(
            {
                "length": length,
                "loss": score.loss,
                "perplexity": math.exp(score.loss) if score.loss < _LARGEST_EXPONENT else None,
                "bits_per_byte": score.loss * score.tokens / math.log(2) / size if size else None,
                "tokens": score.tokens,
                "bytes": size,
                "dtype": np.dtype(execution.dtype).name,
            }
        )
    return results


def _text_bytes(rows: data.Rows, tokenizer: data.Tokenizer) -> int:
    parts = np.array_split(np.arange(len(rows)), min(len(rows), 1 + len(rows) * rows.length // _TOKENS_PER_COUNT))
    return sum(data.text_bytes(rows.take(part), tokenizer) for part in parts)
