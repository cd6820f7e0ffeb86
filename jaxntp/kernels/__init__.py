"""Causal attention that also returns its largest absolute logit."""

from jaxntp.kernels.attention import flash_attention
from jaxntp.kernels.choice import Choice, choose_attention
from jaxntp.kernels.flax_adapter import flax_attention

__all__ = ["Choice", "choose_attention", "flash_attention", "flax_attention"]
