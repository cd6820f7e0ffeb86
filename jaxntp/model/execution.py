"""How a model is computed, as opposed to what it computes: the kernel, the type of its products, the mesh."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxntp.kernels import flash_attention
from jaxntp.model.matmul import cpu_outer, product

ROW_AXES = ("data", "fsdp")
"""The mesh axes that split a batch's rows."""
PRODUCTS = "products"
"""The name under which `jax.checkpoint` can save the results of a block's matrix products."""
TOKENS_PER_CHANNEL = 4
"""With this many on a device for each channel of the stream, a pass over the weights repays one over the tokens."""


@dataclasses.dataclass(frozen=True)
class Execution:
    """The default is exact float32 on any one device."""

    attention: str = "blocked"
    dtype: DTypeLike = jnp.float32
    mesh: Mesh | None = None
    per_device: bool = False
    """Inside a `shard_map` over the mesh, where a device has all the weights and sees only its own rows."""
    unroll: bool = False
    """Compile each layer on its own, not one for a loop over them."""
    fold_norms: bool = False
    """Apply the norms' gains to the matrices, not to the tokens."""
    saved: tuple[str, ...] = ()
    """The names of what `model.remat` keeps rather than recomputes."""
    hold_head: bool = True
    """Keep the head and its gradient whole between microbatches. Otherwise each gathers and scatters them."""
    logits_per_chunk: int = 2**26
    """The most that a device holds at once."""
    per_head: bool = False
    """Keep each head's largest attention logit, on a last axis, and not only the layer's."""

    @property
    def spread_over(self) -> Mesh | None:
        """The mesh that arrays are laid out on, if they are."""
        return None if self.per_device or self.mesh is None or self.mesh.size == 1 else self.mesh

    @property
    def row_shards(self) -> int:
        return 1 if self.spread_over is None else self.spread_over.shape["data"] * self.spread_over.shape["fsdp"]

    @property
    def tensor_shards(self) -> int:
        return 1 if self.spread_over is None else self.spread_over.shape["tensor"]

    @property
    def platform(self) -> str | None:
        """`cpu`, `gpu` or `tpu`, if the mesh has devices."""
        return self.mesh.devices.flat[0].platform if isinstance(self.mesh, Mesh) else None

    @property
    def _on_cpus(self) -> bool:
        return self.platform == "cpu" and self.dtype == jnp.float32

    def linear(self, x: Float[Array, "rows length a"], matrix: Float[Array, "a b"]) -> Float[Array, "rows length b"]:
        # Only JAX's own product has a forward-mode derivative, and in float32 on an accelerator it lacks nothing.
        plain = self.dtype == jnp.float32 and not self._on_cpus
        y = product("rla,ab->rlb", x, matrix, self.dtype) if plain else _linear(self, x.astype(self.dtype), matrix)
        return checkpoint_name(y, PRODUCTS)

    def linears(
        self, x: Float[Array, "rows length a"], matrices: list[Float[Array, "a ..."]]
    ) -> tuple[list[Array], Callable[[list[Array]], list[Array]]]:
        """Products with `x`, fused where that pays, and a function from them to each matrix's own result."""
        flat = [matrix.reshape(len(matrix), -1) for matrix in matrices]
        *ends, outputs = itertools.accumulate(matrix.shape[1] for matrix in flat)
        few_tokens = x.shape[0] * x.shape[1] < TOKENS_PER_CHANNEL * x.shape[2] * self.row_shards
        # Fusing copies the results' gradients, and spares four passes over `x` for each matrix but the first.
        more_traffic = not self._on_cpus and 2 * outputs > 4 * len(ends) * x.shape[2]
        fused = not (few_tokens or more_traffic or self.tensor_shards > 1)

        def parted(products: list[Array]) -> list[Array]:
            parts = jnp.split(products[0], ends, axis=-1) if fused else products
            return [y.reshape(*x.shape[:2], *matrix.shape[1:]) for y, matrix in zip(parts, matrices, strict=True)]

        return [self.linear(x, matrix) for matrix in ([jnp.concatenate(flat, axis=1)] if fused else flat)], parted

    def outer(self, left: Float[Array, "*tokens a"], right: Float[Array, "*tokens b"]) -> Float[Array, "a b"]:
        """leftᵀ · right over all tokens, in float32."""
        if self._on_cpus:
            return cpu_outer(left, right)
        tokens = "rl"[: left.ndim - 1]
        return product(f"{tokens}a,{tokens}b->ab", left, right, self.dtype, jnp.float32)

    def recomputed(self, function: Callable[..., Any], saved: tuple[str, ...] = ()) -> Callable[..., Any]:
        """`function`, of which the backward pass keeps only the arguments and what is `saved` by name."""
        policy = jax.checkpoint_policies.save_only_these_names(*saved)
        # Outside a loop, the compiler would see that the work is repeated, and keep its results after all.
        return jax.checkpoint(function, prevent_cse=self.unroll, policy=policy)

    def split_rows(self, x: Array, *others: str | None) -> Array:
        """Keep rows on their devices, so that the compiler moves weights and not activations."""
        if self.spread_over is None:
            return x
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.spread_over, P(ROW_AXES, *others)))

    def gather(self, weights: dict[str, Array]) -> dict[str, Array]:
        """Whole copies on every device, for a lookup: the compiler would rather gather all devices' rows."""
        if self.spread_over is None:
            return weights
        return jax.lax.with_sharding_constraint(weights, NamedSharding(self.spread_over, P()))

    def whole_width(self, matrix: Float[Array, "vocab width"]) -> Array:
        """Undo the split along `fsdp`, and keep the one along `tensor`."""
        if self.spread_over is None:
            return matrix
        layout = P() if len(matrix) % self.tensor_shards else P("tensor")
        return jax.lax.with_sharding_constraint(matrix, NamedSharding(self.spread_over, layout))

    def on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """`function` of each device's own part of the arrays, which `inputs` and `outputs` lay out on the mesh."""
        if self.spread_over is None:
            return function
        return jax.shard_map(function, mesh=self.spread_over, in_specs=inputs, out_specs=outputs, check_vma=False)

    def attend(
        self, q: Array, k: Array, v: Array, *, segment_ids: Int[Array, "rows length"] | None
    ) -> tuple[Array, Float[Array, "*devices"]]:
        """Causal attention, each device on its own rows and heads, and the largest absolute logit that each saw."""

        def on_shard(q: Array, k: Array, v: Array, segment_ids: Array | None) -> tuple[Array, Array]:
            out, max_logit = flash_attention(
                q, k, v, segment_ids, implementation=self.attention, per_head=self.per_head
            )
            return out, max_logit if self.spread_over is None else max_logit.reshape(1, -1)

        heads = P(ROW_AXES, None, "tensor", None)
        attend = self.on_each_device(on_shard, (heads, heads, heads, P(ROW_AXES, None)), (heads, P(ROW_AXES, "tensor")))
        out, max_logits = attend(q, k, v, segment_ids)
        return out, jax.lax.stop_gradient(max_logits)

    def over_devices(self, max_logits: Float[Array, "layers ..."]) -> Float[Array, "layers *heads"]:
        """The devices have to exchange these, so it is done once for all layers."""
        return max_logits.max(tuple(range(1, max_logits.ndim - self.per_head)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(execution: Execution, x: Array, matrix: Array) -> Array:
    """A product whose matrix gets its gradient from `outer`, so that devices sum theirs in float32."""
    return _linear_forward(execution, x, matrix)[0]


def _linear_forward(execution: Execution, x: Array, matrix: Array) -> tuple[Array, tuple[Array, Array]]:
    matrix = matrix.astype(execution.dtype)
    return product("rla,ab->rlb", x, matrix, execution.dtype), (x, matrix)


def _linear_backward(execution: Execution, saved: tuple[Array, Array], upstream: Array) -> tuple[Array, Array]:
    x, matrix = saved
    return product("rlb,ab->rla", upstream, matrix, execution.dtype), execution.outer(x, upstream)


_linear.defvjp(_linear_forward, _linear_backward)

EXACT = Execution()
