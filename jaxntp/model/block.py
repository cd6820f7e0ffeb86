"""One decoder block, built from the features of its config.

The residual stream and the normalizations are float32, whatever the type of the matrix products.
Each weight is declared once, with its shape, its initializer and the names of its axes.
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
from jaxntp.model.execution import EXACT, Execution
from jaxntp.model.positions import Rotation, rotate

Stream = Float[Array, "rows length width"]
Attend = Callable[[Array, Array, Array], tuple[Array, Any]]
"""(q, k, v) -> (output, whatever else it found): the largest logit in training, the cache in sampling."""
Seeds = UInt32[Array, "rows 2"]
"""A random key for each row, so that its dropout does not depend on the device or the microbatch that it is in."""
RECENT = "recent"
"""The Flax collection through which sampling gives each `Shift` the token before its first."""


class Context(NamedTuple):
    """What a block needs to know beside its input."""

    positions: Int[Array, "rows length"]
    rotation: Rotation | None
    attend: Attend
    seeds: Seeds | None = None
    """Nothing is dropped without them."""


_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "swiglu": lambda up, gate: jax.nn.silu(gate) * up,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}
_READERS = {"attention": ("query", "key", "value"), "mlp": ("up", "gate")}


def weight(module: nn.Module, name: str, initializer: nn.initializers.Initializer, /, **axes: int) -> Array:
    named: Callable[..., Any] = nn.with_logical_partitioning(initializer, tuple(axes))
    return module.param(name, named, tuple(axes.values()), jnp.float32)


def starting_matrix(config: ModelConfig, fan_in: int, *, output: bool = False) -> nn.initializers.Initializer:
    """An `output` writes the stream or the logits."""
    if output and config.features.zero_init:
        return nn.initializers.zeros
    return nn.initializers.normal(math.sqrt(config.features.init_variance / fan_in))


def branch(seeds: Seeds | None, number: int | Array) -> Seeds | None:
    return None if seeds is None else jax.vmap(jax.random.fold_in, (0, None))(seeds, number)


def dropped(x: Stream, share: float, seeds: Seeds | None) -> Stream:
    if seeds is None:
        return x
    kept = jax.vmap(lambda seed: jax.random.bernoulli(seed, 1 - share, x.shape[1:]))(seeds)
    return jnp.where(kept, x.astype(jnp.float32) / (1 - share), 0)


class Norm(nn.Module):
    """RMSNorm or LayerNorm of the residual stream."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        features, width = self.config.features, self.config.width
        if features.norm == "none":
            return x
        gain = weight(self, "gain", nn.initializers.ones, channels=width) if features.norm_gain else 1.0
        bias = weight(self, "bias", nn.initializers.zeros, channels=width) if features.norm_bias else None

        @EXACT.recomputed
        def normalized(tokens: Float[Array, "tokens width"]) -> Array:
            if features.norm == "layer":
                tokens = tokens - tokens.mean(-1, keepdims=True)
            tokens = tokens * jax.lax.rsqrt(jnp.square(tokens).mean(-1, keepdims=True) + self.config.norm_eps) * gain
            return tokens if bias is None else tokens + bias

        # As a matrix, because a CPU sums the gain's gradient several times slower over two axes.
        return normalized(x.reshape(-1, width)).reshape(x.shape)


class HeadNorm(nn.Module):
    """RMSNorm of each head's queries or keys."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "rows length heads head_dim"]) -> Array:
        gain = weight(self, "gain", nn.initializers.ones, head_dim=x.shape[-1])

        @EXACT.recomputed
        def normalized(heads: Float[Array, "heads head_dim"]) -> Array:
            heads = heads.astype(jnp.float32)
            return heads * jax.lax.rsqrt(jnp.square(heads).mean(-1, keepdims=True) + self.config.norm_eps) * gain

        return normalized(x.reshape(-1, x.shape[-1])).reshape(x.shape).astype(x.dtype)


class Shift(nn.Module):
    """(1 - s) x_t + s x_(t-1), with a trained s for each entry of the third axis. Before a document, x is 0.

    On keys, it lets one head find what followed an earlier token, which otherwise takes two layers.
    """

    axis: str
    start: float

    @nn.compact
    def __call__(self, x: Float[Array, "rows length ..."], positions: Int[Array, "rows length"]) -> Array:
        share = weight(self, "share", nn.initializers.constant(self.start), **{self.axis: x.shape[2]})
        first = self.get_variable(RECENT, "tokens", jnp.zeros_like(x[:, :1]))
        if self.is_mutable_collection(RECENT):
            self.put_variable(RECENT, "tokens", x)

        @EXACT.recomputed
        def mixed(x: Array) -> Array:
            follows = jnp.expand_dims(positions > 0, range(2, x.ndim))
            before = jnp.where(follows, jnp.concatenate([first, x[:, :-1]], axis=1), 0).astype(jnp.float32)
            return (x + jnp.expand_dims(share, range(1, x.ndim - 2)) * (before - x)).astype(x.dtype)

        return mixed(x)


class _Sublayer(nn.Module):
    config: ModelConfig
    execution: Execution

    def read(self, x: Stream, then: Callable[..., Any], *, bias: bool, **named: dict[str, int]) -> Any:
        """From the residual stream, through a matrix of each name, to that name's axes.

        The results go through `then`: elementwise work, which is cheaper to repeat in the backward pass than to store.
        """
        width = self.config.width
        normal = starting_matrix(self.config, width)
        matrices = [weight(self, name, normal, width=width, **axes) for name, axes in named.items()]
        biases = [weight(self, f"{name}_bias", nn.initializers.zeros, **axes) for name, axes in named.items() if bias]
        products, parted = self.execution.linears(x, matrices)

        def finish(products: list[Array]) -> Any:
            results = parted(products)
            if bias:  # added in float32, so that its gradient is summed in float32
                results = [(y + each).astype(y.dtype) for y, each in zip(results, biases, strict=True)]
            return then(*results)

        # In a block that is recomputed as a whole, this is nowhere stored for the compiler to find.
        return (EXACT if self.config.remat else self.execution).recomputed(finish)(products)

    def write(self, name: str, y: Array, *, bias: bool, **axes: int) -> Stream:
        """From `axes` back to the stream, starting small enough that its variance does not grow with depth."""
        config, fan_in = self.config, math.prod(axes.values())
        small = starting_matrix(config, fan_in * 2 * config.layers, output=True)
        matrix = weight(self, name, small, **axes, width=config.width)
        x = self.execution.linear(y.reshape(*y.shape[:2], fan_in), matrix.reshape(fan_in, -1))
        if bias:
            return x + weight(self, f"{name}_bias", nn.initializers.zeros, channels=config.width)
        return x


class Attention(_Sublayer):
    @nn.compact
    def __call__(self, x: Stream, context: Context) -> tuple[Stream, Any]:
        config = self.config
        q, k, v = self.read(
            x,
            lambda *each: each,
            bias=config.features.qkv_bias,
            query={"heads": config.heads, "head_dim": config.content_width},
            key={"heads": config.key_heads, "head_dim": config.content_width},
            value={"heads": config.key_heads, "head_dim": config.value_width},
        )
        if config.features.key_shift:
            k = Shift("heads", 0.5, name="key_shift")(k, context.positions)
        if config.features.qk_norm:
            q, k = HeadNorm(config, name="query_norm")(q), HeadNorm(config, name="key_norm")(k)
        if config.features.soft_logits:  # `attend` divides by the other root
            q = q / math.sqrt(config.key_width)
        if config.features.position_logits:
            shape = {"heads": config.heads, "head_dim": config.content_width}
            by_distance = weight(self, "by_distance", nn.initializers.zeros, **shape)
            q, k = _interleaved(by_distance * math.sqrt(config.key_width), q), _interleaved(jnp.ones(()), k)
        if context.rotation is not None:
            q, k = rotate(q, context.rotation), rotate(k, context.rotation)
        mixed, found = context.attend(q, k, v)
        bias = config.features.output_bias
        return self.write("output", mixed, bias=bias, heads=config.heads, head_dim=config.value_width), found


def _interleaved(constant: Array, content: Array) -> Array:
    """RoPE pairs even channels with even ones, so the two never meet in a logit, and each has all its wavelengths."""
    both = jnp.stack([jnp.broadcast_to(constant.astype(content.dtype), content.shape), content], axis=-1)
    return both.reshape(*content.shape[:-1], -1)


class FeedForward(_Sublayer):
    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        features, hidden = self.config.features, self.config.hidden_width
        matrices = {name: {"hidden": hidden} for name in (("up", "gate") if features.gated else ("up",))}

        def activated(*inputs: Array) -> Array:
            # GELU's cube and its derivative overflow float16 long before the input does.
            dtype = jnp.float32 if inputs[0].dtype == jnp.float16 else inputs[0].dtype
            return _ACTIVATIONS[features.activation](*(y.astype(dtype) for y in inputs)).astype(inputs[0].dtype)

        y = self.read(x, activated, bias=features.mlp_bias, **matrices)
        return self.write("down", y, bias=features.mlp_bias, hidden=hidden)


class Block(nn.Module):
    """Attention, then a feed-forward layer.

    A norm's name gives its place, so that whoever folds `NAME_norm` into NAME's matrices never folds a later one.
    """

    config: ModelConfig
    execution: Execution = EXACT

    @nn.compact
    def __call__(self, x: Stream, context: Context) -> tuple[Stream, Any]:
        features = self.config.features
        attention = Attention(self.config, self.execution, name="attention")
        mlp = FeedForward(self.config, self.execution, name="mlp")

        def entering(name: str, x: Stream) -> Stream:
            return Norm(self.config, name=f"{name}_norm")(x) if features.norm_place == "pre" else x

        def added(name: str, x: Stream, update: Stream) -> Stream:
            update = dropped(update, self.config.dropout, branch(context.seeds, name == "mlp"))
            kept, share = self.config.residual_shares
            x = kept * x + share * update.astype(jnp.float32) if features.convex_residual else x + update
            return Norm(self.config, name=f"{name}_post_norm")(x) if features.norm_place == "post" else x

        update, found = attention(entering("attention", x), context)
        attended = added("attention", x, update)
        read = x if features.parallel_residual else attended
        if features.mlp_shift:
            read = Shift("channels", 0.25, name="mlp_shift")(read, context.positions)
        return added("mlp", attended, mlp(entering("mlp", read))), found


def fold_norms(weights: dict[str, Any]) -> dict[str, Any]:
    """The same block, with each norm's gain and bias moved into the matrices that read it: (n g + b) W = n (g W) + b W.

    Their gradients then follow from the matrices', and take no passes over the tokens.
    """
    weights = {name: dict(part) for name, part in weights.items()}
    for name, readers in _READERS.items():
        norm, part = weights.get(f"{name}_norm"), weights[name]
        if norm is None or ("bias" in norm and f"{readers[0]}_bias" not in part):
            continue
        for reader in filter(part.__contains__, readers):
            by_channel = {key: jnp.expand_dims(value, range(1, part[reader].ndim)) for key, value in norm.items()}
            if "bias" in norm:
                part[f"{reader}_bias"] += (by_channel["bias"] * part[reader]).sum(0)
            if "gain" in norm:
                part[reader] *= by_channel["gain"]
        weights[f"{name}_norm"] = {key: jnp.full(value.shape, float(key == "gain")) for key, value in norm.items()}
    return weights
