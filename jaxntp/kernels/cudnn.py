"""NVIDIA's fused attention, through JAX. It keeps its logits to itself, so it serves only runs that track no norms."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxntp.kernels.forward_backward import Inputs, vary_like


def attend(inputs: Inputs, *, scale: float | None = None) -> tuple[Array, Array]:
    """Every head's largest logit is NaN. Segments reach cuDNN as a mask of length x length for each row."""
    q, k, v, segment_ids = inputs
    # Padding sees padding, because a softmax over nothing is NaN. Its output is dropped afterwards.
    mask = None if segment_ids is None else segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    out = jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, is_causal=True, implementation="cudnn")
    if segment_ids is not None:
        out = jnp.where(segment_ids[..., None, None] != 0, out, 0)
    return out, vary_like(jnp.full(q.shape[2], jnp.nan, jnp.float32), q)
