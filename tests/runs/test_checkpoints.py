import contextlib
import shutil
import threading

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from etils import epath
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxntp.errors import UserError
from jaxntp.runs import checkpoints


def items(step, spec=None):
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,)), spec or P("x"))
    weights = np.random.default_rng(step).normal(size=(64, 256)).astype(np.float32)
    return {"params": {"w": jax.device_put(weights, sharding)}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run = epath.Path(tmp_path_factory.mktemp("saved"))
    with contextlib.closing(checkpoints.CheckpointWriter(run, keep=2)) as writer:
        for step in (5, 10, 15):
            writer.save(step, items(step))
    return run


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def largest_file(run):
    files = [file for file in (run / "checkpoints/15").rglob("*") if file.is_file()]
    return max(files, key=lambda file: file.stat().st_size)


def flip_a_bit(run):
    content = bytearray(largest_file(run).read_bytes())
    content[len(content) // 2] ^= 1
    largest_file(run).write_bytes(content)


def empty_every_file(run):
    for file in (run / "checkpoints/15").rglob("*"):
        if file.is_file():
            file.write_bytes(b"")


DAMAGE = {
    "flipped bit": flip_a_bit,
    "cut off": lambda run: largest_file(run).write_bytes(largest_file(run).read_bytes()[:100]),
    "missing item": lambda run: shutil.rmtree(run / "checkpoints/15/params"),
    "emptied": empty_every_file,
}


def test_the_newest_of_the_kept_checkpoints_is_read_onto_another_sharding(saved):
    assert checkpoints.saved_steps(saved) == [15, 10]
    step, restored = checkpoints.restore_newest(saved, items(0, P(None, "x")))
    assert step == 15 and restored["params"]["w"].sharding.spec == P(None, "x")
    chex.assert_trees_all_equal(jax.device_get(restored), jax.device_get(items(15)))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_falls_back_says_so_and_can_be_saved_again(run, damage, caplog):
    DAMAGE[damage](run)
    run = epath.Path(run)
    step, restored = checkpoints.restore_newest(run, items(0))
    assert step == 10 and "step 15 is damaged" in caplog.text
    chex.assert_trees_all_equal(restored, items(10))
    checkpoints.set_aside_after(run, step)
    with contextlib.closing(checkpoints.CheckpointWriter(run, keep=2)) as writer:
        writer.save(15, items(15))
    assert checkpoints.restore_newest(run, items(0))[0] == 15
    assert len(list(run.glob("damaged/15-*"))) == 1


def test_with_every_checkpoint_damaged_nothing_starts_over_in_silence(run):
    flip_a_bit(run)
    shutil.rmtree(run / "checkpoints/10/params")
    with pytest.raises(UserError, match="Every checkpoint"):
        checkpoints.restore_newest(epath.Path(run), items(0))


def without_the_index(checkpoint):
    (checkpoint / "params/manifest.ocdbt").unlink()


def with_half_a_data_file(checkpoint):
    file = largest_file(checkpoint.parents[1])
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def without_one_shard(checkpoint):
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{checkpoint}/params/"}).result()
    del store["w/2.0"]


SILENT_LOSSES = {
    "no index": without_the_index,
    "no shard": without_one_shard,
    "cut off": with_half_a_data_file,
    "no data file": lambda checkpoint: largest_file(checkpoint.parents[1]).unlink(),
    "no checksums": lambda checkpoint: shutil.rmtree(checkpoint / "checksums"),
    "elsewhere": lambda checkpoint: checkpoint.rename(checkpoint.parents[1] / "stray"),
}


@pytest.mark.parametrize("loss", SILENT_LOSSES)
def test_a_save_that_does_not_open_is_an_error_and_costs_no_older_checkpoint(loss, tmp_path, monkeypatch):
    def finish_badly(manager, finish=ocp.CheckpointManager.wait_until_finished):
        finish(manager)
        if (tmp_path / "checkpoints/15").exists():
            SILENT_LOSSES[loss](tmp_path / "checkpoints/15")

    monkeypatch.setattr(ocp.CheckpointManager, "wait_until_finished", finish_badly)
    run = epath.Path(tmp_path)
    with contextlib.closing(checkpoints.CheckpointWriter(run, keep=1)) as writer:
        writer.save(10, items(10))
        writer.save(15, items(15))
        with pytest.raises(OSError, match="the checkpoint of step 15 does not open"):
            writer.wait()
    assert checkpoints.saved_steps(run) == [10]
    chex.assert_trees_all_equal(checkpoints.restore_newest(run, items(0)), (10, items(10)))


def test_training_goes_on_while_a_save_is_checked_and_the_older_checkpoint_stays_until_then(tmp_path, monkeypatch):
    run, checking, may_finish = epath.Path(tmp_path), threading.Event(), threading.Event()
    with contextlib.closing(checkpoints.CheckpointWriter(run, keep=1)) as writer:
        writer.save(10, items(10))
        writer.wait()
        monkeypatch.setattr(checkpoints, "require_readable", lambda *_: checking.set() or may_finish.wait(60))
        writer.save(15, items(15))
        assert checking.wait(60) and checkpoints.saved_steps(run) == [15, 10]
        may_finish.set()
    assert checkpoints.saved_steps(run) == [15]
