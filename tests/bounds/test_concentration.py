import math

import numpy as np
import pytest

from jaxntp.bounds import concentration as c


def test_the_subsampled_bound_of_lotfi_et_al_comes_out_in_bits():
    documents, draws, delta = 8_009_762, 10_000, 0.05
    width, share = c.loss_width(0.1, 50_257) / math.log(2), draws / (draws + documents)
    assert width == pytest.approx(18.7870, abs=5e-5)
    assert c.hoeffding_gap(width, bits=2e5, steps=documents, delta=share * delta) == pytest.approx(1.7477, abs=5e-5)
    assert c.hoeffding_gap(width, bits=0, steps=draws, delta=(1 - share) * delta) == pytest.approx(0.2300, abs=5e-5)


@pytest.mark.parametrize("alpha", [0.3, 1e-4])
def test_the_smoothed_loss_is_the_formula_and_spans_exactly_its_width(alpha):
    p = np.array([1.0, 0.3, 1e-30, 0.0])
    with np.errstate(divide="ignore"):
        losses = c.smoothed_loss(np.log(p), alpha, 50)
    np.testing.assert_allclose(losses, -np.log((1 - alpha) * p + alpha / 50), rtol=1e-11)
    assert losses[0] == pytest.approx(c.least_loss(alpha, 50))
    assert losses[-1] - losses[0] == pytest.approx(c.loss_width(alpha, 50))


def test_payloads_of_all_lengths_satisfy_krafts_inequality():
    assert sum(2.0 ** (bits - c.prefix_free_bits(bits)) for bits in range(2, 10**5)) < 1


@pytest.mark.parametrize("seed", range(5))
def test_freedmans_gap_from_a_histogram_is_just_above_the_sum_over_tokens(seed):
    rng = np.random.default_rng(seed)
    surprises, bets = np.append(rng.normal(0, 0.3, 5000).clip(-1, 1), [-1, 1]), (0.01, 0.2, 0.6, 0.98)
    bits = 10.0**seed
    complexity = (bits * math.log(2) + math.log(4 / 0.05)) / len(surprises)
    exact = 9 * min((complexity + np.mean(s * surprises - np.log(1 + s * surprises))) / s for s in bets)
    histogram = c.spread_on_knots(surprises)
    assert exact <= c.freedman_gap(9, histogram, bits=bits, steps=len(surprises), delta=0.05, bets=bets) < exact + 1e-5


def test_freedmans_bound_on_a_rare_loss_fails_less_often_than_delta_and_would_fail_at_a_third_of_its_gap():
    rng, options = np.random.default_rng(0), {"bits": 0, "steps": 400, "delta": 0.05, "bets": (0.1, 0.3, 0.6, 0.9)}
    samples = rng.random((1000, 400)) < 0.05
    gaps = np.array([c.freedman_gap(1, c.spread_on_knots(0.05 - losses), **options) for losses in samples])
    assert np.mean(samples.mean(1) + gaps < 0.05) <= 0.05 < np.mean(samples.mean(1) + gaps / 3 < 0.05)
