"""Lipschitz products, as natural logs: Li et al.'s (2025) overflows float32 by its second layer."""

from __future__ import annotations

import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxntp.errors import UserError
from jaxntp.norms.layout import MatrixAxes, Stacked, Tensor, as_inexact, map_tensors
from jaxntp.norms.matrices import spectral_norm

PerLayer = Float[ArrayLike, "layers"]


def log_layer_factors(
    weight_norms: PerLayer, max_logits: PerLayer, *, heads: int, rows: int, length: int, width: int
) -> Float[Array, "layers"]:
    """ln of (B² + 1)(e^C B² H x + 1) for each layer's B and C, with x = sqrt(N) m d. Lemma C.13 at G = 1.

    The four sizes must be static under jit.

    Args:
        weight_norms: Each layer's largest Frobenius norm, B.
        max_logits: Each layer's largest absolute attention logit, C.
        heads: Attention heads in a layer, H.
        rows: Distinct training sequences, N. With 1 this is Lemma 4.18.
        length: Predicted tokens in a sequence, m.
        width: The model's width, d.

    Returns:
        One log for each layer.
    """
    sizes = {"heads": heads, "rows": rows, "length": length, "width": width}
    if not all(1 <= size < math.inf for size in sizes.values()):
        raise UserError(f"Each of these sizes must be 1 or more: {sizes}.")
    weight_norms, max_logits = as_inexact(weight_norms), as_inexact(max_logits)
    chex.assert_equal_shape([weight_norms, max_logits])
    log_heads_x = math.log(heads) + math.log(rows) / 2 + math.log(length) + math.log(width)
    log_square = 2 * _log(weight_norms)
    return jax.nn.softplus(log_square) + jax.nn.softplus(max_logits + log_square + log_heads_x)


def log_lipschitz_product(
    weight_norms: PerLayer, max_logits: PerLayer, *, heads: int, rows: int, length: int, width: int
) -> Float[Array, ""]:
    """ln s_L of Theorem 4.20: the sum of `log_layer_factors`. It is the paper's formula, with no guarantee.

    Args:
        weight_norms: Each layer's largest Frobenius norm, B.
        max_logits: Each layer's largest absolute attention logit, C.
        heads: Attention heads in a layer, H.
        rows: Distinct training sequences, N.
        length: Predicted tokens in a sequence, m.
        width: The model's width, d.

    Returns:
        A scalar.

    Example:
        >>> round(float(log_lipschitz_product([25] * 8, [20] * 8, heads=8, rows=1_400_000, length=512, width=512)), 2)
        436.07
    """
    factors = log_layer_factors(weight_norms, max_logits, heads=heads, rows=rows, length=length, width=width)
    return jnp.atleast_1d(factors).sum(-1)


def rho(weight_norms: PerLayer) -> Float[Array, ""]:
    """ρ_L of Theorem 4.22: the sum over layers of B².

    Args:
        weight_norms: Each layer's largest Frobenius norm, B.

    Returns:
        A scalar.
    """
    return jnp.square(jnp.atleast_1d(as_inexact(weight_norms))).sum(-1)


def tau(weight_norms: PerLayer, log_product: Float[ArrayLike, ""]) -> Float[Array, ""]:
    """τ = ln(1 + ρ_L s_L) of Theorem 4.22.

    Args:
        weight_norms: Each layer's largest Frobenius norm, B.
        log_product: ln s_L, from `log_lipschitz_product`.

    Returns:
        A scalar.
    """
    return jax.nn.softplus(_log(rho(weight_norms)) + log_product)


def log_spectral_product(params: Any, *, stacked: Stacked = 0, matrix_axes: MatrixAxes = None) -> Float[Array, ""]:
    """ln of the product of all the matrices' spectral norms, vectors left out; -inf if a matrix is zero.

    It bounds the Lipschitz constant of a plain chain of these matrices and 1-Lipschitz activations, such as a ReLU MLP.

    Args:
        params: Any pytree of weights.
        stacked: As for `frobenius_norms`.
        matrix_axes: As for `frobenius_norms`.

    Returns:
        A scalar.
    """

    def log_norm(leaf: Tensor) -> Array:
        return _log(spectral_norm(leaf)).sum() if leaf.rows and leaf.columns else jnp.zeros(())

    return sum(jax.tree.leaves(map_tensors(log_norm, params, stacked, matrix_axes)), jnp.zeros(()))


def _log(x: Array) -> Array:
    """-inf at zero, with a gradient that is not NaN there."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))
