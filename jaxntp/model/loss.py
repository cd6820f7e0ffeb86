"""Next-token cross-entropy in nats, a few positions at a time, so that all the logits never exist at once."""

from __future__ import annotations

import functools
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
from jaxntp.model.products import product

LOGITS_PER_CHUNK = 2**26
"""On one device: 256 MB of float32."""

PerToken = Float[Array, "rows length"]
T = TypeVar("T")


def token_losses(
    params: Params, config: ModelConfig, batch: Batch, execution: Execution = EXACT, chunk: int | None = None
) -> tuple[PerToken, Float[Array, "layers"]]:
    """Each target's loss, before weighting, and each layer's largest attention logit."""
    return map_logits(lambda *part: _cross_entropy(*part)[0], params, config, batch, execution, chunk)


def map_logits(
    read: Callable[[Array, Ids], T],
    params: Params,
    config: ModelConfig,
    batch: Batch,
    execution: Execution,
    chunk: int | None = None,
) -> tuple[T, Float[Array, "layers"]]:
    """What `read(logits, targets)` finds at each position, and each layer's largest attention logit."""
    hidden, max_logits = _forward(params, config, batch, execution)
    output = output_matrix(params, config)
    chunks = _in_chunks((hidden, batch["targets"]), chunk or _chunk_length(config, batch, execution))
    found = jax.lax.map(lambda part: read(_logits(part[0], output, execution), part[1]), chunks)
    return jax.tree.map(lambda each: _joined(each, hidden.shape[1]), found), max_logits


def summed_loss(
    params: Params, config: ModelConfig, batch: Batch, execution: Execution = EXACT, chunk: int | None = None
) -> tuple[Float[Array, ""], Float[Array, "layers"]]:
    """The weighted sum of the targets' losses, and each layer's largest attention logit. Made to be differentiated."""
    hidden, max_logits = _forward(params, config, batch, execution)
    chunk = chunk or _chunk_length(config, batch, execution)
    output = output_matrix(params, config)
    return _chunked_sum(hidden, output, batch["targets"], batch["weights"], execution, chunk), max_logits


def _forward(params: Params, config: ModelConfig, batch: Batch, execution: Execution) -> tuple[Stream, Array]:
    return hidden_states(params, config, batch["inputs"], batch["positions"], batch["segment_ids"], execution)


def _logits(hidden: Stream, output: Array, execution: Execution) -> Float[Array, "rows length vocab"]:
    return execution.split_rows(to_logits(hidden, output, execution), None, "tensor")


def _cross_entropy(logits: Float[Array, "rows length vocab"], targets: Ids) -> tuple[PerToken, Array]:
    """Each target's loss, and its gradient with respect to the logits."""
    top = logits.max(-1, keepdims=True)
    odds = jnp.exp(logits - top)
    total = odds.sum(-1, keepdims=True)
    losses = jnp.log(total) + (top - jnp.take_along_axis(logits, targets[..., None], -1))
    return losses[..., 0], odds * (1 / total) - (jnp.arange(logits.shape[-1]) == targets[..., None])


def _chunk_length(config: ModelConfig, batch: Batch, execution: Execution) -> int:
    rows, length = batch["inputs"].shape
    chunks = math.ceil(rows / execution.row_shards * length * config.vocabulary / LOGITS_PER_CHUNK)
    return math.ceil(length / chunks)


def _in_chunks(arrays: Any, chunk: int) -> Any:
    """(rows, length, ...) to (chunks, rows, chunk, ...), padded with zeros. Rows stay on their devices."""

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % chunk)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(x.shape[0], -1, chunk, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(split, arrays)


def _joined(chunks: Array, length: int) -> Array:
    return chunks.swapaxes(0, 1).reshape(chunks.shape[1], -1, *chunks.shape[3:])[:, :length]


def _sum_and_gradients(
    hidden: Stream, output: Array, targets: Ids, weights: PerToken, execution: Execution, chunk: int
) -> tuple[Array, tuple[Stream, Array]]:
    """Each chunk's gradient is taken while its logits exist, so they are neither stored nor computed twice."""

    def add_chunk(by_output: Array, part: Any) -> tuple[Array, Any]:
        hidden, targets, weights = part
        losses, by_logits = _cross_entropy(_logits(hidden, output, execution), targets)
        by_logits *= weights[..., None]
        by_hidden = product("rlv,vd->rld", by_logits, output, execution.dtype, jnp.float32)
        return by_output + execution.outer(by_logits, hidden), ((losses * weights).sum(), by_hidden)

    chunks = _in_chunks((hidden, targets, weights), chunk)
    by_output, (losses, by_hidden) = jax.lax.scan(add_chunk, jnp.zeros_like(output), chunks)
    return losses.sum(), (_joined(by_hidden, hidden.shape[1]), by_output)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _chunked_sum(
    hidden: Stream, output: Array, targets: Ids, weights: PerToken, execution: Execution, chunk: int
) -> Array:
    return _sum_and_gradients(hidden, output, targets, weights, execution, chunk)[0]


def _scale_gradients(execution: Execution, chunk: int, gradients: tuple[Array, Array], scale: Array) -> tuple[Any, ...]:
    return gradients[0] * scale, gradients[1] * scale, None, None


_chunked_sum.defvjp(_sum_and_gradients, _scale_gradients)
