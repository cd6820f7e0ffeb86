"""The Hugging Face hub: which names go there, and why it may not give one."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etils import epath

from jaxntp.errors import UserError

_FILE_ENDINGS = (".json", ".model", ".spm", ".vocab", ".txt", ".tiktoken", ".bin", ".safetensors", ".yaml")


def is_hub_id(name: epath.PathLike, *, needs_owner: bool) -> bool:
    """For a name that does not exist here. What looks like a mistyped path must not leave this machine."""
    found = isinstance(name, str) and re.fullmatch(r"(?:(\w[\w.-]*)/)?\w[\w.-]*", name)
    if not found or os.fspath(name).lower().endswith(_FILE_ENDINGS):
        return False
    return not Path(found[1]).exists() if found[1] else not needs_owner


def download(hub_id: str, patterns: Sequence[str], **options: Any) -> Path:
    """The folder in the hub's cache that holds these of the repository's files."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=list(patterns), **options))
    except (
        Exception
    ) as error:  # The hub's client lets through its HTTP library's errors, which differ between releases.
        raise UserError(_explained(hub_id, error)) from None


def _explained(hub_id: str, error: BaseException) -> str:
    from huggingface_hub import errors

    # The client reports most refusals as a miss in its cache, and advises checking the connection.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    reason = str(error).strip().partition("\n")[0]
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{hub_id} is gated. Ask for access at https://huggingface.co/{hub_id}, and once that is granted, "
            "run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{hub_id} is not a file or folder here, nor a model that the Hugging Face hub shows you. "
            "Check the name; a private model needs `hf auth login`."
        )
    if status in (401, 403):
        return (
            f"The Hugging Face hub refused access to {hub_id} ({reason}). Run `hf auth login` or set HF_TOKEN, with a "
            "token that may read it; a fine-grained one needs permission for gated models."
        )
    return (
        f"{hub_id} is not a folder here, and the Hugging Face hub did not give it ({reason}). "
        "Check the name, the connection and HF_HUB_OFFLINE."
    )
