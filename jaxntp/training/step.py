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
from jaxntp.hardware.memory import fit_to_step, uses_float16
from jaxntp.hardware.mesh import param_shardings, replicated, row_sharding
from jaxntp.model.decoder import Params, init_params, output_matrix, output_path, param_shapes
from jaxntp.model.execution import EXACT, ROW_AXES, Execution
from jaxntp.model.head_gradient import Sums, add_rows, close_head, open_head
from jaxntp.model.loss import forward
from jaxntp.training.constraints import along_the_cap, constrain
from jaxntp.training.loss_scaling import LossScale, initial_loss_scale, next_loss_scale
from jaxntp.training.optimizer import Optimizer, learning_rate_schedule, make_optimizer, optimizer_shardings
from jaxntp.training.tracking import Metrics, TrackingState, init_tracking, track

_DROPOUT_SEEDS = -(2**31)
"""Added to `train.seed`, it gives a key that no run's initial weights come from."""


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState
    tracking: TrackingState
    step: Array
    """Steps taken so far, skipped ones too."""
    loss_scale: LossScale | None = None
    """Only in float16."""


def loss_and_gradient(
    params: Params, batch: Batch, model: ModelConfig, execution: Execution, microbatch: int, scale: Array | None = None
) -> tuple[Float[Array, ""], Float[Array, "layers"], Params]:
    """The mean loss per weighted token, each layer's largest attention logit, and the loss's gradient.

    Every token is divided by the weight of the whole batch, so it makes no difference how rows fall into microbatches.
    The backward pass runs on `scale` times the loss, and the results are divided by it again.
    """
    total = batch["weights"].sum()
    weights = batch["weights"] / jnp.where(total > 0, total, 1)
    if scale is None:
        return _summed(params, {**batch, "weights": weights}, model, execution, microbatch)
    loss, max_logits, gradient = _summed(params, {**batch, "weights": weights * scale}, model, execution, microbatch)
    return loss / scale, max_logits, optax.tree.scale(1 / scale, gradient)


def _summed(
    params: Params, batch: Batch, model: ModelConfig, execution: Execution, microbatch: int
) -> tuple[Array, Array, Params]:
    """The weighted sum of the tokens' losses over all devices, the largest logits, and the sum's gradient."""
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
    head, sums = open_head(output_matrix(params, model), execution)

    def one_pass(sums: Sums, rows: Batch) -> tuple[Sums, Array, Params]:
        rows = jax.tree.map(execution.split_rows, rows)
        hidden, backward, max_logits = jax.vjp(lambda p: forward(p, model, rows, execution), params, has_aux=True)
        sums, by_hidden = add_rows(head, sums, hidden, rows, model.vocabulary, execution)
        (gradient,) = backward(by_hidden)
        if execution.spread_over is not None:
            gradient = jax.lax.with_sharding_constraint(gradient, param_shardings(model, execution.spread_over))
        return sums, max_logits, gradient

    def accumulate(so_far: tuple[Sums, Params], rows: Batch) -> tuple[tuple[Sums, Params], Array]:
        sums, max_logits, gradient = one_pass(so_far[0], rows)
        return (sums, optax.tree.add(so_far[1], gradient)), max_logits

    if microbatch == len(batch["inputs"]):
        sums, max_logits, gradient = one_pass(sums, batch)
    else:
        # Strided, so that each device's share of a microbatch comes from rows that it already holds.
        microbatches = jax.tree.map(lambda x: x.reshape(microbatch, -1, x.shape[1]).swapaxes(0, 1), batch)
        (sums, gradient), of_each = jax.lax.scan(accumulate, (sums, optax.tree.zeros_like(params)), microbatches)
        max_logits = of_each.max(0)
    loss, by_output = close_head(sums, model.vocabulary, execution)
    part, name = output_path(model)
    gradient[part][name] += by_output
    return loss, execution.over_devices(max_logits), gradient


def train_step(
    state: TrainState,
    batch: Batch,
    *,
    config: Config,
    execution: Execution,
    microbatch: int,
    rows: int,
    optimizer: Optimizer = None,
) -> tuple[TrainState, Metrics]:
    """One update. Its loss and norms are those of the weights before the update."""
    if config.model.dropout:
        of_step = jax.random.fold_in(jax.random.key(config.train.seed + _DROPOUT_SEEDS), state.step)
        batch = {**batch, "seeds": jax.random.key_data(jax.random.split(of_step, len(batch["inputs"])))}
    by_head = dataclasses.replace(execution, per_head=config.constraints.max_logit is not None)
    scale = None if state.loss_scale is None else state.loss_scale.scale
    loss, of_heads, gradient = loss_and_gradient(state.params, batch, config.model, by_head, microbatch, scale)
    max_logits = of_heads.max(1) if by_head.per_head else of_heads
    if not config.model.trains_embeddings:
        gradient["embed"]["tokens"] = jnp.zeros_like(gradient["embed"]["tokens"])
    with jax.named_scope("tracking"):
        tracking, norms = track(state.tracking, state.params, max_logits, config, rows)
    # The update overwrites the weights. Unless the norms are known to have read them first, the compiler copies them.
    moments, tracking, norms = jax.lax.optimization_barrier((state.optimizer, tracking, norms))
    with jax.named_scope("optimizer"):
        update = make_optimizer(config, optimizer, execution).update
        updates, moments = update(along_the_cap(gradient, state.params, config), moments, state.params, value=loss)
        params: Any = optax.apply_updates(state.params, updates)
    if not config.model.trains_embeddings:  # weight decay would move it with no gradient
        params["embed"]["tokens"] = state.params["embed"]["tokens"]
    with jax.named_scope("constraints"):
        params, binding = constrain(params, config, execution, of_heads)
    metrics = binding | {
        "train/loss": loss,
        "train/tokens": jnp.count_nonzero(batch["weights"]),
        "train/gradient_norm": optax.tree.norm(gradient),
    }
    if optimizer is None:
        # The schedule runs on the optimizer's own count, which a skipped step leaves alone.
        (_, count), *_ = optax.tree.get_all_with_path(state.optimizer, "count")
        metrics["train/learning_rate"] = jnp.asarray(learning_rate_schedule(config.train)(count))
    loss_scale = None
    if state.loss_scale is not None:
        with jax.named_scope("loss_scaling"):
            loss_scale, skipped = next_loss_scale(state.loss_scale, metrics["train/gradient_norm"])
            unchanged = state.params, state.optimizer, optax.tree.zeros_like(binding)
            params, moments, binding = optax.tree.where(skipped, unchanged, (params, moments, binding))
        metrics |= binding | {"train/loss_scale": state.loss_scale.scale, "train/skipped": skipped.astype(jnp.int32)}
    return TrainState(params, moments, tracking, state.step + 1, loss_scale), metrics | norms


def make_step(
    config: Config,
    execution: Execution,
    *,
    microbatch: int,
    rows: int,
    memory: int | None = None,
    optimizer: Optimizer = None,
) -> jax.stages.Wrapped:
    """`train_step` for a resolved config and `rows` distinct training rows. It takes over the state's buffers.

    `memory` is a device's bytes. By default the devices are asked, so every host calls this.
    """
    mesh = execution.mesh
    assert mesh is not None
    execution = fit_to_step(config, execution, microbatch, memory)
    shardings = state_shardings(config, mesh, optimizer)
    return jax.jit(
        functools.partial(
            train_step, config=config, execution=execution, microbatch=microbatch, rows=rows, optimizer=optimizer
        ),
        in_shardings=(shardings, row_sharding(mesh)),
        out_shardings=(shardings, replicated(mesh)),
        donate_argnums=0,
    )


def starting_params(config: Config, given: Params | None, execution: Execution = EXACT) -> Params:
    """Those of the seed, or the `given` ones, brought within the constraints."""
    return constrain(given or init_params(config.model, jax.random.key(config.train.seed)), config, execution)[0]


def init_state(config: Config, mesh: Mesh, params: Params | None = None, optimizer: Optimizer = None) -> TrainState:
    """From the seed, or from sharded `params`. No device ever holds more than its share."""

    def init(params: Params | None) -> TrainState:
        return _state_around(starting_params(config, params, Execution(mesh=mesh)), config, mesh, optimizer)

    return jax.jit(init, out_shardings=state_shardings(config, mesh, optimizer))(params)


def abstract_state(config: Config, mesh: Mesh, optimizer: Optimizer = None) -> TrainState:
    """The state's shapes with their shardings: what a checkpoint is read into, and what `plan` compiles for."""
    params, weights = param_shapes(config.model), param_shardings(config.model, mesh)
    shapes = jax.eval_shape(lambda params: _state_around(params, config, mesh, optimizer), params)
    shardings = jax.tree.map(lambda _: replicated(mesh), shapes)._replace(
        params=weights, optimizer=optimizer_shardings(shapes.optimizer, params, weights)
    )
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes, shardings
    )


def state_shardings(config: Config, mesh: Mesh, optimizer: Optimizer = None) -> TrainState:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract_state(config, mesh, optimizer))


def _state_around(params: Params, config: Config, mesh: Mesh, optimizer: Optimizer) -> TrainState:
    tracking = init_tracking(params, config.model) if config.train.track_norms else {}
    # A weak type would not survive a checkpoint, and a resumed run would round otherwise.
    moments = jax.tree.map(_strongly_typed, make_optimizer(config, optimizer).init(params))
    loss_scale = initial_loss_scale(config) if uses_float16(config.model, mesh) else None
    return TrainState(params, moments, tracking, jnp.zeros((), jnp.int32), loss_scale)


def _strongly_typed(leaf: Any) -> Array:
    leaf = jnp.asarray(leaf)
    return leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf
