"""Which axes of each leaf form a matrix. The others index a stack of matrices, and a norm keeps them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Inexact

from jaxntp.errors import UserError

Axes = int | Sequence[int]
Stacked = int | Mapping[str, int]
"""How many leading axes are stacked layers: one count for all leaves, or {pattern: count}."""
MatrixAxes = tuple[Axes, Axes] | Mapping[str, tuple[Axes, Axes]] | None
"""(row axes, column axes), counted after the stacked ones: one pair for all leaves, or {pattern: pair}."""
_Value = TypeVar("_Value")


class Tensor(NamedTuple):
    """A leaf in at least float32, with the axes of its rows and of its columns."""

    array: Array
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    def matrices(self) -> Inexact[Array, "*kept rows columns"]:
        """A vector becomes one row, and a scalar a 1 x 1 matrix."""
        shape, kept = self.array.shape, self._kept
        sides = (math.prod(shape[axis] for axis in side) for side in (self.rows, self.columns))
        return self.array.transpose(*kept, *self.rows, *self.columns).reshape(*(shape[axis] for axis in kept), *sides)

    def holding(self, matrices: Inexact[Array, "*kept rows columns"]) -> Tensor:
        """The inverse of `matrices`."""
        order = (*self._kept, *self.rows, *self.columns)
        array = matrices.reshape([self.array.shape[axis] for axis in order])
        return self._replace(array=jnp.moveaxis(array, range(len(order)), order))

    @property
    def _kept(self) -> list[int]:
        return [axis for axis in range(self.array.ndim) if axis not in self.rows + self.columns]


def map_tensors(
    function: Callable[..., Any],
    params: Any,
    stacked: Stacked,
    matrix_axes: MatrixAxes,
    *rest: Any,
    as_laid_out: bool = False,
) -> Any:
    """The tree of `function(leaf, *the same leaf of each tree in rest)`, each leaf read as the two options say."""

    def apply(leaf: Tensor, *others: Array) -> Any:
        return on_any_mesh(
            lambda array, *others: function(leaf._replace(array=array), *others),
            leaf.array,
            *others,
            as_laid_out=as_laid_out,
        )

    leaves, structure = jax.tree.flatten_with_path(params)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
    counts, pairs = _per_leaf("stacked", stacked, names, 0), _per_leaf("matrix_axes", matrix_axes, names, None)
    arrays = [as_inexact(leaf) for _, leaf in leaves]
    tensors = map(_tensor, names, arrays, counts, pairs)
    return jax.tree.unflatten(structure, map(apply, tensors, *map(jax.tree.leaves, rest)))


def on_any_mesh(function: Callable[..., Any], array: Array, *others: Array, as_laid_out: bool = False) -> Any:
    """Explicit mesh axes refuse to reshape, contract or decompose a sharded matrix, so let the compiler decide.

    On such axes the result is replicated, unless it is to be `as_laid_out` as the array is.
    """
    sharding = jax.typeof(array).sharding
    if axes := sharding.mesh.explicit_axes:
        layout = sharding if as_laid_out else NamedSharding(sharding.mesh, P())
        function = jax.sharding.auto_axes(function, axes=axes, out_sharding=layout)
    return function(array, *others)


def as_inexact(leaf: Any) -> Array:
    """bfloat16 cannot hold a long sum. A random key, which an NNX state may contain, counts as zero."""
    array = jnp.asarray(leaf)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jnp.zeros(array.shape, jnp.float32)
    return array if array.dtype in (jnp.float64, jnp.complex64, jnp.complex128) else array.astype(jnp.float32)


def _per_leaf(option: str, given: _Value | Mapping[str, _Value], names: list[str], default: _Value) -> list[_Value]:
    """A pattern matches a leaf's path or one of its parents, and the first to match wins."""
    if not isinstance(given, Mapping):
        return [given] * len(names)

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")

    for pattern in given:
        if not any(matches(name, pattern) for name in names):
            raise UserError(f"The pattern {pattern!r} in `{option}` matches no leaf. Paths look like {names[:3]}.")
    return [next((given[pattern] for pattern in given if matches(name, pattern)), default) for name in names]


def _tensor(name: str, array: Array, stacked: Any, pair: Any) -> Tensor:
    leaf = f"The leaf {name!r} has shape {array.shape}"
    if not isinstance(stacked, int) or not 0 <= stacked <= array.ndim:
        raise UserError(f"{leaf}, so {stacked!r} of its axes cannot be stacked. Use stacked={{pattern: count}}.")
    own = tuple(range(stacked, array.ndim))
    if pair is None:
        return Tensor(array, own[:-1], own[-1:])
    try:
        rows, columns = (tuple(own[axis] for axis in ([side] if isinstance(side, int) else side)) for side in pair)
    except (IndexError, TypeError, ValueError):
        raise UserError(
            f"{leaf} with {stacked} stacked axes, which matrix_axes={pair!r} does not fit. "
            "Use matrix_axes={pattern: (row axes, column axes)}, counted after the stacked axes."
        ) from None
    if len(set(rows + columns)) < len(rows + columns):
        raise UserError(f"matrix_axes={pair!r} names an axis of {name!r} twice. Name each at most once.")
    return Tensor(array, rows, columns)
