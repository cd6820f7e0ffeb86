"""A trial in PyTorch: transformers' Llama, from the weights and on the batches that jaxntp would have."""

from __future__ import annotations

import os
import tempfile
import time

import jax
import numpy as np
import torch
from flax.traverse_util import unflatten_dict

from benchmarks.peer import model_and_optimizer
from benchmarks.recipes.trials import Trial, held_out_loss, prepare
from jaxntp.hf.config import to_settings
from jaxntp.hf.weights import from_tensors, to_tensors
from jaxntp.model.decoder import init_params
from jaxntp.training.optimizer import learning_rate_schedule


def run(trial: Trial, *, compiled: bool = True) -> dict[str, float]:
    """As `trials.run`. Its batches are built before the clock starts, and jaxntp's evaluator scores its weights."""
    prepared = prepare(trial)
    shape, train = prepared.config.model, prepared.config.train
    tensors = dict(to_tensors(init_params(shape, jax.random.key(train.seed)), shape))
    model, optimizer = model_and_optimizer(to_settings(shape, prepared.rows.length), tensors, train, "cpu")
    shares = np.asarray(jax.vmap(learning_rate_schedule(train, 1.0))(np.arange(trial.steps + 1))).tolist()
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, shares.__getitem__)
    batches = [jax.tree.map(torch.tensor, prepared.batch_at(number)) for number in range(trial.steps)]

    def mean_loss(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        segments, weights = batch["segment_ids"], batch["weights"].flatten()
        visible = (segments[:, None, :, None] == segments[:, None, None, :]).tril()
        logits = model(batch["inputs"], visible, batch["positions"], use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), batch["targets"].flatten().long(), reduction="none"
        )
        return (losses * weights).sum() / weights.sum()

    loss_of, times = torch.compile(mean_loss) if compiled else mean_loss, [time.perf_counter()]
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty  # both sides compile from nothing
        for batch in batches:
            loss_of(batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_norm or torch.inf)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            times.append(time.perf_counter())
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    weights = from_tensors(shape, {name: tensor.shape for name, tensor in tensors.items()}, tensors.__getitem__)
    loss = held_out_loss(trial, prepared, unflatten_dict(dict(weights), sep="/"))
    return {"loss": loss, "first_step_seconds": times[1] - times[0], "seconds": times[-1] - times[1]}
