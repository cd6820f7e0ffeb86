"""What `jaxntp bound` reports, as data that JSON can hold. Logs are natural logs, and losses are nats."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from jaxntp import bounds

if TYPE_CHECKING:
    from jaxntp.analysis.measuring import Text
    from jaxntp.runs.language_model import LanguageModel

Report = dict[str, Any]

LAYER_KINDS = {
    "B": "estimate",
    "C": "estimate",
    "B_spectral": "estimate",
    "log_layer_factor": "paper_formula",
    "log_sound_everywhere": "certificate",
    "log_sound": "certificate",
    "log_sound_row": "certificate",
    "log_lower": "estimate",
}
"""B is exact for these weights, but it stands in for a bound on a whole class that is fixed before training."""

_MEASURED_FLOORS = "pairs of inputs on which no normalization divides by less than it did on the sample"
_DOMAINS = {
    "log_sound_everywhere": "any two inputs that the embedding can give, in the Frobenius norm",
    "log_sound": f"{_MEASURED_FLOORS}, in the Frobenius norm",
    "log_sound_row": f"{_MEASURED_FLOORS}, in the norm of the largest row",
}


def bound_setting(setting: bounds.Setting) -> Report:
    """Theorem 4.22 for a class of models."""
    factors, guessing = bounds.log_block_lipschitz(setting), math.log(setting.vocab_size)
    per_layer = zip(setting.weight_norms, setting.max_logits, factors, strict=True)
    layers = [{"B": norm, "C": logit, "log_layer_factor": factor} for norm, logit, factor in per_layer]
    constants = {name: value for name, value in vars(setting).items() if name not in ("weight_norms", "max_logits")}

    def entry(name: str, dudley: bool) -> Report:
        terms = bounds.transformer_excess_risk(setting, dudley=dudley)
        value = sum(terms.values())
        vacuous = value >= min(guessing, setting.largest_loss)
        return {"name": name, "kind": "paper_formula", "value": value, "vacuous": vacuous, "terms": terms}

    return {
        "setting": {"layers": setting.layers, **constants, "loss_bound": setting.largest_loss},
        "layers": layers,
        "layer_kinds": {"log_layer_factor": LAYER_KINDS["log_layer_factor"]},
        "log_s_L": sum(factors),
        "tau": bounds.tau(setting),
        "lipschitz": [{"name": "paper", "kind": "paper_formula", "log_value": sum(factors)}],
        "bounds": [entry("theorem_4_22", False), entry("theorem_4_22_dudley", True)],
        "uniform": guessing,
        "gap": None,
        "notes": [],
    }


def bound_model(
    model: LanguageModel,
    text: Text,
    *,
    rows: int | None = None,
    sample_rows: int | None = None,
    **constants: float,
) -> Report:
    """Theorem 4.22 at a model's measured B, C and R, beside the sound bounds. `constants` are fields of `Setting`."""
    from jaxntp.analysis import measuring  # The calculator needs neither JAX nor the data layer.

    config, measured = model.config, measuring.measure(model, text.rows, sample_rows)
    setting = bounds.Setting(
        weight_norms=[layer["B"] for layer in measured.layers],
        max_logits=[layer["C"] for layer in measured.layers],
        head_norm=measured.head_norm,
        heads=config.heads,
        width=config.width,
        vocab_size=config.vocabulary,
        rows=(1 if text.origin == "default" else len(text.rows)) if rows is None else rows,
        length=text.rows.length,
        **constants,
    )
    report = bound_setting(setting)
    spectral = dataclasses.replace(setting, weight_norms=[layer["B_spectral"] for layer in measured.layers])
    products = [{"name": "spectral", "kind": "paper_formula", "log_value": sum(bounds.log_block_lipschitz(spectral))}]
    for key, domain in _DOMAINS.items():
        total = sum(layer[key] for layer in measured.layers)
        products.append({"name": key.removeprefix("log_"), "kind": "certificate", "log_value": total, "domain": domain})
    mixing = measuring.measure_mixing(text.rows)
    return report | {
        "block": config.block,
        "step": model.step,
        "data": {
            "origin": text.origin,
            "rows": len(text.rows),
            "documents": text.documents,
            "tokens": text.rows.tokens,
        },
        "sample": measured.sample,
        "layers": [paper | own for paper, own in zip(report["layers"], measured.layers, strict=True)],
        "layer_kinds": LAYER_KINDS,
        "lipschitz": report["lipschitz"] + products,
        "gap": measuring.measured_gap(model),
        "mixing": mixing and {"kind": mixing.kind, "value": mixing.constant, "lags": mixing.dependent_lags},
        "notes": _notes(model, text, setting),
    }


def _notes(model: LanguageModel, text: Text, setting: bounds.Setting) -> list[str]:
    """Where this model and its text depart from what the theorems assume."""
    config, notes = model.config, ["C is the largest logit on a sample; the paper assumes a bound over all inputs."]
    if text.packing == "pack" and text.origin != "default":
        notes.append("Rows are packed from pieces of documents, so they are not the paper's independent sequences.")
    if text.origin != "training":
        notes.append("What this model was trained on is unknown, so N and m are assumptions and there is no gap.")
    else:
        run = model.run_config()
        if (drawn := (model.step or run.train.steps or 0) * run.train.batch_size) < setting.rows:
            notes.append(f"Training drew only {drawn:,} rows, which is fewer than N.")
        if run.eval_len != setting.length:
            notes.append(f"The gap was measured on rows of {run.eval_len} tokens, not m.")
        if run.data.test:
            notes.append("The test text is a corpus of its own. The gap includes that shift, and no bound covers it.")
    if config.block != "paper":
        notes.append(f"The paper's theorems are about its post-norm block, not this {config.block} block.")
    elif config.trains_embeddings:
        notes.append("The paper's theorems assume a frozen embedding, and this one was trained.")
    return notes
