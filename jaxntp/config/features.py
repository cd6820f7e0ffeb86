"""How a feature of the block is declared: once, as a key of `ModelConfig`, with the proofs that know about it."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple


class Proof(enum.Flag):
    NORMS = enum.auto()
    """`model/weight_norms.py`: B and R take in every matrix, and the gain of whatever normalizes its input."""
    LIPSCHITZ = enum.auto()
    """`analysis/block_lipschitz.py`, `model/lipschitz.py`: the sound bounds, derived for whatever a block computes."""
    COMPRESSION = enum.auto()
    """`runs/compressed.py`: the keys and the weights in the file alone decide the logits."""


NO_PROOF, ALL_PROOFS = Proof(0), Proof.NORMS | Proof.LIPSCHITZ | Proof.COMPRESSION


class Feature(NamedTuple):
    default: Any
    proofs: Proof
    weights: str
    proved_values: str
    architecture: bool


def feature(
    default: Any, proofs: Proof = NO_PROOF, *, weights: str = "", proved_values: str = "", architecture: bool = True
) -> Any:
    """A key that is unset by default, and then takes its value from the block that `model.block` names.

    Args:
        default: Its value in a block that does not mention it. This must be what the code did before it had the
            feature, because stored runs and proofs rely on it.
        proofs: Those that hold at any value of the key. The others refuse, by name, any value but the default.
        weights: The paths of the weights that it adds, a layer's without `layers/`. The same proofs know them.
        proved_values: Values at which all proofs hold.
        architecture: False if it decides only how weights start or are trained, and not what they compute.
    """
    declared = Feature(default, proofs, weights, proved_values, architecture)
    return dataclasses.field(default=None, metadata={"feature": declared})


def features_of(config: type) -> dict[str, Feature]:
    return {field.name: field.metadata["feature"] for field in dataclasses.fields(config) if field.metadata}
