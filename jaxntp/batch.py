"""The rows that the data layer hands to a model."""

from typing import Any, NotRequired, TypedDict

import numpy as np


class Batch(TypedDict):
    """Entries are NumPy or JAX arrays of shape (rows, length)."""

    inputs: Any
    """int32 token ids."""
    targets: Any
    """int32: the token that follows each input."""
    segment_ids: Any
    """int32: tokens attend only within a run of one id. 0 is padding."""
    positions: Any
    """int32, from 0 in each segment."""
    weights: Any
    """float32 loss weight of each target. 0 on padding."""
    text_weights: NotRequired[Any]
    """float32: 1 for each target that counts toward bits per byte. Only `eval` adds it."""
    seeds: NotRequired[Any]
    """uint32, of shape (rows, 2): each row's random key. Only a train step with dropout adds it."""


def whole_rows(ids: np.ndarray) -> Batch:
    """A document a row, from ids of shape (rows, length + 1)."""
    ones = np.ones_like(ids[:, 1:])
    positions = ones.cumsum(1, np.int32) - 1
    weights = ones.astype(np.float32)
    return Batch(inputs=ids[:, :-1], targets=ids[:, 1:], segment_ids=ones, positions=positions, weights=weights)
