"""Round a fine-tune's change to the file that gives the least certificate. Only training documents are looked at."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxntp import hosts
from jaxntp.certificates.compression import estimate, sample_windows
from jaxntp.certificates.counted_documents import Counted
from jaxntp.certificates.scorer import Scorer
from jaxntp.config.checks import require
from jaxntp.hardware.mesh import replicated
from jaxntp.model.changes import Change
from jaxntp.model.decoder import param_shapes
from jaxntp.runs import compressed_change
from jaxntp.runs.checkpoints import restore_step
from jaxntp.runs.compressed import LARGEST_LEVEL
from jaxntp.runs.compressed_change import CodedChange
from jaxntp.runs.language_model import LanguageModel
from jaxntp.runs.model_loader import Base

_STEPS = (1 / 16, 1 / 4, 1 / 2, 1, 1.5, 2, 3)
"""In the coefficients' root mean square. Climbed for as long as the estimate improves."""
_SAMPLE_TOKENS = 2**13
"""Few, since every trial is scored on the same ones and differs little from the last."""


def round_change(
    model: LanguageModel, change: Change, base: Base, train: Counted, scorer: Scorer
) -> tuple[bytes, list[dict[str, Any]]]:
    """The file, and what was tried."""
    coefficients, size = _coefficients(model, change, base, scorer), train.size()
    sample, spread = sample_windows(next(iter(train)), model.context, _SAMPLE_TOKENS), np.sqrt(np.mean(coefficients**2))
    tried: list[tuple[bytes, dict[str, Any]]] = []
    for share in _STEPS:
        step = float(np.float16(np.clip(share * spread, 2.0**-14, 2.0**10)))
        levels = np.round(coefficients / step).clip(-LARGEST_LEVEL, LARGEST_LEVEL).astype(np.int32)
        coded = CodedChange(change, model.context, levels, step)
        content, tally = (
            compressed_change.encode(coded, base.sha256),
            scorer.tally(coded.params(base.model.params), [sample]),
        )
        value = estimate(f"steps of {step:.3g}", content, tally, size, model.config.vocabulary)
        tried.append((content, {"step_size": step, "bytes": len(content), "estimate": value}))
        if len(tried) > 1 and hosts.gather(value > tried[-2][1]["estimate"])[0]:
            break
    return min(tried, key=lambda each: each[1]["estimate"])[0], [trial for _, trial in tried]


def _coefficients(model: LanguageModel, change: Change, base: Base, scorer: Scorer) -> np.ndarray:
    assert model.run is not None and model.step is not None and scorer.execution.mesh is not None
    target = jax.ShapeDtypeStruct((change.size,), np.float32, sharding=replicated(scorer.execution.mesh))
    _, items = restore_step(model.run.path, {"change": {"coefficients": target}}, model.step)
    coefficients = np.asarray(items["change"]["coefficients"])
    close = jax.jit(lambda *trees: jax.tree.map(lambda a, b: abs(a - b).max() <= 1e-4 * abs(b).max(), *trees))
    require(
        param_shapes(base.model.config) == param_shapes(model.config)
        and jax.tree.all(close(compressed_change.merged(change, base.model.params, coefficients), model.params)),
        f"{model.run_config().train.init_from} no longer holds the weights that this run changed. Put them back, say "
        "where they are with --base (a run that was lengthened keeps them under shorter/), or give --no-compress.",
    )
    return coefficients
