"""optax's Muon on a mesh: the momentum lies as the weights do, and one device orthogonalizes each whole matrix."""

from __future__ import annotations

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxntp.model.execution import Execution

_STACKED = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
_AS_STORED = P(None, "fsdp", "tensor")
_SPLIT_AXES = {"fsdp": 1, "tensor": 2}

Stack = Float[Array, "matrices width other"]


def moves(names: P) -> bool:
    """Whether Muon moves a weight with these axes."""
    return "layers" in names and "width" in names


def scale_by_muon(axes: Any, momentum: float, execution: Execution) -> optax.GradientTransformation:
    """Nesterov momentum, five Newton-Schulz steps, and a factor of sqrt(max(1, outputs / inputs)).

    `axes` names each weight's axes. A matrix is one layer's, with all its heads together.
    """
    names = dict(jax.tree.leaves_with_path(axes))

    def writes(path: Any) -> bool:
        return names[path][-1] == "width"

    def numbers(weights: Any) -> Any:
        def of(path: Any, weight: Array) -> optax.contrib.MuonDimensionNumbers:
            first_output = weight.ndim - 1 if writes(path) else 2
            return optax.contrib.MuonDimensionNumbers(range(1, first_output), range(first_output, weight.ndim))

        return jax.tree.map_with_path(of, weights)

    # With no Newton-Schulz step, this is the part that needs no whole matrix.
    averaging = optax.contrib.scale_by_muon(ns_steps=0, beta=momentum, weight_dimension_numbers=numbers)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        averages, state = averaging.update(gradient, state)
        # Orthogonalizing commutes with transposing, so every matrix can have the stream's width first.
        stacks = {
            path: (jnp.moveaxis(x, -1, 1) if writes(path) else x).reshape(
                len(x), x.shape[-1 if writes(path) else 1], -1
            )
            for path, x in jax.tree.leaves_with_path(averages)
        }
        of_shape = collections.defaultdict(list)
        results: dict[Any, Stack] = {}
        for path, stack in stacks.items():
            of_shape[stack.shape].append(path)
        for paths in of_shape.values():
            joined = _orthogonalized(jnp.concatenate([stacks[path] for path in paths]), execution)
            results |= zip(paths, jnp.split(joined, len(paths)), strict=True)

        def as_weight(path: Any, like: Array) -> Array:
            stack = results[path].mT if writes(path) else results[path]
            return (stack.astype(like.dtype) * math.sqrt(max(1, stack.shape[2] / stack.shape[1]))).reshape(like.shape)

        return jax.tree.map_with_path(as_weight, averages), state

    return optax.GradientTransformation(averaging.init, update)


@jax.named_scope("muon")
def _orthogonalized(stack: Stack, execution: Execution) -> Stack:
    """The devices trade their parts of all matrices for the whole of a few. Matrices of zeros even out the shares."""
    mesh = execution.spread_over

    def on_device(parts: Stack) -> Stack:
        assert mesh is not None
        count, copies = len(parts), mesh.shape["data"]
        parts = jnp.pad(parts, [(0, -count % mesh.size), (0, 0), (0, 0)])
        own = parts.reshape(copies, -1, *parts.shape[1:])[jax.lax.axis_index("data")]
        splits = [(name, axis) for name, axis in _SPLIT_AXES.items() if mesh.shape[name] > 1]
        for name, axis in splits:
            own = jnp.concatenate(_traded(jnp.split(own, mesh.shape[name]), name), axis)
        own = _newton_schulz(own)
        for name, axis in reversed(splits):
            own = jnp.concatenate(_traded(jnp.split(own, mesh.shape[name], axis), name))
        return (jax.lax.all_gather(own, "data", tiled=True) if copies > 1 else own)[:count]

    stack = stack.astype(execution.dtype)
    return execution.on_each_device(on_device if mesh else _newton_schulz, _AS_STORED, _AS_STORED)(stack)


def _traded(pieces: list[Array], name: str) -> list[Array]:
    """A piece to each device along that axis, and one from each. Flat, because XLA's CPU fails on unlike layouts."""
    received = jax.lax.all_to_all(jnp.stack(pieces).ravel(), name, 0, 0, tiled=True)
    return list(received.reshape(len(pieces), *pieces[0].shape))


def _newton_schulz(stack: Stack) -> Stack:
    """optax's public way to it is a Muon with no momentum."""
    muon = optax.contrib.scale_by_muon(beta=0, nesterov=False, weight_dimension_numbers=_STACKED)
    with jax.default_matmul_precision("highest" if stack.dtype == jnp.float32 else "default"):
        return jnp.asarray(muon.update(stack, muon.init(stack))[0])
