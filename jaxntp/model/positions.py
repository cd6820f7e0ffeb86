"""Position signals that have no weights."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Rotation = tuple[Float[Array, "rows length 1 half"], Float[Array, "rows length 1 half"]]


def _angles(positions: Int[Array, "rows length"], width: int, base: float) -> Float[Array, "rows length half"]:
    frequencies = base ** (-np.arange(0, width, 2) / width)
    return positions[..., None] * frequencies.astype(np.float32)


def sinusoids(positions: Int[Array, "rows length"], width: int) -> Float[Array, "rows length width"]:
    """Vaswani et al. (2017): channel 2i is sin(t / 10000^(2i/d)), and channel 2i + 1 its cosine."""
    angles = _angles(positions, width, 10_000.0)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*positions.shape, -1)[..., :width]


def rotation(positions: Int[Array, "rows length"], head_dim: int, base: float) -> Rotation:
    """The cosines and sines of RoPE, computed once for all layers."""
    angles = _angles(positions, head_dim, base)[:, :, None]
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Float[Array, "rows length heads head_dim"], by: Rotation) -> Float[Array, "rows length heads head_dim"]:
    """Turn channel i with channel i + head_dim/2, the pairing of Llama checkpoints."""
    (cos, sin), (first, second) = by, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
