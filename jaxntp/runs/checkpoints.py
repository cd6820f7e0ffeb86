"""Orbax checkpoints: written in the background, visible only when whole, and checked when read.

`checkpoints/STEP/` has an item for the weights, one for the rest of the state, and a checksum of each.
"""

from __future__ import annotations

import contextlib
import json
import logging
import shutil
import uuid
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from jaxntp import hosts
from jaxntp.config.checks import require
from jaxntp.errors import UserError
from jaxntp.runs.folder import is_remote
from jaxntp.runs.orbax_failures import FailureFilter, cause_of

_log = logging.getLogger(__name__)
_SPARE_BYTES = 2**20

Items = dict[str, Any]
"""Pytrees of arrays, by name."""


class CheckpointWriter:
    """Keeps the `keep` newest checkpoints (0: all), and that of the step `pinned`.

    An old one goes only after a new one is whole. A failed write is an `OSError` with its cause alone.
    """

    def __init__(self, run: epath.Path, keep: int, pinned: int | None = None) -> None:
        self._folder = run / "checkpoints"
        policies = ocp.checkpoint_managers
        kept = policies.AnyPreservationPolicy([policies.LatestN(keep or None), policies.CustomSteps([pinned or 0])])
        options = ocp.CheckpointManagerOptions(
            preservation_policy=kept, cleanup_tmp_directories=True, save_root_metadata=False
        )
        self._manager = ocp.CheckpointManager(self._folder, options=options)
        self._failures = FailureFilter()

    def save(self, step: int, items: Items) -> None:
        """Returns once the arrays have left the devices."""
        checksums = {name: int(_checksum(tree)) for name, tree in items.items()}
        trees = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        self.wait()
        hosts.on_first(lambda: self._require_room(sum(leaf.nbytes for leaf in jax.tree.leaves(items))))
        with self._failures.translated():
            self._manager.save(
                step, args=ocp.args.Composite(**trees, checksums=ocp.args.JsonSave(checksums)), force=True
            )

    def wait(self) -> None:
        """For the last save."""
        with self._failures.translated():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with contextlib.closing(self._failures), self._failures.translated():
            self._manager.close()

    def _require_room(self, size: int) -> None:
        """Better than finding out part way, from each of Orbax's threads and with no room left for the logs."""
        if not is_remote(self._folder) and (free := shutil.disk_usage(self._folder).free) < size + _SPARE_BYTES:
            raise OSError(f"the disk is full ({free / 1e6:,.1f} MB free, {(size + _SPARE_BYTES) / 1e6:,.1f} needed)")


def saved_steps(run: epath.Path) -> list[int]:
    """The steps whose save finished, newest first."""
    folder = run / "checkpoints"
    return sorted(ocp.utils.checkpoint_steps(folder), reverse=True) if folder.exists() else []


def restore_newest(run: epath.Path, targets: Items, latest: int | None = None) -> tuple[int, Items] | None:
    """The newest undamaged checkpoint, up to the step `latest`, and its step.

    It is read into the shapes and shardings of `targets`. None if there is none. Every host calls this, and all
    settle on the same step.
    """
    steps = [step for step in hosts.gather(saved_steps(run))[0] if latest is None or step <= latest]
    for step in steps:
        items, problem = _restore(run / "checkpoints" / str(step), targets)
        if problem is None:
            return step, items
        _log.warning("the checkpoint of step %d is damaged (%s); falling back to the one before", step, problem)
    if steps:
        raise UserError(
            f"Every checkpoint in {run / 'checkpoints'}{f' up to step {latest}' if latest else ''} is damaged. "
            "Restore one from a copy, or train again in another folder."
        )
    return None


def restore_step(run: epath.Path, targets: Items, step: int) -> tuple[int, Items]:
    """As `restore_newest`, but nothing stands in for the checkpoint that was asked for."""
    steps = hosts.gather(saved_steps(run))[0]
    require(
        step in steps,
        f"{run} has no checkpoint of step {step}; it has {', '.join(map(str, sorted(steps))) or 'none'}. "
        "train.save_every and train.keep_checkpoints decide which a run keeps.",
    )
    items, problem = _restore(run / "checkpoints" / str(step), targets)
    require(problem is None, f"The checkpoint of step {step} in {run} is damaged ({problem}). Choose another step.")
    return step, items


def set_aside_after(run: epath.Path, step: int) -> None:
    """Make room for steps that will be saved again. What could not be read is moved, never deleted."""
    for later in saved_steps(run):
        if later > step:
            (run / "damaged").mkdir(exist_ok=True)
            # In an object store a folder exists only once something is in it.
            (run / "damaged" / "README.txt").write_text("Checkpoints that could not be read. Nothing uses them.\n")
            (run / "checkpoints" / str(later)).rename(run / "damaged" / f"{later}-{uuid.uuid4().hex[:8]}")


def _restore(folder: epath.Path, targets: Items) -> tuple[Items, str | None]:
    """Reads through Orbax's handler, which has no barrier, so a host with a bad shard leaves nobody waiting."""
    items, stored, problem = {}, {}, None
    try:
        stored = json.loads((folder / "checksums" / "metadata").read_bytes())
        with contextlib.closing(ocp.StandardCheckpointHandler()) as handler:
            for name, target in targets.items():
                items[name] = handler.restore(folder / name, args=ocp.args.StandardRestore(target))
    except (jax.errors.JaxRuntimeError, MemoryError):
        raise  # the machine's trouble, not the checkpoint's
    except Exception as error:  # Orbax and TensorStore raise many types for a broken file
        problem = cause_of(error)
    problem = next(filter(None, hosts.gather(problem)), None)
    if problem is None and any(int(_checksum(tree)) != stored.get(name) for name, tree in items.items()):
        problem = "its checksum does not match"
    return items, problem


@jax.jit
def _checksum(tree: Any) -> jax.Array:
    """Each word times an odd number that depends on its place, summed modulo 2^32, so the same on every mesh.

    Orbax stores no checksum of array data, where a flipped bit would silently become another weight.
    """
    total = jnp.uint32(0)
    for leaf in map(_words, jax.tree.leaves(tree)):
        place = jnp.zeros(leaf.shape, jnp.uint32)
        for axis, size in enumerate(leaf.shape):
            place = place * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, leaf.shape, axis)
        total = total * 31 + (leaf * (2 * place + 1)).sum(dtype=jnp.uint32)
    return total


def _words(leaf: jax.Array) -> jax.Array:
    """Its bits as uint32. A user's optimizer may keep flags, random keys and numbers of any width."""
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(leaf)
    if leaf.dtype != bool:
        leaf = jax.lax.bitcast_convert_type(leaf, jnp.dtype(f"uint{min(32, 8 * leaf.dtype.itemsize)}"))
    return leaf.astype(jnp.uint32)
