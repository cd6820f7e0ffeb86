"""What `jaxntp.load` returns."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxntp.config import Config, ModelConfig
from jaxntp.config.checks import require
from jaxntp.model import decoder
from jaxntp.model.sampling import generate
from jaxntp.runs.folder import RunFolder

if TYPE_CHECKING:
    from jaxntp.data import Tokenizer

_logits = jax.jit(decoder.logits, static_argnames="config")


@dataclasses.dataclass(frozen=True, eq=False)
class LanguageModel:
    """A decoder's weights with what is needed to use them."""

    config: ModelConfig
    params: decoder.Params = dataclasses.field(repr=False)
    """A plain dict of float32 arrays; `jaxntp.model.decoder` gives its layout."""
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    context: int
    """The length of the rows that it was trained on."""
    run: RunFolder | None = None
    """Where it was trained, if by jaxntp."""
    step: int | None = None
    """Of the run's checkpoint that the weights are from."""

    def logits(self, ids: Any) -> Float[Array, "*rows length vocab"]:
        """Next-token logits, in full float32, for ids of shape (rows, length) or (length,). Nothing is prepended."""
        if not isinstance(ids, jax.core.Tracer):
            ids = np.asarray(ids)
            require(ids.ndim in (1, 2) and ids.size > 0, f"ids must have shape (rows, length), not {ids.shape}.")
            require(
                np.issubdtype(ids.dtype, np.integer) and ids.min() >= 0 and ids.max() < self.config.vocabulary,
                f"ids must be integers from 0 to {self.config.vocabulary - 1}.",
            )
        self.config.check_length(ids.shape[-1])
        rows = ids.reshape(-1, ids.shape[-1]).astype(np.int32)
        return _logits(self.params, self.config, rows).reshape(*ids.shape, -1)

    def sample(
        self, prompt: str = "", *, tokens: int = 128, temperature: float = 0.8, top_k: int | None = None, seed: int = 0
    ) -> str:
        """The prompt as the start of a document, continued by up to `tokens` tokens or to the document's end."""
        require(tokens > 0, f"The number of tokens is {tokens}; it must be above 0.")
        require(0 <= temperature < math.inf, f"The temperature is {temperature}; it must be 0 or more.")
        require(top_k is None or top_k > 0, f"top-k is {top_k}; it must be above 0.")
        require(seed >= 0, f"The seed is {seed}; it must be 0 or more.")
        tokenizer = self.tokenizer
        ids = list(tokenizer.encode(prompt))
        drawn = generate(
            self.params,
            self.config,
            ids if ids[:1] == [tokenizer.bos_id] else [tokenizer.bos_id, *ids],
            tokens=tokens,
            context=self.context,
            choices=tokenizer.vocab_size,
            temperature=temperature,
            top_k=top_k,
            seed=seed,
        )
        ends = {tokenizer.eos_id, *tokenizer.stops}
        return tokenizer.decode([*ids, *itertools.takewhile(lambda token: token not in ends, drawn)])

    def run_config(self) -> Config:
        """The config of its run. A model from elsewhere gets the defaults, at rows of up to 512 tokens."""
        if self.run is not None:
            return self.run.read_config()
        return Config(self.config, dataclasses.replace(Config().data, seq_len=min(self.context, 512)))
