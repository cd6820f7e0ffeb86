"""The decoder's speed tricks, one function each. None changes a result beyond rounding."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxntp.model.matmul import is_cpu_float32, linear
from jaxntp.model.sharding import shard_count

TOKENS_PER_FEATURE = 4
"""Fuse matmuls and fold norms only from this many tokens per device per feature of the residual stream.

Below it, copying the weights costs more than the passes over the tokens that it saves.
"""
_READ_NORMALIZED = {"attention": ("query", "key", "value"), "mlp": ("up", "gate")}


@dataclasses.dataclass(frozen=True)
class Speedups:
    """The tricks that depend on a device's kind and memory. `hardware/memory.py` chooses them for a train step."""

    unroll: bool = False
    """Compile each layer on its own, and not one body for a loop over them."""
    fold_norms: bool = False
    """See `fold_norms`."""
    saved: tuple[str, ...] = ()
    """The names of the activations that `model.remat` keeps rather than recomputes."""
    hold_head: bool = True
    """Keep the output matrix and its gradient whole between microbatches. Otherwise each gathers and scatters them."""
    logits_per_chunk: int = 2**26
    """The most logits that a device holds at once."""


def recompute(
    function: Callable[..., Any], *, unrolled: bool = False, saved: tuple[str, ...] = ()
) -> Callable[..., Any]:
    """`function`, of which the backward pass keeps only the arguments and the activations named in `saved`."""
    policy = jax.checkpoint_policies.save_only_these_names(*saved)
    # Outside a loop, the compiler would see that the work is repeated, and keep its results after all.
    return jax.checkpoint(function, prevent_cse=unrolled, policy=policy)


def per_vector(function: Callable[[Float[Array, "vectors size"]], Array], x: Float[Array, "... size"]) -> Array:
    """A normalization of each vector, recomputed in the backward pass.

    It runs on a matrix, because a CPU sums the gradient of a gain several times slower over two axes.
    """
    return recompute(function)(x.reshape(-1, x.shape[-1])).reshape(x.shape)


class Matmuls(NamedTuple):
    """How a block multiplies by its weights."""

    dtype: DTypeLike = jnp.float32
    unrolled: bool = False
    """Whether the block is compiled outside any loop, and is not recomputed as a whole."""

    def linear(self, x: Float[Array, "batch length a"], matrix: Float[Array, "a b"]) -> Array:
        return linear(x, matrix, self.dtype)

    def project(self, x: Float[Array, "batch length a"], matrices: list[Array], then: Callable[..., Any]) -> Any:
        """`then(x @ matrix for each matrix)`, as one matmul where that pays.

        `then` is elementwise work, which is cheaper to recompute in the backward pass than to store.
        """
        flat = [matrix.reshape(len(matrix), -1) for matrix in matrices]
        *ends, outputs = itertools.accumulate(matrix.shape[1] for matrix in flat)
        few_tokens = x.shape[0] * x.shape[1] < TOKENS_PER_FEATURE * x.shape[2] * shard_count("batch")
        # Fusing copies the results' gradients, and spares four passes over `x` for each matrix but the first.
        more_traffic = not is_cpu_float32(self.dtype) and 2 * outputs > 4 * len(ends) * x.shape[2]
        fused = not (few_tokens or more_traffic or shard_count("heads") > 1)

        def finish(results: list[Array]) -> Any:
            parts = jnp.split(results[0], ends, axis=-1) if fused else results
            return then(*(y.reshape(*x.shape[:2], *each.shape[1:]) for y, each in zip(parts, matrices, strict=True)))

        results = [self.linear(x, matrix) for matrix in ([jnp.concatenate(flat, axis=1)] if fused else flat)]
        return recompute(finish, unrolled=self.unrolled)(results)


def fold_norms(weights: dict[str, Any]) -> dict[str, Any]:
    """The same block, with each norm's gain and bias moved into the matrices that read it: (n g + b) W = n (g W) + b W.

    Their gradients then follow from the matrices', and take no passes over the tokens.
    """
    weights = {name: dict(part) for name, part in weights.items()}
    for name, readers in _READ_NORMALIZED.items():
        norm, part = weights.get(f"{name}_norm"), weights[name]
        if norm is None or ("bias" in norm and f"{readers[0]}_bias" not in part):
            continue
        for reader in filter(part.__contains__, readers):
            by_feature = {key: jnp.expand_dims(value, range(1, part[reader].ndim)) for key, value in norm.items()}
            if "bias" in norm:
                part[f"{reader}_bias"] += (by_feature["bias"] * part[reader]).sum(0)
            if "gain" in norm:
                part[reader] *= by_feature["gain"]
        weights[f"{name}_norm"] = {key: jnp.full(value.shape, float(key == "gain")) for key, value in norm.items()}
    return weights
