"""JAX's own flash attention for TPUs, which a CPU interprets. It does not report the largest logit."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array

from jaxntp.kernels.forward_backward import RESIDUALS, Inputs, in_value_slices, logit_scale, pad_to, without_padding
from jaxntp.kernels.max_logit import max_logits

_KEYS_AT_ONCE = 512
"""The most keys in one matmul. A larger tile is fetched whole and worked through in parts, to fit in VMEM."""
_MOST_FUSED_TILES = 4
"""The fused backward kernel saves two matmuls of seven, but writes a copy of q's gradient for each tile of keys."""


def attend(inputs: Inputs, tile: int, *, scale: float | None = None) -> tuple[Array, Array]:
    q, k, v, segment_ids = inputs
    rows, length, heads, head_dim = q.shape
    padded_length = length + -length % tile
    ids = pad_to(jnp.ones((rows, length), jnp.int32) if segment_ids is None else segment_ids, {1: padded_length})
    # The kernel takes no scale. In half precision this rounds q again, unless the scale is a power of 2.
    q = (q.astype(jnp.float32) * logit_scale(inputs, scale)).astype(q.dtype)

    def on_values(v: Array) -> Array:
        heads_first = (pad_to(x, {1: padded_length}).swapaxes(1, 2) for x in (q, k, v))
        compiled, interpreted = (
            functools.partial(_on_batch, heads=heads, tile=tile, interpret=interpret) for interpret in (False, True)
        )
        out = jax.lax.platform_dependent(*heads_first, ids, tpu=compiled, cpu=interpreted)
        return out.swapaxes(1, 2)[:, :length]

    return without_padding(in_value_slices(on_values, v, head_dim), segment_ids), max_logits(inputs, scale)


def _on_batch(q: Array, k: Array, v: Array, ids: Array, *, heads: int, tile: int, interpret: bool) -> Array:
    length, at_once = q.shape[2], min(tile, _KEYS_AT_ONCE)
    fused = length <= _MOST_FUSED_TILES * tile
    sizes = splash.BlockSizes(
        block_q=tile,
        block_kv=tile,
        block_kv_compute=at_once,
        block_q_dkv=tile,
        block_kv_dkv=tile,
        block_kv_dkv_compute=at_once,
        block_q_dq=None if fused else tile,
        block_kv_dq=None if fused else tile,
        use_fused_bwd_kernel=fused,
    )
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    kernel = splash.make_splash_mha_single_device(
        mask, block_sizes=sizes, residual_checkpoint_name=RESIDUALS, interpret=interpret
    )
    return jax.vmap(kernel)(q, k, v, splash.SegmentIds(ids, ids))
