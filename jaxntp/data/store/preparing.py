"""From sources to a store: in a folder that the user names, or in this machine's cache."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxntp.config.data import READER_KEYS, DataConfig
from jaxntp.data import locks
from jaxntp.data.digests import digest_of
from jaxntp.data.readers.sources import Text
from jaxntp.data.readers.strings import Strings
from jaxntp.data.store.format import ARRAY_FILES, FORMAT_VERSION, MANIFEST, UNFINISHED, DamagedStore, Store, holds_store
from jaxntp.data.store.writing import write_arrays
from jaxntp.data.tokenizers.kinds import INFO_FILE, Fit, Tokenizer
from jaxntp.data.tokenizers.training import check_vocabulary, tokenizer_part, train_tokenizer
from jaxntp.data.writes import writing
from jaxntp.errors import UserError
from jaxntp.machine import cache_folder

_log = logging.getLogger(__name__)

_LOCK = ".jaxntp-lock"
_STORE_FILES = (MANIFEST, *ARRAY_FILES, INFO_FILE, "tokenizer.model", "tokenizer.json")


def open_store(sources: Sequence[str] | Strings, config: DataConfig, tokenizer: Tokenizer | int) -> Store:
    """A prepared corpus as it is, and anything else through the cache. A number asks for a tokenizer to be trained."""
    if not isinstance(sources, Strings) and (store := prepared_store(sources)):
        if isinstance(tokenizer, Tokenizer) and tokenizer.fingerprint != store.tokenizer.fingerprint:
            raise UserError(
                f"{store.folder} was prepared with another tokenizer ({_named(store.tokenizer)}) than this one "
                f"({_named(tokenizer)}). Give the text itself, or prepare it again with this --tokenizer."
            )
    else:
        text = Text(sources, config)
        digest = text.digest()
        store = cached_store(store_key(digest, tokenizer), lambda folder: _write(folder, text, digest, tokenizer))
        # The run will come back with the trained tokenizer in hand, and should find the same store.
        if not isinstance(tokenizer, Tokenizer):
            with contextlib.suppress(OSError):
                cache_entry(store_key(digest, store.tokenizer)).symlink_to(store.folder.name)
    _report_left_out(store)
    return store


def prepare(sources: Sequence[str], out: Path, config: DataConfig, tokenizer: Tokenizer | int) -> Store:
    """Write a store into `out`, unless it is already there. Nothing else is ever overwritten."""
    if not isinstance(tokenizer, Tokenizer):
        check_vocabulary(tokenizer)
    if out.exists() and not holds_store(out) and (not out.is_dir() or {path.name for path in out.iterdir()} - {_LOCK}):
        raise UserError(f"{out} already exists and is not a prepared corpus. Give --out a new or empty folder.")
    if prepared_store(sources):
        raise UserError(f"{sources[0]} is already prepared. Use it as it is, or prepare its text again.")
    text = Text(sources, config)
    digest, is_new = text.digest(), not out.exists()
    try:
        store = _made_once(out, lambda folder: _write(folder, text, digest, tokenizer))
    except BaseException:
        if is_new and {path.name for path in out.glob("*")} <= {_LOCK}:
            with contextlib.suppress(OSError):
                (out / _LOCK).unlink(missing_ok=True)
                out.rmdir()
        raise
    if store.manifest["key"] != store_key(digest, tokenizer):
        raise UserError(
            f"{out} holds a corpus that was prepared from other text or with other settings, and was left as it is. "
            "Remove it, or give --out another folder."
        )
    _report_left_out(store)
    return store


def prepared_store(sources: Sequence[str]) -> Store | None:
    """The store that `sources` names, if it names one."""
    if len(sources) == 1 and holds_store(folder := Path(sources[0]).expanduser()):
        return Store(folder)
    return None


def cache_entry(key: str) -> Path:
    return cache_folder() / "corpora" / key[:32]


def cached_store(key: str, write: Callable[[Path], dict[str, Any]]) -> Store:
    """`write` fills a folder and returns the manifest. It is called only if the cache holds no sound copy."""
    folder = cache_entry(key)
    if folder.is_symlink():
        with contextlib.suppress(DamagedStore):
            return _sound_store(folder)
        with writing(folder):
            folder.unlink(missing_ok=True)
    return _made_once(folder, write)


def _made_once(folder: Path, write: Callable[[Path], dict[str, Any]]) -> Store:
    """Whoever comes second waits and then finds the store. A killed writer leaves no manifest, and no lock held."""
    with contextlib.suppress(DamagedStore):
        return _sound_store(folder)
    with writing(folder), _locked(folder) as confirm:
        with contextlib.suppress(DamagedStore):
            return _sound_store(folder)
        (folder / UNFINISHED).touch()
        _remove_store(folder)
        try:
            with (folder / UNFINISHED).open("wb") as file:
                file.write(json.dumps(write(folder), indent=2).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            _remove_store(folder)
            (folder / UNFINISHED).unlink()
            raise
        confirm()
        (folder / UNFINISHED).replace(folder / MANIFEST)
    return Store(folder, just_written=True)


def _sound_store(folder: Path) -> Store:
    store = Store(folder)
    try:
        store.tokenizer  # noqa: B018 (loading it checks it)
    except UserError as error:
        raise DamagedStore(str(error)) from None
    return store


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[Callable[[], None]]:
    refusal = f"Another process has taken over preparing {folder}. Run the same command again."
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        for attempt in itertools.count():
            with contextlib.suppress(locks.Busy):
                confirm = held.enter_context(locks.exclusive(folder / _LOCK, refusal))
                break
            if not attempt:
                _log.info("waiting for another process that is preparing %s", folder)
            time.sleep(0.2)
        yield confirm


def _remove_store(folder: Path) -> None:
    for name in _STORE_FILES:
        (folder / name).unlink(missing_ok=True)


def store_key(text_digest: str, tokenizer: Tokenizer | int) -> str:
    return digest_of([FORMAT_VERSION, text_digest, tokenizer if isinstance(tokenizer, int) else tokenizer.fingerprint])


def _named(tokenizer: Tokenizer) -> str:
    return f"{tokenizer.kind}, {tokenizer.vocab_size:,} tokens, {tokenizer.fingerprint[:8]}"


def _write(folder: Path, text: Text, digest: str, tokenizer: Tokenizer | int) -> dict[str, Any]:
    key, first_hash = store_key(digest, tokenizer), None
    if isinstance(tokenizer, int):
        part = tokenizer_part(text.documents("sampling for the tokenizer"), tokenizer)
        tokenizer, first_hash = train_tokenizer(part.values(), tokenizer), min(part)
    arrays = write_arrays(folder, text.documents("tokenizing"), tokenizer)
    if first_hash is not None:
        tokenizer.fit = Fit(arrays["text_fingerprint"], first_hash, digest_of(text.contents))
    tokenizer.save(folder)
    return {
        "format_version": FORMAT_VERSION,
        "key": key,
        "files_digest": digest,
        "content_digest": digest_of(text.contents),
        "sources": text.sources,
        "reader": {name: getattr(text.config, name) for name in READER_KEYS},
        "tokenizer": {"kind": tokenizer.kind, "vocab_size": tokenizer.vocab_size, "fingerprint": tokenizer.fingerprint},
        "left_out": dataclasses.asdict(text.left_out),
        "cut_files": [f"{content_hash:016x}" for content_hash in sorted(text.cut_files)],
        **arrays,
    }


def _report_left_out(store: Store) -> None:
    left_out = store.manifest["left_out"]
    if left_out["bad"]:
        _log.warning("bad records skipped: %d. The first: %s", left_out["bad"], left_out["first_bad"])
    if left_out["empty"]:
        _log.info("records or files without text, left out: %d", left_out["empty"])
