"""Read a model's logits without dropout. Where it offers a fast path, only a few positions' logits exist at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxntp.batch import Batch
from jaxntp.config import ModelConfig
from jaxntp.model import interface
from jaxntp.model.decoder import Decoder, Ids, Params
from jaxntp.model.execution import EXACT, Execution
from jaxntp.model.loss import cross_entropy
from jaxntp.model.sharding import on_mesh, shard, shard_count

T = TypeVar("T")


def token_losses(
    params: Params, model: ModelConfig | nn.Module, batch: Batch, execution: Execution = EXACT, chunk: int | None = None
) -> tuple[Float[Array, "batch length"], Any]:
    """Each target's cross-entropy, before weighting, and the largest attention logits as `map_logits` gives them."""

    def read(logits: Array, targets: Ids) -> Array:
        return cross_entropy(logits, {**batch, "targets": targets})

    return map_logits(read, params, model, batch, execution, chunk)


def map_logits(
    read: Callable[[Array, Ids], T],
    params: Params,
    model: ModelConfig | nn.Module,
    batch: Batch,
    execution: Execution,
    chunk: int | None = None,
) -> tuple[T, Any]:
    """`read(logits, targets)` at each position, and each layer's largest attention logit, or None if not measured.

    A config stands for our decoder with the kernel and type of `execution`. `chunk` positions are read at a time.
    """
    module = Decoder(model, execution.attention, execution.dtype) if isinstance(model, ModelConfig) else model
    with on_mesh(execution.mesh):
        if (fast := interface.fast_path(module)) is None:
            return read(shard(interface.logits(module, params, batch), "batch"), batch["targets"]), None
        hidden, max_logits = fast.hidden_states(params, batch)
        head, (sequences, length) = fast.head, batch["inputs"].shape
        matrix = head.gathered(fast.output_matrix(params))

        def read_chunk(part: tuple[Array, Ids]) -> T:
            return read(shard(head.logits(part[0], matrix), "batch", None, "vocab"), part[1])

        count = math.ceil(sequences / shard_count("batch") * length * head.vocab_size / head.logits_per_chunk)
        results = jax.lax.map(read_chunk, _in_chunks((hidden, batch["targets"]), chunk or math.ceil(length / count)))
        return jax.tree.map(lambda each: _joined(each, length), results), fast.max_over_devices(max_logits)


def _in_chunks(arrays: Any, chunk: int) -> Any:
    """(batch, length, ...) to (chunks, batch, chunk, ...), padded with zeros. Sequences stay on their devices."""

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % chunk)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(x.shape[0], -1, chunk, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(split, arrays)


def _joined(chunks: Array, length: int) -> Array:
    return chunks.swapaxes(0, 1).reshape(chunks.shape[1], -1, *chunks.shape[3:])[:, :length]
