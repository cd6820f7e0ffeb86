"""The folder that `certify` writes in a run: all that another machine needs, beside the corpus, to recompute it."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

from etils import epath

from jaxntp import data
from jaxntp.analysis.certifying import protocols
from jaxntp.config import Config
from jaxntp.data import TOKENS_FOLDER
from jaxntp.runs import compressed
from jaxntp.runs.folder import RunFolder, write_whole

FORMAT_VERSION = 2
FOLDER = "certificate"
REPORT = "certificate.json"
SUMS = "SHA256SUMS"
"""Written last, as `sha256sum` would."""
SCORES = "scores.bin"
"""Each counted test document's sums under the run's own weights, as little-endian float64."""
_FILES = (compressed.NAME, REPORT, "config.yaml", "data.json")


def find(folder: RunFolder) -> RunFolder | None:
    """The bundle that `folder` is, or holds."""
    for path in (folder.path, folder.path / FOLDER):
        if (path / SUMS).exists():
            return RunFolder(path)
    return None


def write(
    run: RunFolder, config: Config, corpus: data.Corpus, weights: bytes, scores: bytes, report: dict[str, Any]
) -> None:
    bundle = RunFolder(run.path / FOLDER)
    bundle.path.mkdir(exist_ok=True)
    (bundle.path / SUMS).unlink(missing_ok=True)
    corpus.save(bundle.path)
    sources = {key: getattr(corpus.config, key) for key in ("train", "test", "mixture")}
    bundle.write_config(dataclasses.replace(config, data=dataclasses.replace(config.data, **sources)))
    write_whole(bundle.path / ".gitattributes", b"* -text\n")  # or git on Windows would change the line ends
    write_whole(bundle.path / compressed.NAME, weights)
    write_whole(bundle.path / SCORES, scores)
    bundle.write_json(REPORT, report)
    write_whole(bundle.path / SUMS, b"".join(_sums(bundle.path)))


def changed_files(bundle: RunFolder) -> list[str]:
    """Those that differ from their recorded hashes, are missing or are new."""
    recorded, found = (bundle.path / SUMS).read_bytes().splitlines(keepends=True), list(_sums(bundle.path))
    names = {line[66:].decode(errors="replace").strip() or SUMS for line in set(recorded) ^ set(found)}
    names |= {name for name in _FILES if not (bundle.path / name).exists()}
    return sorted(names) or [SUMS] * (recorded != found)


def read_report(bundle: RunFolder) -> dict[str, Any]:
    """In today's format, whichever it was written in."""
    report = bundle.read_versioned(REPORT, FORMAT_VERSION)
    if report["format_version"] == 1:
        report.setdefault("protocol", protocols.FIRST.record())
    return report | {"format_version": FORMAT_VERSION}


def _sums(folder: epath.Path) -> Iterator[bytes]:
    """No glob, which would take brackets in the folder's own name for a pattern."""
    tokens = folder / TOKENS_FOLDER
    files = [file for file in folder.iterdir() if file.name in _FILES or file.name.startswith(("tokenizer", SCORES))]
    for file in sorted([*files, *(tokens.iterdir() if tokens.is_dir() else ())]):
        if not file.name.startswith("."):
            name = file.relative_to(folder).as_posix()
            yield f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {name}\n".encode()
