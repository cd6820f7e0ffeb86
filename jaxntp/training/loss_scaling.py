"""Dynamic loss scaling for float16, in which small gradients would round to zero.

The loss is multiplied by a power of two before the backward pass, and the gradient is divided by it afterwards. A step
whose gradient overflows is skipped, and halves the scale. Flax's `DynamicScale` holds the scale and its rule.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax.training.dynamic_scale import DynamicScale
from jaxtyping import Array, Bool, Float, Int

_SCALE_PER_TOKEN = 2**8
_SMALLEST = 1.0


class LossScale(NamedTuple):
    scale: Float[Array, ""]
    finite_steps: Int[Array, ""]
    """Since the scale last changed. After 2,000 it doubles."""


def initial_loss_scale(tokens: int) -> LossScale:
    """The loss is a mean, so each token's gradient falls with the `tokens` of a batch. The scale rises to match."""
    return LossScale(np.float32(_SCALE_PER_TOKEN << (tokens - 1).bit_length()), np.int32(0))  # type: ignore[arg-type]


def next_loss_scale(state: LossScale, gradient_norm: Float[Array, ""]) -> tuple[LossScale, Bool[Array, ""]]:
    """The scale of the next step, and whether to skip this one.

    A gradient that is not finite even at the smallest scale is not skipped: the run has diverged.
    """
    rule = DynamicScale(scale=state.scale, fin_steps=state.finite_steps, minimum_scale=_SMALLEST)  # type: ignore[arg-type]
    # The rule runs only around a function that it differentiates. This one's gradient is finite if the step's is.
    after, finite, _, _ = rule.value_and_grad(lambda x: x * gradient_norm)(jnp.float32(0))
    return LossScale(jnp.asarray(after.scale), jnp.asarray(after.fin_steps)), ~finite & (state.scale > _SMALLEST)
