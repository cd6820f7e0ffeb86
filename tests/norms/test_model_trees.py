"""`jaxntp.norms` on the trees of real Linen, NNX and Equinox models, against NumPy's SVD in float64."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxntp import norms
from jaxntp.config import ModelConfig
from jaxntp.errors import UserError
from jaxntp.model.decoder import param_shapes

KEY, X = jax.random.key(0), np.ones((1, 3, 6), np.float32)
MATRIX = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)
PROJECTIONS = ("query", "key", "value", "out")


def filled(shapes):
    """Random weights, biases too, without compiling an initializer."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)


def linen_params(module, *inputs):
    return filled(jax.eval_shape(module.init, KEY, *inputs))["params"]


def singular_values(matrices):
    return np.linalg.svd(np.asarray(matrices, np.float64), compute_uv=False)


def top(matrices):
    return singular_values(matrices)[..., 0]


def attention_matrices(params, stack=()):
    """Of attention with 6 features and 2 heads of size 3."""
    return {name: np.reshape(params[name]["kernel"][...], (*stack, 6, 6)) for name in PROJECTIONS}


def scanned(layer):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return layer(x), None

    return nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)()


def four_dense_layers(x):
    return sum(nn.Dense(6, use_bias=False, name=name)(x) for name in PROJECTIONS)


ATTENTION = {
    "linen": lambda: linen_params(nn.MultiHeadDotProductAttention(2), X),
    "linen without biases": lambda: linen_params(nn.MultiHeadDotProductAttention(2, use_bias=False), X),
    "nnx": lambda: filled(nnx.state(nnx.eval_shape(lambda: nnx.MultiHeadAttention(2, 6, rngs=nnx.Rngs(0))), nnx.Param)),
}


@pytest.mark.parametrize("kind", ATTENTION)
def test_attention_kernels_are_the_matrices_that_flax_applies_and_their_biases_are_vectors(kind):
    params = ATTENTION[kind]()
    spectral, ranks = norms.spectral_norms(params), norms.stable_ranks(params)
    tracked = norms.read_norms(norms.track_norms().init(params))["spectral_estimate"]
    cap = norms.constrain_norms(spectral=1.0)
    capped = optax.apply_updates(params, jax.jit(cap.update)(jax.tree.map(np.zeros_like, params), (), params)[0])
    matrices = attention_matrices(params)
    for name, matrix in matrices.items():
        values = singular_values(matrix)
        assert spectral[name]["kernel"][...] == pytest.approx(values[0], rel=1e-5)
        assert tracked[name]["kernel"][...] == pytest.approx(values[0], rel=1e-2)
        assert ranks[name]["kernel"][...] == pytest.approx((values**2).sum() / values[0] ** 2, rel=1e-5)
        np.testing.assert_allclose(singular_values(attention_matrices(capped)[name]), values.clip(max=1), atol=1e-3)
        if "bias" in params[name]:
            np.testing.assert_array_equal(capped[name]["bias"][...], params[name]["bias"][...])
    assert norms.log_spectral_product(params) == pytest.approx(np.log(top(list(matrices.values()))).sum(), rel=1e-5)


@pytest.mark.parametrize("use_bias", [True, False])
def test_scanned_attention_gives_a_norm_for_each_layer_and_must_be_declared_stacked(use_bias):
    model = scanned(lambda x: nn.MultiHeadDotProductAttention(2, use_bias=use_bias, name="attention")(x))
    params = linen_params(model, X, None)
    found = norms.spectral_norms(params, stacked=1)["attention"]
    for name, matrices in attention_matrices(params["attention"], (4,)).items():
        np.testing.assert_allclose(found[name]["kernel"], top(matrices), rtol=1e-5)
    with pytest.raises(UserError, match=r"attention/key/kernel.*matrix_axes.*stacked="):
        norms.spectral_norms(params)


def test_our_own_attention_is_read_the_same_way():
    layers = filled(param_shapes(ModelConfig("gpt2", layers=4, heads=2, width=6, vocab_size=8).resolved(8))["layers"])
    kernels = [layers["attention"][name].reshape(4, 6, 6) for name in ("query", "key", "value", "output")]
    found = norms.log_spectral_product(layers["attention"], stacked=1)
    assert found == pytest.approx(np.log(top(kernels)).sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        (nn.DenseGeneral((2, 3)), 6),
        (nn.DenseGeneral(4, axis=(-2, -1)), 18),
        (nn.Conv(4, (2,)), 12),
        (type("Net", (nn.Module,), {"__call__": nn.compact(lambda _, x: nn.Conv(4, (2,), use_bias=False)(x))})(), 12),
    ],
)
def test_other_flax_kernels_set_their_inputs_against_their_outputs(layer, rows):
    params = linen_params(layer, X)
    expected = np.log(top(jax.tree.leaves(params)[-1].reshape(rows, -1)))
    assert norms.log_spectral_product(params) == pytest.approx(expected, rel=1e-5)


def test_an_equinox_convolution_has_its_outputs_first():
    layer = filled(eqx.filter_eval_shape(eqx.nn.Conv2d, 3, 4, 2, key=KEY))
    assert norms.log_spectral_product(layer) == pytest.approx(np.log(top(layer.weight.reshape(4, 12))), rel=1e-5)


UNCLEAR = {
    "a bare array": lambda: MATRIX.reshape(6, 2, 3),
    "a query alone": lambda: {"query": {"kernel": MATRIX.reshape(6, 2, 3)}},
    "a kernel without a bias": lambda: linen_params(nn.DenseGeneral((2, 3), use_bias=False), X),
    "scanned dense layers named as attention's": lambda: linen_params(scanned(four_dense_layers), X, None),
    "the same, as many as features": lambda: {name: {"kernel": np.ones((6, 6, 6))} for name in PROJECTIONS},
    "as many dense layers as features": lambda: {"kernel": np.ones((6, 6, 2)), "bias": np.ones((6, 2))},
}


@pytest.mark.parametrize("kind", UNCLEAR)
def test_a_matrix_that_cannot_be_told_is_asked_for_wherever_the_answer_depends_on_it(kind):
    params = UNCLEAR[kind]()
    for measure in (
        norms.spectral_norms,
        norms.stable_ranks,
        norms.log_spectral_product,
        norms.track_norms().init,
        lambda params: norms.constrain_norms(spectral=1.0).update(params, (), params),
    ):
        with pytest.raises(UserError, match="matrix_axes="):
            jax.eval_shape(measure, params)
    expected = [np.linalg.norm(leaf) for leaf in jax.tree.leaves(params)]
    np.testing.assert_allclose(jax.tree.leaves(jax.jit(norms.frobenius_norms)(params)), expected, rtol=1e-5)


def test_a_pattern_for_the_value_projection_does_not_match_every_nnx_variable():
    params = ATTENTION["nnx"]()
    found = norms.frobenius_norms(nnx.State({"layer": params}), matrix_axes={"*/value": (0, -1)})["layer"]
    np.testing.assert_allclose(
        found["value"]["kernel"][...], np.linalg.norm(params["value"]["kernel"][...], axis=(0, 2)), 1e-5
    )
    assert found["out"]["kernel"][...].shape == ()


class Masked(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(6, 6, kernel_init=lambda *_: jnp.asarray(MATRIX), rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        self.mask = nnx.Variable(jnp.tri(6, dtype=bool))


def equinox_model():
    linear = eqx.tree_at(lambda layer: layer.weight, eqx.nn.Linear(6, 6, use_bias=False, key=KEY), jnp.asarray(MATRIX))
    return eqx.nn.Sequential([eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.5), linear])


CLUTTERED = {
    "dict": lambda: {
        "absent": None,
        "activation": jax.nn.relu,
        "dtype": jnp.float32,
        "keys": jax.random.split(KEY, (2, 2)),
        "mask": np.tri(6, dtype=bool),
        "name": "mine",
        "old keys": jax.random.split(jax.random.PRNGKey(0)),
        "table": np.arange(24).reshape(2, 3, 4),
        "weight": MATRIX,
    },
    "nnx state": lambda: nnx.state(Masked(), nnx.Not(nnx.PathContains("bias"))),
    "equinox": equinox_model,
}


@pytest.mark.parametrize("kind", CLUTTERED)
def test_leaves_that_are_no_weights_are_left_out(kind):
    tree = CLUTTERED[kind]()
    doubled = jax.tree.map(lambda leaf: 2 * leaf if eqx.is_inexact_array(leaf) else leaf, tree)
    tracker = norms.track_norms(distance=True)
    recorded = norms.read_norms(tracker.update(None, tracker.init(tree), doubled)[1])
    frobenius, spectral = np.linalg.norm(MATRIX), top(MATRIX)
    for found, expected in [
        (norms.frobenius_norms(tree), frobenius),
        (norms.spectral_norms(tree), spectral),
        (norms.stable_ranks(tree), (frobenius / spectral) ** 2),
        (norms.distances(doubled, tree), frobenius),
        (norms.log_spectral_product(tree), np.log(spectral)),
        (recorded["spectral_estimate"], 2 * spectral),
        (recorded["distance"], frobenius),
        (norms.frobenius_norms(tree, stacked=1), np.linalg.norm(MATRIX, axis=1)),
    ]:
        (leaf,) = jax.tree.leaves(found)
        np.testing.assert_allclose(leaf, expected, rtol=1e-4)
    updates = norms.constrain_norms(frobenius=1.0).update(tree, (), tree)[0]
    for update, leaf in zip(jax.tree.leaves(updates), jax.tree.leaves(tree), strict=True):
        if eqx.is_inexact_array(leaf):
            np.testing.assert_allclose(leaf + update, MATRIX / frobenius, atol=1e-6)
        else:
            assert update is leaf


def test_a_tree_with_no_weight_at_all_is_refused():
    with pytest.raises(UserError, match=r"no weights.*int"):
        norms.log_spectral_product({"quantized": np.ones((2, 2), np.int8)})


@pytest.mark.parametrize("frozen", [None, {"kernel": None}, {"kernel": np.zeros((6, 2, 3), jax.dtypes.float0)}])
def test_a_frozen_leaf_keeps_its_update_and_the_others_are_paired_with_their_own_weights(frozen):
    params = {"first": {"kernel": MATRIX.reshape(6, 2, 3)}, "second": 3 * MATRIX}
    updates = norms.constrain_norms(spectral=1.0).update({"first": frozen, "second": 0 * MATRIX}, (), params)[0]
    assert jax.tree.structure(updates["first"]) == jax.tree.structure(frozen)
    expected = singular_values(3 * MATRIX).clip(max=1)
    np.testing.assert_allclose(singular_values(params["second"] + updates["second"]), expected, atol=1e-3)


def test_a_pattern_may_match_only_leaves_that_optax_masks():
    params = {"layers": np.ones((2, 6, 6), np.float32), "head": MATRIX}
    cap = optax.masked(norms.constrain_norms(1.0, stacked={"layers": 1}), {"layers": False, "head": True})
    after = optax.apply_updates(params, cap.update(params, cap.init(params), params)[0])
    assert np.linalg.norm(after["head"]) == pytest.approx(1, rel=1e-5) and (after["layers"] == 2).all()


def test_trees_that_do_not_belong_together_are_refused():
    with pytest.raises(UserError, match="update for 'b'"):
        norms.constrain_norms(1.0).update({"b": MATRIX}, (), {"a": MATRIX})
    tracker = norms.track_norms(spectral=False)
    with pytest.raises(UserError, match="'a' in `init`"):
        tracker.update(None, tracker.init({"a": MATRIX}), {"b": MATRIX})


def test_an_equinox_loop_may_pass_the_whole_model_with_its_frozen_layers():
    model = eqx.nn.MLP(6, 6, 6, 1, key=KEY)
    trainable = eqx.tree_at(lambda each: each.layers[0].weight, jax.tree.map(eqx.is_array, model), False)
    optimizer = optax.chain(norms.track_norms(distance=True), optax.adamw(0.1), norms.constrain_norms(frobenius=0.5))

    @eqx.filter_jit
    def step(model, state):
        gradients = eqx.filter(eqx.filter_grad(lambda model: model(X[0, 0]).sum())(model), trainable)
        updates, state = optimizer.update(gradients, state, model)
        return eqx.apply_updates(model, updates), state

    first = optimizer.init(eqx.filter(model, trainable))
    after, state = step(model, first)
    assert jax.tree.structure(state) == jax.tree.structure(first)
    np.testing.assert_array_equal(after.layers[0].weight, model.layers[0].weight)
    assert np.linalg.norm(after.layers[1].weight) == pytest.approx(0.5, rel=1e-5)
    recorded = norms.read_norms(state)["frobenius"].layers[1].weight
    assert recorded == pytest.approx(np.linalg.norm(model.layers[1].weight), rel=1e-5)
