import json

import numpy as np

import jaxntp
from jaxntp.progress import printable


def test_a_greedy_sample_is_the_argmax_of_the_loaded_models_logits(tiny_run, command):
    model = jaxntp.load(tiny_run)
    ids = [model.tokenizer.bos_id, *model.tokenizer.encode("[the] ")]
    for _ in range(5):
        ids.append(int(model.logits(np.pad(ids, (0, 16 - len(ids))))[len(ids) - 1].argmax()))
    _, out, _ = command("sample", tiny_run, "--prompt", "[the] ", "--tokens", 5, "--temperature", 0, "--json")
    assert json.loads(out)["text"] == model.tokenizer.decode(ids[1:])


def test_the_seed_decides_the_sample(tiny_run, command):
    first, again, other = (command("sample", tiny_run, "--tokens", 20, "--seed", seed)[1] for seed in (1, 1, 2))
    assert first == again != other


def test_a_negative_temperature_is_refused(tiny_run, command):
    status, _, err = command("sample", tiny_run, "--temperature", -1)
    assert status == 2 and "temperature is -1" in err


def test_a_terminal_obeys_nothing_in_a_sample():
    assert printable("a\x1b[2J\r\n\t猫") == "a\\x1b[2J\\x0d\n\t猫"
