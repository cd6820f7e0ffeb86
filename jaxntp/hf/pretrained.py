"""Read a model in Hugging Face's format. Its config is checked before any weight is downloaded."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

import jax
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxntp.config import ModelConfig
from jaxntp.config.checks import require
from jaxntp.data import TOKENIZER_FILES, Tokenizer, holds_tokenizer, hub, load_tokenizer
from jaxntp.errors import UserError
from jaxntp.hf.config import from_settings
from jaxntp.hf.weights import from_tensors, without_wrappers
from jaxntp.model.custom import CustomModel
from jaxntp.model.decoder import Params
from jaxntp.runs.language_model import LanguageModel

Placement = Callable[[ModelConfig | CustomModel], Params]
"""From a model's shape to a sharding for each of its weights."""
Fetch = Callable[[Sequence[str]], Path]
"""From the names of files to a local folder that holds those of them that the model has."""

WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOATS = ("F32", "BF16", "F16", "F64")
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_FILES = (_ADAPTER_CONFIG, *_ADAPTER_WEIGHTS)


def hub_files(hub_id: str) -> Fetch:
    """Downloads into the hub's own cache, every file from the commit that the first came from."""
    commit = None

    def fetch(names: Sequence[str]) -> Path:
        nonlocal commit
        folder = hub.download(hub_id, names, revision=commit)
        commit = folder.name
        return folder

    return fetch


def read_pretrained(name: str, fetch: Fetch, placement: Placement) -> LanguageModel:
    """Holds one stack of layers on the host at a time, beside the weights that are already placed."""
    try:
        folder = fetch(["config.json", _ADAPTER_CONFIG])
        _refuse_adapter(folder)
        config, context = from_settings(_read_object(folder / "config.json"))
        shardings = placement(config)
        params = _read_params(_weight_files(fetch), config, shardings)
        folder = fetch(TOKENIZER_FILES)
    except UserError as error:
        raise UserError(f"Cannot load {name}. {error}") from None
    return LanguageModel(config, params, _read_tokenizer(name, folder, config), context)


def _refuse_adapter(folder: Path) -> None:
    for name in ADAPTER_FILES:
        require(
            not (folder / name).exists(),
            f"It holds an adapter ({name}), which jaxntp does not apply. Merge it first. With the adapter_* files in a "
            "folder ADAPTER, apart from the base model BASE, run "
            "`base = transformers.AutoModelForCausalLM.from_pretrained(BASE)` and "
            "`peft.PeftModel.from_pretrained(base, ADAPTER).merge_and_unload().save_pretrained('merged')`, "
            "and save the tokenizer there too. If the weights beside it are merged already, move its files away.",
        )


def _read_object(path: Path) -> dict[str, Any]:
    require(path.exists(), f"It has no {path.name}. Give a model that transformers saved.")
    with _explaining_damage(path):
        content = json.loads(path.read_bytes())
    require(isinstance(content, dict), f"{path} holds no JSON object. Download or save it again.")
    return content


@contextlib.contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is damaged ({error}). Download or save it again.") from None


def _weight_files(fetch: Fetch) -> list[Path]:
    folder = fetch([WEIGHTS, _INDEX, *_ADAPTER_WEIGHTS])
    _refuse_adapter(folder)  # one that was copied without its config
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    require(
        (folder / _INDEX).exists(),
        f"It has no {WEIGHTS} or {_INDEX}, and jaxntp does not read pickles such as pytorch_model.bin. "
        "Load it in transformers and call `save_pretrained`, which writes safetensors.",
    )
    homes = _read_object(folder / _INDEX).get("weight_map")
    names = sorted(set(map(str, homes.values()))) if isinstance(homes, dict) else []
    require(
        bool(names) and all(re.fullmatch(r"[\w.-]+\.safetensors", name) for name in names),
        f"The weight_map of {_INDEX} must name .safetensors files beside it. Download or save it again.",
    )
    folder = fetch(names)
    for name in names:
        require((folder / name).exists(), f"Its shard {name} is missing. Download or save it again.")
    return [folder / name for name in names]


def _read_params(files: Sequence[Path], config: ModelConfig, shardings: Params) -> Params:
    homes, shapes, types = {}, {}, {}
    for path in files:
        with _explaining_damage(path):
            opened = safetensors.safe_open(path, "numpy")
        with opened as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                require(name not in homes, f"{name} is in two shards. Download or save the model again.")
                header = file.get_slice(name)
                homes[name], shapes[name], types[name] = path, tuple(header.get_shape()), header.get_dtype()

    require(
        not any(".lora_" in name for name in homes),
        "Its weights hold a LoRA adapter's, which jaxntp does not apply. Call `merge_and_unload()` on the PEFT model, "
        "and save the result with `save_pretrained`.",
    )
    stored = without_wrappers(config, homes)

    def read(unwrapped: str) -> np.ndarray:
        name = stored[unwrapped]
        require(types[name] in _FLOATS, f"{name} has type {types[name]}. Use a model that is not quantized.")
        # Opened for each tensor, since the pages of a file that stays mapped would add up to a second copy.
        with safetensors.safe_open(homes[name], "numpy") as file:
            return file.get_tensor(name)

    places = flatten_dict(shardings, sep="/")
    params = {
        path: jax.make_array_from_callback(weight.shape, places[path], weight.__getitem__).block_until_ready()
        for path, weight in from_tensors(config, {name: shapes[stored[name]] for name in stored}, read)
    }
    return unflatten_dict(params, sep="/")


class _NoTokenizer:
    """Lets a model without a usable tokenizer be called on ids, and says what is wrong to whoever brings text."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Python and notebooks probe for such names
            raise AttributeError(name)
        raise UserError(self._reason)


def _read_tokenizer(name: str, folder: Path, config: ModelConfig) -> Tokenizer:
    try:
        require(
            holds_tokenizer(folder),
            "It has no tokenizer.json or tokenizer.model. Save its tokenizer beside it with `save_pretrained`.",
        )
        tokenizer = load_tokenizer(os.fspath(folder)).within(config.vocabulary)
        require(
            tokenizer.vocab_size <= config.vocabulary,
            f"Its tokenizer has {tokenizer.vocab_size} tokens, with the begin and end token, but its embedding has "
            f"{config.vocabulary} rows. Put the tokenizer that it was trained with beside it.",
        )
    except UserError as error:
        return cast(Tokenizer, _NoTokenizer(f"{name} cannot read or write text. {error}"))
    return tokenizer
