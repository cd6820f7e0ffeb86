"""Traces against answers when the learner is our softmax model under AdamW, on an iterated parity task.

A prompt is w random bits, and each further token is the XOR of the one before it and the one w back. Every step is a
parity of two tokens, but the answer after T' <= w steps is a parity of T' + 1 bits of the prompt.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Literal, TypedDict

import jax
import numpy as np

from jaxntp.batch import Batch
from jaxntp.config import Config, DataConfig, MeshConfig, ModelConfig, TrainConfig
from jaxntp.hardware.mesh import build_mesh, replicated
from jaxntp.model.decoder import Params, logits
from jaxntp.model.execution import Execution
from jaxntp.training.from_config import init_state, make_step

logger = logging.getLogger(__name__)

WINDOW = 12
TEST_PROMPTS = 512
_BLANK = 2
_MODEL = ModelConfig(layers=2, heads=4, width=32, mlp_width=64, vocab_size=3, rope_base=100.0, tie_embeddings=False)
_TRAIN = TrainConfig(batch_size=32, learning_rate=3e-3, final_rate_ratio=0.1)

Supervision = Literal["traces", "answers"]


class DescentResult(TypedDict):
    steps: int
    supervision: Supervision
    examples: int
    seed: int
    train_error: float
    """End to end, on up to `TEST_PROMPTS` of the training prompts."""
    test_error: float
    """End to end, on prompts that are not in the training set."""


def parity_sequences(prompts: np.ndarray, steps: int) -> np.ndarray:
    """Each prompt followed by its trace."""
    tokens = list(prompts.T)
    for _ in range(steps):
        tokens.append(tokens[-1] ^ tokens[-prompts.shape[1]])
    return np.stack(tokens, axis=1).astype(np.int32)


def supervised_rows(sequences: np.ndarray, steps: int, supervision: Supervision) -> Batch:
    """With traces, the loss is on all T' tokens. With answers, blanks replace all but the last, which counts."""
    column = np.broadcast_to(np.arange(sequences.shape[1], dtype=np.int32), sequences.shape)
    answer = WINDOW + steps - 1
    scored = (column >= (WINDOW if supervision == "traces" else answer)) & (column <= answer)
    tokens = np.where((column < WINDOW) | scored, sequences, _BLANK)
    return Batch(
        inputs=tokens[:, :-1],
        targets=tokens[:, 1:],
        segment_ids=np.ones_like(tokens[:, 1:]),
        positions=column[:, :-1],
        weights=scored[:, 1:].astype(np.float32),
    )


def gradient_descent(
    *,
    steps: Sequence[int] = (2, 4, 8),
    examples: Sequence[int] = (16, 64, 256, 1024),
    seeds: Sequence[int] = (0, 1),
    updates: int = 400,
) -> list[DescentResult]:
    """One training run for each combination. Both supervisions get the same prompts, start, batches and updates."""
    config = Config(
        model=_MODEL,
        data=DataConfig(seq_len=WINDOW + max(steps) - 1),
        train=dataclasses.replace(_TRAIN, steps=updates),
        mesh=MeshConfig(data=1),
    ).resolved(max(examples))
    mesh = build_mesh(config.mesh, config.model, jax.local_devices()[:1])
    execution = Execution(attention="reference", mesh=mesh)
    step = make_step(config, execution, microbatch=config.train.batch_size, rows=max(examples))
    every_sequence = parity_sequences(np.array(list(itertools.product((0, 1), repeat=WINDOW))), max(steps))
    supervisions: tuple[Supervision, ...] = ("traces", "answers")
    results = []
    for seed in seeds:
        test, pool = np.split(np.random.default_rng(seed).permutation(every_sequence), [TEST_PROMPTS])
        start = jax.device_get(
            init_state(dataclasses.replace(config, train=dataclasses.replace(config.train, seed=seed)), mesh)
        )
        for length, supervision, count in itertools.product(steps, supervisions, examples):
            rows, state = supervised_rows(pool[:count], length, supervision), jax.device_put(start, replicated(mesh))
            for chosen in np.random.default_rng([seed, count]).integers(count, size=(updates, config.train.batch_size)):
                state, _ = step(state, jax.tree.map(functools.partial(np.take, indices=chosen, axis=0), rows))
            score = functools.partial(end_to_end_error, state.params, config.model, length, supervision)
            result = DescentResult(
                steps=length,
                supervision=supervision,
                examples=count,
                seed=seed,
                train_error=score(pool[: min(count, TEST_PROMPTS)]),
                test_error=score(test),
            )
            logger.info("seed %(seed)d, T' = %(steps)d, %(examples)d %(supervision)s: error %(test_error).3f", result)
            results.append(result)
    return results


def end_to_end_error(
    params: Params, model: ModelConfig, steps: int, supervision: Supervision, sequences: np.ndarray
) -> float:
    """From the prompt alone: a model of traces writes its own, and a model of answers reads blanks."""
    # Repeated up to one size, so that there is one compiled shape.
    tokens = np.resize(sequences, (TEST_PROMPTS, sequences.shape[1]))
    tokens[:, WINDOW:] = _BLANK
    answer = WINDOW + steps - 1
    for column in range(WINDOW if supervision == "traces" else answer, answer + 1):
        tokens[:, column] = np.asarray(_likeliest_bits(params, model, tokens[:, :-1]))[:, column - 1]
    return float((tokens[: len(sequences), answer] != sequences[:, answer]).mean())


@functools.partial(jax.jit, static_argnames="model")
def _likeliest_bits(params: Params, model: ModelConfig, ids: np.ndarray) -> jax.Array:
    return logits(params, model, ids, Execution(attention="reference"))[..., :_BLANK].argmax(-1)  # type: ignore[arg-type]
