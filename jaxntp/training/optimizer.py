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
from jaxntp.model.execution import EXACT, Execution
from jaxntp.training.muon import moves, scale_by_muon

_WARMUP_START = 0.001

Optimizer: TypeAlias = optax.GradientTransformation | None
"""None is the one that the config describes."""


def learning_rate_schedule(config: TrainConfig, peak: float | None = None) -> optax.Schedule:
    """From the number of steps already taken to the next one's rate. By default the `peak` is AdamW's."""
    assert config.steps is not None, "the config must be resolved"
    peak, warmup, flat = peak or config.learning_rate, config.warmup_steps, config.last_flat_step
    first, last = _WARMUP_START * peak, config.final_rate_ratio * peak
    if flat is None:
        return optax.warmup_cosine_decay_schedule(first, peak, warmup, max(config.steps, warmup + 1), last)
    rising = optax.linear_schedule(first, peak, warmup) if warmup else optax.constant_schedule(peak)
    falling = optax.linear_schedule(peak, last, config.steps - flat, flat)
    return lambda step: jnp.where(step < flat, rising(step), jnp.minimum(rising(step), falling(step)))


class ChangeState(NamedTuple):
    base: Params
    """The frozen layers."""
    directions: Directions
    coefficients: Coefficients
    inner: optax.OptState


def make_optimizer(
    config: Config, given: Optimizer = None, execution: Execution = EXACT
) -> optax.GradientTransformationExtraArgs:
    """`given`, or the config's. Its `update` takes the loss as `value`. Its state does not depend on `execution`."""
    train, change = config.train, Change.of(config.model, config.train)
    if given is None:
        clip = optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity()
        axes = None if change else param_axes(config.model)
        given = optax.chain(clip, _muon(train, axes, execution) if train.optimizer == "muon" else _adamw(train, axes))
    optimizer = optax.with_extra_args_support(given)
    return _through(change, optimizer) if change else optimizer


def _adamw(train: TrainConfig, axes: Params | None) -> optax.GradientTransformation:
    """Its state is `optax.adamw`'s, as in stored runs, unless the embedding has a rate of its own."""
    parts = [optax.scale_by_adam(train.beta1, train.beta2, train.eps)]
    if axes and train.embedding_rate_ratio != 1:
        embedding = jax.tree.map(lambda _: False, axes)
        embedding["embed"]["tokens"] = True
        parts.append(optax.masked(optax.scale(train.embedding_rate_ratio), embedding))
    decay = optax.add_decayed_weights(train.weight_decay, jax.tree.map(lambda names: "width" in names, axes))
    return optax.chain(*parts, decay, optax.scale_by_learning_rate(learning_rate_schedule(train)))


def _muon(train: TrainConfig, axes: Params | None, execution: Execution) -> optax.GradientTransformation:
    muon = optax.chain(
        scale_by_muon(axes, train.muon_momentum, execution),
        optax.add_decayed_weights(train.weight_decay),
        optax.scale_by_learning_rate(learning_rate_schedule(train, train.muon_learning_rate)),
    )
    labels = jax.tree.map(lambda names: "muon" if moves(names) else "adamw", axes)
    return optax.partition({"muon": muon, "adamw": _adamw(train, axes)}, labels)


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
