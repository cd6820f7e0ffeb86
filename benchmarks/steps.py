"""Whole optimizer steps: jaxntp with and without tracking, and PyTorch eager and compiled."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.racing import Result, alone, by_name, race, speed_ratio, spread
from jaxntp.config import Config
from jaxntp.hardware.accelerators import peak_flops
from jaxntp.model.cost import flops_per_token

_PEERS = {"eager": False, "compiled": True}
_SAME_LOSS = {"cpu": 1e-4, "gpu": 2e-2}
"""In nats: float32 on a CPU, bfloat16 on a GPU."""


def compare_steps(name: str, config: Config, device: dict[str, str], rounds: int) -> dict[str, Any]:
    rows, length, platform = config.train.batch_size, config.data.seq_len, device["platform"]
    ids = np.random.default_rng(0).integers(config.model.vocabulary, size=(rows, length + 1), dtype=np.int32)
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder) / "weights.npz"
        settings = alone(by_name("ours:describe_for_peer", config, weights))
        peer = settings, weights, config.train, ids, "cpu" if platform == "cpu" else "cuda"
        contenders = {
            "jaxntp": by_name("ours:training", config, ids, tracking=True),
            "untracked": by_name("ours:training", config, ids, tracking=False),
            **{label: by_name("peer:training", *peer, compiled=compiled) for label, compiled in _PEERS.items()},
        }
        results, failures = race(contenders, rounds, lambda results: require_same_losses(results, _SAME_LOSS[platform]))

    def describe(result: Result) -> dict[str, Any]:
        speed = spread([rows * length / seconds for seconds in result.seconds])
        peak = peak_flops(device["kind"])
        return {
            "tokens_per_second": speed._asdict(),
            "mfu": peak and speed.median * flops_per_token(config.model, length) / peak,
            "peak_bytes": result.peak_bytes,
            "first_step_seconds": result.first_seconds,
            "losses": result.values,
        }

    peer_name = min(_PEERS.keys() & results.keys(), key=lambda label: spread(results[label].seconds).median)
    ratio = speed_ratio(results["jaxntp"], results[peer_name])
    return {
        "name": name,
        "rows": rows,
        "length": length,
        "ratio": ratio.median,
        "ratio_quartiles": ratio[1:],
        "peer": peer_name,
        "tracking_cost": [value - 1 for value in speed_ratio(results["untracked"], results["jaxntp"])],
        "tracking_memory_ratio": results["jaxntp"].peak_bytes / results["untracked"].peak_bytes,
        "contenders": {label: describe(result) for label, result in results.items()},
        "failures": failures,
    }


def require_same_losses(results: dict[str, Result], tolerance: float) -> None:
    """The first loss checks the model and its weights; the second, the gradient and the optimizer."""
    if not {"jaxntp", "untracked"} <= results.keys() or not _PEERS.keys() & results.keys():
        raise SystemExit(f"Only {', '.join(results) or 'nothing'} ran, so there is nothing to compare.")
    for label, result in results.items():
        if not np.allclose(result.values, results["jaxntp"].values, rtol=0, atol=tolerance):
            raise SystemExit(f"{label} has losses {result.values} where jaxntp has {results['jaxntp'].values}.")
