"""The one pure step: `(state, batch) -> (state, metrics)`, jitted over the mesh."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxntp.batch import Batch
from jaxntp.config import Config, ModelConfig
from jaxntp.model.decoder import Params, init_params, param_shapes
from jaxntp.model.execution import ROW_AXES, Execution
from jaxntp.model.loss import summed_loss
from jaxntp.training.mesh import param_shardings, replicated, row_sharding
from jaxntp.training.optimizer import learning_rate_schedule, make_optimizer
from jaxntp.training.tracking import Metrics, TrackingState, init_tracking, track


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState
    tracking: TrackingState
    step: Array
    """Steps taken so far."""


def loss_and_gradient(
    params: Params, batch: Batch, model: ModelConfig, execution: Execution, microbatch: int
) -> tuple[Float[Array, ""], Float[Array, "layers"], Params]:
    """The mean loss per weighted token, each layer's largest attention logit, and the loss's gradient.

    Every token is divided by the weight of the whole batch, so it makes no difference how rows fall into microbatches.
    """
    total = batch["weights"].sum()
    batch = {**batch, "weights": batch["weights"] / jnp.where(total > 0, total, 1)}
    mesh = execution.mesh
    if mesh is None or not 1 < mesh.size == mesh.shape["data"]:
        return _accumulated(params, batch, model, execution, microbatch)

    # Left to the compiler, copies of the model would exchange gradients at every layer of every microbatch.
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P(ROW_AXES)), out_specs=P(), check_vma=False)
    def on_each_copy(params: Params, rows: Batch) -> tuple[Array, Array, Params]:
        alone = dataclasses.replace(execution, per_device=True)
        loss, max_logits, gradient = _accumulated(params, rows, model, alone, microbatch // mesh.size)
        loss, gradient = jax.lax.psum((loss, gradient), "data")
        return loss, jax.lax.all_gather(max_logits, "data").max(0), gradient

    return on_each_copy(params, batch)


def _accumulated(
    params: Params, batch: Batch, model: ModelConfig, execution: Execution, microbatch: int
) -> tuple[Array, Array, Params]:
    def one_pass(rows: Batch) -> tuple[Array, Array, Params]:
        rows = jax.tree.map(execution.split_rows, rows)
        (loss, max_logits), gradient = jax.value_and_grad(summed_loss, has_aux=True)(params, model, rows, execution)
        if execution.spread_over is not None:
            gradient = jax.lax.with_sharding_constraint(gradient, param_shardings(model, execution.spread_over))
        return loss, max_logits, gradient

    def accumulate(so_far: tuple[Array, Array, Params], rows: Batch) -> tuple[Any, None]:
        loss, max_logits, gradient = one_pass(rows)
        return (so_far[0] + loss, jnp.maximum(so_far[1], max_logits), optax.tree.add(so_far[2], gradient)), None

    if microbatch == len(batch["inputs"]):
        return one_pass(batch)
    # Strided, so that each device's share of a microbatch comes from rows that it already holds.
    microbatches = jax.tree.map(lambda x: x.reshape(microbatch, -1, x.shape[1]).swapaxes(0, 1), batch)
    nothing = jnp.zeros(()), jnp.zeros(model.layers), optax.tree.zeros_like(params)
    return jax.lax.scan(accumulate, nothing, microbatches)[0]


def train_step(
    state: TrainState, batch: Batch, *, config: Config, execution: Execution, microbatch: int, rows: int
) -> tuple[TrainState, Metrics]:
    """One update. Its loss and norms are those of the weights before the update."""
    loss, max_logits, gradient = loss_and_gradient(state.params, batch, config.model, execution, microbatch)
    if not config.model.trains_embeddings:
        gradient["embed"]["tokens"] = jnp.zeros_like(gradient["embed"]["tokens"])
    updates, optimizer = make_optimizer(config).update(gradient, state.optimizer, state.params)
    with jax.named_scope("tracking"):
        tracking, norms = track(state.tracking, state.params, max_logits, config, rows)
    metrics = {
        "train/loss": loss,
        "train/tokens": jnp.count_nonzero(batch["weights"]),
        "train/learning_rate": jnp.asarray(learning_rate_schedule(config.train)(state.step)),
        "train/gradient_norm": optax.tree.norm(gradient),
    }
    return TrainState(optax.apply_updates(state.params, updates), optimizer, tracking, state.step + 1), metrics | norms


def make_step(config: Config, execution: Execution, *, microbatch: int, rows: int) -> jax.stages.Wrapped:
    """`train_step` for a resolved config and `rows` distinct training rows. It takes over the state's buffers."""
    mesh = execution.mesh
    assert mesh is not None
    shardings = state_shardings(config, mesh)
    return jax.jit(
        functools.partial(train_step, config=config, execution=execution, microbatch=microbatch, rows=rows),
        in_shardings=(shardings, row_sharding(mesh)),
        out_shardings=(shardings, replicated(mesh)),
        donate_argnums=0,
    )


def init_state(config: Config, mesh: Mesh, params: Params | None = None) -> TrainState:
    """From the seed, or from sharded `params`. No device ever holds more than its share."""

    def init(params: Params | None) -> TrainState:
        return _state_around(params or init_params(config.model, jax.random.key(config.train.seed)), config)

    return jax.jit(init, out_shardings=state_shardings(config, mesh))(params)


def abstract_state(config: Config, mesh: Mesh) -> TrainState:
    """The state's shapes with their shardings: what a checkpoint is read into, and what `plan` compiles for."""
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        _state_shapes(config),
        state_shardings(config, mesh),
    )


def state_shardings(config: Config, mesh: Mesh) -> TrainState:
    """Adam's moments lie where their weights do; the rest is replicated."""
    weights, whole = param_shardings(config.model, mesh), replicated(mesh)
    state = jax.tree.map(lambda _: whole, _state_shapes(config))
    return state._replace(params=weights, optimizer=optax.tree.set(state.optimizer, mu=weights, nu=weights))


def _state_around(params: Params, config: Config) -> TrainState:
    optimizer, tracking = make_optimizer(config).init(params), init_tracking(params, config.model)
    return TrainState(params, optimizer, tracking, jnp.zeros((), jnp.int32))


@functools.cache
def _state_shapes(config: Config) -> TrainState:
    return jax.eval_shape(functools.partial(_state_around, config=config), param_shapes(config.model))
