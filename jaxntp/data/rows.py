"""Documents as a fixed table of rows of one length. A row is made when it is asked for."""

from __future__ import annotations

import bisect
import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxntp.batch import Batch
from jaxntp.config.checks import require
from jaxntp.config.data import Packing
from jaxntp.data.store import Documents


class _Segments(NamedTuple):
    """Stretches of documents, in the order in which they fill some rows."""

    counts: np.ndarray
    """How many each row holds."""
    starts: np.ndarray
    """Where the first input of each is in the store."""
    sizes: np.ndarray
    """How many tokens each predicts."""
    documents: np.ndarray
    """The index of each one's document."""


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    length: int
    tokens: int
    """Real predicted tokens, without padding."""
    _count: int
    _ids: np.ndarray
    _segments: Callable[[np.ndarray], _Segments]

    def __len__(self) -> int:
        return self._count

    def take(self, indices: np.ndarray, /) -> Batch:
        """These rows, as NumPy arrays. Index -1 is a row of padding."""
        (counts, starts, sizes, _), is_real = self._layout(indices)
        positions = _count_up(sizes)
        places = starts.repeat(sizes) + positions

        def laid_out(values: np.ndarray) -> np.ndarray:
            array = np.zeros(is_real.shape, np.int32)
            array[is_real] = values
            return array

        return {
            "inputs": laid_out(self._ids[places]),
            "targets": laid_out(self._ids[1:][places]),
            "segment_ids": laid_out((_count_up(counts) + 1).repeat(sizes)),
            "positions": laid_out(positions),
            "weights": is_real.astype(np.float32),
        }

    def owners(self, indices: np.ndarray, /) -> np.ndarray:
        """For each token of `take(indices)`, the index of its document, or -1 for padding."""
        segments, is_real = self._layout(indices)
        owners = np.full(is_real.shape, -1)
        owners[is_real] = segments.documents.repeat(segments.sizes)
        return owners

    def _layout(self, indices: np.ndarray) -> tuple[_Segments, np.ndarray]:
        """What fills these rows, and which of their places it fills."""
        indices = np.asarray(indices, np.int64)
        if ((indices < -1) | (indices >= len(self))).any():
            raise IndexError(f"Row indices must be from -1 to {len(self) - 1}.")
        real = np.flatnonzero(indices >= 0)
        segments, filled = self._segments(indices[real]), np.zeros(len(indices), np.int64)
        filled[real] = np.diff(segments.sizes.cumsum()[segments.counts.cumsum() - 1], prepend=0)
        return segments, np.arange(self.length) < filled[:, None]


def training_rows(documents: Documents, length: int, packing: Packing) -> Rows:
    """`pack` lays the documents end to end and cuts every `length` predictions, so only the last row has padding."""
    _check(length, packing)
    if packing == "truncate":
        return _truncated(documents, length)
    ends = (documents.lengths - 1).cumsum(dtype=np.int64)
    total = documents.tokens - len(documents)

    def segments(rows: np.ndarray) -> _Segments:
        low, high = rows * length, np.minimum((rows + 1) * length, total)
        first = np.searchsorted(ends, low, "right")
        counts = np.searchsorted(ends, high) - first + 1
        chosen = first.repeat(counts) + _count_up(counts)
        begins = ends[chosen] - (documents.lengths[chosen] - 1)
        cut = np.maximum(begins, low.repeat(counts))
        sizes = np.minimum(ends[chosen], high.repeat(counts)) - cut
        return _Segments(counts, documents.starts[chosen] + cut - begins, sizes, chosen)

    return Rows(length, total, -(-total // length), documents.ids, segments)


def scoring_rows(documents: Documents, length: int, packing: Packing) -> Rows:
    """`pack` cuts each document on its own into windows of `length` and fills rows with whole windows.

    So the context of a token, and with it its loss, does not depend on any other document.
    """
    _check(length, packing)
    if packing == "truncate":
        return _truncated(documents, length)
    whole, rest = np.divmod(documents.lengths - 1, length)
    whole_ends = whole.cumsum(dtype=np.int64)
    whole_rows = int(whole.sum(dtype=np.int64))
    members, bounds = _bin_pack(rest, length)

    def segments(rows: np.ndarray) -> _Segments:
        shared = rows >= whole_rows
        bins = rows[shared] - whole_rows
        counts = np.ones(len(rows), np.int64)
        counts[shared] = bounds[bins + 1] - bounds[bins]
        is_rest = shared.repeat(counts)
        chosen, window = np.empty((2, len(is_rest)), np.int64)
        chosen[is_rest] = members[bounds[bins].repeat(counts[shared]) + _count_up(counts[shared])]
        chosen[~is_rest] = np.searchsorted(whole_ends, rows[~shared], "right")
        window[:] = whole[chosen]
        window[~is_rest] += rows[~shared] - whole_ends[chosen[~is_rest]]
        sizes = np.where(is_rest, rest[chosen], length)
        return _Segments(counts, documents.starts[chosen] + window * length, sizes, chosen)

    return Rows(length, documents.tokens - len(documents), whole_rows + len(bounds) - 1, documents.ids, segments)


def _check(length: int, packing: Packing) -> None:
    require(0 < length < 2**31, f"The length of a row is {length}; it must be above 0 and below 2^31.")
    require(packing in ("pack", "truncate"), f"The packing is {packing!r}; it must be pack or truncate.")


def _truncated(documents: Documents, length: int) -> Rows:
    sizes = np.minimum(documents.lengths - 1, length)

    def segments(rows: np.ndarray) -> _Segments:
        return _Segments(np.ones(len(rows), np.int64), documents.starts[rows], sizes[rows], rows)

    return Rows(length, int(sizes.sum(dtype=np.int64)), len(documents), documents.ids, segments)


def _count_up(counts: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)


def _bin_pack(sizes: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the nonzero sizes, bin after bin, and where each bin starts among them."""
    histogram = np.bincount(sizes)
    by_size, taken = sizes.argsort(kind="stable"), histogram.cumsum() - histogram
    members, counts = [np.empty(0, np.int64)], [np.zeros(1, np.int64)]
    for pattern, bins in _patterns(histogram, capacity):
        columns = []
        for size, copies in pattern.items():
            columns.append(by_size[taken[size] : taken[size] + bins * copies].reshape(bins, copies))
            taken[size] += bins * copies
        members.append(np.hstack(columns).ravel())
        counts.append(np.full(bins, sum(pattern.values())))
    return np.concatenate(members), np.concatenate(counts).cumsum()


def _patterns(histogram: np.ndarray, capacity: int) -> Iterator[tuple[dict[int, int], int]]:
    """First-fit decreasing, with all bins of one make-up at once: how many of each size, and how many such bins.

    The work depends on the number of different sizes, not of documents.
    """
    left = collections.Counter({size: count for size, count in enumerate(histogram.tolist()) if size and count})
    sizes = sorted(left)
    while sizes:
        pattern, room, index = {}, capacity, len(sizes)
        while index := bisect.bisect_right(sizes, room, hi=index):
            index -= 1
            size = sizes[index]
            pattern[size] = min(left[size], room // size)
            room -= size * pattern[size]
        bins = min(left[size] // copies for size, copies in pattern.items())
        yield pattern, bins
        for size, copies in pattern.items():
            left[size] -= bins * copies
            if not left[size]:
                sizes.remove(size)
