"""One decoder block, built from the features of its config.

The residual stream and the normalizations are float32, whatever the type of the matrix products.
Each weight is declared once, with its shape, its initializer and the names of its axes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxntp.config import ModelConfig
from jaxntp.model.execution import EXACT, Execution
from jaxntp.model.positions import Rotation, rotate

Stream = Float[Array, "rows length width"]
Attend = Callable[[Array, Array, Array], tuple[Array, Any]]
"""(q, k, v) -> (output, whatever else it found): the largest logit in training, the cache in sampling."""


_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "swiglu": lambda up, gate: jax.nn.silu(gate) * up,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}
_READERS = {"attention": ("query", "key", "value"), "mlp": ("up", "gate")}


def weight(module: nn.Module, name: str, initializer: nn.initializers.Initializer, /, **axes: int) -> Array:
    named: Callable[..., Any] = nn.with_logical_partitioning(initializer, tuple(axes))
    return module.param(name, named, tuple(axes.values()), jnp.float32)


def fan_in_normal(fan_in: int) -> nn.initializers.Initializer:
    """Variance 1/(3 fan_in), which is the customary 0.02 squared near width 768."""
    return nn.initializers.normal(1 / math.sqrt(3 * fan_in))


class Norm(nn.Module):
    """RMSNorm or LayerNorm of the residual stream."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        features, width = self.config.features, self.config.width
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


class _Sublayer(nn.Module):
    config: ModelConfig
    execution: Execution

    def read(self, x: Stream, then: Callable[..., Any], *, bias: bool, **named: dict[str, int]) -> Any:
        """From the residual stream, through a matrix of each name, to that name's axes.

        The results go through `then`: elementwise work, which is cheaper to repeat in the backward pass than to store.
        """
        width = self.config.width
        matrices = [weight(self, name, fan_in_normal(width), width=width, **axes) for name, axes in named.items()]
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
        matrix = weight(self, name, fan_in_normal(fan_in * 2 * config.layers), **axes, width=config.width)
        x = self.execution.linear(y.reshape(*y.shape[:2], fan_in), matrix.reshape(fan_in, -1))
        if bias:
            return x + weight(self, f"{name}_bias", nn.initializers.zeros, channels=config.width)
        return x


class Attention(_Sublayer):
    @nn.compact
    def __call__(self, x: Stream, rotation: Rotation | None, attend: Attend) -> tuple[Stream, Any]:
        config = self.config
        q, k, v = self.read(
            x,
            lambda *each: each,
            bias=config.features.qkv_bias,
            query={"heads": config.heads, "head_dim": config.key_width},
            key={"heads": config.key_heads, "head_dim": config.key_width},
            value={"heads": config.key_heads, "head_dim": config.value_width},
        )
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        mixed, found = attend(q, k, v)
        bias = config.features.output_bias
        return self.write("output", mixed, bias=bias, heads=config.heads, head_dim=config.value_width), found


class FeedForward(_Sublayer):
    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        features, hidden = self.config.features, self.config.hidden_width
        matrices = {name: {"hidden": hidden} for name in (("up", "gate") if features.gated else ("up",))}
        y = self.read(x, _ACTIVATIONS[features.activation], bias=features.mlp_bias, **matrices)
        return self.write("down", y, bias=features.mlp_bias, hidden=hidden)


class Block(nn.Module):
    """Attention, then a feed-forward layer.

    A norm's name gives its place, so that whoever folds `NAME_norm` into NAME's matrices never folds a later one.
    """

    config: ModelConfig
    execution: Execution = EXACT

    @nn.compact
    def __call__(self, x: Stream, rotation: Rotation | None, attend: Attend) -> tuple[Stream, Any]:
        attention = Attention(self.config, self.execution, name="attention")
        mlp = FeedForward(self.config, self.execution, name="mlp")
        if self.config.features.norm_place == "post":
            update, found = attention(x, rotation, attend)
            x = self._norm("attention_post_norm")(x + update)
            return self._norm("mlp_post_norm")(x + mlp(x)), found
        update, found = attention(self._norm("attention_norm")(x), rotation, attend)
        x = x + update
        return x + mlp(self._norm("mlp_norm")(x)), found

    @nn.nowrap
    def _norm(self, name: str) -> Norm:
        return Norm(self.config, name=name)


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
