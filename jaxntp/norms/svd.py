"""Largest singular values, from SVDs of one matrix at a time.

On a CPU, jaxlib spreads a batched SVD over XLA's thread pool, and waits for it in a thread of that pool. When as many
of them run at once as there are threads, as they do on several devices, none ends. An SVD of one matrix never waits.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Inexact


@jax.jit
def largest_singular_values(matrices: Inexact[Array, "*stack rows columns"]) -> Float[Array, "*stack"]:
    """A caller's `vmap` becomes a loop too, of the values and of their gradients."""
    return jnp.vectorize(_largest, signature="(m,n)->()")(matrices)


@jax.custom_jvp
@sequential_vmap
def _largest(matrix: Array) -> Array:
    return jnp.linalg.svd(matrix, compute_uv=False)[0]


@_largest.defjvp
def _largest_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """dσ = Re uᴴ dW v. It is written out because `sequential_vmap` has no reverse mode."""
    value, left, right = _top(*primals)
    return value, (left.conj()[:, None] * tangents[0] * right.conj()).real.sum()


def _decomposed(matrix: Array) -> tuple[Array, Array, Array]:
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return values[0], left[:, 0], right[0]


_top = jax.custom_jvp(sequential_vmap(_decomposed))
_top.defjvp(lambda primals, tangents: jax.jvp(_decomposed, primals, tangents))  # for second derivatives
