import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest

from jaxntp import UserError
from jaxntp.bounds import betting, mean_interval

LOSSES, TOKENS = np.tile([3, 3.5, 4, 7], 25), np.tile([100, 200, 400, 50], 25)


def upper(values, weights=None, high=7, **options):
    """One side, at delta = 0.05."""
    return mean_interval(values, weights, low=0, high=high, delta=0.1, **options)[1]


def test_the_reference_vectors():
    by_token, gains, sizes = np.minimum(TOKENS, 256) / 256, np.tile([0.2, 0.1], 500), np.tile([1000, 2000], 500)
    for found, wanted in [
        (upper([]), 7),
        (upper([3.5] * 34), 3.855796),
        (mean_interval(LOSSES, low=0, high=7), (3.969747, 4.945145)),
        (upper(LOSSES, bits=20), 5.439820),
        (mean_interval(LOSSES, by_token, low=0, high=7), (3.615962, 4.186495)),
        (upper(LOSSES, by_token, pool=100), 4.067828),
        (mean_interval(gains, sizes / 2000, low=-8, high=8), (0.086016, 0.179230)),
    ]:
        assert found == pytest.approx(wanted, abs=1e-6)


def test_the_wealth_at_the_true_mean_has_the_priors_mass_as_its_expectation():
    x, w, p = np.array([[0.5, 3, 7], [1, 0.2, 0.6], [0.5, 0.3, 0.2]])
    mean, samples = p @ (w * x) / (p @ w), map(list, itertools.product(range(3), repeat=5))
    expected = sum(p[i].prod() * math.exp(betting.log_wealth(mean, x[i], w[i], 7)) for i in samples)
    assert expected == pytest.approx(16 / 17, abs=1e-12)

    x, w = np.array([[0.5, 3, 7, 1, 6], [1, 0.2, 0.6, 0.9, 0.1]])
    for count in (1, 3, 5):
        draws = map(list, itertools.permutations(range(5), count))
        wealths = [math.exp(betting.log_wealth(w @ x / w.sum(), x[i], w[i], 7, pool=w.sum())) for i in draws]
        assert np.mean(wealths) == pytest.approx(16 / 17, abs=1e-12)


def rare(rng):
    return np.where(rng.random(100) < 0.02, 7.0, 3.0)


def coins(rng):
    return 7.0 * rng.integers(2, size=100)


def best_of_1024(rng):
    losses = 7.0 * rng.integers(2, size=(1024, 100))
    return losses[losses.sum(1).argmin()]


def by_length(x, limit):
    return upper(x, np.where(x == 7, 100, 1) / limit)


def stopping_early(x):
    return min(upper(x[:count]) for count in (10, 30, 100))


@pytest.mark.parametrize(
    ("source", "mean", "real", "mutant"),
    [
        (rare, 3.08, upper, lambda x: upper(x, high=x.max())),
        (rare, 3.08, upper, lambda x: x.mean() + 1.645 * x.std() / 10),
        (rare, 16.94 / 2.98, lambda x: by_length(x, 100), lambda x: by_length(x, 100 if 7 in x else 1)),
        (coins, 3.5, stopping_early, lambda x: stopping_early(np.sort(x))),
        (coins, 3.5, upper, lambda x: upper(x.repeat(20))),
        (best_of_1024, 3.5, lambda x: upper(x, bits=10), upper),
    ],
    ids=["cap from the sample", "normal", "limit from the sample", "sorted", "windows", "choice unpaid"],
)
def test_the_bound_misses_within_delta_where_a_mutant_misses_more_often(source, mean, real, mutant):
    samples = [source(np.random.default_rng(seed)) for seed in range(120)]
    assert np.mean([real(x) < mean for x in samples]) <= 0.05 < np.mean([mutant(x) < mean for x in samples])


def test_both_sides_cover_a_weighted_mean_whose_long_items_are_the_hard_ones():
    def misses(rng):
        w = rng.uniform(0, 1, 300)
        lower, upper = mean_interval(5 * w + rng.uniform(0, 2, 300), w, low=0, high=7)
        return not lower <= 5 * (1 / 3) / (1 / 2) + 1 <= upper

    assert np.mean([misses(np.random.default_rng(seed)) for seed in range(200)]) <= 0.05


@pytest.mark.parametrize("count", [30, 3000])
def test_the_forecast_number_of_further_items_does_halve_the_interval(count):
    x = np.random.default_rng(0).normal(3.5, 0.5, 10 * count)
    more = betting.items_to_halve(x[:count], np.ones(count), low=0, high=7, delta=0.025)
    before, after = (np.ptp(mean_interval(x[:size], low=0, high=7)) for size in (count, count + more))
    assert after / before == pytest.approx(0.5, abs=0.05)


def test_lists_and_arrays_of_any_precision_give_one_interval():
    wanted = mean_interval(LOSSES, low=0, high=7)
    for values in (LOSSES.tolist(), LOSSES.astype(np.float16), jnp.asarray(LOSSES, jnp.bfloat16)):
        assert mean_interval(values, low=0, high=7) == wanted


@pytest.mark.slow
def test_a_pytorch_tensor_with_a_gradient_gives_that_interval_too():
    import torch

    losses = torch.tensor(LOSSES, dtype=torch.bfloat16, requires_grad=True)
    assert mean_interval(losses, low=0, high=7) == mean_interval(LOSSES, low=0, high=7)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1, math.nan], {}, r"values\[1\] is NaN"),
        ([1, 7.01], {}, "outside"),
        ([1, -math.inf], {}, "outside"),
        ([[1, 2]], {}, "shape"),
        (["one"], {}, "numbers"),
        ([1, 2], {"weights": [1]}, "2 values and 1 weights"),
        ([1, 2], {"weights": [1, 2]}, "at most 1"),
        ([1, 2], {"weights": [1, math.nan]}, "NaN"),
        ([1, 2], {"high": math.inf}, "finite"),
        ([1, 2], {"delta": 1}, "delta"),
        ([1, 2], {"bits": -1}, "bits"),
        ([1, 2], {"pool": 1.5}, "pool"),
    ],
)
def test_bad_input_is_refused_and_never_mended(values, options, message):
    with pytest.raises(UserError, match=message):
        mean_interval(values, **({"low": 0, "high": 7} | options))


@pytest.mark.parametrize("vocabulary", [1024, 32000, 50257])
def test_losses_that_were_capped_in_float32_count_as_at_the_cap(vocabulary):
    cap, losses = float(np.log(vocabulary)), np.array([3, 4, 20] * 10, np.float32)
    rounded, exact = losses.clip(max=np.float32(cap)), losses.astype(float).clip(max=cap)
    assert float(rounded.max()) > cap
    assert mean_interval(rounded, low=0, high=cap) == mean_interval(exact, low=0, high=cap)
