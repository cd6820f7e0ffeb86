"""PyTorch's side of each comparison: transformers' model with SDPA, clipping and fused AdamW."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.attention import random_inputs
from benchmarks.racing import Work
from jaxntp.config import TrainConfig


def model_and_optimizer(
    settings: dict[str, Any], tensors: Mapping[str, np.ndarray], train: TrainConfig, device: str
) -> tuple[transformers.PreTrainedModel, torch.optim.AdamW]:
    """`settings` is the model's config.json."""
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.float32)
    model.load_state_dict({name: torch.tensor(tensor) for name, tensor in tensors.items()}, strict=False)
    embedding, ratio = model.to(device).train().get_input_embeddings().weight, train.embedding_rate_ratio
    others = [weight for weight in model.parameters() if weight is not embedding]
    groups = [
        {"params": [embedding], "lr": train.learning_rate * ratio, "weight_decay": train.weight_decay / ratio},
        {"params": [weight for weight in others if weight.ndim > 1], "weight_decay": train.weight_decay},
        {"params": [weight for weight in others if weight.ndim == 1], "weight_decay": 0.0},
    ]
    return model, torch.optim.AdamW(groups, train.learning_rate, (train.beta1, train.beta2), train.eps, fused=True)


def training(
    settings: dict[str, Any], weights: Path, train: TrainConfig, ids: np.ndarray, device: str, *, compiled: bool
) -> Work:
    """A GPU multiplies in bfloat16 over float32 weights, as jaxntp does."""
    with np.load(weights) as tensors:
        model, optimizer = model_and_optimizer(settings, tensors, train, device)
    parameters = list(model.parameters())

    def mean_loss(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model(input_ids=inputs, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    loss_of = torch.compile(mean_loss) if compiled else mean_loss
    batch = [torch.from_numpy(part.astype(np.int64)) for part in (ids[:, :-1], ids[:, 1:])]
    if device == "cuda":
        batch = [part.pin_memory() for part in batch]

    def once() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = loss_of(*(part.to(device, non_blocking=True) for part in batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, train.clip_norm or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Work(once, lambda: _peak_bytes(device))


def attention(shape: tuple[int, ...], dtype: str, device: str) -> Work:
    """Forward and backward."""
    *leaves, d_out = (
        torch.from_numpy(array).to(device, getattr(torch, dtype)).transpose(1, 2) for array in random_inputs(shape)
    )
    q, k, v = (leaf.requires_grad_() for leaf in leaves)

    def once() -> torch.Tensor:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.autograd.grad(out, (q, k, v), d_out)[1][0, :, 0].float().abs().mean()

    return Work(once, lambda: _peak_bytes(device))


def _peak_bytes(device: str) -> int | None:
    return torch.cuda.max_memory_allocated() if device == "cuda" else None
