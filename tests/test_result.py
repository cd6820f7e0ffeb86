import copy
import json
import pickle

import pytest

from jaxntp.result import Result


class Task(Result):
    name: str
    items: int


class Scores(Result):
    loss: float
    tasks: list[Task]
    best: Task | None
    note: str | None = None


PLAIN = {"loss": 1.5, "tasks": [{"name": "a", "items": 3}], "best": {"name": "b", "items": 4}}


def test_a_result_serves_as_the_dict_that_it_was_made_from():
    scores = Scores(**PLAIN)
    assert scores == PLAIN and json.dumps(scores) == json.dumps(PLAIN)
    assert "note" not in scores and scores.get("loss") == scores["loss"] == 1.5
    assert dict(scores.best.items()) == PLAIN["best"]


def test_its_keys_are_attributes_at_every_depth_also_after_a_copy():
    for scores in (Scores(**PLAIN), copy.deepcopy(Scores(**PLAIN)), pickle.loads(pickle.dumps(Scores(**PLAIN)))):
        assert (scores.loss, scores.tasks[0].name, scores.best.name, scores.note) == (1.5, "a", "b", None)
        scores.note = "set"
        assert scores["note"] == "set"


def test_a_missing_field_is_an_attribute_error():
    with pytest.raises(AttributeError, match="This Task has no name"):
        _ = Task(items=1).name
