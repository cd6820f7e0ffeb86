"""Each function against its command, and against the caller's process."""

import json
import shutil
import subprocess
import sys

import pytest

import jaxntp


def printed(command, *words):
    status, out, _ = command(*words, "--json")
    assert status == 0
    return json.loads(out)


@pytest.mark.slow
def test_a_step_chooses_the_checkpoint_that_the_run_itself_scored_at_that_step(configure, tmp_path, command):
    run = jaxntp.train(configure({"train.eval_every": 4, "train.eval_rows": 1000}), tmp_path / "run")
    row, early = run.metrics[3], jaxntp.evaluate(run, step=4)
    assert early["results"][0]["loss"] == pytest.approx(row["eval/test_loss"], rel=1e-6) != run.summary["test_loss"]
    assert early == printed(command, "eval", run.path, "--step", 4) == jaxntp.evaluate(jaxntp.load(run, step=4))
    assert jaxntp.evaluate(run)["step"] == 12

    bound = jaxntp.bound(run, step=4, sample_rows=2, delta=0.1)
    assert bound["gap"]["value"] == row["eval/test_loss"] - row["eval/train_loss"]
    # A row's norms are those of the weights that its step started from.
    assert [layer["B"] for layer in bound["layers"]] == pytest.approx(run.metrics[4]["norms/B"], rel=1e-5)
    assert bound == printed(command, "bound", run.path, "--step", 4, "--sample-rows", 2, "--delta", 0.1)


def test_a_step_that_is_absent_or_damaged_is_refused_and_no_other_stands_in(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/8/params")
    for step, message in ((5, "it has 4, 8, 12"), (8, "step 8 .* is damaged")):
        with pytest.raises(jaxntp.UserError, match=message):
            jaxntp.load(run, step=step)
    with pytest.raises(jaxntp.UserError, match="already loaded"):
        jaxntp.evaluate(jaxntp.load(run), step=4)


def test_the_functions_that_train_nothing_give_what_their_commands_print(configure, tiny_run, tmp_path, command):
    source = configure().data.train[0]
    assert jaxntp.bound(layers=2, rows=1e6) == printed(command, "bound", "-L", 2, "-N", 10**6)
    assert jaxntp.sweep("paper-small", list=True, seeds=[3]) == printed(
        command, "sweep", "paper-small", "--list", "--seeds", 3
    )
    made = jaxntp.prepare(source, tmp_path / "a", tokenizer="bytes")
    assert made == printed(command, "prepare", source, "--out", tmp_path / "b", "--tokenizer", "bytes")
    assert jaxntp.export(tiny_run, tmp_path / "c", step=4)["files"] == sorted(
        file.name for file in (tmp_path / "c").iterdir()
    )
    with pytest.raises(TypeError, match="encodng"):
        jaxntp.bound(encodng="utf-16")


EVERYTHING = """
import csv, json, logging, os, signal, sys, warnings
import fsspec, matplotlib, numpy
import jax, tensorboardX, threadpoolctl  # Each sets an environment variable of its own.

def process():
    numbers = signal.SIGINT, signal.SIGTERM
    return {
        "environment": dict(os.environ), "jax": dict(jax.config.values), "fsspec": repr(fsspec.config.conf),
        "limits": [csv.field_size_limit(), sys.getrecursionlimit(), sys.get_int_max_str_digits()],
        "logging": [list(logging.root.handlers), logging.root.level, vars(logging.getLogger("jaxntp"))["handlers"][:]],
        "signals": list(map(signal.getsignal, numbers)), "streams": [sys.stdout, sys.stderr], "folder": os.getcwd(),
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "numpy": [numpy.geterr(), numpy.random.get_state()[1].tolist()],
    }

before = process()
import jaxntp

settings = json.loads(sys.argv[1])
config = jaxntp.configure(None, settings)
run = jaxntp.train(config, "run")
certified = jaxntp.certify(run, step=4, steps=10)
assert certified["declared"]["step"] == 4 and not certified["declared"]["finished"] and certified["bounds"]
assert certified["test_loss"] > run.summary["test_loss"]
assert jaxntp.verify(run)["verified"]
jaxntp.evaluate(run, "table.csv"), jaxntp.bound(run), jaxntp.export(run, "exported")
jaxntp.prepare("table.csv", "prepared", tokenizer="bytes")
assert jaxntp.report(run) == run.path / "report.html"
assert jaxntp.plan(jaxntp.configure("minintp-7"), "v5e-4")["fits"]
assert [cell["status"] for cell in jaxntp.sweep("sweep.yaml", "sweep", settings)["cells"]] == ["finished"]
after = process()
assert after == before, {name: (before[name], after[name]) for name in before if before[name] != after[name]}
assert jax.device_count() == 1
"""


@pytest.mark.slow
def test_every_function_prints_nothing_and_leaves_the_process_as_it_was(tiny_settings, tmp_path):
    (tmp_path / "table.csv").write_text("text\nhello there\nthe other one\n")
    (tmp_path / "sweep.yaml").write_text("runs: [{name: one}]")
    settings = json.dumps(dict(word.split("=") for word in tiny_settings))
    child = subprocess.run([sys.executable, "-c", EVERYTHING, settings], cwd=tmp_path, capture_output=True, text=True)
    assert (child.returncode, child.stdout, child.stderr) == (0, "", "")
