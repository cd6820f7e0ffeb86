"""Time jaxntp against PyTorch on this machine's CPU or GPU: `make bench`. docs/results.md has the method."""

from __future__ import annotations

import argparse
import importlib.metadata
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import cases
from benchmarks.attention import DOCUMENTS, LENGTHS, compare_attention
from benchmarks.racing import alone, by_name
from benchmarks.steps import compare_steps

PARTS = ("steps", "attention", "growth")


def measure(parts: Sequence[str], rounds: int, out: Path) -> dict[str, Any]:
    """The report is rewritten after each row, so that a run which is cut short keeps what it measured."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share one GPU
    device = alone(by_name("ours:device"))
    if device["platform"] not in LENGTHS:
        raise SystemExit(f"The peer runs on a CPU or an NVIDIA GPU, not on {device['kind']}.")
    versions = {name: importlib.metadata.version(name) for name in ("jax", "torch", "transformers")}
    report: dict[str, Any] = {"device": device | {"cores": os.cpu_count()}, "versions": versions, "rounds": rounds}
    configs = cases.ON_CPU if device["platform"] == "cpu" else cases.ON_GPU

    def add(part: str, row: dict[str, Any], lines: list[str]) -> None:
        report.setdefault(part, []).append(row)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(report, indent=2) + "\n")
        failures = [f"  {name} did not run: {why}" for name, why in row.get("failures", {}).items()]
        print("", *lines, *failures, sep="\n", flush=True)

    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty  # both sides compile from nothing
        for name, config in configs.items() if "steps" in parts else ():
            row = compare_steps(name, config, device, rounds)
            add("steps", row, _step_lines(row))
    for length, documents in itertools.product(LENGTHS[device["platform"]], DOCUMENTS) if "attention" in parts else ():
        row = compare_attention(length, documents, device["platform"], rounds)
        add("attention", row, _attention_lines(row))
    if "growth" in parts:
        row = _growth(configs, report.get("steps", []))
        add("growth", row, [f"{name}: {json.dumps(value)}" for name, value in row.items()])
    return report


def _growth(configs: dict[str, Any], steps: list[dict[str, Any]]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        by_depth = {layers: alone(by_name("growth:compile_seconds", layers, cache)) for layers in (6, 24)}
        again = alone(by_name("growth:compile_seconds", 6, cache))
    shares: dict[str, dict[str, float]] = {"batch": {}, "tracking": {}, "caps": {}}
    for row in steps:
        step_seconds = row["rows"] * row["length"] / row["contenders"]["jaxntp"]["tokens_per_second"]["median"]
        for part, share in shares.items():
            share[row["name"]] = round(alone(by_name(f"growth:{part}_seconds", configs[row["name"]])) / step_seconds, 5)
    return {
        "compile_seconds_by_layers": {layers: round(seconds, 1) for layers, seconds in by_depth.items()},
        "compile_seconds_from_cache": round(again, 1),
        "scratch_bytes_by_length": {
            length: alone(by_name("growth:scratch_bytes", length)) for length in (512, 2560, 5120)
        },
        "input_share_of_step": shares["batch"],
        "tracking_share_of_step": shares["tracking"],
        "caps_share_of_step": shares["caps"],
    }


def _step_lines(row: dict[str, Any]) -> list[str]:
    lines = [
        f"{row['name']}, {row['rows']} rows of {row['length']}",
        f"  {'':<10}{'tokens/s':>10}{'quartiles':>20}{'MFU':>8}{'peak GB':>9}{'first step, s':>15}{'loss':>10}",
    ]
    for name, side in row["contenders"].items():
        speed, mfu = side["tokens_per_second"], "-" if side["mfu"] is None else f"{side['mfu']:.1%}"
        quartiles = f"{speed['low']:,.0f} to {speed['high']:,.0f}"
        lines.append(
            f"  {name:<10}{speed['median']:>10,.0f}{quartiles:>20}{mfu:>8}{side['peak_bytes'] / 1e9:>9.2f}"
            f"{side['first_step_seconds']:>15.1f}{side['losses'][0]:>10.5f}"
        )
    return [
        *lines,
        "  ratio to PyTorch {}: {:.2f} ({:.2f} to {:.2f})".format(row["peer"], row["ratio"], *row["ratio_quartiles"]),
        "  tracking costs {:.1%} ({:.1%} to {:.1%})".format(*row["tracking_cost"]),
        f"  peak memory with tracking is {row['tracking_memory_ratio']:.2f} x that without",
    ]


def _attention_lines(row: dict[str, Any]) -> list[str]:
    sides = (
        f"  {name:<10}{time:>9.2f} ms{row['ratios'][name]:>7.2f} x {row['peer']}"
        for name, time in row["milliseconds"].items()
    )
    return [
        f"attention, (rows, length, heads, head_dim) = {tuple(row['shape'])}, {row['documents']} documents a row",
        *sides,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender takes (default: 9)")
    parser.add_argument("--out", type=Path, default=Path("build/bench.json"))
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("a spread needs at least 2 rounds")
    measure(args.only, args.rounds, args.out)
    print(f"\nwrote {args.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
