"""The figures in the report of one run."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxntp.analysis.certifying.sentences import rounded_up
from jaxntp.runs.metrics import scored
from jaxntp.study import style
from jaxntp.study.history import History, column
from jaxntp.study.report.page import Column, Page

LOSS = "loss (nats per token)"
HOLLOW = "Lines are on a fixed sample; a hollow last point is on all of the text."
_BEHIND = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}


class Mark(NamedTuple):
    name: str
    measured: float
    lower: float | None
    upper: float


def plot_evaluations(panel: Axes, steps: np.ndarray, values: np.ndarray, sampled: int, **look: Any) -> None:
    """The last evaluation may score more text than the others. A line to it would pass that off as a change."""
    panel.plot(steps[:sampled], values[:sampled], markevery=1 + sampled // 6, **look)
    panel.plot(steps[sampled:], values[sampled:], color=look["color"], marker=look["marker"], mfc="white", ms=5)


def losses(page: Page, history: History, guessing: float, unigram: float | None) -> None:
    caption = "Training and test loss, scored by one evaluator on rows of one length, and their gap. " + HOLLOW
    with page.figure("loss", caption, columns=2, sharex=True, width_ratios=(3, 2)) as (_, (loss, gap)):
        loss.plot(
            column(history.rows, "step"), column(history.rows, "train/loss"), color="0.8", lw=0.7, label="each batch"
        )
        steps, train, test = (column(history.evaluations, key) for key in ("step", "eval/train_loss", "eval/test_loss"))
        sampled = history.sampled
        plot_evaluations(loss, steps, train, sampled, label="train", **style.series(0))
        plot_evaluations(loss, steps, test, sampled, label="test", **style.series(1))
        for name, level, dashes in (("unigram model", unigram, "--"), ("guessing", guessing, ":")):
            if level is not None:
                loss.axhline(level, color=style.GREY, ls=dashes, lw=0.9, label=name)
        loss.set(xlabel="step", ylabel=LOSS)
        loss.figure.legend(loc="outside upper center", ncols=5)
        gap.axhline(0, color=style.GREY, lw=0.6)
        plot_evaluations(gap, steps, test - train, sampled, **style.series(2))
        gap.set(xlabel="step", ylabel="test − train (nats per token)")
        gap.xaxis.set_major_locator(MaxNLocator(4, integer=True))


def other_texts(page: Page, history: History) -> None:
    """The validation sets, and the test split by the parts of a mixture."""
    texts = {name: keys for row in history.evaluations for name, keys in scored(row).items()}
    texts = {name: keys for name, keys in texts.items() if name not in ("train", "test")}
    if not texts:
        return
    caption = "The loss on each validation set, and on each mixture part's test documents. Lower is better. " + HOLLOW
    rows = []
    with page.figure("validation", caption, height=max(2.4, 0.2 * len(texts))) as (figure, (panel,)):
        lines = []
        for index, (name, (loss, tokens)) in enumerate(texts.items()):
            own = [row for row in history.evaluations if loss in row]
            sampled = sum(row[tokens] == own[0][tokens] for row in own)
            plot_evaluations(panel, column(own, "step"), column(own, loss), sampled, **style.series(index))
            lines.append(panel.lines[-2])
            rows += [(name, row["step"], row[loss], row[tokens]) for row in own]
        panel.set(xlabel="step", ylabel=LOSS)
        figure.legend(lines, texts, loc="outside right upper")
    columns = [Column("text"), Column("step", ","), Column("loss", ".4f"), Column("tokens", ",")]
    page.table("validation", "The same, in nats per token.", columns, rows, folded=True)


def by_position(page: Page, summary: dict[str, Any]) -> None:
    caption = "The final loss by position in a window. Position 1 sees one token: the begin token, in a first window."
    with page.figure("loss-by-position", caption, height=2.2) as (_, (panel,)):
        for index, split in enumerate(("train", "test")):
            values = summary[f"{split}_loss_by_position"]
            panel.plot(np.arange(1, len(values) + 1), values, label=split, markevery=0.1, lw=1, **style.series(index))
        panel.set(xlabel="position (tokens)", ylabel=LOSS)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.legend()


def norms(page: Page, history: History) -> None:
    caption = (
        "B is a layer's largest weight norm, and C its largest attention logit in the step's batch. The Lipschitz "
        "product of Li et al. (a paper_formula) is taken up to each layer; the last is s_L."
    )
    steps, products = (
        column(history.rows, "step"),
        column(history.rows, "norms/log_layer_factor").cumsum(1) / math.log(10),
    )
    layers = products.shape[1]
    colors = mpl.colors.ListedColormap(mpl.colormaps["viridis"](np.linspace(0, 0.85, layers)))
    with page.figure("norms", caption, columns=3, height=2.3) as (figure, axes):
        shown = {
            "B (Frobenius norm)": column(history.rows, "norms/B"),
            "C (largest |logit|)": column(history.rows, "norms/C"),
            "log₁₀ Lipschitz product": products,
        }
        for panel, (label, values) in zip(axes, shown.items(), strict=True):
            for layer in range(layers):
                panel.plot(steps, values[:, layer], color=colors(layer), lw=0.9, marker="." if len(steps) == 1 else "")
            panel.set(xlabel="step", ylabel=label)
            panel.xaxis.set_major_locator(MaxNLocator(3, integer=True))
        scale = mpl.cm.ScalarMappable(mpl.colors.Normalize(0.5, layers + 0.5), colors)
        figure.colorbar(scale, ax=axes[-1], label="layer", ticks=MaxNLocator(integer=True, min_n_ticks=1))


def bounds(page: Page, marks: list[Mark], guessing: float, unigram: float | None) -> None:
    caption = (
        "What is proved. Each bar ends at an upper bound on the expected loss, and the dot is the loss that was "
        "measured for it. Only the bars of betting begin at a lower bound. An arrow is a bound beyond the axis."
    )
    baselines = [("unigram model", unigram, "--"), ("guessing", guessing, ":")]
    least = min(unigram or guessing, *(mark.measured if mark.lower is None else mark.lower for mark in marks))
    most = max(guessing, unigram or 0, *(mark.upper for mark in marks if mark.upper < 1.25 * guessing))
    margin = max(most - least, 0.1) / 8
    with page.figure("bounds", caption, height=1.2 + 0.32 * len(marks)) as (figure, (panel,)):
        color = style.series(0)["color"]
        for row, mark in enumerate(marks):
            start, end = mark.measured if mark.lower is None else mark.lower, min(mark.upper, most + margin / 2)
            panel.plot([min(start, end), end], [row, row], color=color, lw=1.5)
            panel.plot(end, row, color=color, marker="|" if end == mark.upper else ">", ms=8, mew=1.5)
            if mark.lower is not None:
                panel.plot(start, row, color=color, marker="|", ms=8, mew=1.5)
            panel.plot(mark.measured, row, "o", color="k", ms=4, label=None if row else "measured")
            figures = rounded_up(mark.upper, 2 if mark.upper < 100 else 0)
            panel.annotate(figures, (end, row), (6, 0), textcoords="offset points", va="center", bbox=_BEHIND)
        for name, level, dashes in baselines:
            if level is not None:
                panel.axvline(level, color=style.GREY, ls=dashes, lw=1, label=f"{name}, {level:.2f}", zorder=1)
        panel.set_yticks(range(len(marks)), [mark.name for mark in marks])
        panel.set(xlabel=LOSS, xlim=(least - margin / 2, most + 1.5 * margin), ylim=(len(marks) - 0.5, -0.5))
        figure.legend(loc="outside upper right", ncols=3)
