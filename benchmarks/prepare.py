"""Measure `jaxntp prepare`: peak memory and time at two sizes, and speed on one core, on all, and beside two peers.

    python benchmarks/prepare.py [--megabytes 50 500] [--tokenizer T] [--characters 1000]

The text is JSON Lines of distinct passages from the standard library. Each size is prepared in a fresh process. The
peers have the same tokenizer and the smaller text: its library's own batch encode, on text already in memory, and
`datasets.map`, on a dataset already loaded, with the better of threads and processes. All take turns, and medians are
compared. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import functools
import json
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from jaxntp.config import DataConfig
from jaxntp.data import load_tokenizer, prepare
from jaxntp.data.readers.sources import Text
from jaxntp.machine import cores

BARE_BATCH_CHARACTERS = 4_000_000
MOST_MEGABYTES, MOST_BYTES_PER_DOCUMENT, MOST_SLOWDOWN, LEAST_RATIO = 1000, 400, 1.25, 0.8
LEAST_SHARE_OF_CORES = 0.85


def write_text(path: Path, megabytes: float, characters: int) -> None:
    library = "\n".join(document.text for document in Text((), DataConfig()).documents("reading"))
    rng, written = random.Random(0), 0
    with path.open("wb") as file:
        while written < megabytes * 1e6:
            start = rng.randrange(len(library))
            passage = f"{written} {library[start : start + rng.randint(1, 2 * characters)]}"
            written += file.write(json.dumps({"text": passage}).encode() + b"\n")


def measure_prepare(path: Path, out: Path, spec: str | int, one_core: bool = False) -> dict[str, float]:
    """Everything from the file to the finished store; loading a given tokenizer is left out on both sides."""
    if one_core:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    tokenizer = load_tokenizer(spec) if isinstance(spec, str) else spec
    start = time.perf_counter()
    store = prepare([os.fspath(path)], out, DataConfig(), tokenizer)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    counts = {key: store.manifest[key] for key in ("documents", "tokens")}
    return {"seconds": seconds, "peak_megabytes": peak / 1e6, **counts}


def bare_encoder(spec: str, threads: int) -> Callable[[list[str]], Any]:
    tokenizer = load_tokenizer(spec)
    if tokenizer.kind == "sentencepiece":
        import sentencepiece

        processor = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model)
        return functools.partial(processor.encode, num_threads=threads)
    import tokenizers

    backend = tokenizers.Tokenizer.from_buffer(tokenizer.model)
    return lambda texts: [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


def measure_map(path: Path, spec: str, processes: int) -> float:
    import datasets

    datasets.disable_progress_bars()
    os.environ["TOKENIZERS_PARALLELISM"] = str(processes == 1)
    encode = bare_encoder(spec, cores() // processes)
    with tempfile.TemporaryDirectory() as cache:
        dataset = datasets.Dataset.from_json(os.fspath(path), cache_dir=cache)
        options = {"batched": True, "remove_columns": ["text"], "num_proc": processes if processes > 1 else None}
        start = time.perf_counter()
        dataset.map(lambda batch: {"input_ids": encode(batch["text"])}, **options)
        return time.perf_counter() - start


def measure_bare(path: Path, spec: str) -> float:
    encode = bare_encoder(spec, cores())
    texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    size = max(BARE_BATCH_CHARACTERS * len(texts) // sum(map(len, texts)), 1)
    start = time.perf_counter()
    for first in range(0, len(texts), size):
        encode(texts[first : first + size])
    return time.perf_counter() - start


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that a peak of memory is that of one measurement."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    small, large = paths = folder / "small.jsonl", folder / "large.jsonl"
    for path, megabytes in zip(paths, args.megabytes, strict=True):
        in_new_process(write_text, path, megabytes, args.characters)
    spec, with_training = args.tokenizer, None
    if spec is None:
        with_training = in_new_process(measure_prepare, small, folder / "trained", args.vocab_size)
        spec = os.fspath(folder / "trained")
    bare, runs, alone, mapped = [], [], [], {1: [], cores(): []}
    for repeat in range(args.repeats):
        bare.append(in_new_process(measure_bare, small, spec))
        runs.append(in_new_process(measure_prepare, small, folder / f"small-{repeat}", spec))
        alone.append(in_new_process(measure_prepare, small, folder / f"alone-{repeat}", spec, True)["seconds"])
        for processes, times in mapped.items():
            times.append(in_new_process(measure_map, small, spec, processes))
    at_small = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    at_large = in_new_process(measure_prepare, large, folder / "large", spec)
    added = {key: at_large[key] - at_small[key] for key in at_small}
    return {
        "cores": cores(),
        "tokenizer": args.tokenizer or f"trained, {args.vocab_size} tokens",
        "characters_per_document": args.characters,
        "small": {"megabytes": args.megabytes[0], **at_small},
        "large": {"megabytes": args.megabytes[1], **at_large},
        "small_with_tokenizer_training": with_training,
        "bare_seconds": statistics.median(bare),
        "ratio_to_bare": statistics.median(bare) / at_small["seconds"],
        "ratio_to_one_core": statistics.median(alone) / at_small["seconds"],
        "ratio_to_datasets_map": min(map(statistics.median, mapped.values())) / at_small["seconds"],
        "bytes_per_added_document": 1e6 * added["peak_megabytes"] / added["documents"],
        "slowdown_per_byte": at_large["seconds"] / at_small["seconds"] * args.megabytes[0] / args.megabytes[1],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs=2, default=(50, 500), metavar=("SMALL", "LARGE"))
    parser.add_argument("--tokenizer", help="a SentencePiece or Hugging Face tokenizer (default: train one)")
    parser.add_argument("--vocab-size", type=int, default=6400, help="of the trained tokenizer")
    parser.add_argument("--characters", type=int, default=1000, help="the mean length of a document")
    parser.add_argument("--repeats", type=int, default=3, help="at the smaller size")
    args = parser.parse_args()
    if args.tokenizer == "bytes":
        parser.error("bytes has no library to compare with; name a SentencePiece or Hugging Face tokenizer")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAXNTP_CACHE"] = folder
        result = measure(Path(folder), args)
    result["met"] = {
        "memory": result["large"]["peak_megabytes"] < MOST_MEGABYTES,
        "memory_growth": result["bytes_per_added_document"] <= MOST_BYTES_PER_DOCUMENT,
        "linear_time": result["slowdown_per_byte"] <= MOST_SLOWDOWN,
        "throughput": result["ratio_to_bare"] >= LEAST_RATIO,
        "cores": result["ratio_to_one_core"] >= LEAST_SHARE_OF_CORES * result["cores"],
        "datasets_map": result["ratio_to_datasets_map"] >= 1,
    }
    print(json.dumps(result, indent=2))
    return 0 if all(result["met"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
