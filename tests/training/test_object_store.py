"""A run in a gs:// folder, through the real gcsfs and TensorStore clients and a stand-in for the service."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PRIVATE_NETWORK = ["unshare", "--map-root-user", "--net"]


@pytest.fixture
def remotely(start, tmp_path):
    """Run a command beside a store whose bucket is `tmp_path`."""
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*PRIVATE_NETWORK, "true"]).returncode:
        pytest.skip("needs a private network namespace")
    beside_store = [*PRIVATE_NETWORK, sys.executable, Path(__file__).with_name("object_store.py"), tmp_path]

    def run(*words):
        process = start(*words, "--json", prefix=beside_store)
        out, err = process.communicate(timeout=400)
        assert process.returncode == 0, err
        return json.loads(out), err

    return run


@pytest.mark.slow
def test_a_remote_run_is_lengthened_and_keeps_the_shorter_one(remotely, tiny_settings, tmp_path):
    training = "train", *tiny_settings, "train.schedule=wsd", "train.decay_share=0.25"
    shorter, _ = remotely(*training, "--out", "gs://bucket/run")
    longer, err = remotely(*training, "train.steps=16", "--out", "gs://bucket/run")
    assert "from step 9" in err and longer["steps"] == 16
    assert json.loads((tmp_path / "run/shorter/12/summary.json").read_text()) == shorter
    found = remotely("eval", "gs://bucket/run/shorter/12")[0]["results"][0]["loss"]
    assert found == pytest.approx(shorter["test_loss"], rel=1e-6)


@pytest.mark.slow
def test_a_remote_run_trains_resumes_past_damage_and_evaluates_like_a_local_one(
    remotely, tiny_settings, tiny_run, tmp_path
):
    training = "train", *tiny_settings, "train.keep_checkpoints=2", "--out", "gs://bucket/run"
    expected = (tiny_run / "metrics.jsonl").read_bytes()
    remotely(*training)
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == expected
    assert sorted(folder.name for folder in tmp_path.glob("run/checkpoints/*/")) == ["12", "8"]
    assert any(tmp_path.glob("run/tensorboard/events*"))

    shutil.rmtree(tmp_path / "run/checkpoints/12/params")
    unfinished = shutil.copytree(tmp_path / "run/checkpoints/8", tmp_path / "run/checkpoints/10")
    (unfinished / "commit_success.txt").unlink()
    summary, err = remotely(*training)
    assert "step 12 is damaged" in err and "from step 8" in err
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == expected

    assert remotely("eval", "gs://bucket/run")[0]["results"][0]["loss"] == pytest.approx(summary["test_loss"], rel=1e-6)
