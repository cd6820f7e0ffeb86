"""How a model is computed, as opposed to what it computes: the kernel, the type of its products, the mesh."""

from __future__ import annotations

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxntp.kernels import flash_attention
from jaxntp.model.products import cpu_linear, cpu_outer, product

ROW_AXES = ("data", "fsdp")
"""The mesh axes that split a batch's rows."""
_TOKENS_TO_FUSE = 4
"""On a device, for each channel of the stream."""


@dataclasses.dataclass(frozen=True)
class Execution:
    """The default is exact float32 on any one device."""

    attention: str = "blocked"
    dtype: DTypeLike = jnp.float32
    mesh: Mesh | None = None
    per_device: bool = False
    """Inside a `shard_map` over the mesh, where a device has all the weights and sees only its own rows."""

    @property
    def spread_over(self) -> Mesh | None:
        """The mesh that arrays are laid out on, if they are."""
        return None if self.per_device else self.mesh

    @property
    def row_shards(self) -> int:
        return 1 if self.spread_over is None else self.spread_over.shape["data"] * self.spread_over.shape["fsdp"]

    @property
    def _on_cpus(self) -> bool:
        return isinstance(self.mesh, Mesh) and self.mesh.devices.flat[0].platform == "cpu" and self.dtype == jnp.float32

    def linear(self, x: Float[Array, "rows length a"], matrix: Float[Array, "a b"]) -> Float[Array, "rows length b"]:
        return cpu_linear(x, matrix) if self._on_cpus else product("rla,ab->rlb", x, matrix, self.dtype)

    def linears(self, x: Float[Array, "rows length a"], matrices: list[Float[Array, "a ..."]]) -> list[Array]:
        """`linear` with each matrix, as one product if enough tokens repay the copy and `tensor` splits none."""
        matrices = [matrix.reshape(len(matrix), -1) for matrix in matrices]
        few_tokens = x.shape[0] * x.shape[1] < _TOKENS_TO_FUSE * x.shape[2] * self.row_shards
        if few_tokens or (self.spread_over is not None and self.spread_over.shape["tensor"] > 1):
            return [self.linear(x, matrix) for matrix in matrices]
        ends = list(itertools.accumulate(matrix.shape[1] for matrix in matrices[:-1]))
        return jnp.split(self.linear(x, jnp.concatenate(matrices, axis=1)), ends, axis=-1)

    def outer(self, left: Float[Array, "rows length a"], right: Float[Array, "rows length b"]) -> Float[Array, "a b"]:
        """leftᵀ · right over all tokens, in float32."""
        return cpu_outer(left, right) if self._on_cpus else product("rla,rlb->ab", left, right, self.dtype, jnp.float32)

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

    def attend(
        self, q: Array, k: Array, v: Array, *, segment_ids: Int[Array, "rows length"] | None
    ) -> tuple[Array, Float[Array, ""]]:
        """Causal attention and its largest absolute logit, each device on its own rows and heads."""

        def on_shard(q: Array, k: Array, v: Array, segment_ids: Array | None) -> tuple[Array, Array]:
            out, max_logit = flash_attention(q, k, v, segment_ids, implementation=self.attention)
            return out, max_logit.reshape(1, 1)

        if self.spread_over is not None and self.spread_over.size > 1:
            heads = P(ROW_AXES, None, "tensor", None)
            on_shard = jax.shard_map(
                on_shard,
                mesh=self.spread_over,
                in_specs=(heads, heads, heads, P(ROW_AXES, None)),
                out_specs=(heads, P(ROW_AXES, "tensor")),
                check_vma=False,
            )
        out, max_logits = on_shard(q, k, v, segment_ids)
        return out, jax.lax.stop_gradient(max_logits).max()


EXACT = Execution()
