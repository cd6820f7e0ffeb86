"""The arithmetic that a model needs, however it is computed."""

from __future__ import annotations

from jaxntp.config import ModelConfig


def flops_per_token(model: ModelConfig, length: int) -> int:
    """Model FLOPs of the forward and backward pass, for each token of a sequence of `length` tokens.

    Only matmuls count: 2 FLOPs for each multiply-add forward, and 4 backward. That takes in the output head
    but not the embedding lookup, and nothing that is recomputed. Attention counts the (length + 1) / 2 keys that a
    query sees on average within one document; formulas that ignore the causal mask count nearly twice as many.
    """
    per_head = model.content_width + model.value_width
    projections = model.width * (model.heads + model.key_heads) * per_head
    feed_forward = (3 if model.features.gated else 2) * model.width * model.hidden_width
    weights = model.layers * (projections + feed_forward) + model.vocabulary * model.width
    return 6 * weights + attention_flops_per_token(model, length)


def attention_flops_per_token(model: ModelConfig, length: int) -> int:
    """The part of `flops_per_token` that is between queries, keys and values."""
    return 3 * (length + 1) * model.layers * model.heads * (model.key_width + model.value_width)
