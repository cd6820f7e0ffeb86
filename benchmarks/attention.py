"""Causal attention alone, forward and backward, against PyTorch's SDPA and, on a GPU, cuDNN."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.racing import Result, by_name, race, speed_ratio, spread

HEAD_DIM = 64
LENGTHS = {"cpu": (512, 2048), "gpu": (512, 2048, 8192)}
DOCUMENTS = (1, 4)
"""In a row."""
_HEADS = {"cpu": 8, "gpu": 16}
_TOKENS = {"cpu": 2048, "gpu": 16_384}
_OURS = {"cpu": ("blocked",), "gpu": ("pallas", "mosaic", "cudnn")}


def compare_attention(length: int, documents: int, platform: str, rounds: int) -> dict[str, Any]:
    """Each ratio is to cuDNN where that ran, and else to SDPA. Ours also compute the largest logit.

    The peers take no segment ids, so each document is a row of its own for them, which is their best case.
    """
    shape = (4, max(1, _TOKENS[platform] // length), length, _HEADS[platform], HEAD_DIM)
    dtype, device = ("float32", "cpu") if platform == "cpu" else ("bfloat16", "cuda")
    contenders = {name: by_name("ours:attention", shape, dtype, name, documents) for name in _OURS[platform]}
    unpacked = (4, shape[1] * documents, length // documents, *shape[3:])
    contenders["sdpa"] = by_name("peer:attention", unpacked, dtype, device)
    results, failures = race(contenders, rounds, _require_same_gradient)
    peer = "cudnn" if "cudnn" in results else "sdpa"
    return {
        "length": length,
        "documents": documents,
        "shape": shape[1:],
        "peer": peer,
        "milliseconds": {name: 1000 * spread(result.seconds).median for name, result in results.items()},
        "ratios": {name: speed_ratio(result, results[peer]).median for name, result in results.items()},
        "failures": failures,
    }


def random_inputs(shape: tuple[int, ...]) -> np.ndarray:
    """q, k, v and the output's gradient, stacked, each (rows, length, heads, head_dim)."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _require_same_gradient(results: dict[str, Result]) -> None:
    values = {name: result.values[0] for name, result in results.items()}
    if "sdpa" not in values or not np.allclose(list(values.values()), values["sdpa"], rtol=2e-2):
        raise SystemExit(f"The implementations disagree on the size of the first key's gradient: {values}")
