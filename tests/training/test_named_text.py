"""A run on a mixture, with validation sets."""

import hashlib
import json
import shutil

import pytest

import jaxntp
from jaxntp.config.loading import load_config
from jaxntp.data import Validation, open_corpus
from jaxntp.errors import UserError


@pytest.mark.slow
def test_it_resumes_with_its_text_moved_and_every_set_has_the_loss_that_eval_gives(tiny_settings, tmp_path, caplog):
    texts = {name: [f"{name} {number} " * 2 for number in range(40)] for name in ("cats", "dogs", "birds")}
    texts["both"] = texts["birds"] + [max(texts["cats"], key=lambda text: hashlib.sha256(text.encode()).digest())]
    (tmp_path / "text").mkdir()
    for name, each in texts.items():
        (tmp_path / f"text/{name}.json").write_text(json.dumps([{"text": text} for text in each]))

    def config(folder, birds="birds"):
        words = [f"data.mixture.{name}={tmp_path}/{folder}/{name}.json" for name in ("cats", "dogs")]
        words += [f"data.validation={{birds: {tmp_path}/{folder}/{birds}.json, cats: {tmp_path}/{folder}/both.json}}"]
        return load_config(None, [*tiny_settings[1:], "mesh.data=1", "data.mixture.cats.weight=3", *words])

    whole = jaxntp.train(config("text"), tmp_path / "whole")
    assert "data.validation.cats: training documents or their near-copies left out: 1" in caplog.text
    jaxntp.train(config("text"), tmp_path / "run", callbacks=[lambda row: row["step"] == 6])
    shutil.copytree(tmp_path / "text", tmp_path / "moved")
    with pytest.raises(UserError, match=r"data\.validation\.birds is other text"):
        jaxntp.train(config("moved", birds="both"), tmp_path / "run")
    assert jaxntp.train(config("moved"), tmp_path / "run").metrics == whole.metrics

    last, summary = whole.metrics[-1], whole.summary
    assert [row["step"] for row in whole.metrics if "eval/birds_loss" in row] == [5, 10, 12]
    expected = jaxntp.evaluate(whole, tmp_path / "text/birds.json")["results"][0]["loss"]
    assert last["eval/birds_loss"] == last["eval/cats_loss"] == pytest.approx(expected, rel=1e-5)
    nats = sum(summary[f"test_loss_of_{name}"] * summary[f"test_tokens_of_{name}"] for name in ("cats", "dogs"))
    assert nats / summary["test_tokens"] == pytest.approx(summary["test_loss"], rel=1e-5)
    assert "test (dogs),12," in (whole.path / "report/validation.csv").read_text()
    assert any("pool of the mixture" in line for line in summary["certificate"]["bounds"][0]["assumptions"])


@pytest.mark.parametrize("name", ["test_split", "test_loss_of_a"])
def test_a_set_may_not_overwrite_another_metric(name, tiny_settings):
    source = tiny_settings[0].partition("=")[2]
    config = load_config(None, [*tiny_settings[1:], f"data.mixture.a_loss={source}", f"data.validation.{name}=x"]).data
    with pytest.raises(UserError, match=rf"data\.validation\.{name} would be logged under a key"):
        Validation(config, open_corpus(config, vocab_size=300))
