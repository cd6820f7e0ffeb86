"""Next-token cross-entropy in nats, a few positions at a time, so that all the logits never exist at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxntp.batch import Batch
from jaxntp.config import ModelConfig
from jaxntp.model.block import Stream
from jaxntp.model.decoder import Ids, Params, hidden_states, output_matrix, to_logits
from jaxntp.model.execution import EXACT, Execution

PerToken = Float[Array, "rows length"]
T = TypeVar("T")


def token_losses(
    params: Params, config: ModelConfig, batch: Batch, execution: Execution = EXACT, chunk: int | None = None
) -> tuple[PerToken, Float[Array, "layers"]]:
    """Each target's loss, before weighting, and each layer's largest attention logit."""
    return map_logits(_cross_entropy, params, config, batch, execution, chunk)


def map_logits(
    read: Callable[[Array, Ids], T],
    params: Params,
    config: ModelConfig,
    batch: Batch,
    execution: Execution,
    chunk: int | None = None,
) -> tuple[T, Float[Array, "layers"]]:
    """What `read(logits, targets)` finds at each position, and each layer's largest attention logit."""
    hidden, max_logits = forward(params, config, batch, execution)
    # Outside the loop, or every chunk would cast and gather the matrix again.
    output = execution.whole_width(output_matrix(params, config).astype(execution.dtype))
    chunks = _in_chunks((hidden, batch["targets"]), chunk or _chunk_length(config, batch, execution))
    found = jax.lax.map(lambda part: read(_logits(part[0], output, execution), part[1]), chunks)
    return jax.tree.map(lambda each: _joined(each, hidden.shape[1]), found), execution.over_devices(max_logits)


def forward(params: Params, config: ModelConfig, batch: Batch, execution: Execution) -> tuple[Stream, Array]:
    rows = batch["inputs"], batch["positions"], batch["segment_ids"]
    return hidden_states(params, config, *rows, execution, batch.get("seeds"))


def _logits(hidden: Stream, output: Array, execution: Execution) -> Float[Array, "rows length vocab"]:
    return execution.split_rows(to_logits(hidden, output, execution), None, "tensor")


def _cross_entropy(logits: Float[Array, "rows length vocab"], targets: Ids) -> PerToken:
    top = logits.max(-1, keepdims=True)
    total = jnp.exp(logits - top).sum(-1, keepdims=True)
    return (jnp.log(total) + (top - jnp.take_along_axis(logits, targets[..., None], -1)))[..., 0]


def _chunk_length(config: ModelConfig, batch: Batch, execution: Execution) -> int:
    rows, length = batch["inputs"].shape
    chunks = math.ceil(rows / execution.row_shards * length * config.vocabulary / execution.logits_per_chunk)
    return math.ceil(length / chunks)


def _in_chunks(arrays: Any, chunk: int) -> Any:
    """(rows, length, ...) to (chunks, rows, chunk, ...), padded with zeros. Rows stay on their devices."""

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % chunk)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(x.shape[0], -1, chunk, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(split, arrays)


def _joined(chunks: Array, length: int) -> Array:
    return chunks.swapaxes(0, 1).reshape(chunks.shape[1], -1, *chunks.shape[3:])[:, :length]
