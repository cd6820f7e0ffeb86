import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxntp import norms
from jaxntp.errors import UserError

TENSOR = np.random.default_rng(0).normal(size=(2, 5, 3, 4)).astype(np.float32)
MATRIX = TENSOR[0, :, 0]
BOTH = pytest.mark.parametrize(("measure", "order"), [(norms.frobenius_norms, "fro"), (norms.spectral_norms, 2)])


@BOTH
def test_any_weight_gives_a_scalar_equal_to_numpys_norm(measure, order):
    tree = {"matrix": MATRIX, "rest": [MATRIX[0], -3.0, np.zeros((0, 2)), None]}
    for result in (measure(tree), jax.jit(measure)(tree)):
        assert jax.tree.structure(result) == jax.tree.structure(tree)
        expected = [np.linalg.norm(MATRIX, order), np.linalg.norm(MATRIX[0]), 3, 0]
        np.testing.assert_allclose(jax.tree.leaves(result), expected, rtol=1e-5)


@BOTH
def test_stacked_layers_and_matrix_axes_match_numpy(measure, order):
    tree = {"layers": {"per_head": TENSOR, "fused": TENSOR, "bias": MATRIX}, "embed": MATRIX}
    result = measure(tree, stacked={"layers": 1}, matrix_axes={"*/per_head": (0, -1), "layers/fused": (0, (1, 2))})
    np.testing.assert_allclose(result["layers"]["per_head"], np.linalg.norm(TENSOR, order, (1, 3)), rtol=1e-5)
    fused = np.linalg.norm(TENSOR.reshape(2, 5, 12), order, (1, 2))
    np.testing.assert_allclose(result["layers"]["fused"], fused, rtol=1e-5)
    np.testing.assert_allclose(result["layers"]["bias"], np.linalg.norm(MATRIX, axis=1), rtol=1e-5)
    np.testing.assert_allclose(result["embed"], np.linalg.norm(MATRIX, order), rtol=1e-5)
    np.testing.assert_allclose(jax.vmap(measure)(TENSOR[0]), measure(TENSOR[0], stacked=1), rtol=1e-6)


@BOTH
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_summed_in_float32(measure, order, dtype):
    result = measure(jnp.full((64, 64), 300, dtype))
    assert result.dtype == jnp.float32
    assert result == pytest.approx(300 * 64, rel=1e-5)


def test_linen_boxes_and_nnx_state_with_random_keys_are_pytrees_like_any_other():
    dense = nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.ones, ("in", "out")))
    boxed = norms.spectral_norms(dense.init(jax.random.key(0), jnp.ones(3)), matrix_axes={"*/kernel": (0, 1)})
    assert nn.unbox(boxed)["params"]["kernel"] == pytest.approx(3)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    result = jax.jit(norms.frobenius_norms)(nnx.state(model))
    assert result["layers"][0]["kernel"][...] == pytest.approx(np.linalg.norm(model.layers[0].kernel[...]))


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_matrices_give_numpys_norms_and_frobenius_gathers_nothing(axis_type):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)
    whole = np.random.default_rng(1).normal(size=(3, 8, 6)).astype(np.float32)
    sharded = jax.device_put(whole, NamedSharding(mesh, P(None, "a", "b")))
    with jax.set_mesh(mesh):
        frobenius = jax.jit(lambda x: norms.frobenius_norms(x, stacked=1)).lower(sharded).compile()
        spectral = jax.jit(lambda x: norms.spectral_norms(x, stacked=1))(sharded)
        tracker = norms.track_norms(stacked=1)
        _, state = jax.jit(tracker.update)(sharded, tracker.init(sharded), sharded)
        stepped, _ = norms.power_iteration(sharded, whole[:, 0])
    np.testing.assert_allclose(stepped, norms.power_iteration(whole, whole[:, 0])[0], rtol=1e-5)
    as_one = norms.spectral_norms(sharded, matrix_axes=((0, 1), 2))
    np.testing.assert_allclose(as_one, np.linalg.norm(whole.reshape(-1, 6), 2), rtol=1e-5)
    assert "all-reduce" in frobenius.as_text()
    assert "all-gather" not in frobenius.as_text()
    np.testing.assert_allclose(frobenius(sharded), np.linalg.norm(whole, axis=(1, 2)), rtol=1e-5)
    np.testing.assert_allclose(spectral, np.linalg.norm(whole, 2, (1, 2)), rtol=1e-5)
    np.testing.assert_allclose(norms.read_norms(state)["spectral_estimate"], spectral, rtol=1e-3)


def test_stable_rank_of_known_singular_values_and_of_zero():
    ranks = norms.stable_ranks([np.diag([2.0, 1.0, 1.0]), np.zeros((2, 2))])
    np.testing.assert_allclose(ranks, [1.5, 0], rtol=1e-6)


def test_distance_is_the_norm_of_the_difference():
    assert norms.distances({"w": 3 * MATRIX}, {"w": MATRIX})["w"] == pytest.approx(2 * np.linalg.norm(MATRIX))


def test_a_frobenius_penalty_has_a_gradient_at_zero_and_nan_is_not_hidden():
    assert not jax.grad(norms.frobenius_norms)(jnp.zeros((2, 2))).any()
    broken = jnp.array([[1, jnp.nan], [0, 1]])
    assert np.isnan([norms.frobenius_norms(broken), norms.spectral_norms(broken)]).all()


def test_power_iteration_rises_to_the_top_singular_value_and_never_passes_it():
    exact, vectors, previous = np.linalg.norm(TENSOR, 2, (2, 3)), 100 * TENSOR[..., 0, :], 0
    step = jax.jit(norms.power_iteration)
    for _ in range(100):
        estimates, vectors = step(TENSOR, vectors)
        assert (previous - 1e-5 <= estimates).all() and (estimates <= exact + 1e-5).all()
        previous = estimates
    np.testing.assert_allclose(estimates, exact, rtol=1e-5)


@pytest.mark.parametrize("fill", [0.0, np.nan])
def test_a_zero_or_nan_matrix_does_not_cost_power_iteration_its_vector(fill):
    estimate, vector = norms.power_iteration(np.full((3, 2), fill), np.array([0.5, 1.0]))
    np.testing.assert_array_equal(estimate, fill)
    np.testing.assert_array_equal(vector, [0.5, 1.0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stacked": {"layer": 1}}, "matches no leaf"),
        ({"stacked": 3}, "'layers/w' has shape"),
        ({"matrix_axes": (0, 2)}, "does not fit"),
        ({"matrix_axes": 1}, "does not fit"),
        ({"matrix_axes": (1, -1)}, "twice"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        norms.frobenius_norms({"layers": {"w": MATRIX}}, **options)


@pytest.mark.parametrize("size", [1e-35, 1e-25, 1.0, 1e20, 1e36])
def test_norms_of_weights_that_have_vanished_or_exploded_match_float64_numpy(size):
    stack = (np.random.default_rng(0).random((2, 5, 3)) * [[[size]], [[1.0]]]).astype(np.float32)
    frobenius, spectral = (np.linalg.norm(stack.astype(np.float64), kind, (1, 2)) for kind in ("fro", 2))
    tracked = norms.read_norms(norms.track_norms(stacked=1).init(stack))
    for found, expected in [
        (norms.frobenius_norms(stack, stacked=1), frobenius),
        (norms.spectral_norms(stack, stacked=1), spectral),
        (norms.stable_ranks(stack, stacked=1), (frobenius / spectral) ** 2),
        (norms.distances(2 * stack, stack, stacked=1), frobenius),
        (tracked["spectral_estimate"], spectral),
        (tracked["stable_rank_estimate"], (frobenius / spectral) ** 2),
    ]:
        np.testing.assert_allclose(found, expected, rtol=1e-5)
