"""Any path either holds checkpoints that open, or is refused before training."""

import contextlib
import os

import jax
import numpy as np
import pytest

from jaxntp.errors import UserError
from jaxntp.runs import checkpoints
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.paths import LiteralPath, require_usable


@pytest.mark.parametrize("name", ["proj [old]/run[1]", "[!a]/**/?*", "{a,b} 100%20 #1|'$x'/a:b/猫\n"])
def test_checkpoints_open_under_a_name_that_looks_like_a_pattern_or_an_address(name, tmp_path):
    run = RunFolder.at(tmp_path / name).path
    require_usable(run)
    items = {"params": {"w": jax.numpy.arange(5000.0), "key": jax.random.key(7)}}
    with contextlib.closing(checkpoints.CheckpointWriter(run, keep=1)) as writer:
        writer.save(1, items)
        writer.save(2, items)
    assert checkpoints.saved_steps(run) == [2] and (run / "checkpoints/2/params/manifest.ocdbt").exists()
    restored = checkpoints.restore_newest(run, items)[1]["params"]
    np.testing.assert_array_equal(restored["w"], np.arange(5000.0))
    assert restored["key"] == jax.random.key(7)


@pytest.mark.parametrize("pattern", ["*", "a*", "*/x?", "ab/x[12]", "none/*"])
def test_a_glob_finds_what_pathlibs_finds(pattern, tmp_path):
    for name in ("run[1]/ab/x1", "run[1]/ab/x3", "run[1]/c/x2", "run[1]/a", "run1/ab/x2"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    folder = tmp_path / "run[1]"
    assert sorted(map(str, LiteralPath(folder).glob(pattern))) == sorted(map(str, folder.glob(pattern)))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a\\b/run", "a backslash"),
        ("logs:/run", "ends in gs:"),
        ("run.__lock", "ends in .__lock"),
        (os.fsdecode(b"caf\xe9"), "not UTF-8"),
        ("/".join(["y" * 200] * 20), "more than"),
    ],
    ids=range(5),
)
def test_a_path_that_cannot_hold_checkpoints_is_refused_and_nothing_is_made(
    name, cause, command, tiny_settings, tmp_path
):
    status, _, err = command("train", *tiny_settings, "--out", tmp_path / name)
    assert status == 2 and cause in err and list(tmp_path.iterdir()) == []


def test_a_sweep_is_refused_under_such_a_path_before_any_run(command, tiny_settings, tmp_path):
    (tmp_path / "sweep.yaml").write_text("runs: [{name: a}]")
    status, _, err = command("sweep", tmp_path / "sweep.yaml", *tiny_settings, "--out", tmp_path / "a\\b")
    assert status == 2 and "a backslash" in err and list(tmp_path.iterdir()) == [tmp_path / "sweep.yaml"]


@pytest.mark.parametrize("name", ["run[1]", "run*", "run?", "run#1", "a\\b"])
def test_a_buckets_path_that_its_clients_would_misread_is_refused(name):
    require_usable(RunFolder.at("gs://bucket/my run {1}").path)
    with pytest.raises(UserError, match="Checkpoints cannot be stored"):
        require_usable(RunFolder.at(f"gs://bucket/{name}").path)


def test_a_local_folder_under_gs_is_not_taken_for_a_bucket():
    with pytest.raises(UserError, match="symbolic link"):
        RunFolder.at("/gs/home/run")
