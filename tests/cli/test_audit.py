import json

import jax.numpy as jnp
import pytest

from jaxntp import flash_attention


@pytest.fixture
def attention_is(monkeypatch):
    return lambda faulty: monkeypatch.setattr("jaxntp.model.attention.flash_attention", faulty)


def test_a_trained_run_is_causal_bit_for_bit(command, tiny_run):
    status, out, _ = command("audit", tiny_run)
    assert (status, out) == (0, "Causal: no earlier output moved at all, at 15 of 15 positions tried.\n")


@pytest.mark.parametrize("attention", ["blocked", pytest.param("pallas", marks=pytest.mark.slow)])
def test_a_kernel_is_causal_past_its_first_block_and_a_partial_audit_says_so(command, tiny_run, attention):
    status, out, _ = command("audit", tiny_run, "--attention", attention, "--length", 150, "--cuts", 12)
    assert status == 0 and "moved at all, at 12 of 149" in out and "--cuts 149" in out


def test_attention_across_heads_exits_1_and_names_the_pair(command, tiny_run, attention_is):
    def swapped(q, k, v, segment_ids, implementation, per_head):
        out, max_logit = flash_attention(*(x.swapaxes(1, 2) for x in (q, k, v)), None, implementation)
        return out.reshape(v.shape), jnp.full(q.shape[2], max_logit)

    attention_is(swapped)
    status, out, _ = command("audit", tiny_run, "--json")
    result = json.loads(out)
    assert (status, result["causal"], result["leak"]) == (1, False, {"output": 0, "token": 1})
    assert "position 0 depends on the token at position 1" in command("audit", tiny_run)[1]


def test_a_model_that_gives_nan_is_not_called_causal(command, tiny_run, attention_is):
    attention_is(lambda q, k, v, segment_ids, implementation, per_head: (v * jnp.nan, jnp.zeros(q.shape[2])))
    status, out, err = command("audit", tiny_run)
    assert (status, out) == (2, "") and "NaN" in err


@pytest.mark.parametrize("words", ["--length 1", "--length 100000000", "--cuts 0", "--seed -1"])
def test_an_argument_out_of_range_is_refused(command, tiny_run, words):
    status, _, err = command("audit", tiny_run, *words.split())
    assert status == 2 and words.split()[0].removeprefix("--") in err
