import hashlib
import string

import numpy as np
import pytest

from jaxntp import UserError, data
from jaxntp.config import DataConfig
from jaxntp.data import near_copies

LETTERS = np.array(list(string.ascii_lowercase))


def families(count, members, changes=2, seed=0):
    """Texts of 300 letters after their family's number. Members differ from its original in `changes` places."""
    rng, texts = np.random.default_rng(seed), []
    for family in range(count):
        original = rng.choice(LETTERS, 300)
        for _ in range(members):
            copy = original.copy()
            copy[rng.integers(300, size=changes)] = rng.choice(LETTERS, changes)
            texts.append(f"{family:04} {''.join(copy)}")
    return texts


def corpus_of(jsonl, texts, **keys):
    config = DataConfig(**({"train": (jsonl(texts),), "tokenizer": "bytes", "test_share": 0.3} | keys))
    return data.open_corpus(config, vocab_size=300)


def texts_of(corpus, documents):
    return [corpus.tokenizer.decode(documents[index][1:-1]) for index in range(len(documents))]


def names(corpus, documents):
    return {text[:4] for text in texts_of(corpus, documents)}


def test_near_copies_are_the_documents_that_share_most_phrases_by_an_exact_count(jsonl, monkeypatch):
    monkeypatch.setattr(near_copies, "_DOCUMENTS_AT_ONCE", 50)
    monkeypatch.setattr(near_copies, "_TOKENS_AT_ONCE", 1000)
    texts = [*families(40, 3, changes=1), *families(40, 3, changes=14, seed=1), *"abcdefghij"]
    corpus = corpus_of(jsonl, texts)
    train, test = (
        [{text[start : start + 16] for start in range(max(1, len(text) - 15))} for text in texts_of(corpus, split)]
        for split in (corpus.train, corpus.test)
    )
    closest = np.array([max(len(one & other) / len(one | other) for other in train) for one in test])
    found = data.have_near_copies(corpus.test, corpus.train, corpus.tokenizer)
    assert (closest > 0.75).sum() > 20 and (closest < 0.3).sum() > 20
    assert found[closest > 0.75].all() and not found[closest < 0.3].any()


@pytest.mark.parametrize("tokenizer", ["bytes", None])
def test_a_cluster_split_parts_no_family_and_favours_no_side_for_a_large_one(jsonl, tokenizer):
    texts = families(100, 6, changes=1)
    plain = corpus_of(jsonl, texts, tokenizer=tokenizer)
    assert len(names(plain, plain.train) & names(plain, plain.test)) > 50
    corpus = corpus_of(jsonl, texts, tokenizer=tokenizer, split="cluster")
    train, test, fitted = (names(corpus, getattr(corpus._splits, name)) for name in ("train", "test", "tokenizer"))
    assert not test & (train | fitted) and 12 <= len(test) <= 45
    assert len(corpus.train) + len(corpus.test) == len(plain.train) + len(plain.test)
    assert len(corpus.test) - corpus.test.repeats.sum() == len(test)
    again = corpus_of(jsonl, texts[::-1], tokenizer=tokenizer, split="cluster")
    assert texts_of(again, again.test) == texts_of(corpus, corpus.test)


def test_without_near_copies_a_cluster_split_is_the_plain_one(jsonl):
    plain, clustered = (corpus_of(jsonl, families(50, 1), split=split) for split in ("document", "cluster"))
    assert plain.record()["splits"] == clustered.record()["splits"]


def test_near_copies_of_separate_test_text_are_left_out_of_training(jsonl, tmp_path):
    texts = families(20, 2, changes=1)
    (tmp_path / "test").mkdir()
    for text in texts[:10:2]:
        (tmp_path / "test" / f"{text[:4]}.txt").write_text(text)
    corpus = corpus_of(jsonl, texts[1::2], test=(str(tmp_path / "test"),), split="cluster", documents="file")
    assert names(corpus, corpus.train) == {f"{family:04}" for family in range(5, 20)}
    assert corpus.record()["overlap"] == 5


def test_one_cluster_cannot_be_split_and_too_many_documents_are_refused(jsonl, monkeypatch):
    with pytest.raises(UserError, match=r"too few clusters of near-copies \(1\)"):
        corpus_of(jsonl, families(1, 50), split="cluster")
    monkeypatch.setattr(near_copies, "MOST_CLUSTERED", 10)
    with pytest.raises(UserError, match="at most 10 documents"):
        corpus_of(jsonl, families(11, 1), split="cluster")


def test_signatures_are_those_of_the_documented_hash_which_stored_splits_depend_on(jsonl):
    corpus = corpus_of(jsonl, [*families(3, 1), "a", "bc"], test_share=0.01)
    stream = hashlib.shake_256(b"jaxntp near-copies").digest(252)
    odd = [int.from_bytes(stream[start : start + 4], "little") | 1 for start in range(0, 252, 4)]

    def phrase_hash(ids):
        state = 0
        for token in ids:
            state = (state + token) * 0x9E3779B97F4A7C15 % 2**64
            state ^= state >> 29
        return state * 0x9E3779B97F4A7C15 % 2**64 >> 32

    for index, found in enumerate(near_copies.signatures(corpus.train, corpus.tokenizer)):
        ids = corpus.train[index].tolist()
        ids += ids[-1:] * (16 - len(ids))
        hashes = [phrase_hash(ids[start : start + 16]) for start in range(len(ids) - 15)]
        assert found.tolist() == [min(each * factor % 2**32 for each in hashes) % 2**16 for factor in odd]
