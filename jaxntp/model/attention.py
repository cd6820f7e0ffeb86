"""The attention kernel on a mesh: each device attends within its own sequences and heads."""

from __future__ import annotations

import jax
from jaxtyping import Array, Float, Int

from jaxntp.kernels import flash_attention
from jaxntp.model.sharding import current_mesh, on_each_device, shard_count, spec


def attend(
    q: Array,
    k: Array,
    v: Array,
    *,
    segment_ids: Int[Array, "batch length"] | None = None,
    kernel: str = "blocked",
    per_head: bool = False,
) -> tuple[Array, Float[Array, "*devices"]]:
    """Causal attention, and the largest absolute logit that each device saw, in all its heads or in each."""

    def on_device(q: Array, k: Array, v: Array, segment_ids: Array | None) -> tuple[Array, Array]:
        out, max_logit = flash_attention(q, k, v, segment_ids, implementation=kernel, per_head=per_head)
        return out, max_logit.reshape(1, -1) if sharded else max_logit

    sharded = current_mesh() is not None
    batch = None if len(q) % shard_count("batch") else "batch"
    qkv = spec(batch, None, "heads", None)
    attention = on_each_device(on_device, (qkv, qkv, qkv, spec(batch, None)), (qkv, spec(batch, "heads")))
    out, max_logits = attention(q, k, v, segment_ids)
    return out, jax.lax.stop_gradient(max_logits)


def max_over_devices(max_logits: Float[Array, "layers ..."], per_head: bool = False) -> Float[Array, "layers *heads"]:
    """Apart from `attend` because it communicates, and so is done once for all layers and microbatches."""
    return max_logits.max(tuple(range(1, max_logits.ndim - per_head)))
