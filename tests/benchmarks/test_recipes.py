"""That the benchmark of time to a loss is fair. Nothing here asserts a speed."""

import math

import pytest

from benchmarks.recipes import trials
from benchmarks.recipes.trials import Trial
from benchmarks.recipes.tuning import SEARCHES, Search, Times, steps_to, tune
from jaxntp.config.loading import load_config, parse_overrides
from jaxntp.model.decoder import count_params
from jaxntp.runs.folder import RunFolder


def test_the_baseline_gets_as_many_trials_as_the_recipe_and_none_is_shorter():
    def tried(search):
        seen = []
        tune(search, lambda settings: seen.append(trials.config_of(Trial("default", settings, 1, 0, "test"))) or 1.0)
        return len(set(seen))

    assert tried(SEARCHES["adamw"]) == tried(SEARCHES["recipe"])
    assert SEARCHES["adamw"].steps >= SEARCHES["recipe"].steps


def test_the_search_keeps_the_best_of_each_move_and_leaves_a_start_that_diverged():
    moves = [[{"x": Times(2)}, {"x": Times(0.5)}], [{"y": 1}, {"y": 2}], [{"x": Times(3)}]]
    best = tune(Search(1, {"x": 4, "y": 0}, moves), lambda s: math.nan if s["x"] == 4 else s["x"] + abs(s["y"] - 1))
    assert best == {"x": 2, "y": 1}


@pytest.mark.parametrize(("loss", "steps"), [(5.0, 100), (3.5, 200), (3.0, 400), (2.9, None)])
def test_steps_are_read_between_lengths_and_never_beyond_them(loss, steps):
    assert steps_to(loss, {400: 3.0, 100: 4.0}) == steps


def test_the_fast_presets_have_the_sizes_that_they_claim():
    assert trials.layer_weights(load_config("fast-tiny")) <= trials.layer_weights(load_config())
    assert load_config("fast-tiny").data == load_config().data
    assert [count_params(load_config(name).model) // 10**6 for name in ("fast-30m", "fast-124m")] == [30, 124]


def test_validation_and_its_training_rows_are_the_training_split_cut_in_two(tiny_settings):
    validation, test = (
        trials.prepare(Trial("default", parse_overrides(tiny_settings), 1, 0, split))
        for split in ("validation", "test")
    )
    assert 0 < validation.held_out.tokens == test.rows.tokens - validation.rows.tokens


@pytest.mark.slow
def test_a_trial_ends_at_the_loss_of_a_real_run(tiny_settings, tiny_run):
    found = trials.run(Trial("default", parse_overrides([*tiny_settings, "mesh.data=1"]), 12, 0, "test"))
    assert found["loss"] == pytest.approx(RunFolder.at(tiny_run).read_json("summary.json")["test_loss"], rel=1e-6)


@pytest.mark.slow
def test_pytorch_ends_where_jaxntp_does_on_packed_rows(tiny_settings):
    from benchmarks.recipes import peer

    tuned = {"train.schedule": "wsd", "train.embedding_rate_ratio": 8, "model.tie_embeddings": False, "mesh.data": 1}
    trial = Trial("default", parse_overrides(tiny_settings) | tuned, 12, 1, "test")
    assert peer.run(trial, compiled=False)["loss"] == pytest.approx(trials.run(trial)["loss"], abs=1e-4)
