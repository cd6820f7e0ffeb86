"""Spectral norms end on several CPU devices, and have the values and the derivatives of an SVD."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxntp import norms

STACK = np.random.default_rng(0).normal(size=(4, 2, 5, 3)).astype(np.float32)
PROGRAM = """
import os, sys
if hasattr(os, "sched_setaffinity"):  # XLA's pool has a thread for each core, and a small one is the first to fill.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
from jaxntp import norms

tree = list(np.random.default_rng(0).normal(size=(4, 8, 128, 128)).astype(np.float32))
expected = np.linalg.norm(np.array(tree, np.float64), 2, (2, 3))
measure = jax.jit(lambda tree: norms.spectral_norms(tree, stacked=1))
for spec in (P(), P("x"), P(None, "x")):
    placed = jax.device_put(tree, NamedSharding(Mesh(np.array(jax.devices()), "x"), spec))
    for _ in range(2):
        np.testing.assert_allclose(measure(placed), expected, rtol=1e-5)
"""


@pytest.mark.parametrize("devices", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_replicated_and_sharded_stacks_end_with_numpys_norms(devices):
    command, root = [sys.executable, "-c", PROGRAM, str(devices)], Path(__file__).parents[2]
    subprocess.run(command, cwd=root, check=True, timeout=120)


def total(stack):
    return norms.spectral_norms(stack, stacked=1).sum()


@pytest.mark.parametrize(
    "function",
    [
        total,
        jax.grad(total),
        *(functools.partial(f, stacked=1) for f in (norms.stable_ranks, norms.log_spectral_product)),
    ],
)
def test_lapack_is_never_called(function):
    assert "custom_call" in jax.jit(jnp.linalg.svdvals).lower(STACK).as_text()
    assert "custom_call" not in jax.jit(jax.vmap(function)).lower(STACK).as_text()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_any_gap_below_the_top_singular_value_gives_numpys_norm(dtype, tolerance):
    left, right = np.linalg.qr(np.random.default_rng(1).normal(size=(2, 200, 200)))[0]
    for gap in (0, *10.0 ** -np.arange(15)):
        matrix = (left * np.r_[1, np.full(199, 1 - gap)] @ right).astype(dtype)
        with jax.enable_x64(dtype == np.float64):
            found = float(norms.spectral_norms(matrix))
        assert found == pytest.approx(np.linalg.norm(matrix.astype(np.float64), 2), rel=tolerance, abs=0), gap


def test_where_singular_values_tie_the_gradient_is_a_subgradient_and_at_zero_it_is_zero():
    orthogonal = np.linalg.qr(np.random.default_rng(2).normal(size=(20, 20)))[0].astype(np.float32)
    tied, zero = jax.grad(total)(np.stack([orthogonal, 0 * orthogonal]))
    assert (np.linalg.norm(tied, "nuc"), np.vdot(tied, orthogonal)) == pytest.approx((1, 1), rel=1e-5)
    assert not zero.any()


@pytest.mark.parametrize("stack", [STACK[0], (STACK[0] + 1j * STACK[1]).mT], ids=["tall", "wide-complex"])
def test_the_gradient_is_the_product_of_numpys_top_singular_vectors(stack):
    left, _, right = np.linalg.svd(stack, full_matrices=False)
    np.testing.assert_allclose(jax.grad(total)(stack), (left[..., :1] @ right[:, :1]).conj(), atol=1e-5)


def test_second_derivatives_are_those_of_jaxs_own_svd():
    def plain(stack):
        return jnp.linalg.svd(stack, compute_uv=False)[:, 0].sum()

    found, expected = (jax.jit(jax.jacrev(jax.grad(each)))(STACK[0]) for each in (total, plain))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_shard_of_a_stack_and_an_empty_stack_are_stacks_too():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    each = jax.shard_map(lambda x: norms.spectral_norms(x, stacked=2), mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    np.testing.assert_allclose(jax.jit(each)(STACK), np.linalg.norm(STACK, 2, (2, 3)), rtol=1e-5)
    assert norms.spectral_norms(STACK[:0], stacked=2).shape == (0, 2)
