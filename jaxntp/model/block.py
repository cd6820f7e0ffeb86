"""One decoder block, built from the features of its config.

    h = x + Attention(Norm(x))        y = h + FeedForward(Norm(h))        with `norm_place=pre`
    h = Norm(x + Attention(x))        y = Norm(h + FeedForward(h))        with `norm_place=post`, as in Li et al.

The residual stream and the normalizations are float32, whatever the type of the matmuls.
Each weight is declared once, with its shape, its initializer and the logical names of its axes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jaxntp.config import ModelConfig
from jaxntp.model.positions import Rotation, rotate
from jaxntp.model.speedups import Matmuls, per_vector, recompute

Stream = Float[Array, "batch length width"]
"""The residual stream."""
Attend = Callable[[Array, Array, Array], tuple[Array, Any]]
"""(q, k, v) -> (output, an auxiliary result): the largest logit in training, the cache in sampling."""
Seeds = UInt32[Array, "batch 2"]
"""A random key for each sequence, so that its dropout does not depend on the device or the microbatch that it is in."""
RECENT = "recent"
"""The Flax collection through which sampling gives each `Shift` the token before its first."""

_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "swiglu": lambda up, gate: jax.nn.silu(gate) * up,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}


class Context(NamedTuple):
    """What a block needs to know beside its input."""

    positions: Int[Array, "batch length"]
    rotation: Rotation | None
    attend: Attend
    seeds: Seeds | None = None
    """There is no dropout without them."""


class Block(nn.Module):
    """Attention, then a feed-forward layer.

    A norm's name gives its place, so that whoever folds `NAME_norm` into NAME's matrices never folds a later one.
    """

    config: ModelConfig
    matmuls: Matmuls = Matmuls()

    @nn.compact
    def __call__(self, x: Stream, context: Context) -> tuple[Stream, Any]:
        config, features = self.config, self.config.features
        attention = Attention(config, self.matmuls, name="attention")
        mlp = FeedForward(config, self.matmuls, name="mlp")

        def pre_norm(name: str, x: Stream) -> Stream:
            return Norm(config, name=f"{name}_norm")(x) if features.norm_place == "pre" else x

        def residual(name: str, x: Stream, update: Stream) -> Stream:
            update = dropout(update, config.dropout, fold_in(context.seeds, name == "mlp"))
            kept, added = config.residual_shares
            x = kept * x + added * update.astype(jnp.float32) if features.convex_residual else x + update
            return Norm(config, name=f"{name}_post_norm")(x) if features.norm_place == "post" else x

        attended, auxiliary = attention(pre_norm("attention", x), context)
        h = residual("attention", x, attended)
        mlp_input = x if features.parallel_residual else h
        if features.mlp_shift:
            mlp_input = Shift("features", 0.25, name="mlp_shift")(mlp_input, context.positions)
        return residual("mlp", h, mlp(pre_norm("mlp", mlp_input))), auxiliary


class _Sublayer(nn.Module):
    config: ModelConfig
    matmuls: Matmuls

    def project_in(self, x: Stream, then: Callable[..., Any], *, bias: bool, **named: dict[str, int]) -> Any:
        """`then(x W + b, ...)`, with a matrix of each name from the residual stream to that name's axes."""
        width = self.config.width
        normal = matrix_initializer(self.config, width)
        matrices = [weight(self, name, normal, width=width, **axes) for name, axes in named.items()]
        biases = [weight(self, f"{name}_bias", nn.initializers.zeros, **axes) for name, axes in named.items() if bias]

        def with_biases(*results: Array) -> Any:  # added in float32, so that their gradients are summed in float32
            return then(*((y + b).astype(y.dtype) for y, b in zip(results, biases, strict=True)))

        return self.matmuls.project(x, matrices, with_biases if bias else then)

    def project_out(self, name: str, y: Array, *, bias: bool, **axes: int) -> Stream:
        """y W + b, back to the residual stream. W starts small, so the variance does not grow with depth."""
        config, fan_in = self.config, math.prod(axes.values())
        small = matrix_initializer(config, fan_in * 2 * config.layers, output=True)
        matrix = weight(self, name, small, **axes, width=config.width)
        x = self.matmuls.linear(y.reshape(*y.shape[:2], fan_in), matrix.reshape(fan_in, -1))
        return x + weight(self, f"{name}_bias", nn.initializers.zeros, features=config.width) if bias else x


class Attention(_Sublayer):
    """The sum over heads of softmax(x W_Q (x W_K)ᵀ / sqrt(head_dim) + causal mask) x W_V W_O."""

    @nn.compact
    def __call__(self, x: Stream, context: Context) -> tuple[Stream, Any]:
        config, features = self.config, self.config.features
        q, k, v = self.project_in(
            x,
            lambda *qkv: qkv,
            bias=features.qkv_bias,
            query={"heads": config.heads, "head_dim": config.content_width},
            key={"heads": config.key_heads, "head_dim": config.content_width},
            value={"heads": config.key_heads, "head_dim": config.value_width},
        )
        if features.key_shift:
            k = Shift("heads", 0.5, name="key_shift")(k, context.positions)
        if features.qk_norm:
            q, k = HeadNorm(config, name="query_norm")(q), HeadNorm(config, name="key_norm")(k)
        if features.soft_logits:  # `attend` divides by the other root
            q = q / math.sqrt(config.key_width)
        if features.position_logits:
            shape = {"heads": config.heads, "head_dim": config.content_width}
            by_distance = weight(self, "by_distance", nn.initializers.zeros, **shape)
            q, k = _interleaved(by_distance * math.sqrt(config.key_width), q), _interleaved(jnp.ones(()), k)
        if context.rotation is not None:
            q, k = rotate(q, context.rotation), rotate(k, context.rotation)
        heads, auxiliary = context.attend(q, k, v)
        shape = {"heads": config.heads, "head_dim": config.value_width}
        return self.project_out("output", heads, bias=features.output_bias, **shape), auxiliary


def _interleaved(constant: Array, content: Array) -> Array:
    """RoPE pairs even features with even ones, so the two never meet in a logit, and each has all its wavelengths."""
    both = jnp.stack([jnp.broadcast_to(constant.astype(content.dtype), content.shape), content], axis=-1)
    return both.reshape(*content.shape[:-1], -1)


class FeedForward(_Sublayer):
    """activation(x W_up) W_down; with a gate, (silu(x W_gate) * x W_up) W_down."""

    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        features, hidden = self.config.features, self.config.hidden_width
        matrices = {name: {"hidden": hidden} for name in (("up", "gate") if features.gated else ("up",))}

        def activation(*inputs: Array) -> Array:
            # GELU's cube and its derivative overflow float16 long before the input does.
            dtype = jnp.float32 if inputs[0].dtype == jnp.float16 else inputs[0].dtype
            return _ACTIVATIONS[features.activation](*(y.astype(dtype) for y in inputs)).astype(inputs[0].dtype)

        y = self.project_in(x, activation, bias=features.mlp_bias, **matrices)
        return self.project_out("down", y, bias=features.mlp_bias, hidden=hidden)


class Norm(nn.Module):
    """RMSNorm of the residual stream, x / sqrt(mean(x²) + eps) * gain + bias. LayerNorm first subtracts the mean."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        features, width = self.config.features, self.config.width
        if features.norm == "none":
            return x
        gain = weight(self, "gain", nn.initializers.ones, features=width) if features.norm_gain else 1.0
        bias = weight(self, "bias", nn.initializers.zeros, features=width) if features.norm_bias else None

        def normalize(x: Array) -> Array:
            if features.norm == "layer":
                x = x - x.mean(-1, keepdims=True)
            x = _unit_rms(x, self.config.norm_eps) * gain
            return x if bias is None else x + bias

        return per_vector(normalize, x)


class HeadNorm(nn.Module):
    """RMSNorm of each head's queries or keys."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "batch length heads head_dim"]) -> Array:
        gain = weight(self, "gain", nn.initializers.ones, head_dim=x.shape[-1])
        return per_vector(lambda x: _unit_rms(x.astype(jnp.float32), self.config.norm_eps) * gain, x).astype(x.dtype)


def _unit_rms(x: Array, eps: float) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


class Shift(nn.Module):
    """(1 - s) x_t + s x_(t-1), with a trained s for each entry of the third axis. Before a document, x is 0.

    On keys, it lets one head find what followed an earlier token, which otherwise takes two layers.
    """

    axis: str
    start: float

    @nn.compact
    def __call__(self, x: Float[Array, "batch length ..."], positions: Int[Array, "batch length"]) -> Array:
        share = weight(self, "share", nn.initializers.constant(self.start), **{self.axis: x.shape[2]})
        first = self.get_variable(RECENT, "tokens", jnp.zeros_like(x[:, :1]))
        if self.is_mutable_collection(RECENT):
            self.put_variable(RECENT, "tokens", x)

        @recompute
        def mixed(x: Array) -> Array:
            follows = jnp.expand_dims(positions > 0, range(2, x.ndim))
            before = jnp.where(follows, jnp.concatenate([first, x[:, :-1]], axis=1), 0).astype(jnp.float32)
            return (x + jnp.expand_dims(share, range(1, x.ndim - 2)) * (before - x)).astype(x.dtype)

        return mixed(x)


def weight(module: nn.Module, name: str, initializer: nn.initializers.Initializer, /, **axes: int) -> Array:
    """Declare a weight by the names and sizes of its axes. `sharding.RULES` shards it by those names."""
    named: Callable[..., Any] = nn.with_logical_partitioning(initializer, tuple(axes))
    return module.param(name, named, tuple(axes.values()), jnp.float32)


def matrix_initializer(config: ModelConfig, fan_in: int, *, output: bool = False) -> nn.initializers.Initializer:
    """An `output` matrix writes the residual stream or the logits."""
    if output and config.features.zero_init:
        return nn.initializers.zeros
    return nn.initializers.normal(math.sqrt(config.features.init_variance / fan_in))


def fold_in(seeds: Seeds | None, number: int | Array) -> Seeds | None:
    return None if seeds is None else jax.vmap(jax.random.fold_in, (0, None))(seeds, number)


def dropout(x: Stream, rate: float, seeds: Seeds | None) -> Stream:
    if seeds is None or not rate:
        return x
    kept = jax.vmap(lambda seed: jax.random.bernoulli(seed, 1 - rate, x.shape[1:]))(seeds)
    return jnp.where(kept, x.astype(jnp.float32) / (1 - rate), 0)
