import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxntp

TEXTS = [f"{index} " + "the 猫 sat " * (index % 5) + "on" * (index % 3) for index in range(13)]
PROSE = "\nQuick zephyrs blow, vexing Jim.\n\n 渡し舟は夜明けに出る。\nPack my box with five dozen jugs!\n"


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    file = tmp_path_factory.mktemp("eval") / "documents.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return file


def window_losses(model, window, length):
    """The loss of each token of `window` but the first."""
    logits = np.float64(model.logits(np.pad(window[:-1], (0, length + 1 - len(window)))))
    return -log_softmax(logits, -1)[np.arange(len(window) - 1), window[1:]]


def numpy_score(run, length, windows=None, end_token=True):
    """Nats and tokens of each document alone, in windows of `length`."""
    model, nats, tokens = jaxntp.load(run), 0.0, 0
    for text in TEXTS:
        ids = [model.tokenizer.bos_id, *model.tokenizer.encode(text), *[model.tokenizer.eos_id] * end_token]
        for start in range(0, len(ids) - 1, length)[:windows]:
            losses = window_losses(model, ids[start : start + length + 1], length)
            nats, tokens = nats + losses.sum(), tokens + len(losses)
    return nats, tokens


def recipe_losses(model, ids, length, stride):
    """By the place of each token that transformers' recipe for perplexity scores."""
    found, previous_end = {}, 0
    for begin in range(0, len(ids), stride):
        end = min(begin + length, len(ids))
        losses = enumerate(window_losses(model, ids[begin:end], length), begin + 1)
        found |= {place: loss for place, loss in losses if place >= previous_end}
        if (previous_end := end) == len(ids):
            return found


@pytest.mark.parametrize("batch_size", [1, 4, 16])
def test_13_uneven_documents_give_numpys_loss_at_any_batch_size(batch_size, tiny_run, documents, command):
    _, out, _ = command("eval", tiny_run, "--data", documents, "--batch-size", batch_size, "--json")
    (result,), (nats, tokens) = json.loads(out)["results"], numpy_score(tiny_run, 16)
    size = len("".join(TEXTS).encode())
    assert (result["length"], result["tokens"]) == (16, size + 13) == (16, tokens)
    assert result["loss"] == pytest.approx(nats / tokens, rel=1e-6)
    assert result["perplexity"] == pytest.approx(np.exp(nats / tokens), rel=1e-5)
    text_nats, _ = numpy_score(tiny_run, 16, end_token=False)
    assert (result["bytes"], result["bits_per_byte"]) == (size, pytest.approx(text_nats / np.log(2) / size, rel=1e-6))
    assert result["cut"].startswith("Each of the 13 documents is scored on its own")


def test_truncated_rows_shorter_and_longer_than_in_training_give_numpys_loss(tiny_run, documents, command):
    options = "--lengths", "8,40", "--packing", "truncate", "--fsdp", 2, "--json"
    results = json.loads(command("eval", tiny_run, "--data", documents, *options)[1])["results"]
    for result, length in zip(results, (8, 40), strict=True):
        nats, tokens = numpy_score(tiny_run, length, windows=1)
        assert (result["tokens"], result["loss"]) == (tokens, pytest.approx(nats / tokens, rel=1e-6))
        nats, size = numpy_score(tiny_run, length, windows=1, end_token=False)
        assert (result["bytes"], result["bits_per_byte"]) == (size, pytest.approx(nats / np.log(2) / size, rel=1e-6))


@pytest.mark.parametrize("stride", [None, 15, 5])
def test_a_text_file_is_one_stream_scored_by_transformers_recipe(stride, tiny_run, tmp_path, command):
    (file := tmp_path / "prose.txt").write_bytes(PROSE.replace("\n", "\r\n").encode("utf-8-sig"))
    scored = json.loads(command("eval", tiny_run, "--data", file, "--json", *["--stride", stride] * bool(stride))[1])
    (result,), model = scored["results"], jaxntp.load(tiny_run)
    losses = recipe_losses(model, [model.tokenizer.bos_id, *PROSE.encode()], 16, stride or 16)
    assert (result["tokens"], result["loss"]) == (len(losses), pytest.approx(np.mean([*losses.values()]), rel=1e-6))
    assert scored["streams"] and result["cut"].startswith(
        "The file is one stream, with a begin token, in windows of 16"
    )


def test_without_a_begin_token_bits_per_byte_still_covers_every_byte_of_a_stream(tiny_run, tmp_path, monkeypatch):
    model = dataclasses.replace(jaxntp.load(tiny_run), run=None)
    monkeypatch.setattr(type(model.tokenizer), "adds_begin_token", False)
    (file := tmp_path / "prose.txt").write_bytes(ids := PROSE.encode())
    (result,) = jaxntp.evaluate(model, file)["results"]
    assert result["loss"] == pytest.approx(np.mean([*recipe_losses(model, [*ids], 16, 16).values()]), rel=1e-6)
    windows = [[model.tokenizer.bos_id, ids[0]], *([*ids[start : start + 17]] for start in range(0, len(ids) - 1, 16))]
    bits = sum(window_losses(model, window, 16).sum() for window in windows) / np.log(2)
    assert (result["bytes"], result["bits_per_byte"]) == (len(ids), pytest.approx(bits / len(ids), rel=1e-6))


def test_a_stride_slides_within_each_document(tiny_run, documents):
    (result,), model = jaxntp.evaluate(tiny_run, documents, stride=4)["results"], jaxntp.load(tiny_run)
    each = (recipe_losses(model, [256, *text.encode(), 257], 16, 4).values() for text in TEXTS)
    losses = [loss for found in each for loss in found]
    assert (result["tokens"], result["loss"]) == (len(losses), pytest.approx(np.mean(losses), rel=1e-6))


@pytest.mark.parametrize(
    ("content", "flags", "said"),
    [(b"fine\nb\xffd", (), "line 2: byte 0xff"), (b" \n", (), "holds no documents"), (b"ab", ("--stride", 17), "skip")],
)
def test_a_bad_text_file_or_stride_is_refused_by_its_cause(content, flags, said, tiny_run, tmp_path, command):
    (file := tmp_path / "bad.txt").write_bytes(content)
    status, _, err = command("eval", tiny_run, "--data", file, *flags)
    assert status != 0 and said in " ".join(err.split())


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1024, 512])
def test_the_perplexity_of_a_text_file_is_that_of_transformers(stride, tmp_path):
    import torch
    import transformers

    name, text = "distilbert/distilgpt2", Path(json.__file__).read_text()[:3500]
    (file := tmp_path / "module.txt").write_text(text)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    theirs, nats, tokens = transformers.AutoModelForCausalLM.from_pretrained(name), 0.0, 0
    assert 1024 < ids.shape[1] <= 1536
    for begin, scored_from in ((0, 0), (stride, 1024 - stride)):
        labels = ids[:, begin : begin + 1024].clone()
        labels[:, :scored_from] = -100
        with torch.no_grad():
            count = int((labels[:, 1:] >= 0).sum())
            nats, tokens = (
                nats + count * theirs(ids[:, begin : begin + 1024], labels=labels).loss.item(),
                tokens + count,
            )
    (result,) = jaxntp.evaluate(name, file, stride=stride)["results"]
    assert (result["tokens"], result["perplexity"]) == (tokens, pytest.approx(np.exp(nats / tokens), rel=1e-4))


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
