"""`eval` and `certify` on a run's own training text in another file, once the cache is gone."""

import json
import shutil

import pytest

from jaxntp import data
from jaxntp.config.loading import load_config

NEW = [f"a mat ran on {number} dogs" for number in range(5)]


@pytest.fixture
def files(tiny_run, tmp_path, monkeypatch):
    """A file of the training documents, and one that has some new documents too."""
    corpus = data.reopen_corpus(tiny_run, load_config(str(tiny_run / "config.yaml")).data)
    seen = [corpus.tokenizer.decode(ids[1:-1]) for ids in corpus.train]
    for name, texts in (("seen", seen), ("mixed", seen + NEW), ("new", NEW)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    monkeypatch.setenv("JAXNTP_CACHE", str(tmp_path / "empty"))
    monkeypatch.chdir(tmp_path)
    return len(seen)


@pytest.fixture
def scored(command):
    def run(*words):
        status, out, err = command("eval", *words, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


def test_training_text_is_left_out_and_counted_or_refused_if_it_is_all(tiny_run, files, command, scored):
    mixed, new = (scored(tiny_run, "--data", name) for name in ("mixed.jsonl", "new.jsonl"))
    assert (mixed["documents"], mixed["left_out"], mixed["may_be_seen"]) == (len(NEW), files, None)
    assert mixed["results"] == new["results"]
    for words in (["eval"], ["certify", "--no-compress"]):
        status, _, err = command(*words, tiny_run, "--data", "seen.jsonl")
        assert status == 2 and f"Nothing is left to score: the model was trained on all {files} " in err
    assert scored(tiny_run, "--data", "seen.jsonl", "--keep-seen")["documents"] == files


def test_a_run_without_a_record_claims_nothing_until_its_command_is_repeated(
    tiny_run, tiny_settings, files, command, scored
):
    run = shutil.copytree(tiny_run, "old", ignore=shutil.ignore_patterns("seen"))
    assert "has no record of what it was trained on" in scored(run, "--data", "mixed.jsonl")["may_be_seen"]
    status, out, _ = command("certify", run, "--no-compress", "--data", "mixed.jsonl", "--json")
    assert status == 1 and not json.loads(out)["bounds"] and "has no record" in out
    assert command("train", *tiny_settings, "mesh.data=1", "--out", run)[0] == 0
    shutil.rmtree("empty")
    assert scored(run, "--data", "mixed.jsonl")["left_out"] == files
