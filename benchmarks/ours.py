"""jaxntp's side of each comparison."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from benchmarks.attention import random_inputs
from benchmarks.cases import ROWS
from benchmarks.racing import Work
from jaxntp.batch import Batch, whole_rows
from jaxntp.config import Config
from jaxntp.kernels import flash_attention
from jaxntp.model.huggingface_config import to_settings
from jaxntp.model.huggingface_weights import to_tensors
from jaxntp.training.cores import use_cores
from jaxntp.training.hardware import choose_execution, choose_microbatch
from jaxntp.training.mesh import build_mesh, place_batch
from jaxntp.training.step import TrainState, init_state, make_step


def device() -> dict[str, str]:
    return {"platform": jax.devices()[0].platform, "kind": jax.devices()[0].device_kind}


def default_step(config: Config) -> tuple[jax.stages.Wrapped, Mesh]:
    """The step that `jaxntp train` would choose here."""
    use_cores(config)
    mesh = build_mesh(config.mesh, config.model)
    execution = choose_execution(config.model, config.data.seq_len, mesh)
    return make_step(config, execution, microbatch=choose_microbatch(config, execution), rows=ROWS), mesh


def describe_for_peer(config: Config, file: Path) -> dict[str, Any]:
    """Write the initial weights under transformers' names, and return the model's config.json."""
    params = init_state(config, build_mesh(config.mesh, config.model)).params
    np.savez(file, **dict(to_tensors(jax.device_get(params), config.model)))
    return to_settings(config.model, config.data.seq_len)


def training(config: Config, ids: np.ndarray, *, tracking: bool) -> Work:
    """Each step puts its batch on the device and, with `tracking`, fetches the metrics of the one before."""
    step, mesh = default_step(config)
    if not tracking:
        step = jax.jit(functools.partial(_untracked, step), donate_argnums=0)
    state, batch, metrics = init_state(config, mesh), whole_rows(ids), None
    jax.block_until_ready(state)

    def once() -> jax.Array:
        nonlocal state, metrics
        unread = metrics
        state, metrics = step(state, place_batch(batch, mesh))
        jax.device_get(unread)
        return metrics["train/loss"]

    return Work(once, _peak_bytes)


def _untracked(step: jax.stages.Wrapped, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Any]]:
    """Nothing reads the norms, so the compiler removes them."""
    after, metrics = step(state, batch)
    return after._replace(tracking=state.tracking), {"train/loss": metrics["train/loss"]}


def attention(shape: tuple[int, ...], dtype: str, implementation: str) -> Work:
    """Forward and backward. `cudnn` is NVIDIA's, through JAX."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Any]:
        if implementation == "cudnn":
            return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn"), None
        return flash_attention(q, k, v, implementation=implementation)

    @jax.jit
    def both_ways(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> tuple[jax.Array, Any]:
        out, backward, largest = jax.vjp(attend, q, k, v, has_aux=True)
        gradients = backward(d_out)
        return jnp.abs(gradients[1][0, 0].astype(jnp.float32)).mean(), (out, gradients, largest)

    arrays = [jnp.asarray(array, dtype) for array in random_inputs(shape)]
    return Work(lambda: both_ways(*arrays)[0], _peak_bytes)


def _peak_bytes() -> int | None:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
