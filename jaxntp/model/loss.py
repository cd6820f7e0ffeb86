"""A loss is a function of the logits and the batch that gives one value for each token. The step takes their mean."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxntp.batch import Batch

Loss = Callable[[Float[Array, "batch length vocab"], Batch], Float[Array, "batch length"]]


def cross_entropy(logits: Float[Array, "batch length vocab"], batch: Batch) -> Float[Array, "batch length"]:
    """-ln softmax(logits)[target], in nats."""
    top = logits.max(-1, keepdims=True)
    total = jnp.exp(logits - top).sum(-1, keepdims=True)
    return (jnp.log(total) + (top - jnp.take_along_axis(logits, batch["targets"][..., None], -1)))[..., 0]
