"""Position signals that have no weights."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxntp.config import ModelConfig

Rotation = tuple[Float[Array, "batch length 1 half"], Float[Array, "batch length 1 half"]]


def _frequencies(width: int, base: float) -> Float[np.ndarray, "half"]:
    return base ** (-np.arange(0, width, 2) / width)


def _stretched(frequencies: Float[np.ndarray, "half"], config: ModelConfig) -> Float[np.ndarray, "half"]:
    """Llama 3's scaling. Between its two wavelengths, the factor is linear in the frequency."""
    ends = 2 * np.pi / np.array([config.rope_stretched_wavelength, config.rope_kept_wavelength])
    return frequencies * np.interp(frequencies, ends, [1 / config.rope_stretch, 1])


def sinusoids(positions: Int[Array, "batch length"], width: int) -> Float[Array, "batch length width"]:
    """Vaswani et al. (2017): feature 2i is sin(t / 10000^(2i/d)), and feature 2i + 1 its cosine."""
    angles = positions[..., None] * _frequencies(width, 10_000.0).astype(np.float32)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*positions.shape, -1)[..., :width]


def rotation(positions: Int[Array, "batch length"], config: ModelConfig) -> Rotation:
    """The cosines and sines of RoPE, computed once for all layers."""
    frequencies = _stretched(_frequencies(config.turned_width, config.rope_base), config)
    angles = (positions[..., None] * frequencies.astype(np.float32))[:, :, None]
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Float[Array, "batch length heads head_dim"], by: Rotation) -> Float[Array, "batch length heads head_dim"]:
    """Turn feature i with feature i + half, the pairing of Llama checkpoints. Features past those are left alone."""
    (cos, sin), half = by, by[0].shape[-1]
    first, second, *rest = jnp.split(x, [end for end in (half, 2 * half) if end < x.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=-1).astype(x.dtype)
