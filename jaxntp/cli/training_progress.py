"""The progress bar of `jaxntp train`, and plain lines where stderr is a file."""

from __future__ import annotations

import contextlib
import datetime
import time

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from jaxntp.cli.corpus import PreparingBar, print_corpus
from jaxntp.cli.output import SECONDS_BETWEEN_LINES, stderr
from jaxntp.model.decoder import count_params
from jaxntp.training.inputs import Inputs
from jaxntp.training.loop import Row
from jaxntp.training.run import Watcher


class ProgressBar(Watcher, contextlib.ExitStack):
    def __init__(self, out: str, *, brief: bool = False) -> None:
        """`brief` leaves out the corpus, and all evaluations but the last."""
        super().__init__()
        self._out, self._brief = out, brief
        self.preparing = self._preparing = self.enter_context(PreparingBar())
        columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=stderr, refresh_per_second=2, disable=not stderr.is_terminal)
        self._task = self._bar.add_task("compiling")

    def started(self, inputs: Inputs, step: int) -> None:
        self._preparing.close()
        if not self._brief:
            print_corpus(inputs.corpus.record())
        config = inputs.config
        self._steps = config.train.steps or 0
        stderr.print(
            f"{self._out}: a {config.model.block} model of {count_params(config.model):,} parameters, "
            f"{self._steps:,} steps of {config.train.batch_size:,} rows of {config.data.seq_len:,}"
        )
        self._first: tuple[int, float] | None = None
        self._printed = 0.0
        self._bar.update(self._task, total=self._steps, completed=step)
        if stderr.is_terminal:
            self.enter_context(self._bar)

    def stepped(self, row: Row, tokens_per_second: float | None) -> None:
        step, now = row["step"], time.monotonic()
        self._first = self._first or (step, now)
        status = f"loss {row['train/loss']:.3f}"
        if tokens_per_second is not None and step > self._first[0]:
            left = (self._steps - step) * (now - self._first[1]) / (step - self._first[0])
            status += f"  {tokens_per_second:,.0f} tokens/s  {datetime.timedelta(seconds=round(left))} left"
        self._bar.update(self._task, completed=step, description=status)
        if not stderr.is_terminal and now - self._printed >= SECONDS_BETWEEN_LINES:
            stderr.print(f"step {step}/{self._steps}  {status}")
            self._printed = now
        if "eval/test_loss" in row and (step == self._steps or not self._brief):
            stderr.print(f"step {step}: train loss {row['eval/train_loss']:.4f}, test loss {row['eval/test_loss']:.4f}")
