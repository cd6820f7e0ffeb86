"""Choose what a config leaves to the machine: the type of products, the attention kernel, the microbatch."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxntp.config import Config, ModelConfig
from jaxntp.config.checks import require
from jaxntp.kernels import choose_attention
from jaxntp.model.decoder import count_params
from jaxntp.model.execution import Execution

_CPU_TOKENS = 512
"""A CPU is fastest when a pass's activations stay in its caches. A wide model takes more, to repay its weights."""
_ACCELERATOR_TOKENS = 65_536
_ASSUMED_MEMORY = 16 * 2**30


def choose_execution(model: ModelConfig, length: int, mesh: Mesh, *, check: bool = True) -> Execution:
    """On an accelerator this also checks the kernel against the reference, unless `check` is false."""
    device = mesh.local_devices[0]
    dtype = choose_dtype(model, device)
    shards = mesh.shape["tensor"]
    choice = choose_attention(
        model.attention,
        length=length,
        heads=model.heads // shards,
        kv_heads=model.key_heads // shards,
        head_dim=model.key_width,
        value_dim=model.value_width,
        dtype=dtype,
        device=device,
        check=check,
    )
    return Execution(choice.implementation, dtype, mesh)


def choose_dtype(model: ModelConfig, device: Any) -> Any:
    if model.dtype != "auto":
        return jnp.dtype(model.dtype)
    # NVIDIA GPUs multiply bfloat16 from compute capability 8 (Ampere). AMD's report a name such as gfx942.
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    lacks_bfloat16 = device.platform == "cpu" or (generation.isdigit() and int(generation) < 8)
    return jnp.dtype(jnp.float32 if lacks_bfloat16 else jnp.bfloat16)


def check_batch(config: Config, mesh: Mesh) -> None:
    shards = Execution(mesh=mesh).row_shards
    for name, rows in (("batch_size", config.train.batch_size), ("microbatch_size", config.train.microbatch_size)):
        require(
            (rows or 0) % shards == 0,
            f"train.{name} ({rows}) is not a multiple of mesh.data x mesh.fsdp ({shards}), the number of devices "
            "that share the rows. Change one of them.",
        )


def choose_microbatch(config: Config, execution: Execution, memory: int | None = None) -> int:
    """Rows in one pass, over all devices: the largest divisor of the batch that suits the device."""
    if config.train.microbatch_size is not None:
        return config.train.microbatch_size
    per_device = config.train.batch_size // execution.row_shards
    most = rows_per_pass(config.model, config.data.seq_len, execution, memory)
    return execution.row_shards * max(rows for rows in range(1, most + 1) if per_device % rows == 0)


def rows_per_pass(model: ModelConfig, length: int, execution: Execution, memory: int | None = None) -> int:
    """How many rows one device takes at once. `memory` is its bytes; by default the device is asked."""
    mesh = execution.mesh
    assert mesh is not None
    if memory is None and mesh.devices.flat[0].platform == "cpu":
        return max(1, max(_CPU_TOKENS, 2 * model.width) // length)
    memory = memory or (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)
    # Activations get half of what the weights leave, since the estimate is rough.
    free = memory - estimate_memory(model, execution, 0)
    tokens = min(_ACCELERATOR_TOKENS, free // 2 // activation_bytes(model, execution))
    return max(1, tokens // length)


def estimate_memory(model: ModelConfig, execution: Execution, tokens: int) -> int:
    """Roughly the most bytes that a step holds on a device that takes `tokens` tokens in a pass."""
    assert execution.mesh is not None
    shards = execution.mesh.shape["fsdp"] * execution.mesh.shape["tensor"]
    # Weights, two moments, a gradient and its running sum.
    return 20 * count_params(model) // shards + tokens * activation_bytes(model, execution)


def activation_bytes(model: ModelConfig, execution: Execution) -> int:
    """Roughly what the backward pass keeps on a device for each token."""
    tensor = 1 if execution.mesh is None else execution.mesh.shape["tensor"]
    split = 2 * model.heads * (2 * model.key_width + model.value_width) + 6 * model.hidden_width
    layer = 4 * 6 * model.width + jnp.dtype(execution.dtype).itemsize * split // tensor
    return model.layers * 4 * model.width + 2 * layer if model.remat else model.layers * layer
