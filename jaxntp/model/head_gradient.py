"""The training loss and its gradients, taken while a chunk's logits exist, so none is stored or computed twice.

A step opens the head once, adds each microbatch to it and closes it. In between, every device keeps its own copy of the
matrix and its own sums, so the matrix is gathered once a step and its gradient is scattered once. Only a
device that is short of memory does both for each microbatch.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxntp.batch import Batch
from jaxntp.model.block import Stream
from jaxntp.model.execution import ROW_AXES, Execution
from jaxntp.model.matmul import product

_COLUMNS = 128
"""Matrix units want the vocabulary in multiples of this."""
_LOWEST = float(jnp.finfo(jnp.float32).min)
"""The logit of a padded column. Two infinite ones would have no difference."""
_OWN = P((*ROW_AXES, "tensor"))
_STORED = P("tensor", "fsdp")


class Sums(NamedTuple):
    """Over the tokens that a device has seen, and its part of the vocabulary."""

    loss: Float[Array, "devices"]
    by_matrix: Float[Array, "devices*columns width"]


@jax.named_scope("loss")
def open_head(output: Float[Array, "vocab width"], execution: Execution) -> tuple[Array, Sums]:
    """Each device's part of the vocabulary, padded and in the type of the products, and sums of nothing."""

    def on_device(stored: Array) -> tuple[Array, Sums]:
        matrix = _padded(stored.astype(execution.dtype), _COLUMNS)
        matrix = _gathered(matrix, execution) if execution.hold_head else matrix
        return matrix, Sums(jnp.zeros(1), jnp.zeros(matrix.shape))

    return execution.on_each_device(on_device, _STORED, _OWN)(_padded(output, execution.tensor_shards))


@jax.named_scope("loss")
def add_rows(
    matrix: Array, sums: Sums, hidden: Stream, batch: Batch, vocabulary: int, execution: Execution
) -> tuple[Sums, Stream]:
    """The sums with these rows' weighted losses, and the gradient of those with respect to `hidden`."""
    share = math.ceil(vocabulary / execution.tensor_shards)

    def on_device(matrix: Array, sums: Sums, *per_token: Array) -> tuple[Sums, Stream]:
        first = share * jax.lax.axis_index("tensor") if execution.tensor_shards > 1 else 0
        real_columns = jnp.minimum(share, vocabulary - first)
        padded = len(matrix) * execution.tensor_shards > vocabulary

        def add_chunk(sums: Sums, chunk: list[Array]) -> tuple[Sums, Array]:
            hidden, targets, weights = chunk
            logits = product("td,vd->tv", hidden, matrix, execution.dtype, jnp.float32)
            if padded:
                logits = jnp.where(jnp.arange(len(matrix)) < real_columns, logits, _LOWEST)
            losses, by_logits = _cross_entropy(logits, targets - first, real_columns, execution)
            by_logits *= weights[:, None]
            by_hidden = product("tv,vd->td", by_logits, matrix, execution.dtype, jnp.float32)
            by_matrix = sums.by_matrix + execution.outer(by_logits, hidden)
            return Sums(sums.loss + (losses * weights).sum(), by_matrix), by_hidden

        rows, length, width = per_token[0].shape
        # A power of two, which divides the usual batches and so needs no padding.
        count = 1 << (math.ceil(rows * length * len(matrix) / execution.logits_per_chunk) - 1).bit_length()
        size = math.ceil(rows * length / count)
        chunks = [_padded(x.reshape(-1, *x.shape[2:]), size).reshape(-1, size, *x.shape[2:]) for x in per_token]
        sums, by_hidden = jax.lax.scan(add_chunk, sums, chunks)
        by_hidden = by_hidden.reshape(-1, width)[: rows * length].reshape(rows, length, width)
        return sums, jax.lax.psum(by_hidden, "tensor") if execution.tensor_shards > 1 else by_hidden

    def letting_go(part: Array, sums: Sums, *per_token: Array) -> tuple[Sums, Stream]:
        matrix = _gathered(part, execution)
        (loss, by_matrix), by_hidden = on_device(matrix, Sums(sums.loss, jnp.zeros(matrix.shape)), *per_token)
        # The barrier frees the whole gradient before the backward pass starts.
        return jax.lax.optimization_barrier((Sums(loss, sums.by_matrix + _scattered(by_matrix, execution)), by_hidden))

    by_row = P(ROW_AXES)
    add = execution.on_each_device(
        on_device if execution.hold_head else letting_go, (_OWN, _OWN, by_row, by_row, by_row), (_OWN, by_row)
    )
    return add(matrix, sums, hidden.astype(execution.dtype), batch["targets"], batch["weights"])


@jax.named_scope("loss")
def close_head(sums: Sums, vocabulary: int, execution: Execution) -> tuple[Float[Array, ""], Array]:
    """The loss, and its gradient with respect to the stored matrix."""

    def on_device(sums: Sums) -> tuple[Array, Array]:
        loss, by_matrix = sums
        by_matrix = _scattered(by_matrix, execution) if execution.hold_head else by_matrix
        if execution.spread_over is not None:
            loss = jax.lax.psum(loss, ROW_AXES)
            if execution.spread_over.shape["data"] > 1:
                by_matrix = jax.lax.psum(by_matrix, "data")
        return loss[0], by_matrix[: math.ceil(vocabulary / execution.tensor_shards)]

    loss, by_matrix = execution.on_each_device(on_device, _OWN, (P(), _STORED))(sums)
    return loss, by_matrix[:vocabulary]


def _cross_entropy(
    logits: Float[Array, "tokens columns"], targets: Int[Array, "tokens"], real_columns: Array, execution: Execution
) -> tuple[Float[Array, "tokens"], Array]:
    """Each target's loss, and its gradient with respect to the logits. A target may be among another device's."""
    columns = jnp.arange(logits.shape[1])
    here = (targets >= 0) & (targets < real_columns)
    chosen = jnp.where(here, jnp.take_along_axis(logits, targets[:, None], 1)[:, 0], 0)
    if execution.platform == "gpu":
        top, total = _top_and_total(logits)
    else:
        top = logits.max(1)
        total = jnp.exp(logits - top[:, None]).sum(1)
    if execution.tensor_shards > 1:
        own_top, top = top, jax.lax.pmax(top, "tensor")
        chosen, total = jax.lax.psum((chosen, total * jnp.exp(own_top - top)), "tensor")
    probabilities = jnp.exp(logits - top[:, None]) * (1 / total)[:, None]
    return jnp.log(total) + (top - chosen), probabilities - (columns == jnp.where(here, targets, -1)[:, None])


def _top_and_total(logits: Float[Array, "tokens columns"]) -> tuple[Array, Array]:
    """Each row's maximum m and its sum of exp(logit - m), in one pass. A GPU has arithmetic to spare for that."""

    def merge(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        ratio = jnp.exp(-jnp.abs(left[0] - right[0]))
        total = jnp.where(left[0] >= right[0], left[1] + ratio * right[1], right[1] + ratio * left[1])
        return jnp.maximum(left[0], right[0]), total

    return jax.lax.reduce((logits, jnp.ones_like(logits)), (jnp.float32(_LOWEST), jnp.float32(0)), merge, (1,))


def _gathered(part: Array, execution: Execution) -> Array:
    return part if execution.spread_over is None else jax.lax.all_gather(part, "fsdp", axis=1, tiled=True)


def _scattered(x: Array, execution: Execution) -> Array:
    return x if execution.spread_over is None else jax.lax.psum_scatter(x, "fsdp", scatter_dimension=1, tiled=True)


def _padded(x: Array, multiple: int) -> Array:
    return jnp.pad(x, [(0, -len(x) % multiple)] + [(0, 0)] * (x.ndim - 1))
