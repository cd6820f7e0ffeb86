"""The `model` section: the shape of the decoder and how it is computed."""

from __future__ import annotations

import dataclasses
from typing import Literal

from jaxntp.config.checks import require, require_positive

DEFAULT_VOCAB_SIZE = 1024
HOW_IT_RUNS = ("attention", "dtype", "remat", "unroll", "train_embeddings")
"""The keys that are no part of the architecture."""


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    block: Literal["paper", "llama", "gpt2"] = "llama"
    """`paper` is the post-norm block of Li et al.'s theorems; the others are Llama's and GPT-2's."""
    layers: int = 2
    """Blocks in the stack (L)."""
    heads: int = 4
    """Query heads (H)."""
    width: int = 64
    """Width of the residual stream (d)."""
    vocab_size: int | None = None
    """Rows of the embedding. Unset: the given tokenizer's size, or 1,024 when one is trained."""
    kv_heads: int | None = None
    """Key and value heads; fewer than `heads` gives grouped-query attention. Unset: `heads`."""
    head_dim: int | None = None
    """Width of a query or key head. Unset: `width / heads`."""
    mlp_width: int | None = None
    """Hidden width of the feed-forward layer. Unset: 8d/3 rounded up to a multiple of 64 for `llama`, else 4d."""
    tie_embeddings: bool | None = None
    """Use the token embedding as the output head. Unset: true, except for `paper`."""
    train_embeddings: bool | None = None
    """Train the token embedding. Unset: true, except for `paper`."""
    qkv_bias: bool | None = None
    """Biases on queries, keys and values. Unset: true for `gpt2` alone."""
    max_positions: int | None = None
    """The most tokens read at once. Unset: no limit, but `gpt2`'s position table ends at the run's longest row."""
    rope_base: float = 1e6
    """Base of `llama`'s rotary positions."""
    norm_eps: float = 1e-5
    """Added to the variance in every normalization."""
    attention: Literal["auto", "reference", "blocked", "pallas", "mosaic"] = "auto"
    """The attention implementation. `pallas` is interpreted on a CPU; `mosaic` is for Hopper GPUs."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Type of the matrix products; weights stay float32. `auto`: bfloat16 on accelerators that have it."""
    remat: bool = False
    """Recompute each block in the backward pass. Where memory allows, attention and the products are still kept."""
    unroll: bool | None = None
    """Compile the train step's layers one by one, not as a loop: slower to start, faster to run. Unset: if it pays."""

    def __post_init__(self) -> None:
        sizes = ("layers", "heads", "width", "vocab_size", "kv_heads", "head_dim", "mlp_width", "max_positions")
        require_positive("model", self, *sizes, "rope_base", "norm_eps")
        require(
            self.head_dim is not None or self.width % self.heads == 0,
            f"model.width ({self.width}) is not a multiple of model.heads ({self.heads}). "
            "Change one of them, or set model.head_dim.",
        )
        require(
            self.heads % self.key_heads == 0,
            f"model.heads ({self.heads}) is not a multiple of model.kv_heads ({self.kv_heads}). Change one of them.",
        )
        require(
            self.block != "llama" or self.key_width % 2 == 0,
            f"Rotary positions need heads of even width, and these have {self.key_width}. "
            "Change model.width, model.heads or model.head_dim.",
        )

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def key_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def value_width(self) -> int:
        """The paper gives each head a d x d value matrix."""
        return self.width if self.block == "paper" else self.key_width

    @property
    def hidden_width(self) -> int:
        return self.mlp_width or (-(-(8 * self.width // 3) // 64) * 64 if self.block == "llama" else 4 * self.width)

    @property
    def vocabulary(self) -> int:
        return self.vocab_size or DEFAULT_VOCAB_SIZE

    @property
    def tied(self) -> bool:
        return self.block != "paper" if self.tie_embeddings is None else self.tie_embeddings

    @property
    def trains_embeddings(self) -> bool:
        return self.block != "paper" if self.train_embeddings is None else self.train_embeddings

    @property
    def has_qkv_bias(self) -> bool:
        return self.block == "gpt2" if self.qkv_bias is None else self.qkv_bias

    def resolved(self, length: int) -> ModelConfig:
        """The same model with every default written out, for rows of up to `length` tokens."""
        config = dataclasses.replace(
            self,
            vocab_size=self.vocabulary,
            kv_heads=self.key_heads,
            head_dim=self.key_width,
            mlp_width=self.hidden_width,
            tie_embeddings=self.tied,
            train_embeddings=self.trains_embeddings,
            qkv_bias=self.has_qkv_bias,
            max_positions=self.max_positions or (length if self.block == "gpt2" else None),
        )
        config.check_length(length)
        return config

    def check_length(self, length: int) -> None:
        require(
            length <= (self.max_positions or length),
            f"This model reads at most {self.max_positions} tokens at once (model.max_positions), not {length}. "
            "Use a shorter length.",
        )
