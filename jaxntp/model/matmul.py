"""Matmuls: their precision, and the gradient of a weight matrix."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxntp.model import sharding

MATMULS = "matmuls"
"""The name under which `jax.checkpoint` can save the results of `linear`."""


def matmul(subscripts: str, x: Array, matrix: Array, dtype: DTypeLike, result: DTypeLike | None = None) -> Array:
    """An einsum in `dtype`. Accelerators would round float32 operands unless asked not to."""
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
    operands = x.astype(dtype), matrix.astype(dtype)
    return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=result)


def linear(x: Float[Array, "batch length a"], matrix: Float[Array, "a b"], dtype: DTypeLike) -> Array:
    """x @ matrix in `dtype`. The matrix's gradient is float32, so that devices sum theirs in float32."""
    on_cpu = is_cpu_float32(dtype)
    if dtype == jnp.float32 and not on_cpu:  # JAX's own gradient serves, and only it has a forward mode
        y = matmul("rla,ab->rlb", x, matrix, dtype)
    else:
        y = _linear(dtype, on_cpu, x.astype(dtype), matrix)
    return checkpoint_name(y, MATMULS)


def is_cpu_float32(dtype: DTypeLike) -> bool:
    return sharding.platform() == "cpu" and dtype == jnp.float32


def weight_gradient(
    left: Float[Array, "*tokens a"], right: Float[Array, "*tokens b"], dtype: DTypeLike, on_cpu: bool
) -> Float[Array, "a b"]:
    """leftᵀ @ right, summed over all tokens in float32."""
    if on_cpu:
        return _cpu_weight_gradient(left, right)
    tokens = "rl"[: left.ndim - 1]
    return matmul(f"{tokens}a,{tokens}b->ab", left, right, dtype, jnp.float32)


def _cpu_weight_gradient(left: Array, right: Array) -> Array:
    """The CPU's fast matmul cannot read its first operand transposed.

    Left alone, XLA copies the wider operand and then often takes the slow matmul as well. The barriers make it copy
    the narrower one and keep to the fast matmul.
    """
    if left.shape[-1] > right.shape[-1]:
        return jax.lax.optimization_barrier(_cpu_weight_gradient(right, left)).T
    left, right = (x.reshape(-1, x.shape[-1]) for x in (left, right))
    return jnp.matmul(*jax.lax.optimization_barrier((left.T, right)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _linear(dtype: DTypeLike, on_cpu: bool, x: Array, matrix: Array) -> Array:
    return _linear_forward(dtype, on_cpu, x, matrix)[0]


def _linear_forward(dtype: DTypeLike, on_cpu: bool, x: Array, matrix: Array) -> tuple[Array, tuple[Array, Array]]:
    matrix = matrix.astype(dtype)
    return matmul("rla,ab->rlb", x, matrix, dtype), (x, matrix)


def _linear_backward(dtype: DTypeLike, on_cpu: bool, saved: tuple[Array, Array], upstream: Array) -> tuple[Array, ...]:
    x, matrix = saved
    return matmul("rlb,ab->rla", upstream, matrix, dtype), weight_gradient(x, upstream, dtype, on_cpu)


_linear.defvjp(_linear_forward, _linear_backward)
