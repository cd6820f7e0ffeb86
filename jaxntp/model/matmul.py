"""Matrix products: their precision, and a form that suits XLA's CPU back end."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def product(subscripts: str, x: Array, matrix: Array, dtype: DTypeLike, result: DTypeLike | None = None) -> Array:
    """A matrix product in `dtype`. Accelerators would round float32 operands unless asked not to."""
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
    operands = x.astype(dtype), matrix.astype(dtype)
    return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=result)


def cpu_outer(left: Float[Array, "*tokens a"], right: Float[Array, "*tokens b"]) -> Float[Array, "a b"]:
    """leftᵀ · right over all tokens, which is how a matrix gets its gradient.

    The CPU's fast product cannot read its first operand transposed. Left alone, XLA copies the wider operand and then
    often takes the slow product as well; the barriers make it copy the narrower one and keep to the fast product.
    """
    if left.shape[-1] > right.shape[-1]:
        return jax.lax.optimization_barrier(cpu_outer(right, left)).T
    left, right = (x.reshape(-1, x.shape[-1]) for x in (left, right))
    return jnp.matmul(*jax.lax.optimization_barrier((left.T, right)))
