"""Folders whose files say different things of their tokenizer."""

import json

import pytest
import tokenizers

from jaxntp.data import load_tokenizer
from jaxntp.errors import UserError

VOCABULARY = {
    piece: token for token, piece in enumerate(["!", '"', ".", "Ġ", "g", "o", "go", "<|endoftext|>", "<|eot|>"])
}


@pytest.fixture
def folder(tmp_path):
    def write(merged=True, **files):
        backend = tokenizers.ByteLevelBPETokenizer(VOCABULARY, [("g", "o")])
        backend.save(str(tmp_path / "tokenizer.json")) if merged else backend.save_model(str(tmp_path))
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return tmp_path

    return write


@pytest.mark.parametrize("own", [{}, {"bos_token": None, "eos_token": "<|endoftext|>"}])
def test_a_default_id_in_the_models_config_makes_no_text_a_marker(folder, own):
    tokenizer = load_tokenizer(folder(config={"bos_token_id": 1, "eos_token_id": 2}, tokenizer_config=own))
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.stops) == (7, 7, ())
    assert tokenizer.encode(tokenizer.body('go"go"')) == [6, 1, 6, 1]


@pytest.mark.parametrize("file", ["config", "generation_config"])
def test_every_listed_end_is_kept_and_changes_no_fingerprint(folder, tmp_path, file):
    plain = load_tokenizer(folder())
    load_tokenizer(folder(**{file: {"eos_token_id": [7, 8]}})).save(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    assert (saved.eos_id, saved.stops, saved.fingerprint) == (7, (8,), plain.fingerprint)


def test_a_vocabulary_with_merges_is_read_unless_its_class_has_other_rules(folder):
    assert load_tokenizer(folder(merged=False)).encode("go go.<|endoftext|>") == [6, 3, 6, 2, 7]
    with pytest.raises(UserError, match="CLIP"):
        load_tokenizer(folder(merged=False, tokenizer_config={"tokenizer_class": "CLIPTokenizer"}))
