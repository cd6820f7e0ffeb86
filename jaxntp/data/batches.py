"""Training batches as a pure function of the step."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from jaxntp.batch import Batch
from jaxntp.data.mixing import Mixture
from jaxntp.data.rows import Rows
from jaxntp.root_logger import root_logger_kept

_STEPS = 2**40
"""More than any run takes; Grain wants a length."""
_READ_AHEAD = 4


def training_batches(
    rows: Rows | Mixture, *, batch_size: int, seed: int, limit: int | None = None, part: slice = slice(None)
) -> Callable[[int], Batch]:
    """From a step, counted from 0, to the rows `part` of that step's global batch. Only those are read.

    The steps walk through one epoch after another, each in its own order. Past `limit` rows in all, rows are padding.
    Steps that are asked for in order are read ahead; any step may be asked for at any time.
    """
    with root_logger_kept():
        import grain

    offsets, mixture = np.arange(batch_size)[part], rows if isinstance(rows, Mixture) else Mixture([rows], [1])

    def read(step: int) -> Batch:
        return mixture.take(step * batch_size + offsets, seed=seed, limit=limit)

    ahead: Iterator[Batch] | None = None
    expected: int | None = None

    def batch_at(step: int) -> Batch:
        nonlocal ahead, expected
        in_order, expected = step == expected, step + 1
        if not in_order:
            ahead = None
            return read(step)
        if ahead is None:
            options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=_READ_AHEAD)
            ahead = iter(grain.MapDataset.range(step, _STEPS).map(read).to_iter_dataset(options))
        return next(ahead)

    return batch_at
