"""`constrain_norms` in somebody's own optax loop, against NumPy's SVD in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxntp.errors import UserError
from jaxntp.norms import constrain_norms

RNG = np.random.default_rng(0)


def after(transformation, params, updates):
    found = jax.jit(transformation.update)(updates, transformation.init(params), params)[0]
    return optax.apply_updates(params, found)


def clipped(matrices, cap):
    left, values, right = np.linalg.svd(np.float64(matrices), full_matrices=False)
    return left * np.minimum(values, cap)[..., None, :] @ right


@pytest.mark.parametrize("shape", [(3, 6, 20), (3, 20, 6), (3, 1, 5), (3, 12, 12)], ids=str)
def test_singular_values_above_the_cap_come_down_to_it_from_any_height(shape):
    weights = np.float32(RNG.normal(size=shape) * np.array([0.01, 0.5, 100])[:, None, None])
    update = np.float32(RNG.normal(0, 0.01, shape))
    found = after(constrain_norms(spectral=1.0, stacked=1), weights, update)
    np.testing.assert_allclose(found, clipped(weights + update, 1), atol=1e-3)
    np.testing.assert_array_equal(found[0], weights[0] + update[0])


def test_both_caps_hold_through_a_loop_and_vectors_are_left_alone():
    optimizer = optax.chain(optax.adam(0.3), constrain_norms(frobenius=2.0, spectral=1.5))
    params = {"kernel": np.float32(RNG.normal(size=(5, 7))), "bias": np.zeros(7, np.float32)}
    pull = {"kernel": np.float32(RNG.normal(size=(5, 7))), "bias": -np.ones(7, np.float32)}
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for _ in range(10):
        updates, state = update(pull, state, params)
        params = optax.apply_updates(params, updates)
        assert np.linalg.norm(params["kernel"]) == pytest.approx(2, rel=1e-5)
        assert np.linalg.norm(params["kernel"], 2) <= 1.5 * (1 + 1e-5)
    np.testing.assert_allclose(params["bias"], 3, rtol=1e-4)


def test_matrix_axes_make_each_head_a_matrix():
    weights = np.float32(RNG.normal(size=(6, 3, 4)) * np.array([0.1, 1, 2])[:, None])
    found = after(constrain_norms(2.0, matrix_axes=((0,), (2,))), weights, 0 * weights)
    norms = np.linalg.norm(weights, axis=(0, 2), keepdims=True)
    np.testing.assert_allclose(found, weights * np.minimum(1, 2 / norms), atol=1e-6)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_matrix_gives_the_same(kind):
    weights = np.float32(RNG.normal(size=(8, 12)))
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    with jax.set_mesh(mesh):
        placed = jax.device_put(weights, NamedSharding(mesh, P("a", "b")))
        found = after(constrain_norms(spectral=2.0), placed, jnp.zeros_like(placed))
    np.testing.assert_allclose(found, clipped(weights, 2), atol=1e-3)


def test_a_bad_cap_and_missing_weights_are_refused():
    with pytest.raises(UserError, match="frobenius is -1"):
        constrain_norms(-1)
    with pytest.raises(UserError, match="needs the weights"):
        constrain_norms(1.0).update(np.ones((2, 2)), ())
