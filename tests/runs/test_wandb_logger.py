import json
import sys
import types
from unittest import mock

import pytest

from jaxntp.config.loading import load_config
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.wandb_logger import Dashboard
from jaxntp.training.run import train


@pytest.mark.parametrize("broken", ["import", "init", "finish"])
def test_a_failure_is_a_warning(broken, tmp_path, monkeypatch, caplog):
    wandb = mock.Mock()
    (wandb.init if broken == "init" else wandb.init.return_value.finish).side_effect = OSError("no route")
    monkeypatch.setitem(sys.modules, "wandb", None if broken == "import" else wandb)
    board = Dashboard(RunFolder.at(tmp_path), load_config(None, ["train.wandb=team/toy"]))
    board.write(1, {"train/loss": 1.0})
    board.close()
    assert ("jaxntp[wandb]" if broken == "import" else "no route") in caplog.text


def test_a_tracker_that_breaks_midway_changes_no_step(tiny_settings, tiny_run, tmp_path, monkeypatch, caplog):
    run = mock.Mock(**{"log.side_effect": [None, RuntimeError("gone")]})
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: run, Settings=dict))
    train(load_config(None, [*tiny_settings, "mesh.data=1", "train.wandb=toy"]), tmp_path)
    assert (tmp_path / "metrics.jsonl").read_bytes() == (tiny_run / "metrics.jsonl").read_bytes()
    fifth = json.loads((tiny_run / "metrics.jsonl").read_text().splitlines()[4])
    assert run.log.call_args_list[0].args[0]["eval/test_loss"] == fifth["eval/test_loss"]
    assert run.log.call_count == 2 and run.finish.called and "gone" in caplog.text
    assert not (tiny_run / "wandb.json").exists()
