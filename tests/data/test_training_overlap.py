"""A run knows what it has seen from its own folder. Each test removes the cache and the training text first."""

import random
import shutil
import string
import textwrap
from pathlib import Path

import numpy as np
import pytest

from jaxntp import UserError, data
from jaxntp.config import Config, DataConfig, TrainConfig
from jaxntp.config.loading import dump_config
from jaxntp.data import training_overlap

BYTES = data.load_tokenizer("bytes")


def pages(count, seed):
    """Each has 6 lines of 20 random words."""
    rng = random.Random(seed)

    def line():
        return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(20))

    return ["\n".join(line() for _ in range(6)) for _ in range(count)]


def texts(documents, tokenizer=BYTES):
    return [tokenizer.decode(ids[1:-1]) for ids in documents]


def record(run, corpus, rows=10**6, start=None):
    mixture = data.Mixture([data.training_rows(corpus.train, 64, "pack")], [1])
    data.record_training(run, corpus, mixture, rows=rows, seed=3, start=start and str(start))
    return mixture


@pytest.fixture
def trained(tmp_path, jsonl, cache):
    """Gives a run's folder and its corpus. One that is not `recorded` is as an earlier release left it."""

    def start(name, source, *, start=None, recorded=True, **keys):
        source = jsonl(source, f"{name}.jsonl") if isinstance(source, list) else str(source)
        config = Config(data=DataConfig(train=(source,), **keys), train=TrainConfig(init_from=start and str(start)))
        corpus = data.open_corpus(config.data, vocab_size=300)
        corpus.save(tmp_path / name)
        (tmp_path / name / "config.yaml").write_text(dump_config(config))
        if recorded:
            record(tmp_path / name, corpus, start=start)
            shutil.rmtree(cache)
        Path(source).unlink()
        return tmp_path / name, corpus

    return start


@pytest.fixture
def unseen(jsonl):
    """In bytes, which are not the run's tokens."""

    def find(run, source, **keys):
        source = jsonl(source, "asked.jsonl") if isinstance(source, list) else str(source)
        return data.unseen([run], data.open_store([source], DataConfig(**keys), BYTES))

    return find


FORMS = {
    "as it was": lambda page: [page],
    "edited": lambda page: [page.replace(page[200:203], "EDIT").replace(page[500:503], "") + " Seen on Monday."],
    "wrapped otherwise": lambda page: [textwrap.fill(page, 50)],
    "by lines": lambda page: page.split("\n"),
    "an excerpt across lines": lambda page: [page[150:400].replace("\n", " ")],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_training_text_in_another_file_is_left_out_and_all_other_text_stays(trained, unseen, form, caplog):
    run, corpus = trained("run", pages(60, 0), test_share=0.2)
    seen = [each for page in texts(corpus.train, corpus.tokenizer) for each in form(page)]
    new = [each for page in texts(corpus.test, corpus.tokenizer) + pages(10, 1) for each in form(page)]
    found = unseen(run, seen + new)
    assert sorted(texts(found.documents)) == sorted(each.strip("\n") for each in new)
    assert (found.left_out, found.held_out.target, found.unknown) == (len(seen), "fresh_documents", None)
    assert f"left out {len(seen)} of {len(seen + new)} documents" in caplog.text
    with pytest.raises(UserError, match=f"Nothing is left to score: the model was trained on all {len(seen)} "):
        unseen(run, seen)


def test_short_lines_that_were_trained_on_are_found_in_a_file_that_is_read_whole(trained, unseen, tmp_path):
    lines = [line[:25] for page in pages(100, 0) for line in page.split("\n")]
    run, _ = trained("run", lines)
    (tmp_path / "whole.txt").write_text("\n".join(lines + pages(20, 1)))
    found = unseen(run, tmp_path / "whole.txt")
    assert not any(line in text for text in texts(found.documents)[1:] for line in lines)
    assert len(found.documents) > 30 and found.held_out.target is None


def test_other_text_counts_each_cluster_once_and_one_long_file_is_read_in_order(trained, unseen, tmp_path):
    run, _ = trained("run", pages(10, 0))
    found = unseen(run, [f"{page} {day}" for page in pages(7, 1) for day in range(5)])
    assert (len(found.documents), (~found.documents.repeats).sum()) == (35, 7)
    (tmp_path / "book.txt").write_text(book := "\n".join(pages(9, 2)))
    found = unseen(run, tmp_path / "book.txt")
    assert "".join(texts(found.documents)).replace("\n", "") == book.replace("\n", "")
    assert found.held_out.target == "held_out_contexts"


def test_a_run_knows_what_the_runs_that_it_began_from_saw_after_they_are_gone(trained, unseen):
    start, seen = None, []
    for number in range(3):
        run, corpus = trained(f"run-{number}", pages(20, number), start=start)
        seen += texts(corpus.train, corpus.tokenizer)
        if start:
            shutil.rmtree(start)
        start = run
    assert sorted(texts(unseen(run, seen + pages(5, 9)).documents)) == sorted(pages(5, 9))


def test_the_folder_has_hashes_but_no_text_and_damage_is_named(trained, unseen):
    run, corpus = trained("run", pages(30, 0), tokenizer="bytes")
    content = b"".join(file.read_bytes() for file in (run / "seen").iterdir())
    for text in map(str.encode, texts(corpus.train)):
        for spelling in (text, text.replace(b" ", b""), np.frombuffer(text, np.uint8).astype("<u2").tobytes()):
            assert not any(spelling[at : at + 12] in content for at in range(0, len(spelling) - 12, 7))
    assert len(content) < 0.6 * corpus.train.tokens
    file = next((run / "seen").glob("*passages.bin"))
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(UserError, match=r"passages\.bin is damaged"):
        unseen(run, pages(3, 1))


def test_of_a_large_corpus_exactly_what_the_steps_reach_is_recorded_and_more_when_the_run_is_lengthened(
    tmp_path, jsonl, unseen, monkeypatch
):
    monkeypatch.setattr(training_overlap, "_RECORDED_WHOLE", 1000)
    corpus = data.open_corpus(DataConfig(train=(jsonl(pages(200, 0)),), tokenizer="bytes"), vocab_size=300)
    train = texts(corpus.train)
    for rows in (10, 40):
        batch = record(tmp_path / "run", corpus, rows).take(np.arange(rows), seed=3, limit=None)
        stretches = [
            bytes(token for token in row[segments == number].tolist() if token < 256).decode()
            for row, segments in zip(batch["inputs"], batch["segment_ids"], strict=True)
            for number in set(segments.tolist())
        ]
        reached = {text for text in train for stretch in stretches if len(stretch) > 5 and stretch in text}
        seen = set(train) - set(texts(unseen(tmp_path / "run", train).documents))
        assert reached <= seen and len(seen) <= len(stretches) < 1.3 * rows
        assert len(list((tmp_path / "run" / "seen").iterdir())) == 4


def test_a_run_without_a_record_knows_while_its_tokens_last_and_then_claims_nothing(trained, unseen, cache, caplog):
    old, corpus = trained("old", pages(30, 0), recorded=False, split="document")
    asked = texts(corpus.train, corpus.tokenizer) + pages(4, 1)
    assert len(unseen(old, asked).documents) == 4
    shutil.rmtree(cache)
    later, _ = trained("later", pages(30, 2), start=old)
    for run in (old, later):
        found = unseen(run, asked)
        assert found.held_out.target is None and "has no record of what it was trained on" in found.held_out.reason
        assert found.unknown in caplog.text and not found.left_out


def test_a_run_without_a_record_whose_start_is_gone_claims_nothing(trained, unseen, tmp_path):
    run, _ = trained("old", pages(30, 0), recorded=False, start=tmp_path / "gone")
    assert "are gone" in unseen(run, pages(4, 1)).held_out.reason
