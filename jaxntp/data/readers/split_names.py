"""Which of a dataset's files are for training, validation and testing, by their names.

The words are those that Hugging Face's `datasets` knows, and they cover nanoGPT's and llm.c's names too.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import PurePath

HELD_OUT = ("validation", "test")
ALL = "all"
_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]+")
_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|tab|parquet|pq|arrow|bin|txt)\b.*")
_ONE_WORD = re.compile(r"([a-z]+)([-_]?\d+(-of-\d+(-[0-9a-f]+)?)?)?(\..*)?")
_MANY_TEXTS = 10


def splits_by_name(paths: Sequence[str]) -> list[str | None] | None:
    """Each file's split, which is None for a file of no split; or None in all, if the names give no splits.

    Source code and manuals have files such as train.py and testing.md too, so names must leave little doubt.
    """
    if len(paths) < 2:
        return None
    root = os.path.commonpath([os.path.abspath(path) for path in paths])  # noqa: PTH100 (some are in buckets)
    names = [PurePath(os.path.relpath(path, root).lower()) for path in paths]
    is_data = [bool(_DATA_FILE.fullmatch(name.name)) for name in names]
    for words in ([name.parent.as_posix() for name in names], [name.name for name in names]):
        splits = list(map(_last_split_word, words))
        most_unnamed = len(names) // 2 if all(itertools.compress(is_data, splits)) else 0
        if "train" in splits and set(splits) & set(HELD_OUT) and splits.count(None) <= most_unnamed:
            return splits
    # A test.jsonl, a val-00001.parquet or a test/part.csv is held out whatever the other files are called.
    splits = [
        _whole_name_split(name) if data and (".txt" not in name.name or len(names) < _MANY_TEXTS) else "train"
        for name, data in zip(names, is_data, strict=True)
    ]
    return splits if "train" in splits and len(set(splits)) > 1 else None


def _whole_name_split(name: PurePath) -> str:
    words = (found[1] for part in name.parts if (found := _ONE_WORD.fullmatch(part)))
    return next((_SPLIT_OF[word] for word in words if word in _SPLIT_OF), "train")


def _last_split_word(name: str) -> str | None:
    return next((_SPLIT_OF[word] for word in reversed(_BETWEEN_WORDS.split(name.lower())) if word in _SPLIT_OF), None)
