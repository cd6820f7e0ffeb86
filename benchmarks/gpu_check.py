"""Everything that only a GPU can tell: `python -m benchmarks.gpu_check`, from a checkout, with nothing installed.

Every kernel against the reference, a short training run on real text, then the benchmark's GPU rows. It needs only
jax, flax, optax, orbax, sentencepiece, torch and transformers. Exits 1 if a check fails.
"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from benchmarks.racing import alone, by_name
from benchmarks.run import measure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check.json"))
    parser.add_argument("--checks-only", action="store_true", help="leave out the timings")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if (device := alone(by_name("ours:device")))["platform"] != "gpu":
        parser.error(f"JAX sees no GPU, only {device['kind']}. Install the [cuda] extra.")

    # A process for each kernel, since one that faults takes its CUDA context with it.
    names = "blocked", "triton", "mosaic", "cudnn"
    report = {"kernels": {name: alone(by_name("checks:kernel", name)) for name in names}}
    report["training"] = alone(by_name("checks:training"))
    print(json.dumps(report, indent=2), flush=True)
    if not args.checks_only:
        measure(("steps", "attention"), 3, args.out, report)
    wrong = any(verdict.startswith("FAILED") for shapes in report["kernels"].values() for verdict in shapes.values())
    return int(wrong or not report["training"]["passed"])


if __name__ == "__main__":
    raise SystemExit(main())
