"""How the time and memory of finding near-copies grow with the corpus.

    python -m benchmarks.clustering [--documents 20000 200000]

Three kinds of corpus are measured at both sizes: unrelated documents, ten snapshots of each page, and documents that
are all near-copies of one another. Each has a fresh process. Exits 1 if the cost of a document grows by over half.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.prepare import in_new_process
from jaxntp.data import ByteTokenizer, Documents
from jaxntp.data.store.sketch_files import Sketches, write_sketches

MOST_GROWTH = 1.5
COPIES = {"unrelated": 1, "snapshots": 10, "all alike": 2**62}
_LETTERS, _BATCH = 500, 60


def batches(count: int, copies: int) -> Iterator[Documents]:
    """Pages of random letters, each `copies` times with two letters changed."""
    rng = np.random.default_rng(0)
    for first in range(0, count, _BATCH):
        pages = np.arange(first, min(first + _BATCH, count)) // copies
        originals = np.random.default_rng(pages[0] + 1).integers(97, 123, (_BATCH, _LETTERS), np.uint16)
        ids, rows = originals[pages - pages[0]], np.arange(len(pages))
        ids[rows[:, None], rng.integers(_LETTERS, size=(len(rows), 2))] = rng.integers(97, 123, (len(rows), 2))
        hashes = rng.integers(2**64, size=len(rows), dtype=np.uint64)
        yield Documents(ids.ravel(), hashes, rows * _LETTERS, np.full(len(rows), _LETTERS), 0 * rows)


def measure(count: int, copies: int) -> tuple[float, float, int]:
    """Seconds; the peak of allocated bytes, from a second pass since tracing is slow; and the clusters found."""
    from scipy.sparse import csgraph  # noqa: F401 (so that importing it is not timed)

    with tempfile.TemporaryDirectory() as name:
        start = time.perf_counter()
        write_sketches(Path(name), [batches(count, copies)], ByteTokenizer())
        seconds = time.perf_counter() - start
        tracemalloc.start()
        described = write_sketches(Path(name), [batches(count, copies)], ByteTokenizer())[0]
        peak = tracemalloc.get_traced_memory()[1]
        return seconds, peak, len(np.unique(Sketches.read(Path(name), described).clusters))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=int, nargs=2, default=(20_000, 200_000), metavar=("SMALL", "LARGE"))
    sizes, worst = parser.parse_args().documents, 0.0
    for kind, copies in COPIES.items():
        costs = []
        for count in sizes:
            seconds, peak, clusters = in_new_process(measure, count, copies)
            costs.append(np.array([seconds, peak]) / count)
            print(f"{kind}: {count:,} documents in {clusters:,} clusters, {seconds:.1f} s, {peak / 1e6:.0f} MB")
        growth = costs[1] / costs[0]
        print(f"{kind}: for each document, {growth[0]:.2f} x the time and {growth[1]:.2f} x the memory")
        worst = max(worst, *growth)
    sys.exit(int(worst > MOST_GROWTH))


if __name__ == "__main__":
    main()
