"""The report of one run."""

from __future__ import annotations

import math
from typing import Any

from jaxntp import bounds
from jaxntp.analysis import premises
from jaxntp.analysis.bound import bound_setting
from jaxntp.analysis.certifying import bundle, sentences
from jaxntp.analysis.certifying.assumptions import FEW_DOCUMENTS, assumptions
from jaxntp.analysis.certifying.sentences import rounded_up
from jaxntp.config import Config
from jaxntp.model.decoder import count_params
from jaxntp.runs.folder import RunFolder
from jaxntp.study.history import History, read_history
from jaxntp.study.report import run_figures
from jaxntp.study.report.page import Column, Page
from jaxntp.study.report.run_figures import Mark
from jaxntp.training import optimizer_record
from jaxntp.training.summary import on_binding

SAMPLE = "sample.txt"
OPTIONAL_FILES = ("errors.csv", "bounds.csv", "bounds.png", "bounds.pdf")

Json = dict[str, Any]


def build(run: RunFolder) -> Page:
    config, record, history = run.read_config(), run.read_json("data.json"), read_history(run)
    summary = run.read_json("summary.json") if run.is_finished() else None
    found = bundle.find(run)
    changed = bundle.changed_files(found) if found else []
    certified = bundle.read_report(found) if found and not changed else None
    formulas = _paper_formulas(config, record, history.last) if config.train.track_norms else []

    page = Page(f"Run {run.path.name}")
    page.paragraph(" ".join(_on_training(config, record, history, summary)))
    proved = _proved(summary, certified)
    if (lead := _on_own_weights(proved)) is not None:
        page.paragraph(lead)
    page.paragraph(
        f"The certificate is left out, because {changed[0]} has changed since it was issued."
        if changed
        else _on_certificates(certified, config)
    )
    page.paragraph(_on_formulas(formulas, config))
    if summary is not None and "constraints" in summary:
        page.paragraph(" ".join(on_binding(summary["constraints"])))
    _add_losses(page, config, history, summary)
    if config.train.track_norms:
        _add_norms(page, history)
    if formulas or proved:
        _add_bounds(page, config, formulas, proved)
    if (sample := read_sample(run)) is not None:
        page.heading("A sample")
        page.verbatim(sample)
    page.heading("Settings")
    if (run.path / optimizer_record.RECORD).exists():
        page.paragraph("The optimizer was given in Python, so the learning rate and AdamW's keys below were not used.")
    settings = [(key, ", ".join(value) if isinstance(value, tuple) else value) for key, value in config.flat().items()]
    changes = [
        (key, value if type(value) in (int, float) else str(value))
        for key, value in settings
        if value not in (None, "", {})
    ]
    page.table(
        "settings", "The run's config, resolved.", [Column("key"), Column("value", ".12g")], changes, folded=True
    )
    return page


def read_sample(run: RunFolder) -> str | None:
    return (run.path / SAMPLE).read_bytes().decode(errors="replace") if (run.path / SAMPLE).exists() else None


def overview(run: RunFolder) -> str:
    """The report's opening and its losses, as HTML."""
    config, history = run.read_config(), read_history(run)
    summary = run.read_json("summary.json") if run.is_finished() else None
    page = Page(f"Run {run.path}")
    page.paragraph(" ".join(_on_training(config, run.read_json("data.json"), history, summary)))
    if (lead := _on_own_weights(_proved(summary, None))) is not None:
        page.paragraph(lead)
    run_figures.losses(page, history, math.log(config.model.vocabulary), (summary or {}).get("unigram_loss"))
    return page.fragment()


def _proved(summary: Json | None, certified: Json | None) -> Json | None:
    """The bundle's certificates, or else the summary's. Each set spends its own delta, so they are never mixed."""
    if certified is None and summary is not None and "certificate" in summary:
        return summary["certificate"] | {"unigram": summary["unigram_loss"]}
    return certified


def _on_own_weights(proved: Json | None) -> str | None:
    if proved is None or ("compressed" in proved and not sentences.intervals(proved)):
        return None
    lines = [sentences.statement(proved, proved["unigram"]), *sentences.on_halving(proved)]
    if "declared" in proved and not proved["declared"]["finished"]:
        lines.append(f"That is for the checkpoint of step {proved['declared']['step']:,}.")
    if near := proved["near_copies"]:
        lines.append(f"Of the test documents, {near['share']:.1%} have a near-copy among the training documents.")
    return " ".join(lines)


def _on_training(config: Config, record: Json, history: History, summary: Json | None) -> list[str]:
    step, splits = history.last["step"], record["splits"]
    lines = [
        f"A {config.model.description} model of {count_params(config.model):,} parameters took {step:,} steps"
        + ("" if summary else f" of {config.train.steps:,}, and is unfinished,")
        + f" on {splits['train']['documents']:,} documents."
    ]
    if not history.evaluations:
        return [*lines, "It has not been evaluated yet."]
    last = history.evaluations[-1]
    train, test = last["eval/train_loss"], last["eval/test_loss"]
    lines.append(
        f"At step {last['step']:,}, on rows of {config.eval_len:,} tokens, its test loss is {test:.3f} nats per token "
        f"and its training loss {train:.3f}, a gap of {test - train:+.3f}. "
        f"Guessing costs {math.log(config.model.vocabulary):.3f}"
        + (f", and a unigram model {summary['unigram_loss']:.3f}." if summary else ".")
    )
    best = min(history.evaluations, key=lambda row: row["eval/test_loss"])
    if best["eval/test_loss"] < test - 0.05 and best["eval/test_tokens"] == last["eval/test_tokens"]:
        lines.append(f"The test loss was lower at step {best['step']:,}: {best['eval/test_loss']:.3f}.")
    if config.data.mixture:
        lines.append("These losses are of the mixture's documents pooled, each part by its size and not by its weight.")
    if config.data.test:
        lines.append("The test text is another corpus, so the gap includes the difference between the two.")
    elif splits["test"]["documents"] < FEW_DOCUMENTS:
        lines.append(
            f"The test split has only {splits['test']['documents']:,} documents, and which ones they are can by itself "
            "open a gap of either sign."
        )
    return lines


def _paper_formulas(config: Config, record: Json, last: Json) -> list[Json]:
    setting = bounds.Setting(
        weight_norms=premises.weight_norms(last["norms/B"], config.model, config.constraints).values,
        max_logits=last["norms/C"],
        head_norm=last["norms/R"],
        heads=config.model.heads,
        width=config.model.width,
        vocab_size=config.model.vocabulary,
        rows=record["rows"],
        length=config.data.seq_len,
    )
    return bound_setting(setting)["bounds"]


def _on_formulas(formulas: list[Json], config: Config) -> str:
    if not formulas:
        return (
            "This run tracked no norms (train.track_norms=false), so Li et al.'s formulas are left out. "
            "`jaxntp bound` measures the norms of its last weights and evaluates them."
        )
    value, guessing = formulas[0]["value"], math.log(config.model.vocabulary)
    verdict = (
        f"{value / guessing:,.1f} times the loss of guessing: it is vacuous"
        if formulas[0]["vacuous"]
        else "with no guarantee"
    )
    return f"At the last step's norms, Li et al.'s formula for the excess risk gives {value:,.1f} nats, {verdict}."


def _on_certificates(certified: Json | None, config: Config) -> str:
    if certified is None:
        return "`jaxntp certify` compresses the model, and adds bounds from its training text alone to this page."
    if on_change := sentences.on_change(certified):
        return " ".join(on_change)
    about: dict[str, tuple[str, ...]] = {
        "after the training text's own contexts": ("token", "freedman"),
        "on fresh documents": ("document", "held_out"),
    }
    if config.data.test:
        about |= {"on fresh documents": ("document",), "on fresh documents like those of data.test": ("held_out",)}
    clauses = []
    for where, names in about.items():
        useful = [each for each in certified["bounds"] if each["name"] in names and not each["vacuous"]]
        best = min(useful, key=lambda each: each["value"], default=None)
        clause = f"at most {rounded_up(best['value'], 3)} {where}" if best else f"not certified {where}"
        verdict = best and sentences.verdict(best, certified["unigram"])
        clauses.append(f"{clause} (which {verdict})" if verdict else clause)
    return (
        f"Compressed to {certified['compressed']['bytes']:,} bytes and smoothed, the model's expected loss is "
        f"{', and '.join(clauses)}. That holds with probability at least 1 − {certified['delta']:g}, under the "
        "assumptions below."
    )


def _add_losses(page: Page, config: Config, history: History, summary: Json | None) -> None:
    page.heading("Loss")
    run_figures.losses(page, history, math.log(config.model.vocabulary), (summary or {}).get("unigram_loss"))
    if history.evaluations:
        columns = [
            Column("step", ","),
            *(Column(name, ".4f") for name in ("train loss", "test loss")),
            Column("gap", "+.4f"),
        ]
        rows = [
            (
                row["step"],
                row["eval/train_loss"],
                row["eval/test_loss"],
                row["eval/test_loss"] - row["eval/train_loss"],
                row["eval/test_tokens"],
            )
            for row in history.evaluations
        ]
        caption = f"Evaluations, in nats per token at length {config.eval_len}. Only a run's last scores all test text."
        page.table("evaluations", caption, [*columns, Column("test tokens", ",")], rows, folded=True)
    run_figures.other_texts(page, history)
    if summary is not None and "test_loss_by_position" in summary:
        run_figures.by_position(page, summary)


def _add_norms(page: Page, history: History) -> None:
    page.heading("Norms")
    run_figures.norms(page, history)
    last = history.last
    columns = [
        Column("layer", "d"),
        *(Column(name, ".3f") for name in ("B", "spectral B (estimate)", "C", "log10 factor")),
    ]
    factors = [factor / math.log(10) for factor in last["norms/log_layer_factor"]]
    rows = zip(
        range(1, len(factors) + 1),
        last["norms/B"],
        last["norms/B_spectral_estimate"],
        last["norms/C"],
        factors,
        strict=True,
    )
    page.table("layers", f"Each layer at step {last['step']:,}.", columns, rows)


def _add_bounds(page: Page, config: Config, formulas: list[Json], proved: Json | None) -> None:
    page.heading("Bounds")
    issued, guessing = proved["bounds"] if proved else [], math.log(config.model.vocabulary)
    unigram = proved["unigram"] if proved else None
    if issued:
        marks = [
            Mark(sentences.label(each), each["terms"]["empirical"], each.get("lower"), each["value"]) for each in issued
        ]
        run_figures.bounds(page, marks, min(each["guessing"] for each in issued), unigram)
    columns = [
        *(Column(name) for name in ("name", "kind", "about")),
        *(Column(name, "up3") for name in ("loss", "gap")),
        Column("vacuous"),
        Column("loss at least", "down3"),
        Column("beats unigram"),
    ]
    rows: list[tuple[object, ...]] = [
        (each["name"], each["kind"], "excess risk", None, each["value"], _yes(each["vacuous"]), None, None)
        for each in formulas
    ]
    rows += [
        (
            *(sentences.label(each), each["kind"], each["target"], each["value"], each["terms"]["gap"]),
            *(_yes(each["vacuous"]), each.get("lower"), _yes(each["value"] < unigram)),
        )
        for each in issued
    ]
    caption = f"Upper bounds in nats per token. Guessing costs {guessing:.3f}."
    caption += " The formulas take C from the last batch alone." * bool(formulas)
    page.table("bounds", caption, columns, rows)
    if proved is None:
        return
    if issued:
        columns = [
            Column("certificate"),
            Column("top-1 error", "up3"),
            Column("top-10 error", "up3"),
            Column("delta", ".3g"),
        ]
        errors = [
            (
                sentences.label(each),
                each["top_1_error"]["value"],
                each["top_10_error"]["value"],
                each["top_1_error"]["delta"],
            )
            for each in issued
        ]
        page.table(
            "errors", "Upper bounds on the share of tokens missed. One near 1 or above says nothing.", columns, errors
        )
    withheld = [f"{each['name']} is withheld. {each['reason']}" for each in proved["withheld"]]
    page.bullets([*withheld, *(f"Assumed: {line}" for line in assumptions(issued)), *proved["notes"]])


def _yes(answer: bool) -> str:
    return "yes" if answer else "no"
