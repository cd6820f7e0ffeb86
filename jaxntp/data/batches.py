"""Training batches as a pure function of the step."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from jaxntp.batch import Batch
from jaxntp.data.mixture import Mixture
from jaxntp.data.rows import Rows

_READ_AHEAD = 4


def training_batches(
    rows: Rows | Mixture, *, batch_size: int, seed: int, limit: int | None = None, part: slice = slice(None)
) -> Callable[[int], Batch]:
    """A function from a step, counted from 0, to the rows `part` of that step's global batch. Only those are read.

    Each epoch has its own order. Once `limit` rows have been given in all, the remaining rows are padding.
    Any step may be asked for at any time. While steps are asked for in order, a thread prefetches the next few.
    """
    offsets, mixture = np.arange(batch_size)[part], rows if isinstance(rows, Mixture) else Mixture([rows], [1])

    def read(step: int) -> Batch:
        return mixture.take(step * batch_size + offsets, seed=seed, limit=limit)

    reader = ThreadPoolExecutor(1, "prefetch")
    prefetched: dict[int, Future[Batch]] = {}
    expected: int | None = None

    def batch_at(step: int) -> Batch:
        nonlocal expected
        in_order, expected = step == expected, step + 1
        if not in_order:
            prefetched.clear()
            return read(step)
        for upcoming in range(step + len(prefetched), step + _READ_AHEAD + 1):
            prefetched[upcoming] = reader.submit(read, upcoming)
        return prefetched.pop(step).result()

    return batch_at
