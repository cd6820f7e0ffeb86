"""`bound`, and the quantities that it takes. Without a model it needs no JAX."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from jaxntp.analysis.bound import bound_model, bound_setting
from jaxntp.api.arguments import Sources, as_json, calling, sources, with_reader
from jaxntp.bounds import Setting
from jaxntp.bounds.ranges import check_ranges
from jaxntp.config import DataConfig
from jaxntp.config.checks import require

if TYPE_CHECKING:
    from jaxntp.api.models import Model


class Quantity(NamedTuple):
    symbol: str
    meaning: str
    default: Any
    """For a constant it is text, since `Setting` holds the value."""


OF_THE_MODEL = {
    "layers": Quantity("L", "blocks", 8),
    "heads": Quantity("H", "attention heads", 8),
    "width": Quantity("d", "width of the model", 512),
    "vocab_size": Quantity("n_v", "tokens in the vocabulary", 6400),
    "weight_norm": Quantity("B", "bound on each matrix's Frobenius norm", 25.0),
    "max_logit": Quantity("C", "bound on the attention logits", 20.0),
    "head_norm": Quantity("R", "bound on the output matrix's Frobenius norm", 25.0),
}
OF_THE_DATA = {
    "rows": Quantity("N", "distinct training sequences", 1_400_000),
    "length": Quantity("m", "predicted tokens in a sequence", 512),
}
CONSTANTS = {
    "norm_lipschitz": Quantity("G_pi", "Lipschitz constant of normalization; truly up to gain/sqrt(eps)", "1"),
    "loss_bound": Quantity("B_loss", "bound on one token's loss; cross-entropy has none", "ln n_v"),
    "loss_lipschitz": Quantity("G_loss", "Lipschitz constant of the loss; cross-entropy has none", "1"),
    "mixing": Quantity("C_phi", "mixing constant; 1 means independent tokens", "1"),
    "discrepancy": Quantity("disc", "discrepancy; 0 means that all sequences have one distribution", "0"),
    "delta": Quantity("delta", "probability of failure", "0.05"),
}
QUANTITIES = OF_THE_MODEL | OF_THE_DATA | CONSTANTS
_IN_THE_PRODUCT = ("rows", "length", "norm_lipschitz")
"""The quantities that s_L depends on, beside the model's own."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def bound(
    model: Model | None = None,
    data: Sources = None,
    *,
    step: int | None = None,
    sample_rows: int | None = None,
    progress: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Li et al.'s bound at a model's measured norms, beside sound Lipschitz bounds. With no model, a calculator.

    Gives `{layers: [{B, C, ...}], bounds: [{name, kind, value, ...}], lipschitz, gap, ...}`. `bounds` is empty for a
    model outside the theorem's class. `data` is where a run's corpus has moved to, or text to measure another model
    on. `options` are the other flags of `jaxntp bound`, such as `rows`, `delta` or `encoding`.
    """
    given = {name: value for name in QUANTITIES if (value := options.pop(name, None)) is not None}
    with_reader(DataConfig(), options)
    check_ranges(**given, sample_rows=sample_rows)
    given = {name: (int if isinstance(QUANTITIES[name].default, int) else float)(given[name]) for name in given}
    if model is None:
        measuring = sources(data) or step is not None or sample_rows is not None
        require(not measuring, "--data, --step and --sample-rows measure a model. Give a MODEL.")
        report, unknown = _calculated(given), QUANTITIES
    else:
        with calling(progress):
            report = _measured(model, sources(data), step, sample_rows, given, options)
        unknown = CONSTANTS if report["data"]["origin"] == "training" else OF_THE_DATA | CONSTANTS
    values = report["setting"] | {"weight_norm": report["layers"][0].get("B"), "max_logit": report["layers"][0]["C"]}
    used = QUANTITIES if report["bounds"] else _IN_THE_PRODUCT if report["log_s_L"] is not None else ()
    report["assumptions"] = [
        {"name": name, "flag": flag(name), "value": values[name], "given": name in given}
        for name in used
        if name in unknown or name in given
    ]
    return as_json(report)


def _calculated(given: dict[str, Any]) -> dict[str, Any]:
    values = {name: quantity.default for name, quantity in (OF_THE_MODEL | OF_THE_DATA).items()} | given
    layers, norm, logit = (values.pop(name) for name in ("layers", "weight_norm", "max_logit"))
    return bound_setting(Setting(weight_norms=[norm] * layers, max_logits=[logit] * layers, **values))


def _measured(
    model: Model, data: list[str], step: int | None, rows: int | None, given: dict[str, Any], reader: dict[str, Any]
) -> dict[str, Any]:
    clashing = ", ".join(flag(name) for name in given if name in OF_THE_MODEL)
    require(not clashing, f"A MODEL has its own {clashing}. Leave out either that or the MODEL.")

    from jaxntp.analysis.measurements import open_text
    from jaxntp.api.models import loaded

    model, constants = loaded(model, step), dict(given)
    text = open_text(model, data, with_reader(model.run_config().data, reader, seq_len=constants.pop("length", None)))
    return bound_model(model, text, sample_rows=rows, **constants)
