"""Search for the file that gives the least certificate. Only training documents are looked at."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxntp import data, hosts, progress
from jaxntp.batch import Batch
from jaxntp.bounds.concentration import KNOTS
from jaxntp.certificates import compression_bounds
from jaxntp.certificates.counted_documents import Counted
from jaxntp.certificates.quantization import WIDEST_SHARE, Quantizer, Ranks
from jaxntp.certificates.scorer import Scorer, Tally, widths
from jaxntp.config import Config
from jaxntp.hardware.memory import rows_per_pass
from jaxntp.hardware.mesh import host_rows, place_batch
from jaxntp.model.execution import Execution
from jaxntp.runs import compressed
from jaxntp.runs.language_model import LanguageModel

_log = logging.getLogger(__name__)

_LADDER = (Ranks(1, 1), Ranks(WIDEST_SHARE, 1), Ranks(WIDEST_SHARE, WIDEST_SHARE), Ranks(16, 16), Ranks(64, 64))
"""Descended for as long as the estimate improves."""
_TRIAL_SHARE = 10
_SAMPLE_TOKENS = 2**16
_TUNING_DOCUMENTS = 2**20
_TOKENS_PER_DEVICE = 2**14
_LEAST_STEPS, _MOST_STEPS = 50, 2000


def default_steps(config: Config) -> int:
    """Half of the run's own, within limits."""
    return min(max((config.train.steps or 0) // 2, _LEAST_STEPS), _MOST_STEPS)


def compress(
    model: LanguageModel,
    train: Counted,
    scorer: Scorer,
    execution: Execution,
    *,
    batch_size: int,
    steps: int,
) -> tuple[bytes, list[dict[str, Any]]]:
    """The file, and what was tried. Whatever is chosen here shows in the file, so its size pays for the choice."""
    if execution.dtype == jnp.float16:  # the tuning has no loss scale
        execution = scorer.execution
    size = train.size()
    # The order of the content hashes is a random one.
    pool = train.documents.select(slice(_TUNING_DOCUMENTS))
    rows = data.scoring_rows(pool, model.context, "pack")
    sample = sample_windows(pool, model.context, _SAMPLE_TOKENS)
    batch_at, microbatch = _batches(rows, model, execution, batch_size)
    deviation = _deviation(scorer.tally(model.params, [sample]), model.config.vocabulary)
    quantizer = Quantizer(model.config, execution, microbatch, size[1], deviation)

    def attempt(ranks: Ranks, steps: int, stage: str) -> tuple[bytes, dict[str, Any]]:
        state = quantizer.tune(quantizer.start(model.params, ranks), batch_at, steps, progress.counter(stage, steps))
        content = compressed.encode(compressed.Compressed(model.config, model.context, quantizer.rounded(state)))
        params = jax.device_put(compressed.decode(content).params(), jax.tree.map(lambda x: x.sharding, model.params))
        value = estimate(stage, content, scorer.tally(params, [sample]), size, model.config.vocabulary)
        return content, {"rank_divisors": ranks._asdict(), "steps": steps, "bytes": len(content), "estimate": value}

    tried: list[tuple[bytes, dict[str, Any]]] = []
    chosen = _LADDER[0]
    for ranks in _LADDER:
        tried.append(attempt(ranks, steps // _TRIAL_SHARE, f"trying {_described(ranks)}"))
        if len(tried) > 1 and tried[-1][1]["estimate"] >= tried[-2][1]["estimate"]:
            break
        chosen = ranks
    tried.append(attempt(chosen, steps, f"fine-tuning {_described(chosen)}"))
    return min(tried, key=lambda each: each[1]["estimate"])[0], [trial for _, trial in tried]


def estimate(stage: str, content: bytes, sample: Tally, size: tuple[int, int], vocab_size: int) -> float:
    """Freedman's bound for a file, if all the documents and tokens that `size` counts are like the sample."""
    as_if_all = dataclasses.replace(sample, documents=size[0], tokens=size[1])
    bound = compression_bounds.certificate(
        "freedman", as_if_all, None, file_bytes=len(content), vocab_size=vocab_size, delta=0.05
    )
    _log.info("%s: %s bytes, for a bound of about %.3f", stage, f"{len(content):,}", bound["value"])
    return bound["value"]


def sample_windows(pool: data.Documents, length: int, tokens: int) -> data.Documents:
    """Windows from all over the pool, each as a document of its own, so that a few long ones do not fill the sample."""
    windows = -(-(pool.lengths.astype(np.int64) - 1) // length)
    count = min(windows.sum(), -(-tokens * windows.sum() // (pool.tokens - len(pool))))
    picks = np.linspace(0, windows.sum() - 1, count).astype(np.int64)
    owners = np.searchsorted(windows.cumsum(), picks, "right")
    chosen, skipped = pool.select(owners), (picks - (windows.cumsum() - windows)[owners]) * length
    lengths = np.minimum(chosen.lengths - skipped, length + 1)
    return dataclasses.replace(chosen, starts=chosen.starts + skipped, lengths=lengths)


def _batches(
    rows: data.Rows, model: LanguageModel, execution: Execution, batch_size: int
) -> tuple[Callable[[int], Batch], int]:
    """About as large as the run's own, and the rows of one pass."""
    mesh, shards = execution.mesh, execution.row_shards
    assert mesh is not None
    per_device = max(1, min(batch_size // shards, _TOKENS_PER_DEVICE // rows.length))
    per_pass = min(per_device, *hosts.gather(rows_per_pass(model.config, rows.length, execution)))
    size = per_device // per_pass * per_pass * shards
    batch_at = data.training_batches(rows, batch_size=size, seed=0, part=host_rows(mesh, size))
    return lambda step: place_batch(batch_at(step), mesh), per_pass * shards


def _deviation(tally: Tally, vocab_size: int) -> float:
    shares = tally.surprises[0] / tally.tokens
    return max(0.1, widths(tally.protocol, vocab_size)[0] * float(np.sqrt(shares @ KNOTS**2)))


def _described(ranks: Ranks) -> str:
    if ranks.layers == 1:
        return "full rank"
    return f"rank 1/{ranks.layers}" + (" in the layers" if ranks.embeddings == 1 else " throughout")
