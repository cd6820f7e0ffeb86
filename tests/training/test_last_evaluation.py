"""What a run scores at its end follows its own length, and not the size of its corpus."""

import pytest

import jaxntp
from jaxntp.config.loading import load_config
from jaxntp.training.run import train


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        (["train.steps=20"], 256),
        (["train.steps=20", "train.eval_rows=8"], 2**15 // 128),
        (["train.steps=1000"], 4000),
        (["train.steps=1000", "data.eval_len=512"], 1000),
        (["train.steps=1000000"], 2**24 // 128),
        (["train.steps=1000000", "train.eval_rows=200000"], 200_000),
    ],
)
def test_the_last_evaluation_takes_a_quarter_of_the_runs_tokens_within_limits(settings, rows):
    assert load_config(None, settings).resolved(10).last_eval_rows == rows


def test_a_short_run_scores_a_sample_and_eval_the_whole_test_split(tiny_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxntp.config._LEAST_LAST_EVAL_TOKENS", 1)
    config = load_config(None, [*tiny_settings, "mesh.data=1", "train.steps=3", "train.eval_rows=2"])
    summary = train(config, tmp_path).summary
    (whole,) = jaxntp.evaluate(tmp_path)["results"]
    assert max(summary["test_tokens"], summary["train_tokens"]) <= 3 * 8 * 16 // 4
    assert summary["test_tokens"] < whole["tokens"] == summary["test_split_tokens"]
