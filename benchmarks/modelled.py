"""Compile the train step for an H100 without one, and model its cost. Nothing is run, so nothing here is measured.

Each operation takes the longer of its FLOPs at the card's peak and its bytes at the card's bandwidth. Launching an
operation and waiting for another device take no time. It needs jaxntp[cuda]; docs/results.md has the method.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import cases
from benchmarks.hlo_costs import Operation, operations
from jaxntp.cli.output import print_table, stdout
from jaxntp.config import Config
from jaxntp.config.loading import build_config, load_config, parse_overrides
from jaxntp.hardware.accelerators import ACCELERATORS, H100_BANDWIDTH
from jaxntp.hardware.compilers import overlap_collectives
from jaxntp.model.cost import attention_flops_per_token
from jaxntp.preflight.plan_targets import Target, find_target, has_compiler, keep_compilers_offline

LABEL = "A model from the compiled program, not a measurement"
TARGETS = {"gpt2-124m": "h100-1", "minintp-4": "h100-1", "llama-1b": "h100-8", "fast-124m": "h100-1"}
_SCOPES = ("loss", "optimizer", "tracking")
_PARTS = {"product": "layers' products", "kernel": "attention kernels", "copy": "copies", "collective": "collectives"}
_FIGURES = ("traffic_bytes", "communicated_bytes", "flops", "launches", "modelled_seconds")


def model_step(config: Config, target: Target) -> dict[str, Any]:
    """Of the step that `train` would choose on `target`. Figures are those of one device."""
    from jaxntp.hardware.memory import choose_microbatch
    from jaxntp.preflight.plan import planned_execution
    from jaxntp.preflight.plan_compiler import peak_memory, trace_step

    execution = planned_execution(config, target)
    microbatch = choose_microbatch(config, execution, target.memory)
    program = (
        trace_step(config, execution, microbatch=microbatch, rows=cases.ROWS, memory=target.memory).lower().compile()
    )
    tokens = config.train.batch_size * config.data.seq_len
    attention = tokens * attention_flops_per_token(config.model, config.data.seq_len) // target.devices
    parts = breakdown(operations(program.as_text() or ""), attention, ACCELERATORS[target.device_kind].peak_flops)
    totals = {figure: sum(part[figure] for part in parts.values()) for figure in _FIGURES}
    return {
        "target": target.name,
        "attention": execution.attention,
        "microbatch_size": microbatch,
        "memory_bytes": peak_memory(program),
        **totals,
        "modelled_tokens_per_second": tokens / totals["modelled_seconds"],
        "parts": parts,
    }


def breakdown(steps: Sequence[Operation], attention_flops: int, peak: float) -> dict[str, dict[str, float]]:
    """The compiler cannot see into a kernel, so the kernels share `attention_flops` in proportion to their bytes."""
    kernels = [each for each in steps if each.kind == "kernel"]
    first_runs = sum(each.times * each.traffic for each in kernels if "rematted_computation" not in each.source)
    parts: dict[str, dict[str, float]] = {}
    for each in steps:
        flops = attention_flops * each.traffic / first_runs if each.kind == "kernel" else each.flops
        seconds = max(flops / peak, each.traffic / H100_BANDWIDTH)
        scope = next((word for word in re.split(r"[/():]", each.source) if word in _SCOPES), None)
        part = parts.setdefault(scope or _PARTS.get(each.kind, each.kind), dict.fromkeys(_FIGURES, 0))
        for figure, value in zip(_FIGURES, (each.traffic, each.communicated, flops, 1, seconds), strict=True):
            part[figure] += each.times * value
    return dict(sorted(parts.items(), key=lambda named: -named[1]["modelled_seconds"]))


def _print_step(name: str, step: dict[str, Any]) -> None:
    units = (1e9, ",.2f"), (1e9, ",.2f"), (1e12, ",.2f"), (1, ",.0f"), (1e-3, ",.1f")
    print_table(
        (f"{name}, {step['target']}", "traffic, GB", "sent, GB", "TFLOP", "launches", "modelled ms"),
        [
            (title, *(format(part[figure] / unit, form) for figure, (unit, form) in zip(_FIGURES, units, strict=True)))
            for title, part in (step["parts"] | {"the step": step}).items()
        ],
    )
    stdout.print(
        f"{step['modelled_tokens_per_second']:,.0f} modelled tokens/s, with {step['attention']} attention, "
        f"{step['microbatch_size']} rows in a pass and {step['memory_bytes'] / 2**30:.1f} GiB. {LABEL}.\n"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modelled", description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for train")
    parser.add_argument("--cases", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--out", type=Path, default=Path("build/modelled.json"))
    args = parser.parse_args(argv)
    if not has_compiler(find_target("h100-1")):
        raise SystemExit("The compiler for NVIDIA GPUs is not installed: pip install '.[cuda]' in a checkout.")
    keep_compilers_offline()
    overlap_collectives()
    report: dict[str, Any] = {"kind": "model", "note": LABEL, "jax": importlib.metadata.version("jax"), "steps": []}
    for name in args.cases:
        settings = (cases.ON_GPU.get(name) or load_config(name)).flat()
        config = build_config(json.loads(json.dumps(settings)), parse_overrides(args.settings)).resolved(cases.ROWS)
        step = model_step(config, find_target(TARGETS[name]))
        report["steps"].append({"name": name, "settings": args.settings, **step})
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(json.dumps(report, indent=2) + "\n")
        _print_step(name, step)


if __name__ == "__main__":
    main()
