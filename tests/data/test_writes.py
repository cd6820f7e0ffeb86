"""Writes that the operating system refuses."""

import contextlib
import re

import pytest

from jaxntp.config import DataConfig
from jaxntp.data import load_tokenizer, open_corpus, prepare, reopen_corpus
from jaxntp.errors import UserError
from jaxntp.storage import writing

resource = pytest.importorskip("resource")
TOO_LARGE = r"\S* could not be written \(File too large\).*ulimit -f"


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_prepare_names_its_folder_leaves_nothing_and_works_once_there_is_room(tmp_path, jsonl, prose):
    out = tmp_path / "store"
    arguments = [jsonl(prose(300))], out, DataConfig(), load_tokenizer("bytes")
    with pytest.raises(UserError, match=re.escape(str(out)) + TOO_LARGE), files_limited_to(4096):
        prepare(*arguments)
    assert not out.exists()
    assert len(prepare(*arguments).documents) == 300


@pytest.mark.parametrize("as_strings", [False, True])
def test_a_full_cache_says_how_to_move_it(as_strings, jsonl, prose, cache):
    config, documents = (DataConfig(), prose(300)) if as_strings else (DataConfig(train=(jsonl(prose(300)),)), None)
    with pytest.raises(UserError, match=f"{re.escape(str(cache))}{TOO_LARGE}.*JAXNTP_CACHE"), files_limited_to(4096):
        open_corpus(config, vocab_size=300, documents=documents)
    assert not list(cache.rglob("*.bin"))


@pytest.mark.parametrize(("limit", "name"), [(100, "tokenizer.model"), (16384, "corpus/tokens.bin")])
def test_a_failed_save_names_its_file_and_keeps_the_last_one(limit, name, tmp_path, prose):
    run, corpus = tmp_path / "run", open_corpus(DataConfig(), vocab_size=300, documents=prose(600))
    corpus.save(run)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=re.escape(str(run / name)) + TOO_LARGE), files_limited_to(limit):
        corpus.save(run)
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before
    assert reopen_corpus(run, DataConfig()).fingerprint == corpus.fingerprint


def test_a_folder_that_cannot_be_made_is_named(jsonl, tmp_path):
    source = jsonl(["one"])
    with pytest.raises(UserError, match=r"corpus\.jsonl/store could not be written .*Check the path"):
        prepare([source], tmp_path / "corpus.jsonl/store", DataConfig(), 300)


def test_a_source_that_cannot_be_read_is_no_failed_write(tmp_path):
    with pytest.raises(FileNotFoundError), writing(tmp_path / "text"):
        (tmp_path / "text.jsonl").read_bytes()
