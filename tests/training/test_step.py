import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxntp.config import Config, DataConfig, MeshConfig, ModelConfig, TrainConfig
from jaxntp.errors import UserError
from jaxntp.hardware.mesh import build_mesh, place_batch
from jaxntp.kernels import flash_attention
from jaxntp.kernels.forward_backward import RESIDUALS
from jaxntp.model.decoder import Decoder
from jaxntp.model.execution import Execution
from jaxntp.model.loss import cross_entropy
from jaxntp.model.matmul import MATMULS, linear
from jaxntp.model.sharding import shard
from jaxntp.model.speedups import Speedups
from jaxntp.training import gradients
from jaxntp.training.from_config import abstract_state, init_state, loss_and_gradient, make_step
from jaxntp.training.optimizer import learning_rate_schedule
from tests.training.collectives import collectives

MODEL = ModelConfig(layers=2, heads=4, width=32, vocab_size=64, mlp_width=48)
CONFIG = Config(MODEL, DataConfig(seq_len=16), TrainConfig(steps=3, batch_size=8, warmup_steps=0, learning_rate=1e-3))
SEGMENTS = [[16], [3, 9], [], [5, 5, 6], [1], [16], [8, 8], [11]]
gradient_of = jax.jit(loss_and_gradient, static_argnums=(2, 3, 4))


def start(config, mesh=(1, 1, 1), microbatch=None, attention="blocked"):
    mesh = build_mesh(MeshConfig(*mesh), config.model)
    step = make_step(
        config, Execution(attention, mesh=mesh), microbatch=microbatch or config.train.batch_size, rows=100
    )
    return lambda state, batch: step(state, place_batch(batch, mesh)), init_state(config, mesh)


@pytest.fixture(scope="module")
def three_steps(random_batch):
    @functools.cache
    def train(*arguments):
        step, state = start(CONFIG, *arguments)
        history = []
        for seed in range(3):
            state, metrics = step(state, random_batch(SEGMENTS, 16, 64, seed))
            history.append(jax.device_get(metrics))
        return history, state

    return train


def test_rows_of_3_and_60_tokens_give_one_gradient_in_one_microbatch_and_in_two(random_params, random_batch):
    params, batch = random_params(MODEL), random_batch([[3], [60]], 60, 64)
    whole, halves = (gradient_of(params, batch, MODEL, Execution(), rows) for rows in (2, 1))
    chex.assert_trees_all_close(whole, halves, rtol=1e-5, atol=1e-7)


def test_a_microbatch_of_padding_adds_nothing_and_a_batch_of_it_gives_zeros(random_params, random_batch):
    params, batch = random_params(MODEL), random_batch([[], [60]], 60, 64)
    real = gradient_of(params, jax.tree.map(lambda x: x[[1, 1]], batch), MODEL, Execution(), 1)
    chex.assert_trees_all_close(gradient_of(params, batch, MODEL, Execution(), 1), real, rtol=1e-5, atol=1e-7)
    nothing = gradient_of(params, random_batch([[], []], 60, 64), MODEL, Execution(), 1)
    assert all((leaf == 0).all() for leaf in jax.tree.leaves(nothing))


@pytest.mark.parametrize(
    "layout",
    [
        ((4, 1, 1), 4),
        ((1, 4, 1), 8),
        ((1, 1, 4), 2),
        ((1, 2, 2), 4),
        pytest.param(((2, 2, 1), 8), marks=pytest.mark.slow),
        pytest.param(((2, 1, 2), 2), marks=pytest.mark.slow),
        pytest.param(((1, 2, 2), 4, "pallas"), marks=pytest.mark.slow),
        pytest.param(((2, 1, 2), 4, "reference"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_mesh_gives_one_devices_loss_and_norms(layout, three_steps):
    chex.assert_trees_all_close(three_steps(*layout)[0], three_steps()[0], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [((1, 4, 1), 8), ((1, 1, 4), 2), ((1, 2, 2), 4)], ids=str)
def test_each_device_holds_a_quarter_of_every_layer_matrix_and_of_its_moments(layout, three_steps):
    state = three_steps(*layout)[1]
    matrices = [leaf for leaf in jax.tree.leaves((state.params, state.optimizer)) if leaf.ndim >= 3]
    assert len(matrices) == 3 * 7
    for matrix in matrices:
        assert [shard.data.size for shard in matrix.addressable_shards] == [matrix.size // 4] * 4


@pytest.mark.parametrize(
    ("shape", "saved"),
    [
        ({"block": "gpt2"}, ()),
        ({"block": "llama", "remat": True}, (RESIDUALS, MATMULS)),
        pytest.param({"block": "gpt2", "qkv_bias": False, "remat": True}, (RESIDUALS,), marks=pytest.mark.slow),
        pytest.param({"block": "llama", "qkv_bias": True, "kv_heads": 2}, (), marks=pytest.mark.slow),
        pytest.param({"block": "paper", "remat": True}, (), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_unrolling_folding_the_norms_and_saving_change_no_gradient(shape, saved, random_params, random_batch):
    model = dataclasses.replace(MODEL, **shape).resolved(16)
    params, batch = random_params(model), random_batch(SEGMENTS, 16, 64)
    module = Decoder(model, speedups=Speedups(unroll=True, fold_norms=True, saved=saved))
    tuned = jax.jit(gradients.loss_and_gradient, static_argnums=(0, 1))(module, cross_entropy, params, batch)
    plain = gradient_of(params, batch, dataclasses.replace(model, remat=False), Execution(), 8)
    chex.assert_trees_all_close(tuned, plain, rtol=1e-5, atol=1e-6)


def test_devices_sum_a_matrixs_gradient_in_float32_when_the_products_are_bfloat16():
    x, upstream = np.random.default_rng(0).integers(-100, 100, (2, 4, 16, 32)).astype(np.float32)
    gradient = jax.jit(jax.grad(lambda matrix: (linear(shard(x, "batch"), matrix, jnp.bfloat16) * upstream).sum()))
    with jax.set_mesh(build_mesh(MeshConfig(1, 4, 1), MODEL)):
        np.testing.assert_array_equal(gradient(jnp.ones((32, 32))), np.einsum("rla,rlb->ab", x, upstream))


@pytest.mark.slow
def test_under_fsdp_the_head_and_the_largest_logits_travel_once_a_step_whatever_the_microbatches(random_batch):
    model = dataclasses.replace(MODEL, vocab_size=256, tie_embeddings=False)
    config, mesh = dataclasses.replace(CONFIG, model=model), build_mesh(MeshConfig(1, 4, 1), model)
    step = make_step(
        config, Execution("reference", mesh=mesh), microbatch=4, rows=100, speedups=Speedups(logits_per_chunk=1024)
    )
    program = step.lower(abstract_state(config, mesh), random_batch(SEGMENTS, 16, 256)).compile()
    sent = collectives(program.as_text())
    head = 256 * 32 * 4
    assert 2 * head <= sum(each.times * each.communicated for each in sent if "/loss/" in each.source) < 2.1 * head
    assert [each.times for each in sent if "reduce_max" in each.source] == [1]


@pytest.mark.slow
def test_an_untracked_step_takes_the_same_steps_and_never_reads_the_largest_logit(
    three_steps, random_batch, monkeypatch
):
    tracked_steps = three_steps()[0]
    monkeypatch.setattr(
        "jaxntp.model.attention.flash_attention", lambda *a, **options: (flash_attention(*a, **options)[0], jnp.nan)
    )
    config = dataclasses.replace(CONFIG, train=dataclasses.replace(CONFIG.train, track_norms=False))
    mesh = build_mesh(MeshConfig(1), MODEL)
    step, state = make_step(config, Execution(mesh=mesh), microbatch=8, rows=100), init_state(config, mesh)
    for seed, tracked in enumerate(tracked_steps):
        state, metrics = step(state, random_batch(SEGMENTS, 16, 64, seed))
        expected = {name: value for name, value in tracked.items() if name.startswith("train/")}
        chex.assert_trees_all_close(metrics, expected, rtol=1e-6)
    assert not state.tracking


def test_updates_are_clipped_adamw_written_out_in_numpy(random_batch):
    train = dataclasses.replace(CONFIG.train, clip_norm=0.1, beta1=0.8, beta2=0.9, weight_decay=0.5, eps=1e-4)
    step, state = start(dataclasses.replace(CONFIG, train=train))
    weights = jax.tree.map(np.array, state.params)
    first = second = jax.tree.map(np.zeros_like, weights)
    for count, rate in [(1, 1e-3), (2, 1e-3 * (0.01 + 0.99 * 0.75))]:
        batch, before = random_batch(SEGMENTS, 16, 64, count), state
        state, metrics = step(state, batch)
        assert before.params["embed"]["tokens"].is_deleted()
        gradient = jax.tree.map(np.array, gradient_of(weights, batch, MODEL, Execution(), 8)[2])
        norm = np.sqrt(sum((leaf**2).sum() for leaf in jax.tree.leaves(gradient)))
        assert metrics["train/gradient_norm"] == pytest.approx(norm, rel=1e-5) and norm > 0.1
        first = jax.tree.map(lambda m, g, norm=norm: 0.8 * m + 0.2 * g * 0.1 / norm, first, gradient)
        second = jax.tree.map(lambda v, g, norm=norm: 0.9 * v + 0.1 * (g * 0.1 / norm) ** 2, second, gradient)

        def update(path, w, m, v, count=count, rate=rate):
            decay = 0 if path[-1].key == "gain" else 0.5
            return w - rate * (m / (1 - 0.8**count) / (np.sqrt(v / (1 - 0.9**count)) + 1e-4) + decay * w)

        weights = jax.tree.map_with_path(update, weights, first, second)
        chex.assert_trees_all_close(state.params, weights, rtol=0, atol=1e-6)


def test_the_schedule_rises_from_a_thousandth_and_follows_a_cosine_to_a_hundredth():
    schedule = learning_rate_schedule(TrainConfig(steps=120, learning_rate=2.0))
    np.testing.assert_allclose(
        [schedule(step) for step in (0, 10, 20, 70, 120)], [0.002, 1.001, 2, 1.01, 0.02], rtol=1e-4
    )


@pytest.mark.slow
def test_the_papers_embedding_stays_frozen_and_24_layers_stay_finite(random_batch):
    config = dataclasses.replace(CONFIG, model=ModelConfig("paper", layers=24, heads=2, width=16, vocab_size=64))
    step, state = start(config)
    before = jax.tree.map(np.array, state.params)
    state, metrics = step(state, random_batch(SEGMENTS, 16, 64))
    np.testing.assert_array_equal(state.params["embed"]["tokens"], before["embed"]["tokens"])
    assert (state.params["head"]["output"] != before["head"]["output"]).all()
    chex.assert_tree_all_finite(metrics)
    assert metrics["norms/log_s_L"] > np.log(np.finfo(np.float32).max)


@pytest.mark.slow
def test_on_uniform_noise_the_test_loss_stays_at_ln_vocabulary_unless_attention_leaks(monkeypatch):
    def noise(rows, seed):
        ids = np.random.default_rng(seed).integers(8, size=(rows, 9), dtype=np.int32)
        ones = np.ones((rows, 8), np.int32)
        batch = {"inputs": ids[:, :-1], "targets": ids[:, 1:], "positions": ones.cumsum(1, np.int32) - 1}
        return batch | {"segment_ids": ones, "weights": np.float32(ones)}

    def leaky(q, k, v, segment_ids, **options):
        return flash_attention(q[:, ::-1], k[:, ::-1], v[:, ::-1], segment_ids, **options)

    model = ModelConfig(layers=1, heads=1, width=16, vocab_size=8, mlp_width=16)
    config = Config(model, DataConfig(seq_len=8), TrainConfig(steps=250, learning_rate=0.01))
    mesh = build_mesh(MeshConfig(1), model)

    def test_loss(execution):
        step, state = make_step(config, execution, microbatch=16, rows=100), init_state(config, mesh)
        for seed in range(250):
            state, _ = step(state, noise(16, seed))
        return step(state, noise(512, 10**6))[1]["train/loss"]

    assert test_loss(Execution("reference", mesh=mesh)) == pytest.approx(np.log(8), abs=0.01)
    monkeypatch.setattr("jaxntp.model.attention.flash_attention", leaky)
    assert test_loss(Execution("reference", mesh=mesh)) < np.log(8) - 0.1


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ((8, 1, 1), "is 8 x 1 x 1 = 8, but the number of devices is 4"),
        ((None, 3, 1), "= 3"),
        ((1, 1, 3), "model.heads"),
    ],
)
def test_an_impossible_mesh_is_named(mesh, message):
    with pytest.raises(UserError, match=message):
        build_mesh(MeshConfig(*mesh), MODEL)
