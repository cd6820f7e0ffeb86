"""A run's learning rate reaches its peak, or the run is refused."""

import shutil

import numpy as np
import pytest

from jaxntp.config.loading import load_config, preset_names
from jaxntp.errors import UserError
from jaxntp.runs.folder import RunFolder
from jaxntp.training.optimizer import learning_rate_schedule
from jaxntp.training.run_inputs import new_inputs, resumed_inputs


def highest_share_of_the_peak(train):
    return float(learning_rate_schedule(train)(np.arange(train.steps)).max()) / train.learning_rate


@pytest.mark.parametrize("preset", [None, *preset_names()])
def test_every_preset_reaches_its_peak_in_a_short_trial(preset):
    for steps in (1, 5, 20):
        train = load_config(preset, [f"train.steps={steps}"]).train.with_fitting_warmup()
        assert highest_share_of_the_peak(train) == pytest.approx(1)


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_a_given_warmup_is_refused_exactly_if_the_rate_misses_its_peak(schedule):
    refused = 0
    for warmup in range(12):
        train = load_config(
            None, ["train.steps=10", f"train.schedule={schedule}", f"train.warmup_steps={warmup}"]
        ).train
        if highest_share_of_the_peak(train) == pytest.approx(1):
            assert train.with_fitting_warmup() == train
            continue
        refused += 1
        with pytest.raises(UserError, match=rf"train\.warmup_steps is {warmup}.*train\.steps=10"):
            train.with_fitting_warmup()
    assert refused == {"cosine": 2, "wsd": 8}[schedule]


def test_a_files_overlap_is_refused_before_any_text_is_read(tmp_path):
    (tmp_path / "run.yaml").write_text("extends: fast-tiny\ntrain: {steps: 100, warmup_steps: 70}")
    with pytest.raises(UserError, match=r"warmup_steps is 70.*train\.decay_share=0\.7.*at most 30"):
        new_inputs(load_config(str(tmp_path / "run.yaml"), ["data.train=missing"]), None, None)


def test_a_length_in_epochs_is_checked_once_the_rows_are_known(tiny_settings):
    words = [word for word in tiny_settings if not word.startswith("train.")] + ["train.epochs=1"]
    train = new_inputs(load_config(None, words), None, None).config.train
    assert train.steps < 20 and highest_share_of_the_peak(train) == pytest.approx(1)
    with pytest.raises(UserError, match=r"train\.epochs gives"):
        new_inputs(load_config(None, [*words, "train.warmup_steps=20"]), None, None)


@pytest.mark.parametrize("given", [[], ["train.warmup_steps=20"]])
def test_a_run_of_an_earlier_release_goes_on_with_its_long_warmup(given, tiny_settings, tiny_run, tmp_path):
    run = RunFolder.at(shutil.copytree(tiny_run, tmp_path / "run"))
    text = (run.path / "config.yaml").read_text().replace("warmup_steps: 2\n", "warmup_steps: 20\n")
    (run.path / "config.yaml").write_text(text.replace("  long_warmup: refuse\n", ""))
    asked = load_config(None, [*(word for word in tiny_settings if "warmup" not in word), *given])
    train = resumed_inputs(asked, run, run.read_config(), None).config.train
    assert (train.warmup_steps, train.steps) == (20, 12)
