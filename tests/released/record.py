"""Record what a release offers and stores, for the tests beside this file. With that release installed:

    python tests/released/record.py tests/released/COMMIT

It writes COMMIT.json, the public interface, and COMMIT.tar.gz, the folders. Neither is ever written again.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import random
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

SETTINGS = (
    *("data.seq_len=16", "data.test_share=0.2", "model.vocab_size=300", "model.width=16", "model.heads=2"),
    *("model.mlp_width=16", "train.steps=8", "train.batch_size=8", "train.warmup_steps=2", "train.eval_rows=8"),
    *("train.keep_checkpoints=1", "mesh.data=1"),
)
MODULES = ("jaxntp", "jaxntp.norms", "jaxntp.bounds", "jaxntp.hard_attention", "jaxntp.kernels")


def interface():
    """Names with their arguments, commands with their flags, and the settings of the defaults and of each preset."""
    from jaxntp.cli.main import COMMANDS
    from jaxntp.config.loading import load_config, preset_names

    names, commands = {}, {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            names |= _signatures(f"{module.__name__}.{name}", getattr(module, name))
    for name in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"jaxntp.cli.{name}").add_arguments(parser)
        commands |= _flags(name, parser)
    configs = {name or "defaults": load_config(name).flat() for name in (None, *preset_names())}
    return json.loads(json.dumps({"names": names, "commands": commands, "configs": configs}, default=str))


def _signatures(name, value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        parameters = ()
    found = {name: [[p.name, p.kind.name, *([] if p.default is p.empty else [_plain(p.default)])] for p in parameters]}
    for member, inner in vars(value).items() if inspect.isclass(value) else ():
        if not member.startswith("_"):
            found |= _signatures(f"{name}.{member}", inner)
    return found


def _plain(default):
    return getattr(default, "__name__", repr(default))


def _flags(name, parser):
    found = {name: {}}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for inner, subparser in action.choices.items():
                found |= _flags(f"{name} {inner}", subparser)
        for flag in action.option_strings:
            found[name][flag] = {"default": action.default, "choices": list(action.choices or ())}
    return found


def write_folders():
    """In the working directory. Gives what the commands printed."""
    import jaxntp
    from jaxntp.cli.main import main
    from jaxntp.config.loading import load_config

    def command(*words):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            assert main([*words, "--json"]) == 0
        return json.loads(out.getvalue())

    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinsh猫", k=draw.randint(2, 6))) for _ in range(60)]
    texts = [" ".join(draw.choices(words, k=draw.randint(4, 20))) for _ in range(150)]
    Path("corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    Path("sweep.yaml").write_text(
        "seeds: [0]\nlengths: [8]\nruns: [{name: a, model.block: gpt2}, {name: b, model.block: paper}]\n"
    )
    settings = ["data.train=corpus.jsonl", *SETTINGS]
    for name in ("stopped", "stopped [1]"):
        run = jaxntp.train(load_config(None, settings), name, callbacks=[lambda row: row["step"] == 2])
        assert run.summary is None
    return {
        "settings": SETTINGS,
        "train": command("train", *settings, "--out", "finished"),
        "eval": command("eval", "finished", "--lengths", "8,16"),
        "certify": command("certify", "finished", "--steps", "10"),
        "prepare": command("prepare", "corpus.jsonl", "--tokenizer", "finished/tokenizer.model", "--out", "prepared"),
        "eval_prepared": command("eval", "finished", "--data", "prepared"),
        "sweep": command("sweep", "sweep.yaml", *settings, "--out", "sweep"),
    }


def _anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    sections = interface()
    lines = (
        f"{json.dumps(part)}: {{\n"
        + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
        + "\n}"
        for part, entries in sections.items()
    )
    target.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("printed.json").write_text(json.dumps(write_folders()))
        # Pictures and event files are large, and no command reads them.
        for drawn in [*Path().rglob("tensorboard"), *Path().rglob("report")]:
            shutil.rmtree(drawn)
        for drawn in [*Path().rglob("report.html"), *Path().rglob("*.png"), *Path().rglob("*.pdf")]:
            drawn.unlink()
        with tarfile.open(target.with_suffix(".tar.gz"), "w:gz") as archive:
            archive.add(".", filter=_anonymous)
