"""Build the (data, fsdp, tensor) device mesh, and the shardings of the weights and of a batch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxntp.batch import Batch
from jaxntp.config import MeshConfig, ModelConfig
from jaxntp.config.checks import require
from jaxntp.model import interface
from jaxntp.model.custom import CustomModel
from jaxntp.model.decoder import Params, param_axes, param_shapes
from jaxntp.model.sharding import MESH_AXES, spec, weight_sharding

_log = logging.getLogger(__name__)


def build_mesh(config: MeshConfig, model: ModelConfig | CustomModel, devices: Sequence[Any] | None = None) -> Mesh:
    """The mesh that `config` asks for, if the devices and the model's shape allow it."""
    devices = list(devices or jax.devices())
    one_host = len({device.process_index for device in devices}) == 1
    layout = abstract_mesh(config, model, len(devices), one_host=one_host)
    if layout.size < len(devices):
        _log.info("the mesh uses %d of %d devices", layout.size, len(devices))
    grid = mesh_utils.create_device_mesh(layout.axis_sizes, devices[: layout.size], allow_split_physical_axes=True)
    return Mesh(grid, layout.axis_names, axis_types=layout.axis_types)


def abstract_mesh(
    config: MeshConfig, model: ModelConfig | CustomModel, devices: int, *, one_host: bool
) -> AbstractMesh:
    """The mesh's axes, without devices. Only on one host may an explicit `mesh.data` leave some idle."""
    per_copy = config.fsdp * config.tensor
    shape = (config.data or max(1, devices // per_copy), config.fsdp, config.tensor)
    used = shape[0] * per_copy
    require(
        used == devices or (used < devices and config.data is not None and one_host),
        f"mesh.data x mesh.fsdp x mesh.tensor is {' x '.join(map(str, shape))} = {used}, "
        f"but the number of devices is {devices}. Make them equal.",
    )
    if isinstance(model, ModelConfig):
        _require_divisible(model, config)
    return AbstractMesh(shape, MESH_AXES, axis_types=(AxisType.Auto,) * 3)


def _require_divisible(model: ModelConfig, config: MeshConfig) -> None:
    for name, size, axis, parts in (
        ("width", model.width, "fsdp", config.fsdp),
        ("heads", model.heads, "tensor", config.tensor),
        ("kv_heads", model.key_heads, "tensor", config.tensor),
        ("mlp_width", model.hidden_width, "tensor", config.tensor),
    ):
        require(size % parts == 0, f"model.{name} ({size}) is not a multiple of mesh.{axis} ({parts}). Change one.")


def param_shardings(model: ModelConfig | CustomModel, mesh: Mesh) -> Params:
    if isinstance(model, CustomModel):
        return interface.param_shardings(model.module, mesh, model.length)
    shapes, axes = param_shapes(model), param_axes(model)
    return jax.tree.map(lambda weight, names: weight_sharding(weight.shape, tuple(names), mesh), shapes, axes)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P())


def row_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, spec("batch"))


def host_rows(mesh: Mesh, rows: int) -> slice:
    """The part of a global batch that this host reads. Hosts that differ only along `tensor` read the same part."""
    starts: dict[int, set[int]] = {}
    parts: Any = row_sharding(mesh).devices_indices_map((rows,))
    for device, (part,) in parts.items():
        starts.setdefault(device.process_index, set()).add(part.start or 0)
    groups = sorted({tuple(sorted(own)) for own in starts.values()})
    require(
        sum(map(len, groups)) == len(set().union(*groups)),
        "This mesh splits the hosts unevenly. Make mesh.tensor a divisor or a multiple of a host's devices.",
    )
    rank, share = groups.index(tuple(sorted(starts[jax.process_index()]))), rows // len(groups)
    return slice(rank * share, (rank + 1) * share)


def place_batch(batch: Batch, mesh: Mesh) -> Batch:
    """The global batch, from each host's `host_rows` of it."""
    return jax.make_array_from_process_local_data(row_sharding(mesh), batch)
