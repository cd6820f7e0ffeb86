"""Does chain-of-thought supervision reduce the examples that learning needs?

In the two classes here, the set of models that fit the examples (the version space) is computed exactly, so no
optimizer affects the answer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from jaxntp.hard_attention import Scratchpad, Transformer, rollout
from jaxntp.hard_attention.weight_language import POSITION, SQUARE, Channel, Layer, Program, pointer, position_table

TARGET_ERROR = 0.05
_MOST_EXAMPLES = 64
_SIGN, _VOTE = Channel("sign"), Channel("vote")


class WindowResult(TypedDict):
    """A curve holds the survivors' mean end-to-end error after 0, 1, 2, ... examples."""

    window: int
    parameters: int
    steps: int
    examples_with_traces: int | None
    """The fewest that bring the curve to `TARGET_ERROR`; None if it never gets there."""
    examples_with_answers: int | None
    error_with_traces: list[float]
    error_with_answers: list[float]


class ScratchpadResult(TypedDict):
    prompts: int
    points: int
    parameters: int
    steps: int
    examples: int | None
    examples_by_formula: int
    error: list[float]
    rollouts_checked: int
    rollouts_agree: bool
    """Real networks gave the tables' answers, after traces that were the same for teacher and learner."""


def window_family(coefficients: np.ndarray, *, rows: int) -> Transformer:
    """For each row a of coefficients, the generator of [sum over k of a_k x_(t-k) > 0], with tokens read as x = ±1."""
    heads = [
        pointer(f"lag {lag}", POSITION - lag, adds={_VOTE: _SIGN * column})
        for lag, column in enumerate(coefficients.astype(object).T)
    ]
    program = Program(
        channels=[_SIGN, POSITION, SQUARE, _VOTE],
        embedding=[{_SIGN: -1}, {_SIGN: 1}],
        positions=position_table(rows),
        layers=[Layer(heads=heads)],
        outputs=[0, _VOTE],
    )
    return program.transformer().astype("float32")


def window_traces(next_token: np.ndarray, steps: int) -> np.ndarray:
    """Every trace, from the (members, windows) table of next tokens. Windows are numbered with the newest bit last."""
    windows = np.broadcast_to(np.arange(next_token.shape[1]), next_token.shape)
    traces = np.empty((steps, *next_token.shape), np.uint8)
    for step in range(steps):
        traces[step] = np.take_along_axis(next_token, windows, axis=1)
        windows = (2 * windows + traces[step]) % next_token.shape[1]
    return np.moveaxis(traces, 0, -1)


def traces_help(
    *, windows: Sequence[int] = (4, 6, 8), steps: Sequence[int] = (1, 4, 16, 64), trials: int = 400, seed: int = 0
) -> list[WindowResult]:
    """Experiment A: all 3^w window-threshold generators, a uniform teacher and uniform prompts."""
    results = []
    for window in windows:
        family = window_family(np.array(list(itertools.product((-1, 0, 1), repeat=window))), rows=window)
        prompts = np.array(list(itertools.product((0, 1), repeat=window)))
        parts = np.split(prompts, max(1, len(prompts) // 16))
        longest = window_traces(np.hstack([rollout(family, part, steps=1)[..., 0] for part in parts]), max(steps))
        rng = np.random.default_rng([seed, window])
        teachers = rng.integers(len(longest), size=trials)
        samples = rng.integers(len(prompts), size=(trials, _MOST_EXAMPLES))
        for length in steps:
            answers = longest[..., length - 1]
            signs = 2 * answers.astype(np.float32) - 1
            errors = (1 - signs[teachers] @ signs.T / len(prompts)) / 2
            with_traces = _survivors_error(np.packbits(longest[..., :length], axis=-1), errors, teachers, samples)
            with_answers = _survivors_error(answers[..., None], errors, teachers, samples)
            results.append(
                WindowResult(
                    window=window,
                    parameters=family.parameters,
                    steps=length,
                    examples_with_traces=_examples_to_target(with_traces),
                    examples_with_answers=_examples_to_target(with_answers),
                    error_with_traces=with_traces.tolist(),
                    error_with_answers=with_answers.tolist(),
                )
            )
    return results


def _survivors_error(shown: np.ndarray, errors: np.ndarray, teachers: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """`shown` is what each member would reveal on each prompt, and `errors` each member's error in each trial."""
    curves = np.zeros((len(teachers), samples.shape[1] + 1))
    for curve, error, teacher, sample in zip(curves, errors, teachers, samples, strict=True):
        survivors = np.arange(len(shown))
        curve[0] = error.mean()
        for count, prompt in enumerate(sample, 1):
            survivors = survivors[(shown[survivors, prompt] == shown[teacher, prompt]).all(-1)]
            curve[count] = error[survivors].mean()
            if curve[count] == 0:
                break
    return curves.mean(0)


def traces_cannot_help(
    *, prompts: Sequence[int] = (2, 3, 4, 8), groups: int = 4, rounds: int = 2, trials: int = 4000, seed: int = 0
) -> list[ScratchpadResult]:
    """Experiment B: the amplified scratchpad with uniform labels and uniform prompts.

    A trace shows its own answer and nothing else, so either supervision fixes the labels seen and leaves the rest
    free. The learner is a uniform member of that version space. It is simulated on label tables.
    """
    results = []
    for count in prompts:
        scratchpad = Scratchpad(prompts=count, groups=groups, rounds=rounds)
        points, rng = scratchpad.points, np.random.default_rng([seed, count])
        teacher, guess = rng.integers(2, size=(2, trials, points))
        seen, curve = np.zeros((trials, points), bool), []
        for _ in range(4 * points):
            curve.append(float((np.where(seen, teacher, guess) != teacher).mean()))
            seen[np.arange(trials), rng.integers(points, size=trials)] = True
        # A rollout's cost grows as the square of its length, so long traces get few.
        checked = rng.permutation(points)[: max(2, 4000 // scratchpad.steps)]
        labels = np.stack([teacher[0], guess[0]])
        traces = rollout(scratchpad.build(labels), scratchpad.inputs()[checked], steps=scratchpad.steps)
        agree = (traces[..., -1] == labels[:, checked]).all() and (traces[0, :, :-1] == traces[1, :, :-1]).all()
        results.append(
            ScratchpadResult(
                prompts=count,
                points=points,
                parameters=scratchpad.parameters,
                steps=scratchpad.steps,
                examples=_examples_to_target(np.array(curve)),
                examples_by_formula=math.ceil(math.log(2 * TARGET_ERROR) / math.log(1 - 1 / points)),
                error=curve,
                rollouts_checked=labels[:, checked].size,
                rollouts_agree=bool(agree),
            )
        )
    return results


def _examples_to_target(curve: np.ndarray) -> int | None:
    return next(map(int, np.flatnonzero(curve <= TARGET_ERROR)), None)
