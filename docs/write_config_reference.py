"""Print docs/config.md from the dataclasses: `python docs/write_config_reference.py > docs/config.md`."""

from __future__ import annotations

import ast
import inspect
import itertools
import json
import typing

from jaxntp.config import Config
from jaxntp.config.model import BLOCKS, Features
from jaxntp.runs.folder import MAY_CHANGE

INTRODUCTION = """# Config reference

This page is written from the dataclasses by `docs/write_config_reference.py`, and a test keeps it equal to them.

A run's config is the defaults below, under a preset or YAML file, under `key=value` words:

```sh
jaxntp train minintp-7 data.train=corpus.jsonl train.batch_size=64
jaxntp train my.yaml 'data.train=[a.txt,b.txt]' train.clip_norm=null
```

```yaml
extends: minintp-7    # optional: a preset to start from
model: {layers: 4}
train:
  learning_rate: 2e-3
```

Giving `train.steps` or `train.epochs` clears both in the layers beneath. Relative paths start from the working
directory. A run's own `config.yaml` is a valid file to train from. Keys marked † may change when a run resumes.
"""
BLOCKS_INTRODUCTION = """## Blocks

A block is a set of features. `model.block` names a column below, and a feature's own key replaces that column's value:

```sh
jaxntp train model.positions=learned model.activation=gelu    # reported as llama (activation=gelu, positions=learned)
```

Every combination trains, samples, and can be audited, bounded and certified. [Export](hugging-face.md#exporting) needs
the features of a model that transformers has. Sinusoids have entries of size 1, so they suit `model.embedding_std=1`.
"""


def shown(value: object) -> str:
    return "unset" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def choices(hint: object) -> str:
    literals = [each for each in (hint, *typing.get_args(hint)) if typing.get_origin(each) is typing.Literal]
    return f" One of `{'`, `'.join(typing.get_args(literals[0]))}`." if literals else ""


def blocks() -> list[str]:
    rows = [[f"model.{key}", *(getattr(row, key) for row in BLOCKS.values())] for key in vars(Features())]
    table = [f"| {' | '.join(map(shown, row))} |" for row in [["model.block", *BLOCKS], *rows]]
    return [BLOCKS_INTRODUCTION, table[0], "|---" * len(rows[0]) + "|", *table[1:], ""]


def page() -> str:
    lines = [INTRODUCTION]
    for name, section in typing.get_type_hints(Config).items():
        lines += [f"## {name}\n", "| key | default | meaning |", "|---|---|---|"]
        body = ast.parse(inspect.getsource(section)).body[0].body
        meanings = {a.target.id: b.value.value for a, b in itertools.pairwise(body) if isinstance(a, ast.AnnAssign)}
        for field, hint in typing.get_type_hints(section).items():
            key, meaning = f"{name}.{field}", " ".join(meanings[field].split()) + choices(hint)
            lines.append(f"| `{key}`{' †' * (key in MAY_CHANGE)} | {shown(getattr(section(), field))} | {meaning} |")
        lines.append("")
    return "\n".join([*lines, *blocks()])


if __name__ == "__main__":
    print(page(), end="")
