import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxntp
from jaxntp.hardware.mesh import build_mesh
from jaxntp.model.decoder import param_shapes
from jaxntp.runs import checkpoints
from jaxntp.training.from_config import abstract_state
from jaxntp.training.optimizer_record import describe_optimizer


def unusual(rate=0.01):
    """Its state has bfloat16 moments, a random key, flags and factored moments, and it reads the loss."""
    by_kind = {"matrix": optax.adafactor(rate, min_dim_size_to_factor=4), "rest": optax.lion(rate, mu_dtype="bfloat16")}
    return optax.chain(
        optax.add_noise(1e-6, 0.5, jax.random.key(0)),
        optax.apply_if_finite(optax.partition(by_kind, {"embed": "rest", "head": "rest", "layers": "matrix"}), 2),
        optax.contrib.reduce_on_plateau(patience=1),
    )


@pytest.mark.slow
def test_a_users_optimizer_resumes_bit_for_bit_on_a_mesh_and_none_with_another_state_does(
    configure, tiny_settings, tmp_path, command
):
    config = configure({"mesh.fsdp": 2, "mesh.tensor": 2, "train.steps": 5, "model.layers": 1})
    whole = jaxntp.train(config, tmp_path / "whole", optimizer=unusual(), callbacks=[lambda row: row["step"] == 4])
    broken = jaxntp.train(config, tmp_path / "run", optimizer=unusual(), callbacks=[lambda row: row["step"] == 2])
    with pytest.raises(jaxntp.UserError, match="another state"):
        jaxntp.train(config, broken, optimizer=optax.lion(0.01))
    status, _, err = command("train", *tiny_settings, "train.steps=5", "model.layers=1", "--out", broken.path)
    assert status == 2 and "ScaleByLionState" in err and "missing" in err and "optimizer=" in err
    assert broken.checkpoints == [2]

    jaxntp.train(config, broken, optimizer=unusual(), callbacks=[lambda row: row["step"] == 4])
    assert broken.metrics == whole.metrics and "train/learning_rate" not in whole.metrics[0]
    jax.tree.map(np.testing.assert_array_equal, broken.model.params, whole.model.params)


@pytest.mark.slow
def test_plain_descent_moves_the_weights_by_the_rate_times_the_gradient_and_leaves_a_frozen_embedding(
    configure, tmp_path
):
    config = configure({"model.block": "paper", "model.layers": 1, "train.save_every": 1})

    def decay_of_the_embedding(params):
        return {name: name == "embed" for name in params}

    optimizer = optax.chain(optax.add_decayed_weights(0.5, decay_of_the_embedding), optax.sgd(0.25))
    run = jaxntp.train(config, tmp_path, optimizer=optimizer, callbacks=[lambda row: row["step"] == 2])
    first, second = (jax.device_get(jaxntp.load(run, step=step).params) for step in (1, 2))
    moved = np.sqrt(
        sum(np.square(np.float64(a) - b).sum() for a, b in zip(*map(jax.tree.leaves, (first, second)), strict=True))
    )
    assert moved == pytest.approx(0.25 * run.metrics[1]["train/gradient_norm"], rel=1e-5)
    np.testing.assert_array_equal(first["embed"]["tokens"], second["embed"]["tokens"])


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [
        (None, 2),
        (optax.sgd(0.1, momentum=0.9), 1),
        (optax.MultiSteps(optax.amsgrad(0.1), 2), 4),
        (optax.inject_hyperparams(optax.rmsprop)(0.1), 1),
        (optax.scale_by_lbfgs(memory_size=3), 8),
    ],
)
def test_each_copy_of_the_weights_in_a_state_is_split_as_the_weights_are(optimizer, copies, configure):
    config = configure({"mesh.fsdp": 2, "mesh.tensor": 2}).resolved(100)
    state = abstract_state(config, build_mesh(config.mesh, config.model), optimizer)

    def on_a_device(tree):
        return sum(np.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(tree))

    assert 0 <= on_a_device(state.optimizer) - copies * on_a_device(state.params) < 10


def test_a_run_of_the_configs_optimizer_takes_no_other(configure, tiny_run):
    with pytest.raises(jaxntp.UserError, match="the optimizer of its config"):
        jaxntp.train(configure(), tiny_run, optimizer=optax.sgd(0.1))


@pytest.mark.parametrize(("given", "message"), [(optax.adam, "not an optax"), (optax.lbfgs(), "value_fn")])
def test_an_optimizer_that_cannot_work_is_refused_with_its_own_complaint(given, message, configure):
    with pytest.raises(jaxntp.UserError, match=message):
        describe_optimizer(given, param_shapes(configure().model))


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "bool"])
def test_the_checksum_sees_a_change_in_an_array_of_any_type(dtype):
    zeros = jnp.zeros(5, dtype)
    assert len({int(checkpoints._checksum(x)) for x in (zeros, zeros.at[1].set(True), zeros.at[2].set(True))}) == 3
