"""The Hugging Face hub: which names go there, and why it may not give one."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etils import epath

from jaxntp import progress
from jaxntp.errors import UserError
from jaxntp.storage import NO_ROOM, failed_write

_FILE_ENDINGS = (".json", ".model", ".spm", ".vocab", ".txt", ".tiktoken", ".bin", ".safetensors", ".yaml")


def is_hub_id(name: epath.PathLike, *, needs_owner: bool) -> bool:
    """For a name that does not exist here. What looks like a mistyped path must not leave this machine."""
    found = isinstance(name, str) and re.fullmatch(r"(?:(\w[\w.-]*)/)?\w[\w.-]*", name)
    if not found or os.fspath(name).lower().endswith(_FILE_ENDINGS):
        return False
    return not Path(found[1]).exists() if found[1] else not needs_owner


def download(hub_id: str, patterns: Sequence[str], **options: Any) -> Path:
    """The folder in the hub's cache that holds these of the repository's files. `options` go to its client."""
    import huggingface_hub

    options.setdefault("tqdm_class", _reporting_as(f"downloading {hub_id}"))
    try:
        return Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=list(patterns), **options))
    except Exception as error:  # The client lets through its HTTP library's errors, which differ between releases.
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise failed_write(huggingface_hub.constants.HF_HUB_CACHE, error, "move it with HF_HOME") from None
        raise UserError(_explained(hub_id, error)) from None


def _reporting_as(stage: str) -> type:
    """A class for the client's bars. None is drawn, and the one that counts the files' bytes reports progress."""
    from huggingface_hub.utils.tqdm import tqdm

    one_thread = threading.Lock()

    class Undrawn(tqdm):
        monitor_interval = 0  # or tqdm leaves a thread running

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            self._counts_bytes = options.get("name") == "huggingface_hub.snapshot_download"

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes:
                with one_thread:
                    self.n += n or 0
                    progress.report(stage, int(self.n), int(max(self.total or 0, self.n)))

    return Undrawn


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
