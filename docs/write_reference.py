"""Write the reference pages from the code: `python docs/write_reference.py`. A test keeps them equal to it."""

from __future__ import annotations

import argparse
import ast
import collections
import importlib
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path

import jaxntp
from jaxntp.cli.main import COMMANDS
from jaxntp.config import Config
from jaxntp.config.model import BLOCKS, Features, spelled
from jaxntp.runs.folder import MAY_CHANGE

CONFIG = """# Config

A config is these defaults, under a preset or YAML file, under `key=value` words such as `'data.train=[a.txt,b.txt]'`
or `train.clip_norm=null`. A file has a section for each prefix and may begin `extends: PRESET`; a run's `config.yaml`
is one. Giving steps or epochs clears both beneath. Keys marked † may change when a run resumes.

Numbers are decimal, in a file as on the command line: `0100` is 100, and `1e5` is a whole number. A file that gives a
key twice is refused.
"""
BLOCKS_INTRODUCTION = """## Blocks

A block is a set of features, and a feature's own `model.` key replaces the block's value. Sinusoids suit
`embedding_std=1`. Each block after the first lists only where it differs.
"""
API = """# Python API

`help(name)` has the rest of each description. A command calls the function of its name, whose keywords are its flags
and whose result is its `--json`. Functions print nothing unless `progress=True`, and warn through the `jaxntp`
logger.

They leave your process alone, so before JAX starts, ask for what the commands set up: `jax_num_cpu_devices`, the
compilation cache, compiler flags, and `jax.distributed.initialize` on many hosts.

A `Run` has `path`, `config`, `summary`, `metrics`, `checkpoints` and `model`. A loaded model has `logits(ids)`,
`sample(prompt)`, `params`, `tokenizer`, `config` and `context`.
"""
SHARED_BY = 3
"""Commands, from which on a flag is described once."""


def shown(value: object) -> str:
    return "unset" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def one_line(text: str) -> str:
    return " ".join(text.split())


def choices(hint: object, meaning: str) -> str:
    literals = [each for each in (hint, *typing.get_args(hint)) if typing.get_origin(each) is typing.Literal]
    values = typing.get_args(literals[0]) if literals else ()
    return "" if all(f"`{value}`" in meaning for value in values) else f" One of {', '.join(map(shown, values))}."


def config_page() -> Iterator[str]:
    yield CONFIG
    for name, section in typing.get_type_hints(Config).items():
        yield f"## {name}\n\n| key | default | meaning |\n|---|---|---|"
        body = ast.parse(inspect.getsource(section)).body[0].body
        meanings = {a.target.id: b.value.value for a, b in itertools.pairwise(body) if isinstance(a, ast.AnnAssign)}
        for field, hint in typing.get_type_hints(section).items():
            key, meaning = f"{name}.{field}", one_line(meanings[field]).removesuffix(" Unset: the block's.")
            default = "block's" if name == "model" and field in vars(Features()) else shown(getattr(section(), field))
            yield f"| `{key}`{'†' * (key in MAY_CHANGE)} | {default} | {meaning}{choices(hint, meaning)} |"
        yield ""
    yield BLOCKS_INTRODUCTION
    for name in sorted(BLOCKS, key=lambda name: name != "llama"):
        own = {
            key: value
            for key, value in vars(BLOCKS[name]).items()
            if name == "llama" or value != getattr(Features(), key)
        }
        yield f"- **{name}**: " + ", ".join(f"`{word}`" for word in spelled(own))


def flags(parser: argparse.ArgumentParser) -> Iterator[tuple[str, str]]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield name, inner.description
                yield from flags(inner)
        elif action.dest != "help":
            name = action.option_strings[-1] if action.option_strings else action.metavar or action.dest
            yield name + f" {'|'.join(map(str, action.choices or ()))}".rstrip(), action.help % vars(action)


def commands_page() -> Iterator[str]:
    found = {}
    for name in COMMANDS:
        importlib.import_module(f"jaxntp.cli.{name}").add_arguments(parser := argparse.ArgumentParser())
        found[name] = list(dict.fromkeys(flags(parser)))
    counts = collections.Counter(itertools.chain(*found.values()))
    shared = [flag for flag, count in counts.items() if count >= SHARED_BY]
    yield "# Commands\n\nEach has `--help`. Results go to stdout, and progress to stderr.\n"
    for name, summary in COMMANDS.items():
        common = " ".join(flag[0].split()[0] for flag in found[name] if flag in shared)
        common = common.replace("--format --field --quoting --encoding --documents --skip-bad", "READING")
        common = common.replace("--cluster --coordinator --processes --process-id", "HOSTS")
        yield f"## jaxntp {name}\n\n{summary[0].upper()}{summary[1:]}.{f' Shared: `{common}`.' * bool(common)}\n"
        yield from (f"- `{flag}`: {meaning.strip()}" for flag, meaning in found[name] if (flag, meaning) not in shared)
        yield ""
    yield "## Shared flags\n\nREADING is `--format` to `--skip-bad`, and HOSTS is `--cluster` to `--process-id`.\n"
    yield from (f"- `{flag}`: {meaning}" for flag, meaning in shared)


def api_page() -> Iterator[str]:
    yield API
    for module in (jaxntp, jaxntp.norms, jaxntp.bounds, jaxntp.hard_attention):
        yield f"## `{module.__name__}`\n"
        for name in module.__all__:
            if inspect.ismodule(thing := getattr(module, name)):
                continue
            first, *rest = map(one_line, inspect.getdoc(thing).split("\n\n"))
            if module is jaxntp and inspect.isfunction(thing):
                parameters = inspect.signature(thing).parameters.values()
                name += str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
            if module is jaxntp and (keys := re.search(r"Gives `\{.*?`", " ".join(rest))):
                first += f" {keys[0]}."
            yield f"- `{name}`: {first}"
        yield ""


def pages() -> dict[str, str]:
    made = {"config.md": config_page(), "commands.md": commands_page(), "api.md": api_page()}
    return {name: "\n".join(lines).rstrip() + "\n" for name, lines in made.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, "utf-8")
