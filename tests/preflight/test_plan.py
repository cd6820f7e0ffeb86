import re

import jax
import numpy as np
import pytest

from jaxntp.config import ModelConfig
from jaxntp.config.loading import load_config
from jaxntp.errors import UserError
from jaxntp.model.cost import flops_per_token
from jaxntp.model.decoder import param_shapes
from jaxntp.preflight import plan
from jaxntp.preflight.plan_compiler import read_refusal
from jaxntp.preflight.plan_targets import find_target

OUT_OF_MEMORY = (
    "RESOURCE_EXHAUSTED: E1000: CompileTimeHbmOom: Ran out of memory on HBM, the total memory required for HLO "
    "temporaries (20.50G) exceeds available HBM (15.75G). HLO module: jit_train_step.\nSee the documentation."
)


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    monkeypatch.setattr(plan, "has_compiler", lambda target: False)


@pytest.fixture
def cpu_stands_in(monkeypatch):
    """The four CPU devices are compiled for in place of the target's. .ci/compile-for-tpu uses libtpu."""
    monkeypatch.setattr(plan, "has_compiler", lambda target: True)
    monkeypatch.setattr(plan, "described_devices", lambda target: jax.devices())


def plan_for(target, preset, *overrides):
    return plan.make_plan(load_config(preset, overrides), find_target(target))


@pytest.mark.parametrize("block", ["paper", "llama", "gpt2"])
def test_flops_are_six_for_each_matrix_entry_and_each_visible_product(block):
    model = ModelConfig(block, layers=3, heads=4, kv_heads=2, width=24, head_dim=10, vocab_size=50).resolved(7)
    layers = param_shapes(model)["layers"]
    matrices = [weight for part in ("attention", "mlp") for name, weight in layers[part].items() if "bias" not in name]
    entries = sum(weight.size for weight in matrices) + 50 * 24
    widths = layers["attention"]["key"].shape[-1] + layers["attention"]["value"].shape[-1]
    assert 7 * flops_per_token(model, 7) == 6 * (7 * entries + np.tri(7).sum() * 3 * 4 * widths)


@pytest.mark.parametrize(("preset", "published"), [("llama-1b", 1_100_048_384), ("llama-7b", 6_738_415_616)])
def test_the_large_presets_have_their_namesakes_parameters_and_fit_a_pod(preset, published):
    result = plan_for("v5e-256", preset)
    assert (result.kind, result.parameters, result.fits, result.advice) == ("estimate", published, True, [])
    assert result.state_bytes == pytest.approx(12 * published / result.mesh["fsdp"], rel=0.03)
    assert 1 < result.flops_per_step / (6 * published * result.tokens_per_step) < 1.1


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["mesh.fsdp=1"], "mesh.fsdp"),
        (["mesh.fsdp=1", "mesh.data=64"], "mesh.fsdp"),
        (["model.remat=false", "data.seq_len=8192", "mesh.fsdp=64"], "model.remat"),
        (["model.remat=false", "train.microbatch_size=192", "train.batch_size=192"], "train.microbatch_size"),
    ],
)
def test_following_the_advice_makes_a_run_fit(overrides, key):
    before = plan_for("v5e-64", "llama-1b", *overrides)
    assert not before.fits
    (remedy,) = (line for line in before.advice if f"{key}=" in line)
    assert plan_for("v5e-64", "llama-1b", *overrides, *re.findall(r"\w+\.\w+=\w+", remedy)).fits


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mesh.fsdp=3", "number of devices is 16"),
        ("train.batch_size=8", "not a multiple of mesh.data x mesh.fsdp"),
        ("data.tokenizer=some.json", "as model.vocab_size"),
        ("train.init_from=some/run", "does not open train.init_from"),
    ],
)
def test_what_train_would_refuse_or_learn_from_files_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        plan_for("v4-32", None, override)


@pytest.mark.slow
def test_compiled_memory_holds_the_state_and_follows_the_microbatch(cpu_stands_in):
    settings = ("mesh.fsdp=4", "train.batch_size=64", "model.layers=1")
    small, large = (plan_for("v5e-4", None, *settings, f"train.microbatch_size={rows}") for rows in (4, 64))
    assert (small.kind, small.kernel_calls, small.fits) == ("compiled", 0, True)
    assert small.state_bytes < small.memory_bytes
    # A device's extra 15 rows of 128 tokens each have 1,024 float32 logits.
    assert large.memory_bytes - small.memory_bytes > 15 * 128 * 1024 * 4


def test_running_out_of_memory_in_the_compiler_is_a_result(cpu_stands_in, monkeypatch):
    def refuse(lowered):
        raise jax.errors.JaxRuntimeError(OUT_OF_MEMORY)

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    result = plan_for("v5e-4", None, "model.layers=1", "model.attention=reference")
    assert (result.kind, result.fits, result.memory_bytes) == ("compiled", False, 20.5 * 2**30)
    assert any("model.attention=auto" in remedy for remedy in result.advice)


def test_a_kernel_that_overflows_on_chip_memory_is_not_taken_for_a_full_device():
    with pytest.raises(UserError, match="attention=blocked"):
        read_refusal("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem. Used 20.00M of 16.00M vmem.\nhbm")
