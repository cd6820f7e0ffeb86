import json
import shutil

import numpy as np
import pytest

import jaxntp


@pytest.fixture
def exported(command, tiny_run, tmp_path):
    status, out, _ = command("export", tiny_run, "--out", tmp_path / "model", "--json")
    assert status == 0
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= set(json.loads(out)["files"])
    return tmp_path / "model"


def test_an_exported_run_scores_and_samples_as_the_run_does(command, tiny_run, exported, tmp_path):
    (tmp_path / "text.txt").write_text("the cat sat on a mat, and the dog ran")
    run = shutil.copytree(tiny_run, tmp_path / "run")  # to score it with the export's kernel, and so its rounding
    (run / "config.yaml").write_text(
        (run / "config.yaml").read_text().replace("attention: reference", "attention: auto")
    )
    for words in (("eval", "--data", tmp_path / "text.txt"), ("sample", "--prompt", "the", "--tokens", 4)):
        ours, theirs = (json.loads(command(*words, model, "--json")[1]) for model in (run, exported))
        assert ours | {"step": None} == theirs | {"step": None}


def test_a_second_export_to_one_folder_is_refused(command, tiny_run, exported):
    status, _, error = command("export", tiny_run, "--out", exported)
    assert status == 2
    assert "already exists" in error


@pytest.mark.slow
def test_training_starts_at_the_loss_of_a_hugging_face_model_and_resumes_without_it(
    command, exported, tmp_path, monkeypatch
):
    monkeypatch.chdir(exported.parent)
    text = "the cat sat"
    source = jaxntp.load(exported)
    ids = [source.tokenizer.bos_id, *text.encode(), source.tokenizer.eos_id]
    logits = np.asarray(source.logits(ids[:-1]), np.float64)
    loss = (np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), ids[1:]]).mean()

    (tmp_path / "train.txt").write_text(text)
    (tmp_path / "test.txt").write_text("a dog ran")
    run = tmp_path / "tuned"
    words = (
        *(
            "train",
            f"train.init_from={exported.name}",
            f"data.train={tmp_path}/train.txt",
            f"data.test={tmp_path}/test.txt",
        ),
        *("data.seq_len=16", "train.steps=2", "train.batch_size=1", "train.save_every=1", "mesh.data=1", "--out", run),
    )
    assert command(*words)[0] == 0
    metrics = (run / "metrics.jsonl").read_text()
    assert json.loads(metrics.splitlines()[0])["train/loss"] == pytest.approx(loss, abs=1e-5)

    for gone in (exported, run / "checkpoints" / "2"):
        shutil.rmtree(gone)
    status, _, error = command(*words)
    assert status == 0
    assert "from step 1" in error
    assert (run / "metrics.jsonl").read_text() == metrics
