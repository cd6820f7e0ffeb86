"""That the benchmarks compare like with like. Nothing here asserts a speed."""

import dataclasses

import pytest

from benchmarks import cases, checks
from benchmarks.attention import compare_attention
from benchmarks.racing import Result, speed_ratio
from benchmarks.steps import compare_steps, require_same_losses
from jaxntp.config import ModelConfig
from jaxntp.config.loading import load_config
from jaxntp.kernels.forward_backward import Shape
from jaxntp.model.decoder import count_params


def test_the_timed_models_are_the_presets_and_gpt2_124m():
    for name, config in cases.ON_CPU.items():
        assert config.model == load_config(name).model.resolved(512)
    assert count_params(cases.ON_GPU["gpt2-124m"].model) == 124_439_808


def test_a_ratio_is_taken_within_each_round_and_is_above_1_for_the_faster():
    ours, theirs = Result(0, [], [1.0, 2.0, 4.0]), Result(0, [], [3.0, 4.0, 4.0])
    assert speed_ratio(ours, theirs) == (2.0, 1.5, 2.5)


def test_sides_whose_second_loss_differs_are_not_compared():
    results = {name: Result(0, [5.0, 4.9]) for name in ("jaxntp", "untracked")} | {"eager": Result(0, [5.0, 4.8])}
    with pytest.raises(SystemExit, match="eager has losses"):
        require_same_losses(results, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("block", ["llama", "gpt2"])
def test_both_sides_take_the_same_two_steps_and_an_unknown_device_gets_no_mfu(block, monkeypatch):
    monkeypatch.setattr("benchmarks.steps._PEERS", {"eager": False})
    config = cases.case(ModelConfig(block, layers=1, heads=2, width=16, vocab_size=64), 2, 16, devices=1)
    config = dataclasses.replace(config, train=dataclasses.replace(config.train, learning_rate=0.01))
    sides = compare_steps("tiny", config, {"platform": "cpu", "kind": "cpu"}, rounds=2)["contenders"]
    assert sides["eager"]["losses"] == pytest.approx(sides["jaxntp"]["losses"], abs=1e-5)
    assert sides["jaxntp"]["losses"][1] < sides["jaxntp"]["losses"][0] - 0.01
    assert sides["jaxntp"]["mfu"] is None


@pytest.mark.slow
def test_the_gpu_check_of_a_kernel_passes_where_a_cpu_interprets_it():
    found = checks.kernel("pallas", (Shape(2, 64, 2, 1, 16, 16, "float32"),))
    assert found["status"] == "passed" and found["summary"].startswith("1 of 1 match")


@pytest.mark.slow
def test_packed_documents_give_the_gradient_of_the_peers_separate_rows():
    row = compare_attention(64, 4, "cpu", rounds=2)
    assert row["ratios"].keys() == {"blocked", "sdpa"} and not row["failures"]
