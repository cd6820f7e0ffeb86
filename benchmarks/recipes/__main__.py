"""Tune the recipe and its baseline, take the recipe apart, and find the steps and the time that it needs to a loss."""

from __future__ import annotations

import argparse
import importlib.metadata
import itertools
import json
import math
import statistics
from pathlib import Path
from typing import Any

from benchmarks.recipes.trials import CORPORA, Settings, Trial, config_of, layer_weights
from benchmarks.recipes.tuning import SEARCHES, steps_to, tune
from benchmarks.recipes.workers import Result, Workers

SEEDS, TUNING_SEED = (0, 1, 2), 100
BASELINE_STEPS = 1000
RECIPE_STEPS = (125, 250, 400, 500, 1000)
ABLATION_STEPS = 250
ABLATIONS: dict[str, Settings] = {
    "nothing": {},
    "key shift": {"model.key_shift": False},
    "MLP shift": {"model.mlp_shift": False},
    "QK-norm": {"model.qk_norm": False},
    "untied head": {"model.tie_embeddings": True, "model.embedding_std": 0.02, "train.embedding_rate_ratio": 1.0},
    "outputs at zero": {"model.zero_init": False},
    "Muon": {"train.optimizer": "adamw"},
}
"""By what is taken away."""

Report = dict[str, Any]
"""Of one corpus."""


def tuned(workers: Workers, corpus: str, side: str) -> Settings:
    search = SEARCHES[side]
    return tune(search, lambda settings: workers.loss(Trial(corpus, settings, search.steps, TUNING_SEED, "validation")))


def _losses(workers: Workers, trials: dict[Any, Trial]) -> dict[Any, Report]:
    """Each with every seed."""
    found = workers.each(lambda trial: [workers.loss(trial._replace(seed=seed)) for seed in SEEDS], trials.values())
    return {
        name: {"mean": statistics.mean(losses), "deviation": statistics.stdev(losses), "seeds": losses}
        for name, losses in zip(trials, found, strict=True)
    }


def ablation(workers: Workers, corpus: str, report: Report) -> Report:
    """On the validation split, because it decides what the block is made of."""
    whole = Trial(corpus, report["settings"]["recipe"], ABLATION_STEPS, 0, "validation")
    trials = {name: whole._replace(settings=whole.settings | less) for name, less in ABLATIONS.items()}
    # The recipe's rates were tuned beside Muon, so AdamW also gets a turn with those that were tuned for it.
    block = {key: value for key, value in whole.settings.items() if key.startswith("model.")}
    rates = {key: value for key, value in report["settings"]["adamw"].items() if key.startswith("train.")}
    return _losses(workers, trials | {"Muon, for the baseline's AdamW": whole._replace(settings=block | rates)})


def steps(workers: Workers, corpus: str, report: Report) -> Report:
    """Each length is a run of its own, with its own decay."""
    settings = report["settings"] | {"released": {}}
    lengths = [("released", BASELINE_STEPS), ("adamw", BASELINE_STEPS), *(("recipe", n) for n in RECIPE_STEPS[::-1])]
    trials = {(side, length): Trial(corpus, settings[side], length, 0, "test") for side, length in lengths}
    weights = {side: layer_weights(config_of(trial)) for (side, _), trial in trials.items()}
    if weights["recipe"] > min(weights.values()):
        raise SystemExit(f"The recipe has more weights in its layers than a baseline: {weights}.")
    losses = _losses(workers, trials)
    curve = {length: losses["recipe", length] for length in RECIPE_STEPS}
    baselines = {side: losses[side, BASELINE_STEPS] for side in ("released", "adamw")}
    means = {length: loss["mean"] for length, loss in curve.items()}
    return {
        "layer_weights": weights,
        "recipe": curve,
        **{side: loss | {"recipe_steps": steps_to(loss["mean"], means)} for side, loss in baselines.items()},
    }


def wall(workers: Workers, corpus: str, report: Report) -> Report:
    """The recipe takes the steps that its curve suggests, and 25 more each time that it misses the peer's loss."""

    def timed(function: str, side: str, length: int) -> Result:
        runs = [workers.timed(function, Trial(corpus, report["settings"][side], length, s, "test")) for s in SEEDS]
        return {"steps": length} | {name: statistics.mean(run[name] for run in runs) for name in runs[0]}

    peer = timed("recipes.peer:run", "adamw", BASELINE_STEPS)
    curve = {length: loss["mean"] for length, loss in steps(workers, corpus, report)["recipe"].items()}
    suggested = steps_to(peer["loss"], curve) or BASELINE_STEPS
    for length in range(25 * math.ceil(suggested / 25), BASELINE_STEPS + 1, 25):
        if (ours := timed("recipes.trials:run", "recipe", length))["loss"] <= peer["loss"]:
            totals = [side["first_step_seconds"] + side["seconds"] for side in (peer, ours)]
            ratios = {"ratio": totals[0] / totals[1], "ratio_after_first_step": peer["seconds"] / ours["seconds"]}
            return {"peer": peer, "recipe": ours, **ratios}
    return {"peer": peer, "recipe": None}


PARTS = {"ablation": ablation, "steps": steps, "wall": wall}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=PARTS, default=list(PARTS), help="after the tuning")
    parser.add_argument("--corpora", nargs="+", choices=CORPORA, default=list(CORPORA))
    parser.add_argument("--out", type=Path, default=Path("build/recipes"), help="delete it to measure again")
    args = parser.parse_args()
    workers, searches = Workers(args.out / "trials.jsonl"), list(itertools.product(SEARCHES, args.corpora))
    reports: dict[str, Report] = {corpus: {"settings": {}} for corpus in args.corpora}
    for (side, corpus), best in zip(
        searches, workers.each(lambda each: tuned(workers, each[1], each[0]), searches), strict=True
    ):
        reports[corpus]["settings"][side] = best
    for part, corpus in itertools.product(args.only, args.corpora):
        reports[corpus][part] = PARTS[part](workers, corpus, reports[corpus])
    workers.close()
    versions = {name: importlib.metadata.version(name) for name in ("jax", "optax", "torch", "transformers")}
    text = json.dumps({"versions": versions, "corpora": reports}, indent=2)
    (args.out / "report.json").write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
