"""Time 20 steps of `jaxntp train`, from the command to its report, on a prepared corpus and on one ten times as large.

    python -m benchmarks.short_run [--megabytes 20] [--rounds 3]

Each run has a fresh process and finds its programs compiled. The sizes take turns, and medians are compared. Exits 1
if the larger takes over 1.5 times as long.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.prepare import write_text

MOST_SLOWDOWN = 1.5


def seconds(cache: Path, *words: object) -> float:
    start, environment = time.perf_counter(), os.environ | {"JAXNTP_CACHE": os.fspath(cache)}
    subprocess.run([sys.executable, "-m", "jaxntp", *map(str, words)], env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=20, help="of text in the smaller corpus")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    times: dict[float, list[float]] = {args.megabytes: [], 10 * args.megabytes: []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for size in times:
            write_text(folder / "text.jsonl", size, 1000)
            seconds(folder / "cache", "prepare", folder / "text.jsonl", "--out", folder / f"corpus-{size}")
        for turn in range(args.rounds + 1):  # the first compiles
            for size, taken in times.items():
                places = "--data", folder / f"corpus-{size}", "--out", folder / f"run-{size}-{turn}"
                taken.append(seconds(folder / "cache", "train", "train.steps=20", *places))
    small, large = (statistics.median(taken[1:]) for taken in times.values())
    print(f"{args.megabytes:g} MB: {small:.1f} s. Ten times that: {large:.1f} s, or {large / small:.2f} x.")
    sys.exit(large / small > MOST_SLOWDOWN)


if __name__ == "__main__":
    main()
