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
    (tmp_path / "run/checkpoints/12/params/manifest.ocdbt").unlink()  # as earlier releases saved under brackets
    found, err = remotely("eval", "gs://bucket/run")
    assert found["results"][0]["loss"] == pytest.approx(summary["test_loss"], rel=1e-6) and "damaged" not in err


@pytest.mark.slow
def test_text_and_a_prepared_corpus_in_a_bucket_train_like_local_ones(remotely, tiny_settings, tiny_run, tmp_path):
    lines = Path(tiny_settings[0].partition("=")[2]).read_text().splitlines(keepends=True)
    for name, part in (("text/a.jsonl", lines[:20]), ("text/deep/b.jsonl", lines[20:]), ("text/.old/c.jsonl", lines)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(part))
    expected = json.loads((tiny_run / "data.json").read_text())["fingerprint"]
    by_glob = "prepare", "gs://bucket/text/a*", "gs://bucket/text/d*/*.jsonl", "--tokenizer", "bytes"
    for share in ("0/2", "1/2"):
        remotely(*by_glob, "--out", "gs://bucket/joined", "--share", share)
    assert remotely(*by_glob, "--out", "gs://bucket/joined", "--join")[0]["fingerprint"] == expected
    made, _ = remotely("prepare", "gs://bucket/text", "--tokenizer", "bytes", "--out", "gs://bucket/tokens")
    assert made["fingerprint"] == expected
    assert (tmp_path / "joined/hashes.bin").read_bytes() == (tmp_path / "tokens/hashes.bin").read_bytes()
    assert not list(tmp_path.glob("joined/.*/*"))
    remotely("train", *tiny_settings, "data.train=gs://bucket/tokens", "--out", "gs://bucket/run")
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == (tiny_run / "metrics.jsonl").read_bytes()


@pytest.mark.slow
def test_weights_and_biases_gets_a_resumed_run_under_one_id(remotely, tiny_settings, tmp_path_factory):
    """Offline. The private network shows that nothing tried to leave this machine."""
    from wandb.proto.wandb_internal_pb2 import Record

    run = tmp_path_factory.mktemp("tracked") / "run"
    training = "train", *tiny_settings, "train.schedule=wsd", "train.decay_share=0.25", "train.wandb=team/toy"
    summaries = [remotely(*training, f"train.steps={steps}", "--out", run)[0] for steps in (12, 16)]
    for summary, file in zip(summaries, sorted(run.glob("wandb/offline-run-*/*.wandb")), strict=True):
        records = [Record.FromString(entry) for entry in log_entries(file.read_bytes())]
        (described,) = {
            (each.run.entity, each.run.project, each.run.run_id) for each in records if each.HasField("run")
        }
        assert described == ("team", "toy", json.loads((run / "wandb.json").read_text())["id"])
        items = [each.history.item for each in records if each.HasField("history")][-1]
        last = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        assert (last["step"], last["eval/test_loss"]) == (summary["steps"], summary["test_loss"])


def log_entries(content):
    """LevelDB's log format, in which a chunk has a checksum, a length and a kind, and blocks have 32 KiB."""
    place, entry = 7, b""
    while place + 7 <= len(content):
        size, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        entry, place = entry + content[place + 7 : place + 7 + size], place + 7 + size
        place += -place % 2**15 if -place % 2**15 < 7 else 0
        if kind in (1, 4):
            yield entry
            entry = b""
