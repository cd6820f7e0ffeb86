"""Run trials on a core each, and remember them in a file, so that a benchmark that is stopped loses nothing."""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from benchmarks.racing import alone, by_name
from benchmarks.recipes.trials import Trial

if TYPE_CHECKING:
    from multiprocessing.queues import SimpleQueue

T = TypeVar("T")
Result = dict[str, float]


class Workers:
    def __init__(self, log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
        self._log, self._known = (
            log,
            {_key(row): row["result"] for row in map(json.loads, log.read_text().splitlines())},
        )
        context, self._cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
        free = context.SimpleQueue()
        for core in self._cores:
            free.put(core)
        self._pool = ProcessPoolExecutor(len(self._cores), context, _take_a_core, (free,))

    def loss(self, trial: Trial) -> float:
        """Tracking changes no weight, so it is left out."""
        untracked = trial._replace(settings=trial.settings | {"train.track_norms": False})
        work = by_name("recipes.trials:run", untracked)
        return self._remembered("loss", trial, lambda: self._pool.submit(work).result())["loss"]

    def timed(self, function: str, trial: Trial) -> Result:
        """In a fresh process that has all the cores."""
        return self._remembered(function, trial, lambda: alone(by_name(function, trial)))

    def each(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        with ThreadPoolExecutor(len(self._cores)) as threads:
            return list(threads.map(function, items))

    def close(self) -> None:
        self._pool.shutdown()

    def _remembered(self, kind: str, trial: Trial, work: Callable[[], Result]) -> Result:
        row = {"kind": kind, **trial._asdict()}
        if _key(row) not in self._known:
            result = self._known[_key(row)] = work()
            with self._log.open("a") as log:
                log.write(json.dumps(row | {"result": result}) + "\n")
            print(f"{result['loss']:.4f}  {_key(row)}", file=sys.stderr, flush=True)
        return self._known[_key(row)]


def _key(row: dict[str, Any]) -> str:
    return json.dumps({name: value for name, value in row.items() if name != "result"}, sort_keys=True)


def _take_a_core(free: SimpleQueue[int]) -> None:
    os.sched_setaffinity(0, {free.get()})
