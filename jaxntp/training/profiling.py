"""`train.profile`: a trace of a few steps, which TensorBoard's profiler, XProf and Perfetto open."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
from etils import epath

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def profiled(run: epath.Path) -> Iterator[None]:
    """Trace this host's devices into the run's `profile/`. JAX names each trace by its time, so earlier ones stay."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # tracing every Python call would slow the very steps that are measured
    with tempfile.TemporaryDirectory() as local:  # the run may be in a bucket
        with jax.profiler.trace(local, profiler_options=options):
            yield
        for file in filter(Path.is_file, Path(local).rglob("*")):
            copy = run / "profile" / file.relative_to(local)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.read_bytes())
    _log.info("the profile is in %s", run / "profile")
