"""Every implementation computes the same attention, gradients and largest logit."""

import functools

import jax
import numpy as np
import pytest

from jaxntp.errors import UserError

OTHERS = ["blocked", "pallas", "triton", "splash"]
ALL = ["reference", *OTHERS]
EXACT_SCALE = [name for name in ALL if name != "splash"]
CASES = {
    "length-1": {"length": 1},
    "length-100-unsegmented": {"length": 100, "head_dim": 32, "segments": False},
    "length-129-grouped": {"length": 129, "heads": 6, "head_dim": 24, "value_dim": 40},
    "length-511": {"length": 511, "kv_heads": 1},
    "length-250-bfloat16": {"length": 250, "kv_heads": 1, "head_dim": 64, "dtype": "bfloat16"},
}
MORE_CASES = {
    "length-1500-unsegmented": {"length": 1500, "batch": 1, "kv_heads": 1, "segments": False},
    "length-600-bfloat16": {"length": 600, "batch": 1, "kv_heads": 1, "head_dim": 128, "dtype": "bfloat16"},
    "length-129-bfloat16": {"length": 129, "head_dim": 96, "dtype": "bfloat16", "segments": False},
    "length-100-float16": {"length": 100, "dtype": "float16"},
    "values-as-wide-as-the-model": {"length": 129, "head_dim": 64, "value_dim": 320},
}


@pytest.fixture(scope="module", params=[*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_CASES)])
def solved(request, problem, implementation):
    case = problem(**(CASES | MORE_CASES)[request.param])
    return case, case.solve(implementation("reference"))


def test_reference_matches_float64_numpy(solved):
    case, reference = solved
    case.assert_close(reference, case.exact())


@pytest.mark.parametrize("name", OTHERS)
def test_output_maximum_and_gradients_match_the_reference(solved, implementation, name):
    case, reference = solved
    case.assert_close(case.solve(implementation(name)), reference)


@pytest.fixture(scope="module", params=[*ALL, "blocked-long"])
def compiled(request, problem, implementation):
    """A problem of more than one tile, and a solver for its variants that is compiled once."""
    name, _, long = request.param.partition("-")
    return problem(520 if long else 140), jax.jit(
        functools.partial(type(problem(1)).solve, attend=implementation(name))
    )


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 0.03), ("bfloat16", 0.7)])
@pytest.mark.parametrize(("name", "length"), [*((name, 70) for name in EXACT_SCALE), ("blocked", 520), ("tpu:128", 70)])
def test_a_scale_matches_float64_numpy_and_rounds_no_input(problem, implementation, name, length, dtype, scale):
    """The maximum is held to 1e-5 in bfloat16 too, which scaling q would miss."""
    case = problem(length, kv_heads=1, head_dim=24, dtype=dtype)
    case.assert_close(case.solve(functools.partial(implementation(name), scale=scale)), case.exact(scale))


@pytest.mark.parametrize("scale", [0, -1.0, np.nan, np.inf, 1e-40, "1", np.ones(2)])
def test_a_scale_that_is_not_one_positive_constant_is_refused(problem, implementation, scale):
    attend = functools.partial(implementation("blocked"), *problem(4)[:4])
    with pytest.raises(UserError, match="one number"):
        attend(scale=scale)
    with pytest.raises(UserError, match="multiply q"):
        jax.jit(attend)(scale=1.0)


def test_logits_past_the_range_of_exp_match_float64_numpy(compiled):
    case, solve = compiled
    # Whole numbers, so that float32 holds the logits exactly.
    case = case._replace(q=np.round(6 * case.q), k=np.round(5 * case.k))
    expected = case.exact()
    assert expected[1] > 100
    case.assert_close(solve(case), expected)


def test_hugely_negative_logits_still_average_the_values(compiled):
    case, solve = compiled
    case = case._replace(q=np.full_like(case.q, 1024), k=np.full_like(case.k, -1024))
    found = solve(case)
    case.assert_close(found[:1], case._replace(q=0 * case.q).exact())
    assert found[1] == 4 * 1024**2
    assert all(np.isfinite(gradient).all() for gradient in found[2:])


def test_changing_later_tokens_changes_no_earlier_output(compiled):
    case, solve = compiled
    before = solve(case)[0]
    for cut in (1, 64, 70, 128, 129):
        later = np.arange(case.q.shape[1])[:, None, None] >= cut
        after = solve(case._replace(q=case.q + later, k=case.k - later, v=case.v + later))[0]
        np.testing.assert_array_equal(after[:, :cut], before[:, :cut])
        assert not np.array_equal(after[:, cut], before[:, cut])


def test_the_maximum_counts_a_negative_logit_but_no_hidden_pair(compiled):
    case, solve = compiled
    q, k = np.zeros_like(case.q), np.zeros_like(case.k)
    last = q.shape[1] - 1
    pairs = {"future": (0, 3, 4), "other document": (0, last * 9 // 11, 0), "padding": (0, last, last)}
    for axis, (row, query, key) in enumerate(pairs.values()):
        q[row, query, 0, axis] = k[row, key, 0, axis] = 100
    q[1, last, 1, 5], k[1, last // 7, 1, 5] = 4, -7
    assert solve(case._replace(q=q, k=k))[1] == 7


def test_padding_alone_gives_zeros(compiled):
    case, solve = compiled
    for part in solve(case._replace(segment_ids=0 * case.segment_ids)):
        np.testing.assert_array_equal(part, 0)


def test_a_visible_nan_logit_reaches_the_maximum_and_a_hidden_one_does_not(compiled):
    case, solve = compiled
    visible, hidden = case.k.copy(), case.k.copy()
    visible[0, 5, 1, 3] = hidden[0, -1, 1, 3] = np.nan
    assert np.isnan(solve(case._replace(k=visible))[1])
    assert solve(case._replace(k=hidden))[1] == solve(case)[1]


@pytest.mark.parametrize("name", ["reference", "blocked"])
def test_the_maximum_has_no_gradient(problem, implementation, name):
    case = problem(8)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda q: implementation(name)(q, *case[1:4])[1]))(case.q), 0)


@pytest.mark.parametrize("name", ALL)
def test_each_heads_maximum_is_that_of_the_head_alone_in_numpy(problem, implementation, name):
    case = problem(140, heads=4)
    alone = [
        case._replace(
            q=case.q[:, :, [head]], k=case.k[:, :, [head // 2]], v=case.v[:, :, [0]], d_out=case.d_out[:, :, [0]]
        ).exact()[1]
        for head in range(4)
    ]
    np.testing.assert_allclose(implementation(name)(*case[:4], per_head=True)[1], alone, rtol=1e-5)
    case.q[0, 5, 2, 0] = alone[2] = np.nan
    np.testing.assert_allclose(implementation(name)(*case[:4], per_head=True)[1], alone, rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        *("tpu:128", "tpu:256", "tpu:512", "tpu:1024", "triton:16", "triton:64", "triton:128", "splash:128"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("tpu:2048", "splash:1024", "splash:2048")),
    ],
)
def test_every_tile_size_matches_float64_numpy(problem, implementation, name):
    case = problem(600, kv_heads=1)
    case.assert_close(case.solve(implementation(name)), case.exact())


def test_the_tpu_kernels_backward_pass_in_several_windows_matches_float64_numpy(problem, implementation, monkeypatch):
    monkeypatch.setattr("jaxntp.kernels.tpu.SUMS_BYTES", 2 * 128 * 1024)
    case = problem(630, kv_heads=1)
    assert str(jax.make_jaxpr(lambda case: case.solve(implementation("tpu:128")))(case)).count("backward_kernel") >= 3
    case.assert_close(case.solve(implementation("tpu:128")), case.exact())
