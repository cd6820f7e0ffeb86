"""The whole network: embedding, a stack of blocks, and the output head.

Weights are a plain dict. Everything under `layers` has a leading axis of layers:

    embed/tokens (vocab, width)   embed/positions (positions, width)   head/output (vocab, width)   head/norm
    layers/attention/{query,key,value} (width, heads, head_dim)        layers/attention/output (heads, head_dim, width)
    layers/mlp/{gate,up} (width, hidden)    layers/mlp/down (hidden, width)    layers/{attention_norm,mlp_norm}

A matrix's bias is beside it as NAME_bias; a norm holds `gain` and `bias`. Norms that follow the residual sums are
`attention_post_norm` and `mlp_post_norm`. QK-norm's are `attention/{query_norm,key_norm}`, and `attention/key_shift`
and `mlp_shift` hold a `share`. `attention/by_distance` makes the position logits. A block has only the weights that it
uses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxntp.config import ModelConfig
from jaxntp.model.block import (
    RECENT,
    Block,
    Context,
    Norm,
    Seeds,
    Stream,
    branch,
    dropped,
    fold_norms,
    starting_matrix,
    weight,
)
from jaxntp.model.execution import EXACT, Execution
from jaxntp.model.matmul import product
from jaxntp.model.positions import Rotation, rotation, sinusoids

Params = dict[str, Any]
Ids = Int[Array, "rows length"]


class Embed(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, ids: Ids, positions: Ids) -> Stream:
        config = self.config
        normal = nn.initializers.normal(config.features.embedding_std)
        x = weight(self, "tokens", normal, vocab=config.vocabulary, width=config.width)[ids]
        if config.features.cap_embedding:
            x *= jax.lax.rsqrt(jnp.maximum(jnp.square(x).mean(-1, keepdims=True), 1))
        if config.features.positions == "sinusoidal":
            return x + sinusoids(positions, config.width)
        if config.features.positions == "learned":
            assert config.max_positions is not None, "a config with learned positions must be resolved"
            return x + weight(self, "positions", normal, positions=config.max_positions, width=config.width)[positions]
        return x


class Head(nn.Module):
    """The last normalization. It owns an untied output matrix, which the loss applies a chunk at a time."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        config = self.config
        if not config.tied:
            start = starting_matrix(config, config.width, output=True)
            weight(self, "output", start, vocab=config.vocabulary, width=config.width)
        return x if config.features.norm_place == "post" else Norm(config, name="norm")(x)


def init_block(config: ModelConfig, key: Array) -> Params:
    """Its collections, from one token."""
    context = Context(jnp.zeros((1, 1), jnp.int32), None, functools.partial(EXACT.attend, segment_ids=None))
    return dict(Block(config).init(key, jnp.zeros((1, 1, config.width)), context))


def _init_with_axes(config: ModelConfig, key: Array) -> Params:
    ids, x = jnp.zeros((1, 1), jnp.int32), jnp.zeros((1, 1, config.width))
    embed_key, layers_key, head_key = jax.random.split(key, 3)
    layers = jax.vmap(lambda key: init_block(config, key)["params"])(jax.random.split(layers_key, config.layers))
    return {
        "embed": Embed(config).init(embed_key, ids, ids)["params"],
        "layers": nn.meta.add_axis(layers, 0, {nn.PARTITION_NAME: "layers"}),
        "head": Head(config).init(head_key, x).get("params", {}),
    }


def init_params(config: ModelConfig, key: Array) -> Params:
    return nn.meta.unbox(_init_with_axes(config, key))


@functools.cache
def _abstract(config: ModelConfig) -> Params:
    return jax.eval_shape(lambda: _init_with_axes(config, jax.random.key(0)))


def param_shapes(config: ModelConfig) -> Params:
    """The weights' tree with a `ShapeDtypeStruct` for each array."""
    return nn.meta.unbox(_abstract(config))


def param_axes(config: ModelConfig) -> Params:
    """The weights' tree with a `PartitionSpec` of axis names (layers, vocab, width, heads, ...) for each array."""
    return nn.get_partition_spec(_abstract(config))


def count_params(config: ModelConfig) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(param_shapes(config)))


def embed(params: Params, config: ModelConfig, ids: Ids, positions: Ids) -> Stream:
    return Embed(config).apply({"params": params["embed"]}, ids, positions)  # type: ignore[return-value]


def rotation_for(config: ModelConfig, positions: Ids) -> Rotation | None:
    return rotation(positions, config) if config.features.positions == "rotary" else None


def output_path(config: ModelConfig) -> tuple[str, str]:
    return ("embed", "tokens") if config.tied else ("head", "output")


def output_matrix(params: Params, config: ModelConfig) -> Float[Array, "vocab width"]:
    part, name = output_path(config)
    return params[part][name]


def run_stack(
    params: Params,
    config: ModelConfig,
    ids: Ids,
    positions: Ids,
    attend: Callable[[Any, Array, Array, Array], tuple[Array, Any]],
    per_layer: Any = None,
    execution: Execution = EXACT,
    *,
    recent: Params | None = None,
    seeds: Seeds | None = None,
) -> tuple[Stream, Any, Params]:
    """The input of the output matrix, and what `attend(a layer's slice of per_layer, q, k, v)` found in each.

    Last is what each `Shift` read, if `recent` gives each the token before its first.
    """
    turn = rotation_for(config, positions)

    def layer(x: Stream, scanned: tuple[Params, Any, Params, Array]) -> Any:
        weights, own, before, number = scanned
        variables = {"params": fold_norms(weights) if execution.fold_norms else weights, RECENT: before}
        context = Context(positions, turn, functools.partial(attend, own), branch(seeds, number))
        (x, found), read = Block(config, execution).apply(
            variables, execution.split_rows(x), context, mutable=[RECENT] * bool(before)
        )
        return x, (found, read.get(RECENT, {}))

    body = execution.recomputed(layer, execution.saved) if config.remat else layer
    x = execution.split_rows(embed({"embed": execution.gather(params["embed"])}, config, ids, positions))
    x, numbers = dropped(x, config.dropout, branch(seeds, 0)), 1 + jnp.arange(config.layers)
    x, found = jax.lax.scan(body, x, (params["layers"], per_layer, recent or {}, numbers), unroll=execution.unroll)
    return Head(config).apply({"params": params["head"]}, execution.split_rows(x)), *found  # type: ignore[return-value]


def hidden_states(
    params: Params,
    config: ModelConfig,
    ids: Ids,
    positions: Ids | None = None,
    segment_ids: Ids | None = None,
    execution: Execution = EXACT,
    seeds: Seeds | None = None,
) -> tuple[Stream, Float[Array, "layers *devices"]]:
    """The input of the output matrix, and each layer's largest absolute attention logit (C_l) on each device."""
    if positions is None:
        positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)

    def attend(_: None, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        return execution.attend(q, k, v, segment_ids=segment_ids)

    return run_stack(params, config, ids, positions, attend, execution=execution, seeds=seeds)[:2]


def to_logits(hidden: Stream, output: Float[Array, "vocab width"], execution: Execution = EXACT) -> Array:
    return product("rld,vd->rlv", hidden, output, execution.dtype, jnp.float32)


def logits(params: Params, config: ModelConfig, ids: Ids, execution: Execution = EXACT) -> Array:
    """Next-token logits, (rows, length, vocab), of rows that each hold one text."""
    hidden, _ = hidden_states(params, config, ids, execution=execution)
    return to_logits(hidden, output_matrix(params, config), execution)
