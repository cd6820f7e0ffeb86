"""The built-in optimizer, and where any optimizer's state lies."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxntp.config import Config, TrainConfig
from jaxntp.model.changes import Change, Coefficients, Directions
from jaxntp.model.decoder import Params, param_axes

_WARMUP_START = 0.001

Optimizer: TypeAlias = optax.GradientTransformation | None
"""None is the one that the config describes."""


def learning_rate_schedule(config: TrainConfig) -> optax.Schedule:
    """From the number of steps already taken to the next one's rate."""
    assert config.steps is not None, "the config must be resolved"
    return optax.warmup_cosine_decay_schedule(
        init_value=_WARMUP_START * config.learning_rate,
        peak_value=config.learning_rate,
        warmup_steps=config.warmup_steps,
        decay_steps=max(config.steps, config.warmup_steps + 1),
        end_value=config.final_rate_ratio * config.learning_rate,
    )


class ChangeState(NamedTuple):
    base: Params
    """The frozen layers."""
    directions: Directions
    coefficients: Coefficients
    inner: optax.OptState


def make_optimizer(config: Config, given: Optimizer = None) -> optax.GradientTransformationExtraArgs:
    """`given`, or clipped AdamW under a linear warm-up and a cosine. Its `update` takes the loss as `value`."""
    train, change = config.train, Change.of(config.model, config.train)
    if given is None:
        adamw = optax.adamw(
            learning_rate_schedule(train),
            train.beta1,
            train.beta2,
            train.eps,
            weight_decay=train.weight_decay,
            mask=None if change else jax.tree.map(lambda axes: "width" in axes, param_axes(config.model)),
        )
        given = optax.chain(optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity(), adamw)
    optimizer = optax.with_extra_args_support(given)
    return _through(change, optimizer) if change else optimizer


def _through(change: Change, inner: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """`inner` moves the coefficients. The weights are kept merged, so nothing else need know of the change."""

    def init(params: Any) -> ChangeState:
        coefficients = jnp.zeros(change.size, jnp.float32)
        return ChangeState({"layers": params["layers"]}, change.directions(), coefficients, inner.init(coefficients))

    def update(gradient: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Params, ChangeState]:
        merged = functools.partial(change.applied, state.base, state.directions)
        (by_coefficient,) = jax.vjp(merged, state.coefficients)[1]({"layers": gradient["layers"]})
        steps, moments = inner.update(by_coefficient, state.inner, state.coefficients, **extra)
        coefficients = optax.apply_updates(state.coefficients, steps)
        moves = optax.tree.sub(merged(coefficients), {"layers": params["layers"]})
        return optax.tree.zeros_like(params) | moves, state._replace(coefficients=coefficients, inner=moments)

    return optax.GradientTransformationExtraArgs(init, update)


def optimizer_shardings(state: optax.OptState, params: Params, shardings: Params) -> optax.OptState:
    """An array that is filed under a weight's path, and ends in its shape, lies as it does. The rest is replicated."""
    weights = [
        (jax.tree_util.keystr(path), weight.shape, sharding)
        for (path, weight), sharding in zip(jax.tree.leaves_with_path(params), jax.tree.leaves(shardings), strict=True)
    ]

    def place(path: Any, leaf: Any) -> NamedSharding:
        filed_under = jax.tree_util.keystr(path)
        for name, shape, sharding in weights:
            if name in filed_under and leaf.shape[-len(shape) :] == shape:
                return sharding.update(spec=P(*[None] * (leaf.ndim - len(shape)), *sharding.spec))
        return sharding.update(spec=P())

    return jax.tree.map_with_path(place, state)
