"""Our weights as Hugging Face's tensors, and back. One table for each family serves both directions."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from jaxntp.config import ModelConfig
from jaxntp.config.checks import require
from jaxntp.model.decoder import Params, param_axes, param_shapes
from jaxntp.model.huggingface_config import model_type

Shape = tuple[int, ...]
_HEAD = "lm_head.weight"
_OUTPUT_BIAS = "model.layers.{}.self_attn.o_proj.bias"
"""Llama's `attention_bias` brings this with the other three. We read and write it only as zero."""


class _Layout(NamedTuple):
    prefix: str
    """Begins every name but the head's, unless the model was saved without its head."""
    transposed: bool
    """Whether a layer's matrices are stored as (outputs, inputs)."""
    tensors: dict[str, str]
    """The weights that each tensor holds, side by side along its last axis. `{}` is the layer."""


_LAYOUTS = {
    "llama": _Layout(
        prefix="model.",
        transposed=True,
        tensors={
            "model.embed_tokens.weight": "embed/tokens",
            "model.layers.{}.input_layernorm.weight": "layers/attention_norm/gain",
            "model.layers.{}.self_attn.q_proj.weight": "layers/attention/query",
            "model.layers.{}.self_attn.q_proj.bias": "layers/attention/query_bias",
            "model.layers.{}.self_attn.k_proj.weight": "layers/attention/key",
            "model.layers.{}.self_attn.k_proj.bias": "layers/attention/key_bias",
            "model.layers.{}.self_attn.v_proj.weight": "layers/attention/value",
            "model.layers.{}.self_attn.v_proj.bias": "layers/attention/value_bias",
            "model.layers.{}.self_attn.o_proj.weight": "layers/attention/output",
            "model.layers.{}.post_attention_layernorm.weight": "layers/mlp_norm/gain",
            "model.layers.{}.mlp.gate_proj.weight": "layers/mlp/gate",
            "model.layers.{}.mlp.up_proj.weight": "layers/mlp/up",
            "model.layers.{}.mlp.down_proj.weight": "layers/mlp/down",
            "model.norm.weight": "head/norm/gain",
            _HEAD: "head/output",
        },
    ),
    "gpt2": _Layout(
        prefix="transformer.",
        transposed=False,
        tensors={
            "transformer.wte.weight": "embed/tokens",
            "transformer.wpe.weight": "embed/positions",
            "transformer.h.{}.ln_1.weight": "layers/attention_norm/gain",
            "transformer.h.{}.ln_1.bias": "layers/attention_norm/bias",
            "transformer.h.{}.attn.c_attn.weight": "layers/attention/query layers/attention/key layers/attention/value",
            "transformer.h.{}.attn.c_attn.bias": (
                "layers/attention/query_bias layers/attention/key_bias layers/attention/value_bias"
            ),
            "transformer.h.{}.attn.c_proj.weight": "layers/attention/output",
            "transformer.h.{}.attn.c_proj.bias": "layers/attention/output_bias",
            "transformer.h.{}.ln_2.weight": "layers/mlp_norm/gain",
            "transformer.h.{}.ln_2.bias": "layers/mlp_norm/bias",
            "transformer.h.{}.mlp.c_fc.weight": "layers/mlp/up",
            "transformer.h.{}.mlp.c_fc.bias": "layers/mlp/up_bias",
            "transformer.h.{}.mlp.c_proj.weight": "layers/mlp/down",
            "transformer.h.{}.mlp.c_proj.bias": "layers/mlp/down_bias",
            "transformer.ln_f.weight": "head/norm/gain",
            "transformer.ln_f.bias": "head/norm/bias",
            _HEAD: "head/output",
        },
    ),
}
_BUFFER = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")
"""Causal masks and RoPE frequencies, which old releases saved and transformers computes afresh."""


class _Tensors(NamedTuple):
    """One row of a table, for one model."""

    names: list[str]
    """One for each layer, or one alone."""
    weights: list[str]
    flat: Shape
    """The shape of one layer's part of one weight, with its heads side by side."""
    transposed: bool

    @property
    def shape(self) -> Shape:
        joined = (*self.flat[:-1], self.flat[-1] * len(self.weights))
        return joined[::-1] if self.transposed else joined


def _rows(config: ModelConfig) -> Iterator[_Tensors]:
    layout = _LAYOUTS[model_type(config)]
    shapes, axes = (flatten_dict(tree(config), sep="/") for tree in (param_shapes, param_axes))
    for name, listed in layout.tensors.items():
        weights, in_layer = listed.split(), "{}" in name
        if weights[0] not in shapes:
            continue
        sizes = dict(zip(axes[weights[0]], shapes[weights[0]].shape, strict=True))
        flat = tuple(
            size * sizes["head_dim"] if axis == "heads" else size
            for axis, size in sizes.items()
            if axis not in ("layers", "head_dim")
        )
        names = [name.format(layer) for layer in range(config.layers if in_layer else 1)]
        yield _Tensors(names, weights, flat, layout.transposed and in_layer)


def to_tensors(params: Params, config: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor of the checkpoint with its name."""
    flat = flatten_dict(params, sep="/")
    if model_type(config) == "gpt2":
        flat, config = _as_plain_gpt2(flat, config)
    elif config.features.qkv_bias:
        yield from ((_OUTPUT_BIAS.format(layer), np.zeros(config.width, np.float32)) for layer in range(config.layers))
    for row in _rows(config):
        stacks = [np.asarray(flat[weight]).reshape(len(row.names), *row.flat) for weight in row.weights]
        for layer, name in enumerate(row.names):
            tensor = np.concatenate([stack[layer] for stack in stacks], axis=-1)
            yield name, np.ascontiguousarray(tensor.T if row.transposed else tensor)


def _as_plain_gpt2(flat: Params, config: ModelConfig) -> tuple[Params, ModelConfig]:
    """The same function with a key, a value and three biases for every head, as transformers' GPT-2 has."""
    flat = dict(flat)
    for name in ("query", "key", "value"):
        matrix = np.asarray(flat[f"layers/attention/{name}"])
        bias = flat.get(f"layers/attention/{name}_bias", np.zeros_like(matrix[:, 0]))
        for suffix, weight in (("", matrix), ("_bias", np.asarray(bias))):
            flat[f"layers/attention/{name}{suffix}"] = weight.repeat(config.heads // weight.shape[-2], axis=-2)
    return flat, dataclasses.replace(config, kv_heads=config.heads, qkv_bias=True)


def from_tensors(
    config: ModelConfig, stored: Mapping[str, Shape], read: Callable[[str], np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """Each of our weights in float32 with its path, one at a time, once `stored` is seen to be this model's tensors."""
    require(config.layers <= len(stored), f"config.json has {config.layers} layers, but the weights have fewer.")
    prefix, rows = _LAYOUTS[model_type(config)].prefix, list(_rows(config))
    if not any(name.startswith(prefix) for name in stored):
        rows = [row._replace(names=[name.removeprefix(prefix) for name in row.names]) for row in rows]
    expected = {name: row.shape for row in rows for name in row.names}
    ignored = {name for name in stored if _BUFFER.search(name)}
    for name in sorted(name for name in stored if name.endswith("o_proj.bias")):
        require(
            not read(name).any(),
            f"{name} (attention_bias) is not zero, and jaxntp does not implement that bias. Use a model without it.",
        )
        ignored.add(name)
    if config.tied and _HEAD in stored:
        ignored.add(_HEAD)
    _require_same_tensors(expected, {name: shape for name, shape in stored.items() if name not in ignored})
    require(
        _HEAD not in ignored or np.array_equal(read(_HEAD), read(rows[0].names[0])),
        f"tie_word_embeddings is true, but {_HEAD} differs from the embedding. Set it to false in config.json.",
    )
    shapes = flatten_dict(param_shapes(config), sep="/")
    for row in rows:
        stacks = np.empty((len(row.weights), len(row.names), *row.flat), np.float32)
        for layer, name in enumerate(row.names):
            tensor = read(name).T if row.transposed else read(name)
            for stack, part in zip(stacks, np.split(tensor, len(row.weights), axis=-1), strict=True):
                stack[layer] = part
        for weight, stack in zip(row.weights, stacks, strict=True):
            yield weight, stack.reshape(shapes[weight].shape)


def _require_same_tensors(expected: Mapping[str, Shape], stored: Mapping[str, Shape]) -> None:
    remedy = "The weights and config.json must describe the same causal language model."
    missing, surplus = expected.keys() - stored.keys(), stored.keys() - expected.keys()
    require(not missing, f"The weights lack {_listed(missing)}. {remedy}")
    require(not surplus, f"The weights hold {_listed(surplus)}, for which this model has no place. {remedy}")
    for name, shape in expected.items():
        require(stored[name] == shape, f"{name} has shape {stored[name]}, but config.json implies {shape}. {remedy}")


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
