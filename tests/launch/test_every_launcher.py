import argparse
import importlib
import secrets
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jaxntp.cli.main import COMMANDS

ROOT = Path(__file__).parents[2]
OPTIONS = {
    "gpu.sh": ["--venv", "a venv"],
    "local.sh": ["--port", "1234", "--processes=1"],
    "slurm.sh": ["--venv", "a venv"],
    "tpu.sh": ["run", "pod", "--zone", "here", "--type", "v4-16"],
}
each_launcher = pytest.mark.parametrize("script", sorted(path.name for path in (ROOT / "launch").glob("*.sh")))


def test_shellcheck_finds_nothing():
    scripts = [*(ROOT / "launch").rglob("*.sh"), *(ROOT / ".ci").iterdir(), *(ROOT / "tests/launch/fakes").iterdir()]
    command = [Path(sys.executable).with_name("shellcheck"), "--external-sources", "--source-path=SCRIPTDIR", *scripts]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@each_launcher
def test_arguments_reach_jaxntp_unchanged(sandbox, script):
    result = sandbox.run(script, *OPTIONS[script], "--", "eval", "--help", "--dry-run", *sandbox.awkward)
    assert result.returncode == 0, result.stderr
    assert "jaxntp speaks" in result.stdout
    assert sandbox.calls("jaxntp")
    for call in sandbox.calls("jaxntp"):
        assert [call[0], *call[call.index("--help") :]] == ["eval", "--help", "--dry-run", *sandbox.awkward]


@each_launcher
@pytest.mark.parametrize("name", sorted({*COMMANDS, "doctor"}))
def test_cluster_flags_go_to_exactly_the_commands_that_take_them(sandbox, script, name):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"jaxntp.cli.{name if name in COMMANDS else 'train'}").add_arguments(parser)
    result = sandbox.run(script, *OPTIONS[script], "--dry-run", "--", name, "--out", "gs://b/r")
    assert result.returncode == 0, result.stderr
    given = "--cluster" in result.stdout or "--coordinator" in result.stdout
    assert given == ("--cluster" in parser.format_usage() and script != "gpu.sh")


@pytest.mark.parametrize("script", OPTIONS)
def test_a_command_for_one_process_runs_without_them(sandbox, script):
    assert sandbox.run(script, *OPTIONS[script], "--", "audit", "model").returncode == 0
    assert sandbox.calls("jaxntp") == [["audit", "model"]] * (2 if script == "tpu.sh" else 1)


@each_launcher
def test_a_dry_run_does_nothing_and_prints_commands_that_would(sandbox, script):
    result = sandbox.run(script, *OPTIONS[script], "--dry-run", "--", "eval", *sandbox.awkward)
    assert result.returncode == 0, result.stderr
    assert [path.name for path in sandbox.folder.rglob("*")] == ["calls"]
    printed = result.stdout.replace("tmp.XXXXXX", "stage")
    subprocess.run(["sh", "-ec", printed], cwd=sandbox.folder, env=sandbox.environment, check=True, capture_output=True)
    assert sandbox.calls("jaxntp")[0][-len(sandbox.awkward) :] == list(sandbox.awkward)


@each_launcher
def test_the_example_in_the_help_is_accepted(sandbox, script):
    lines = sandbox.run(script, "--help").stdout.replace("\\\n", "").splitlines()
    _, example = (shlex.split(line) for line in lines if line.startswith(f"  launch/{script}"))
    port = ["--port=1234"] * (script == "local.sh")
    result = sandbox.run(script, "--dry-run", *port, *example[1:])
    assert result.returncode == 0, result.stderr
    assert example[-1] in result.stdout


def test_the_manuals_examples_are_accepted(sandbox):
    manual = (ROOT / "docs/hardware.md").read_text().replace("\\\n", "")
    examples = [shlex.split(line.removeprefix("launch/")) for line in manual.splitlines() if line.startswith("launch/")]
    assert {script for script, *_ in examples} == OPTIONS.keys()
    for script, *words in examples:
        port = ["--port=1234"] * (script == "local.sh")
        result = sandbox.run(script, "--dry-run", *port, *words, WANDB_API_KEY="a", HF_TOKEN="b")
        assert result.returncode == 0, result.stderr


@each_launcher
def test_extras_are_installed_beside_the_accelerators_own(sandbox, script):
    venv = ["--venv", "a venv"] * (script == "local.sh")
    assert sandbox.run(script, *OPTIONS[script], *venv, "--", "eval").returncode == 0
    result = sandbox.run(script, *OPTIONS[script], *venv, "--extra", "wandb", "--extra=datasets", "--", "eval")
    assert result.returncode == 0, result.stderr
    own = {"tpu.sh": "tpu,", "local.sh": ""}.get(script, "cuda,")
    assert f"[{own}wandb,datasets]" in sandbox.calls("uv" if script == "tpu.sh" else "pip")[-1][-1]


@each_launcher
def test_variables_reach_jaxntp_unchanged_and_a_secret_is_left_nowhere(sandbox, script):
    secret = secrets.token_hex()
    values = {f"USERS_{index}": secret + word for index, word in enumerate(sandbox.awkward)}
    options = [*OPTIONS[script], *(f"--env={name}" for name in values), "--env", "USERS_MODE=a=b c"]
    options += ["--keep"] * (script == "tpu.sh") + ["--export=NONE"] * (script == "slurm.sh")
    shown = " ".join(f'"${name}"' for name in [*values, "USERS_MODE"])
    does = f'record variables {shown}; record processes "$(ancestors)"'
    dry = sandbox.run(script, *options, "--dry-run", "--", "eval", **values)
    result = sandbox.run(script, *options, "--", "eval", JAXNTP_DOES=does, **values)
    assert (dry.returncode, result.returncode) == (0, 0), result.stderr
    assert sandbox.calls("variables") == [[*values.values(), "a=b c"]] * len(sandbox.calls("jaxntp")) != []
    assert "USERS_0" in dry.stdout and secret not in dry.stdout + dry.stderr + result.stdout + result.stderr
    # The files include the job script, the workers' disks, and the arguments of every stand-in and process.
    files = [file for file in sandbox.folder.rglob("*") if file.is_file() and not file.name.startswith("variables.")]
    assert [file for file in files if secret.encode() in file.read_bytes()] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gpu.sh train", "go after --"),
        ("gpu.sh --gpus -- train", "--gpus needs a value"),
        ("gpu.sh --gpus= -- train", "--gpus is empty"),
        ("gpu.sh --source nowhere -- train", "checkout of jaxntp"),
        ("slurm.sh --cuda 11 -- train", "12 or 13"),
        ("slurm.sh -- trian", "no command 'trian'"),
        ("slurm.sh --nodes 2 -- audit model", "one process"),
        ("slurm.sh --gres=gpu:4 -- train", "--gpus-per-node"),
        ("slurm.sh --gpus=4 -- train", "--gpus-per-node"),
        ("local.sh", "Name a jaxntp command"),
        ("local.sh -- minintp-1", "Name a jaxntp command"),
        ("local.sh --processes 0 -- train", "--processes must be"),
        ("local.sh --devices 'x[$(touch hit)]' -- train", "--devices must be"),
        ("local.sh --port 70000 -- train", "below 65536"),
        ("slurm.sh --partition gpu -- train", "--name=value"),
        ("slurm.sh --gpus-per-task=1 -- train", "must see all"),
        ("slurm.sh --gpus-per-node h100 -- train", "--gpus-per-node must be"),
        ("tpu.sh launch pod --zone z", "Begin with create"),
        ("tpu.sh delete 'a b' --zone z", "Name the slice"),
        ("tpu.sh create pod", "--zone"),
        ("tpu.sh create pod --zone z --type h100-8", "not h100-8"),
        ("tpu.sh run pod --zone z --type v4-8 -- train --out runs/a", "gs://BUCKET/RUN"),
        ("tpu.sh install pod --zone z --env A=b", "Only 'run'"),
        ("tpu.sh install pod --zone z --extra wand", "no extra 'wand'"),
        ("local.sh --port 1 --extra wand -- train", "no extra 'wand'"),
        ("slurm.sh --extra 'a];$(touch hit)' -- train", "such as wandb"),
        ("slurm.sh --env ABSENT -- train", "not exported"),
        ("slurm.sh --env 'a[$(touch hit)]=1' -- train", "NAME or NAME=VALUE"),
        ("slurm.sh --time=15 --signal=TERM@900 -- train", "1020 seconds or more"),
        ("slurm.sh --time=2 --signal=TERM -- train", "180 seconds or more"),
        ("slurm.sh '--signal=TERM@a[$(touch hit)]' -- train", "like TERM@900"),
        ("tpu.sh install pod --zone z --copy absent.yaml", "no 'absent.yaml'"),
        ("tpu.sh delete pod --zone z -- train", "Only 'run'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_run(sandbox, line, message):
    result = sandbox.run(*shlex.split(line))
    assert result.returncode == 2
    assert message in result.stderr
    assert not list((sandbox.folder / "calls").iterdir())
