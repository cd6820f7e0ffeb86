import json

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxntp

TEXTS = [f"{index} " + "the 猫 sat " * (index % 5) + "on" * (index % 3) for index in range(13)]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    file = tmp_path_factory.mktemp("eval") / "documents.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return file


def numpy_score(run, length, windows=None):
    """Nats and tokens of each document alone, in windows of `length`."""
    model, nats, tokens = jaxntp.load(run), 0.0, 0
    for text in TEXTS:
        ids = [model.tokenizer.bos_id, *model.tokenizer.encode(text), model.tokenizer.eos_id]
        for start in range(0, len(ids) - 1, length)[:windows]:
            window = ids[start : start + length + 1]
            logits = np.float64(model.logits(np.pad(window[:-1], (0, length + 1 - len(window)))))
            nats -= log_softmax(logits, -1)[np.arange(len(window) - 1), window[1:]].sum()
            tokens += len(window) - 1
    return nats, tokens


@pytest.mark.parametrize("batch_size", [1, 4, 16])
def test_13_uneven_documents_give_numpys_loss_at_any_batch_size(batch_size, tiny_run, documents, command):
    _, out, _ = command("eval", tiny_run, "--data", documents, "--batch-size", batch_size, "--json")
    (result,), (nats, tokens) = json.loads(out)["results"], numpy_score(tiny_run, 16)
    size = len("".join(TEXTS).encode())
    assert (result["length"], result["tokens"]) == (16, size + 13) == (16, tokens)
    assert result["loss"] == pytest.approx(nats / tokens, rel=1e-6)
    assert result["perplexity"] == pytest.approx(np.exp(nats / tokens), rel=1e-5)
    assert result["bits_per_byte"] == pytest.approx(nats / np.log(2) / size, rel=1e-6)


def test_truncated_rows_shorter_and_longer_than_in_training_give_numpys_loss(tiny_run, documents, command):
    options = "--lengths", "8,40", "--packing", "truncate", "--fsdp", 2, "--json"
    results = json.loads(command("eval", tiny_run, "--data", documents, *options)[1])["results"]
    for result, length in zip(results, (8, 40), strict=True):
        nats, tokens = numpy_score(tiny_run, length, windows=1)
        assert (result["tokens"], result["loss"]) == (tokens, pytest.approx(nats / tokens, rel=1e-6))


def test_eval_repeats_the_runs_test_loss_with_and_without_its_corpus_named(tiny_run, tiny_settings, command):
    summary = json.loads((tiny_run / "summary.json").read_text())
    for data in ((), ("--data", tiny_settings[0].removeprefix("data.train="))):
        (result,) = json.loads(command("eval", tiny_run, *data, "--json")[1])["results"]
        assert (result["tokens"], result["loss"]) == (summary["test_tokens"], pytest.approx(summary["test_loss"], 1e-6))


@pytest.mark.slow
def test_the_train_loss_is_the_same_evaluators_on_the_training_documents(tiny_settings, documents, tmp_path, command):
    own = f"data.train={documents}", tiny_settings[0].replace("data.train", "data.test"), "mesh.data=1"
    summary = json.loads(command("train", *tiny_settings, *own, "--out", tmp_path, "--json")[1])
    nats, tokens = numpy_score(tmp_path, 16)
    assert (summary["train_tokens"], summary["train_loss"]) == (tokens, pytest.approx(nats / tokens, rel=1e-6))
