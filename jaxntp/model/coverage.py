"""The keys and weights that each proof has been taught about. It refuses a model that has any other."""

from __future__ import annotations

import enum

from flax.traverse_util import flatten_dict

from jaxntp.config import ModelConfig
from jaxntp.config.model import spelled
from jaxntp.errors import UserError
from jaxntp.model.decoder import Params, param_shapes


class Proof(enum.Flag):
    NORMS = enum.auto()
    """`model/weight_norms.py`: B and R take in every matrix, and the gain of whatever normalizes its input."""
    LIPSCHITZ = enum.auto()
    """`analysis/block_lipschitz.py`, `model/lipschitz.py`: the sound bounds, derived for whatever a block computes."""
    COMPRESSION = enum.auto()
    """`runs/compressed.py`: the keys and the weights in the file alone decide the logits."""


_ALL = Proof.NORMS | Proof.LIPSCHITZ | Proof.COMPRESSION
_KNOWN = {
    "layers heads width vocab_size kv_heads head_dim mlp_width max_positions rope_base norm_eps": _ALL,
    "norm_gain norm_bias qkv_bias output_bias mlp_bias full_values tie_embeddings": _ALL,
    "qk_norm key_shift mlp_shift convex_residual cap_embedding soft_logits position_logits": _ALL,
    "parallel_residual rope_share rope_stretch rope_kept_wavelength rope_stretched_wavelength": _ALL,
    "norm=rms norm=layer norm=none norm_place=pre norm_place=post": _ALL,
    "activation positions": Proof.NORMS | Proof.COMPRESSION,
    "activation=swiglu activation=gelu activation=gelu_exact activation=relu": _ALL,
    "positions=rotary positions=learned positions=sinusoidal": _ALL,
    "embed/tokens embed/positions head/output head/norm/gain head/norm/bias": _ALL,
    "attention/query attention/key attention/value attention/output": _ALL,
    "attention/query_bias attention/key_bias attention/value_bias attention/output_bias": _ALL,
    "mlp/gate mlp/up mlp/down mlp/gate_bias mlp/up_bias mlp/down_bias": _ALL,
    "attention_norm/gain attention_norm/bias mlp_norm/gain mlp_norm/bias": _ALL,
    "attention_post_norm/gain attention_post_norm/bias mlp_post_norm/gain mlp_post_norm/bias": _ALL,
    "attention/query_norm/gain attention/key_norm/gain attention/key_shift/share mlp_shift/share": _ALL,
    "attention/by_distance": _ALL,
}
"""Keys with any value, keys with one value, and weights, a layer's without `layers/`.

A key that is absent passes only at its default, which leaves the model as it was before the key existed.
"""
_WITHOUT = {
    Proof.NORMS: ("The weight norms B and R are not defined for", " A run trains with train.track_norms=false."),
    Proof.LIPSCHITZ: ("The sound Lipschitz bounds are not derived for", ""),
    Proof.COMPRESSION: ("Compressed weights, and so certificates, are not defined for", ""),
}


class NotCoveredError(UserError):
    """A proof was asked about a model that it does not cover."""


def require_covered(proof: Proof, config: ModelConfig | None = None, params: Params | None = None) -> None:
    """Refuse by name each key and weight that `proof` does not know, and weights that are not the config's own."""
    known = {name for names, proofs in _KNOWN.items() if proof in proofs for name in names.split()}
    unknown, weights = [], _paths(params or {})
    if config is not None:
        defaults = type(config)().architecture
        changed = {key: value for key, value in config.architecture.items() if value != defaults[key]}
        words = zip(changed, spelled(changed), strict=True)
        unknown += [f"model.{word}" for key, word in words if not {key, word} & known]
        own = _paths(param_shapes(config))
        if params is not None and (odd := weights ^ own):
            raise NotCoveredError(f"{_WITHOUT[proof][0]} weights that differ from the config's in {_listed(odd)}.")
        weights = own
    unknown += [f"the weight {path}" for path in weights if path.removeprefix("layers/") not in known]
    if unknown:
        subject, meanwhile = _WITHOUT[proof]
        raise NotCoveredError(
            f"{subject} {_listed(set(unknown))}. jaxntp/model/coverage.py lists what is covered.{meanwhile}"
        )


def _paths(params: Params) -> set[str]:
    return set(flatten_dict(params, sep="/"))


def _listed(names: set[str]) -> str:
    return ", ".join(sorted(names))
