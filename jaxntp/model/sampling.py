"""Draw tokens one at a time, keeping each layer's keys and values."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxntp.config import ModelConfig
from jaxntp.model.block import RECENT
from jaxntp.model.decoder import Params, init_block, output_matrix, run_stack
from jaxntp.model.matmul import matmul


class Cache(NamedTuple):
    keys: Float[Array, "layers window kv_heads head_dim"]
    values: Float[Array, "layers window kv_heads value_dim"]
    recent: Params
    """What each layer's shifts read at the last token."""


@functools.cache
def _recent_shapes(config: ModelConfig) -> Params:
    return jax.eval_shape(lambda: init_block(config, jax.random.key(0))).get(RECENT, {})


def empty_cache(config: ModelConfig, window: int) -> Cache:
    shape = (config.layers, window, config.key_heads)
    recent = jax.tree.map(lambda token: jnp.zeros((config.layers, *token.shape)), _recent_shapes(config))
    return Cache(jnp.zeros((*shape, config.key_width)), jnp.zeros((*shape, config.value_width)), recent)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def extend(
    params: Params, config: ModelConfig, cache: Cache, ids: Int[Array, "new"], start: int, last: int
) -> tuple[Float[Array, "vocab"], Cache]:
    """Read `ids` at positions from `start`, and predict what follows `ids[last]`."""
    positions = start + jnp.arange(len(ids))

    def attend(layer_cache: tuple[Array, Array], q: Array, k: Array, v: Array) -> tuple[Array, tuple[Array, Array]]:
        keys = jax.lax.dynamic_update_slice_in_dim(layer_cache[0], k[0], start, 0)
        values = jax.lax.dynamic_update_slice_in_dim(layer_cache[1], v[0], start, 0)
        grouped = q.reshape(len(ids), config.key_heads, -1, config.key_width)
        scores = matmul("qhgd,khd->hgqk", grouped, keys, jnp.float32) / math.sqrt(config.key_width)
        weights = jax.nn.softmax(scores, where=jnp.arange(len(keys)) <= positions[:, None])
        mixed = matmul("hgqk,khd->qhgd", weights, values, jnp.float32)
        return mixed.reshape(1, len(ids), config.heads, -1), (keys, values)

    hidden, held, read = run_stack(params, config, ids[None], positions[None], attend, cache[:2], recent=cache.recent)
    cache = Cache(held[0], held[1], jax.tree.map(lambda tokens: tokens[:, :, last, None], read))
    return matmul("d,vd->v", hidden[0, last], output_matrix(params, config), jnp.float32), cache


def generate(
    params: Params,
    config: ModelConfig,
    prompt: Sequence[int],
    *,
    tokens: int,
    context: int,
    choices: int,
    temperature: float,
    top_k: int | None,
    seed: int,
) -> Iterator[int]:
    """`tokens` ids below `choices` that continue `prompt`. Temperature 0 takes the likeliest.

    The model never sees more than `context` tokens: when its window fills, it starts again from the newer half.
    """
    window = min(context, len(prompt) + tokens)
    rng = np.random.default_rng(seed)
    cache, seen, cached = empty_cache(config, window), list(prompt[-window:]), 0
    for _ in range(tokens):
        if len(seen) > window:
            seen, cached = seen[-(window // 2 + 1) :], 0
        new = seen[cached:]
        # Padding to the window keeps to two compiled shapes; each padded slot is overwritten before it is visible.
        ids = np.pad(np.asarray(new, np.int32), (0, window - len(new) if len(new) > 1 else 0))
        logits, cache = extend(params, config, cache, ids, cached, len(new) - 1)
        cached = len(seen)
        seen.append(draw(np.asarray(logits, np.float64)[:choices], temperature, top_k, rng))
        yield seen[-1]


def draw(logits: np.ndarray, temperature: float, top_k: int | None, rng: np.random.Generator) -> int:
    """The Gumbel-max draw from softmax(logits / temperature)."""
    if top_k is not None and top_k < len(logits):
        logits = np.where(logits >= np.partition(logits, -top_k)[-top_k], logits, -np.inf)
    return int(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))
