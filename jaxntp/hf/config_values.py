"""The values of a config.json, checked one by one, and its two spellings of RoPE."""

from __future__ import annotations

import json
import math
from typing import Any

from jaxntp.config import ModelConfig
from jaxntp.config.checks import require

Settings = dict[str, Any]
"""The content of a config.json."""
_ORIGINAL = "original_max_position_embeddings"
_ROPE_KEYS = {
    "default": ("rope_type", "type", "rope_theta", "partial_rotary_factor"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
}


def require_among(key: str, value: Any, allowed: tuple[Any, ...]) -> None:
    require(
        value in allowed,
        f"{key} is {json.dumps(value)[:200]}, which jaxntp does not implement. "
        f"Use a model that has {' or '.join(map(json.dumps, allowed))} there.",
    )


def typed(settings: Settings, key: str, kind: type) -> Any:
    """Empty or zero if it is unset."""
    value = settings.get(key) or kind()
    require(isinstance(value, kind), f"{key} is {json.dumps(value)}; it must be of type {kind.__name__}.")
    return value


def positive(settings: Settings, key: str, *, whole: bool = True) -> Any:
    value = settings.get(key)
    require(
        type(value) in ((int,) if whole else (int, float)) and 0 < settings[key] < (2**31 if whole else math.inf),
        f"{key} is {json.dumps(value)}; it must be a {'whole ' * whole}number above 0{' and below 2^31' * whole}.",
    )
    return value if whole else float(settings[key])


def rope_fields(settings: Settings, *, partial: bool) -> dict[str, float]:
    """Our keys. `partial` is for GPT-NeoX, which has names of its own and may turn a part of each head.

    transformers 4 has `rope_theta` and `rope_scaling`; 5 has `rope_parameters`, and reads them in this order.
    """
    for key in ("rope_scaling", "rope_parameters"):
        given = typed(settings, key, dict)
        require(
            not any(isinstance(value, dict) for value in given.values()),
            f"{key} differs by layer, which jaxntp does not implement. Use a model with one RoPE for all layers.",
        )
        require_among(f"{key}.rope_type", _rope_type(given), tuple(_ROPE_KEYS))
        for name in sorted(given.keys() - {*_ROPE_KEYS["default"], *_ROPE_KEYS[_rope_type(given)]}):
            require_among(f"{key}.{name}", given[name], (None,))
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if partial:
        own = {"rope_theta": settings["rotary_emb_base"], "partial_rotary_factor": settings["rotary_pct"]}
        merged = own | rope
        for key in own.keys() & settings.keys():  # releases of transformers differ in which of the two wins
            require_among(key, settings[key], (merged[key], None))
        fields = {"rope_share": positive(merged, "partial_rotary_factor", whole=False)}
    else:
        merged, fields = settings | rope, {}
        for given in (settings, rope):
            require_among("partial_rotary_factor", given.get("partial_rotary_factor"), (1, None))
    fields["rope_base"] = positive(merged, "rope_theta", whole=False)
    if _rope_type(rope) == "llama3":
        original = positive({_ORIGINAL: settings["max_position_embeddings"]} | rope | settings, _ORIGINAL)
        stretch, low, high = (positive(rope, key, whole=False) for key in _ROPE_KEYS["llama3"][:3])
        require(low < high, f"high_freq_factor is {high}; it must be above low_freq_factor, which is {low}.")
        fields |= {"rope_stretch": stretch, "rope_kept_wavelength": original / high}
        fields |= {"rope_stretched_wavelength": original / low}
    return fields


def rope_settings(config: ModelConfig, *, partial: bool) -> Settings:
    """For both transformers 4 and 5."""
    settings: Settings = {"rope_theta": config.rope_base}
    rope: Settings = {"rope_type": "default", "rope_theta": config.rope_base}
    if partial:
        settings |= {"rotary_emb_base": config.rope_base, "rotary_pct": config.rope_share}
        rope["partial_rotary_factor"] = config.rope_share
    if config.rope_stretch != 1:
        original = math.ceil(config.rope_stretched_wavelength)
        rope |= {"rope_type": "llama3", "factor": config.rope_stretch, _ORIGINAL: original}
        rope |= {"low_freq_factor": original / config.rope_stretched_wavelength}
        rope |= {"high_freq_factor": original / config.rope_kept_wavelength}
        settings["rope_scaling"] = rope
    return settings | {"rope_parameters": rope}


def _rope_type(rope: Settings) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))
