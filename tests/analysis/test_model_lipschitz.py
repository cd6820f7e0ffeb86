"""The constant from embeddings to logits, against the whole Jacobian of the real network."""

import functools
import math

import jax
import numpy as np
import pytest

import jaxntp
from jaxntp.analysis.block_lipschitz import apply_block, proved_chain, sound_blocks
from jaxntp.analysis.model_lipschitz import end_to_end
from jaxntp.config import ModelConfig
from jaxntp.config.loading import load_config
from jaxntp.errors import UserError
from jaxntp.model import decoder
from jaxntp.model.execution import Execution

LENGTH, WIDTH, VOCAB = 5, 4, 7
SHAPE = {"block": "lipschitz", "width": WIDTH, "head_dim": 4, "vocab_size": VOCAB, "mlp_width": 6}
BATCH = {
    "inputs": np.arange(LENGTH)[None],
    "positions": np.arange(LENGTH)[None],
    "segment_ids": np.ones((1, LENGTH), int),
}
CONFIGS = {
    "one head": {"layers": 1, "heads": 1},
    "two layers": {"layers": 2, "heads": 2},
    "shifts and shared keys": {"layers": 1, "heads": 4, "kv_heads": 2, "key_shift": True, "mlp_shift": True},
    "plain sums": {"layers": 1, "heads": 1}
    | dict.fromkeys(("convex_residual", "cap_embedding", "soft_logits", "position_logits"), False),
}


@functools.partial(jax.jit, static_argnames="config")
def logits_and_jacobian(params, config, x):
    def network(x):
        x = jax.lax.scan(lambda x, w: apply_block(w, config, BATCH, x, Execution("reference")), x, params["layers"])[0]
        return x[0] @ params["head"]["output"].T

    return network(x), jax.jacfwd(network)(x)[:, :, 0]


def largest_ratio(jacobian):
    """From RMS to RMS at the worst position, by alternating maximization."""
    outputs = np.ones(jacobian.shape[:2])
    for _ in range(10):
        inputs = np.einsum("ia,iajb->ijb", outputs, jacobian)
        inputs /= np.maximum(np.linalg.norm(inputs, axis=-1, keepdims=True), 1e-300)
        outputs = np.einsum("iajb,ijb->ia", jacobian, inputs)
    return np.linalg.norm(outputs, axis=-1).max() * math.sqrt(WIDTH / VOCAB)


def drawn(config, rng):
    """Each array at a scale of its own. Half are of rank 1 and aligned, where a bound is closest."""
    aligned = rng.random() < 0.5

    def draw(weight):
        entries = 1 + 0.1 * rng.normal(size=weight.shape) if aligned else rng.normal(size=weight.shape)
        return np.float32(entries * 10 ** rng.uniform(-1, 0.4))

    return jax.tree.map(draw, decoder.param_shapes(config))


@pytest.mark.parametrize("features", CONFIGS.values(), ids=CONFIGS)
def test_no_jacobian_exceeds_the_constant_in_500_random_models_and_some_come_near(features):
    config, rng, shares = ModelConfig(**SHAPE | features), np.random.default_rng(0), []
    for _ in range(500 // len(CONFIGS)):
        params = drawn(config, rng)
        proved = proved_chain(params, config)
        x = rng.choice([-1, 1], (1, LENGTH, 1)) + rng.normal(size=(1, LENGTH, WIDTH)) * rng.choice([0.1, 3])
        x *= math.exp(proved.log_radii[0]) / np.linalg.norm(x, axis=-1, keepdims=True)
        logits, jacobian = jax.tree.map(np.float64, logits_and_jacobian(params, config, np.float32(x)))
        shares.append(largest_ratio(jacobian) / math.exp(proved.log_constant))
        longest = np.linalg.norm(params["head"]["output"], 2) * math.exp(proved.log_radii[-1])
        assert np.linalg.norm(logits, axis=1).max() <= longest * (1 + 1e-5)
    assert 0.5 < max(shares) <= 1 + 1e-5


def test_the_constant_is_the_product_of_the_blocks_sound_bounds_and_the_heads_norm():
    config = ModelConfig(**SHAPE | CONFIGS["shifts and shared keys"] | {"layers": 3})
    params = drawn(config, np.random.default_rng(1))
    blocks = sum(block.log_lipschitz(LENGTH, metric="row") for block in sound_blocks(params, config))
    head = math.log(np.linalg.norm(np.float64(params["head"]["output"]), 2) * math.sqrt(WIDTH / VOCAB))
    assert proved_chain(params, config).log_constant == pytest.approx(blocks + head, rel=1e-9)


def test_ascent_comes_within_twice_the_constant_where_one_heads_own_logits_make_most_of_it():
    config = ModelConfig(**SHAPE | CONFIGS["one head"])
    params = jax.tree.map(np.zeros_like, drawn(config, np.random.default_rng(2)))
    attention = params["layers"]["attention"]
    attention["query"][0, 0, 0, 1] = attention["key"][0, 1, 0, 1] = 3
    attention["value"][0, 1, 0, 0] = attention["output"][0, 0, 0, 0] = params["head"]["output"][0, 0] = 5
    params["embed"]["tokens"][:] = np.random.default_rng(3).normal(0, 3, (VOCAB, WIDTH))
    inputs = np.random.default_rng(4).integers(VOCAB, size=(8, LENGTH))
    found = end_to_end(params, config, {"inputs": inputs, "positions": 0 * inputs})
    by_hand = (0.5 + 0.5 * 25 * (1 + 2 * 9 / 4 * WIDTH)) * 0.5 * 5 * math.sqrt(WIDTH / VOCAB)
    assert found["upper"] == pytest.approx(by_hand) and by_hand / 2 < found["lower"] <= by_hand


@pytest.mark.slow
def test_a_capped_run_tracks_the_constant_that_bound_proves(tiny_settings, tmp_path, command):
    words = ["model.block=lipschitz", "constraints.lipschitz=1.5", "mesh.data=1", "train.keep_checkpoints=3"]
    run = jaxntp.train(load_config(None, [*tiny_settings, *words]), tmp_path)
    report = jaxntp.bound(run, step=8)
    found, tracked = report["lipschitz"], np.exp([row["norms/log_lipschitz"] for row in run.metrics])
    assert tracked.max() <= 1.5 and run.summary["constraints"]["lipschitz"]["binding"] > 0
    assert 0 < found["lower"] <= found["upper"] <= 1.5 and found["upper"] == pytest.approx(tracked[8], rel=1e-5)
    assert run.summary["test_loss"] < found["largest_loss"] and report["premises"][1]["status"] == "proved"
    assert all(layer["C"] <= layer["C_proved"] for layer in report["layers"])
    assert "Lipschitz constant, proved" in command("bound", tmp_path)[1]


def test_a_gate_or_a_bias_without_normalization_gets_no_bound(random_params):
    for features in ({"activation": "swiglu"}, {"mlp_bias": True}):
        config = ModelConfig(**SHAPE | features)
        with pytest.raises(UserError, match="only for ReLU"):
            sound_blocks(random_params(config), config)
