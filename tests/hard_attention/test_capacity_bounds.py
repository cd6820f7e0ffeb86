import dataclasses
import itertools
import math

import jax
import numpy as np
import pytest
from scipy import stats

from jaxntp.errors import UserError
from jaxntp.hard_attention import (
    Architecture,
    BitExtraction,
    Block,
    Retrieval,
    Scratchpad,
    Transformer,
    capacity,
    logits,
    samples_enough,
    samples_needed,
    upper_bounds,
)
from jaxntp.hard_attention.capacity_bounds import best_construction

FIRST_ROW = Retrieval(groups=2, rounds=2, length=5)
PAC = {"error": 0.1, "failure": 0.01}


def problem(construction, ties="average"):
    architecture = construction._program(np.zeros(construction.points, int)).transformer(ties).architecture
    return {"architecture": architecture, "length": construction.length, "steps": construction.steps}


@pytest.mark.parametrize(
    ("construction", "expected"),
    [
        (FIRST_ROW, (396, 8, 20116, 22739, None)),
        (Retrieval(groups=8, rounds=4, length=17), (778, 128, 89337, 106270, None)),
        (Retrieval(groups=1000, rounds=8, length=1025), (8402, 80000, 4588264, 5919432, None)),
        (Scratchpad(prompts=2), (2127, 2, 160865, 187601, 3011163)),
        (Scratchpad(prompts=3), (2127, 3, 179123, 219342, 8285948)),
        (Scratchpad(prompts=4), (2127, 4, 195462, 247803, 20614466)),
    ],
)
def test_bounds_of_the_constructions_equal_the_golden_table(construction, expected):
    found = capacity(**problem(construction))
    assert (
        found.parameters,
        construction.points,
        found.upper,
        found.upper_closed_form,
        found.upper_answers_only,
    ) == expected
    assert construction.points <= found.budget_lower < found.budget_upper


def test_leftmost_ties_halve_the_comparisons():
    assert capacity(**problem(FIRST_ROW, "leftmost")).upper == 19623


@pytest.mark.parametrize(
    ("construction", "expected"),
    [
        (FIRST_ROW, [(40, 4, 137), (25, 3, 177), (40, 10, 307), (25, 6, 347), (1, 8, 396)]),
        (Scratchpad(prompts=2), [(5814, 4, 1030), (18, 3, 1047), (3876, 10, 1759), (234, 6, 1980), (102, 8, 2127)]),
    ],
)
def test_stages_equal_the_golden_lists(construction, expected):
    assert list(zip(*upper_bounds.stages(**problem(construction))[:3], strict=True)) == expected


def degree_along_a_line(architecture):
    """Of a logit, by exact finite differences, on a stretch so short that no branch changes."""
    start, direction = (
        Transformer.random(architecture, seed=seed, positions=np.eye(3, architecture.width)).astype("exact")
        for seed in (0, 1)
    )
    values = []
    for step in range(14):
        weights = jax.tree.map(lambda a, b, step=step: a + b * step / 2**40, start.weights, direction.weights)
        values.append(logits(dataclasses.replace(start, weights=weights), [[0, 1, 1]])[0, -1, 0])
    return max(order for order in range(14) if np.diff(np.array(values), order).any())


@pytest.mark.parametrize(("depth", "bound"), [(1, 5), (2, 8), (3, 11)])
def test_the_degree_that_the_bound_uses_is_the_true_one(depth, bound):
    architecture = Architecture.uniform(depth=depth, width=2, heads=1, key_width=1, hidden_width=6, vocabulary=2)
    assert upper_bounds.stages(architecture, length=3, steps=1).degrees[-1] == bound
    assert degree_along_a_line(architecture) == bound


def test_a_residual_projection_adds_parameters_and_no_degree():
    blocks = [Block(key_widths=(), mlp_widths=(3,)), Block(key_widths=(1,), mlp_widths=(6, 2))]
    architecture = Architecture(width=2, blocks=blocks, vocabulary=2)
    stages = upper_bounds.stages(architecture, length=3, steps=1)
    assert stages.degrees[-1] == degree_along_a_line(architecture) == 6
    assert stages.variables.tolist() == [4 + 18 + 20, 42 + 24, 66 + 14 + 8 + 4]


def test_doubling_the_trace_adds_a_constant_with_traces_and_doubles_the_bound_without():
    architecture = Architecture.uniform(depth=2, width=8, heads=2, key_width=4, hidden_width=16, vocabulary=4)
    short, middle, long = (capacity(architecture, length=4, steps=steps) for steps in (1024, 2048, 4096))
    assert long.upper - middle.upper == pytest.approx(middle.upper - short.upper, rel=0.01)
    assert 2 < long.upper_answers_only / middle.upper_answers_only < 2.2


def test_bands_of_steps_raise_the_answer_only_bound_a_little(monkeypatch):
    task = problem(Scratchpad(prompts=6))
    banded = upper_bounds.answer_only_stages(**task).dimension()
    monkeypatch.setattr(upper_bounds, "_BANDS", task["steps"])
    assert 1 < banded / upper_bounds.answer_only_stages(**task).dimension() < 1.001


def test_the_budgets_upper_bound_is_above_that_of_random_shapes_and_its_witness():
    rng = np.random.default_rng(0)
    for _ in range(40):
        blocks = [
            Block(
                key_widths=rng.integers(1, 9, rng.integers(4)).tolist(),
                mlp_widths=rng.integers(1, 40, rng.integers(1, 6)).tolist(),
            )
            for _ in range(rng.integers(1, 6))
        ]
        vocabulary, steps = [(None, None), (int(rng.integers(2, 500)), int(rng.integers(1, 99)))][rng.integers(2)]
        architecture = Architecture(width=int(rng.integers(1, 20)), blocks=blocks, vocabulary=vocabulary)
        found = capacity(architecture, length=int(rng.integers(1, 50)), steps=steps)
        assert found.upper <= min(found.upper_closed_form, found.budget_upper)
        assert found.budget_lower < found.budget_upper


@pytest.mark.parametrize(
    ("parameters", "depth", "length", "steps"),
    [(900, 4, 40, None), (900, 4, 2, None), (6000, 4, 5, 50), (6000, 4, 500, 50), (2200, 2, 3, 99), (500, 1, 9, None)],
)
def test_the_witness_is_the_best_of_a_full_search(parameters, depth, length, steps):
    candidates = []
    for groups, rounds, size in itertools.product(range(1, 600), range(1, depth), range(1, 7)):
        candidates.append(BitExtraction(groups=groups, rounds=rounds, bits=size, marker=bool(steps)))
        if steps:
            candidates.append(Scratchpad(groups=groups, rounds=rounds, prompts=size + 1))
        elif 2**size < length:
            candidates.append(Retrieval(groups=groups, rounds=rounds, length=2**size + 1))

    def fits(one):
        sizes = (one.parameters, one.depth, one.length, one.steps or 0)
        return all(size <= limit for size, limit in zip(sizes, (parameters, depth, length, steps or 0), strict=True))

    witness = best_construction(parameters=parameters, depth=depth, length=length, steps=steps)
    assert witness is None or fits(witness)
    assert (witness and witness.points) == max((one.points for one in candidates if fits(one)), default=None)


def test_sample_sizes_equal_the_golden_values():
    found = capacity(**problem(FIRST_ROW), **PAC)
    assert samples_enough(10, **PAC) == 5618
    assert (found.samples_enough_classical, found.samples_enough) == (11300957, 560725)
    assert [round(samples_needed(dimension, **PAC), 2) for dimension in (8, 80000)] == [41.45, 24999.69]


@pytest.mark.parametrize(
    ("dimension", "error", "failure"), list(itertools.product((2, 30, 999), (1 / 8, 0.01), (0.01, 1e-9)))
)
def test_the_classical_constants_hold_against_exact_probabilities(dimension, error, failure):
    enough = samples_enough(dimension, error=error, failure=failure)
    sauer = sum(math.comb(2 * enough, size) for size in range(dimension + 1))
    assert 1 + math.log2(sauer) - error * enough / 2 <= math.log2(failure)

    too_few = math.ceil(samples_needed(dimension, error=error, failure=failure)) - 1
    # Either one point of mass ε goes unseen, or an eighth of d - 1 points of total mass 8ε are guessed wrong.
    rare = dimension - 1
    seen = np.arange(rare)
    wrong = stats.binom.pmf(seen, too_few, 8 * error) @ stats.binom.sf(rare / 8, rare - seen, 0.5)
    assert max((1 - error) ** too_few, wrong) > failure


def test_arguments_outside_a_theorems_range_are_refused():
    task = problem(FIRST_ROW)
    for call, message in [
        (lambda: samples_needed(8, error=0.2, failure=0.01), "error <= 1/8"),
        (lambda: samples_needed(8, error=0.1, failure=0.05), "failure <= 1/100"),
        (lambda: samples_needed(1, **PAC), "dimension >= 2"),
        (lambda: samples_enough(8, error=0, failure=0.01), "error is 0"),
        (lambda: capacity(**task, failure=math.nan), "failure is nan"),
        (lambda: capacity(**task | {"steps": 4}), "not for a classifier"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert capacity(**task, error=0.2).samples_needed is None
