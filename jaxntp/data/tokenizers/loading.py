"""Find the tokenizer that a user names."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Container
from typing import Any

from etils import epath

from jaxntp.data import hub
from jaxntp.data.tokenizers.kinds import (
    INFO_FILE,
    ByteTokenizer,
    Fit,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
)
from jaxntp.errors import UserError

_log = logging.getLogger(__name__)

_MODEL_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")
_MARKER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
SETTINGS_FILES = (*_MARKER_FILES, "added_tokens.json")
_LARGEST_FILE = 2**28
_CHOICES = "Give `bytes`, a SentencePiece model, a tokenizer.json, a folder that holds one, or a hub id."


def load_tokenizer(spec: epath.PathLike) -> Tokenizer:
    """`bytes`, a tokenizer file, a folder (a run, a prepared corpus or a Hugging Face model) or a hub id."""
    name = os.fspath(spec)
    if name == "bytes":
        return ByteTokenizer()
    path = epath.Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib would break gs://)
    if path.exists():
        return _from_folder(path, name) if path.is_dir() else _from_file(path)
    if hub.is_hub_id(spec, needs_owner=False):
        return _from_folder(epath.Path(hub.download(name, [*_MODEL_FILES, *SETTINGS_FILES])), name)
    raise UserError(f"The tokenizer {name} does not exist. {_CHOICES}")


def _from_folder(folder: epath.Path, name: str) -> Tokenizer:
    kind = _settings(folder / INFO_FILE).get("kind")
    if kind == ByteTokenizer.kind:
        return ByteTokenizer()
    for file in ("tokenizer.model",) if kind == SentencePieceTokenizer.kind else _MODEL_FILES:
        if (folder / file).exists():
            return _from_file(folder / file)
    raise UserError(f"{name} holds no tokenizer.json or tokenizer.model. {_CHOICES}")


def _from_file(path: epath.Path) -> Tokenizer:
    """Files beside it speak for it only if it has the name that they expect."""
    with path.open("rb") as file:  # epath's `stat` looks up the owner's and the group's names, which may not exist
        model = file.read(_LARGEST_FILE + 1)
    if len(model) > _LARGEST_FILE:
        raise UserError(f"{path} is over {_LARGEST_FILE >> 20} MiB, too large for a tokenizer. {_CHOICES}")
    beside = path.name in _MODEL_FILES
    info = _settings(path.parent / INFO_FILE) if beside else {}
    tokenizer: Tokenizer
    try:
        markers = info.get("markers") or [_marker(path.parent, role) if beside else None for role in ("bos", "eos")]
        if path.suffix.lower() == ".json":
            tokenizer = HuggingFaceTokenizer(model, markers)
        else:
            added = info.get("added", {}) if info or not beside else _added_tokens(path.parent)
            tokenizer = SentencePieceTokenizer(model, markers, added)
            if tokenizer.added and not info:
                _warn_of_spacing(path.parent, tokenizer.added)
    except Exception as error:  # The tokenizers library raises Exception itself.
        raise UserError(f"{path} cannot be read as a tokenizer ({str(error).strip()}). {_CHOICES}") from None
    if info.get("fit") and info.get("fingerprint") == tokenizer.fingerprint:
        tokenizer.fit = Fit(**info["fit"])
    return tokenizer


def _marker(folder: epath.Path, role: str) -> str | int | None:
    """The spelling or the id of the `bos` or `eos` token, as a Hugging Face folder declares it."""
    for name in _MARKER_FILES:
        settings = _settings(folder / name)
        token = settings.get(f"{role}_token") or settings.get(f"{role}_token_id")
        if token is not None:
            return token["content"] if isinstance(token, dict) else token[0] if isinstance(token, list) else token
    return None


def _added_tokens(folder: epath.Path) -> dict[str, int]:
    """As transformers reads them: the older added_tokens.json counts only if the newer list is absent."""
    listed = _settings(folder / "tokenizer_config.json").get("added_tokens_decoder")
    if listed is None:
        return _settings(folder / "added_tokens.json")
    return {token["content"]: int(number) for number, token in listed.items()}


def _warn_of_spacing(folder: epath.Path, added: Container[str]) -> None:
    settings = _settings(folder / "tokenizer_config.json")
    tokens = [token for token in settings.get("added_tokens_decoder", {}).values() if token["content"] in added]
    rules = [rule for rule in ("lstrip", "rstrip", "single_word") if any(token.get(rule) for token in tokens)]
    if rules := rules + ["legacy: false"] * (settings.get("legacy") is False):
        _log.warning(
            "%s asks for %s, which jaxntp does not apply to a tokenizer.model, so text beside an added token may get "
            "other ids than in transformers. Save the tokenizer there as a tokenizer.json.",
            folder,
            ", ".join(rules),
        )


def _settings(path: epath.Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
