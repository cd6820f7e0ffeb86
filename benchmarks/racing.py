"""Time contenders against each other: each in a process of its own, one at a time, taking turns.

Separate processes keep their thread pools, allocators and peak memory apart. Taking turns spreads any drift in the
machine over all of them, and ratios are taken within a round.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import multiprocessing
import pkgutil
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

_SECONDS_PER_TURN = 1.0


class Work(NamedTuple):
    once: Callable[[], Any]
    """Does the work, and may return before it is done. `float` of the result waits for it."""
    peak_bytes: Callable[[], int | None] = lambda: None
    """On the accelerator. Without one, the process's resident memory is reported."""


@dataclasses.dataclass
class Result:
    first_seconds: float
    """The first call, which compiles."""
    values: list[float]
    """What the first two calls gave."""
    seconds: list[float] = dataclasses.field(default_factory=list)
    """For one call, in each round."""
    peak_bytes: int = 0


class Spread(NamedTuple):
    median: float
    low: float
    high: float
    """`low` and `high` are the quartiles."""


def spread(values: list[float]) -> Spread:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return Spread(median, low, high)


def speed_ratio(contender: Result, other: Result) -> Spread:
    """Above 1 if `contender` is the faster."""
    return spread([theirs / ours for ours, theirs in zip(contender.seconds, other.seconds, strict=True)])


def race(
    contenders: Mapping[str, Callable[[], Work]], rounds: int, check: Callable[[dict[str, Result]], None]
) -> tuple[dict[str, Result], dict[str, str]]:
    """The results of those that ran, and why the others did not. `check` sees their values before anything is timed."""
    results, failures, pipes, calls = {}, {}, {}, {}
    with contextlib.ExitStack() as running:
        for name, build in contenders.items():
            print(f"  starting {name}", file=sys.stderr)
            pipe = running.enter_context(_started(build))
            try:
                results[name], seconds = _answer(pipe)
            except RuntimeError as error:
                failures[name] = str(error)
                continue
            pipes[name], calls[name] = pipe, max(1, round(_SECONDS_PER_TURN / seconds))
        check(results)
        for turn in range(rounds):
            for name in list(pipes)[:: -1 if turn % 2 else 1]:
                pipes[name].send(calls[name])
                seconds, results[name].peak_bytes = _answer(pipes[name])
                results[name].seconds.append(seconds)
    return results, failures


def by_name(function: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """A call of `benchmarks.MODULE:FUNCTION` for another process, so that only that one imports JAX or PyTorch."""
    return functools.partial(_call, f"benchmarks.{function}", args, kwargs)


def _call(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return pkgutil.resolve_name(function)(*args, **kwargs)


def alone(function: Callable[[], Any]) -> Any:
    """What `function` returns in a fresh process. If that dies, this raises, where a `Pool` would wait for ever."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


@contextlib.contextmanager
def _started(build: Callable[[], Work]) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(build, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        process.join(30)
        process.kill()


def _answer(pipe: Connection) -> Any:
    try:
        answer = pipe.recv()
    except EOFError:
        raise RuntimeError("its process died") from None
    if isinstance(answer, str):
        raise RuntimeError(answer)
    return answer


def _serve(build: Callable[[], Work], pipe: Connection) -> None:
    def timed(calls: int) -> tuple[float, float]:
        start = time.perf_counter()
        for _ in range(calls):
            pending = work.once()
        value = float(pending)
        return (time.perf_counter() - start) / calls, value

    try:
        work = build()
        (first_seconds, first), (_, second) = timed(1), timed(1)
        pipe.send((Result(first_seconds, [first, second]), timed(1)[0]))
        while True:
            seconds = timed(pipe.recv())[0]
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            pipe.send((seconds, work.peak_bytes() or resident))
    except (EOFError, BrokenPipeError):
        return
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}".splitlines()[0][:200])
