"""Check and time implementations on the device at hand, and remember how they did."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, Mesh

from jaxntp.kernels import check, implementations
from jaxntp.kernels.passes import Shape
from jaxntp.machine import cache_folder

_log = logging.getLogger(__name__)
_ROUNDS = 5
_SECONDS_PER_TURN = 0.02
_MOST_CALLS = 20
"""In a turn. Calls are queued without waiting, and each holds its results until it has run."""
_HOPELESS = 3
"""An implementation this many times slower than the best so far is not timed again."""


class Trial(NamedTuple):
    seconds: float | None
    """Forward and backward, once. None if it was rejected."""
    fault: str | None = None
    """Why it was: a clause that can follow "because"."""
    wrong: bool = False
    """It ran, and gave other numbers than the reference."""


def race(names: Sequence[str], shape: Shape, device: Any, *, afresh: bool = False) -> dict[str, Trial]:
    """Each implementation's trial, from memory if all have had one on this device and shape under these versions."""
    file, known = _memory(shape, device), {}
    # A memory that is missing, half written or read-only costs only time.
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        known = {name: Trial(*trial) for name, trial in json.loads(file.read_bytes()).items()}
    if afresh or not known.keys() >= set(names):
        # A mesh of its own, so that all runs on this device alone whatever mesh the caller has set.
        with jax.set_mesh(Mesh([device], ("device",), axis_types=(AxisType.Auto,))):
            known |= _trials(names, shape)
        # If none ran, the trouble is the device's, and may pass.
        if any(known[name].fault is None for name in names):
            with contextlib.suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps(known))
    return {name: known[name] for name in names}


def _memory(shape: Shape, device: Any) -> Path:
    versions = jax.__version__, importlib.metadata.version("jaxlib"), device.client.platform_version
    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    key = hashlib.sha256(repr((device.device_kind, shape, versions, sources)).encode())
    return cache_folder() / "attention" / f"{key.hexdigest()[:32]}.json"


def _trials(names: Sequence[str], shape: Shape) -> dict[str, Trial]:
    problem = check.random_problem(shape)
    expected = check.expected_parts(*problem)
    trials, calls = {}, {}
    for name in names:
        _log.info("checking and timing the attention of %s", name)
        program = jax.jit(functools.partial(check.both_ways, functools.partial(implementations.run, name)))
        calls[name] = functools.partial(program, *problem)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
                mismatch = check.find_mismatch(calls[name](), expected, max_logit=name != "cudnn")
            trials[name] = Trial(None, mismatch, wrong=True) if mismatch else Trial(_seconds(calls[name], 1))
        except Exception as error:  # Each compiler on the way has exceptions of its own.
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            trials[name] = Trial(None, f"it failed to compile or run ({cause})")

    # In turns, so that a device that warms up or is shared treats all alike. Noise only ever adds time.
    best = {name: trial.seconds for name, trial in trials.items() if trial.seconds is not None}
    for _ in range(_ROUNDS):
        for name, seconds in best.items():
            if len(best) > 1 and seconds < _HOPELESS * min(best.values()):
                repeats = min(_MOST_CALLS, 1 + int(_SECONDS_PER_TURN / seconds))
                best[name] = min(seconds, _seconds(calls[name], repeats))
    return trials | {name: Trial(seconds) for name, seconds in best.items()}


def _seconds(call: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        results = call()
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / repeats
