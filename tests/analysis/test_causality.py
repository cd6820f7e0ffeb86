"""The audit on a small NumPy attention model, with one fault at a time."""

import doctest

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, special

import jaxntp
from jaxntp import progress
from jaxntp.analysis import causality
from jaxntp.errors import UserError

VOCAB, HEADS, HEAD_DIM = 50, 4, 8
RNG = np.random.default_rng(0)
EMBED = RNG.normal(size=(VOCAB, HEADS * HEAD_DIM)).astype(np.float32)


def attention_model(visible=lambda query, key: key <= query, *, swap=False, shift_by_all=False):
    def logits(ids):
        x = EMBED[ids].reshape(*ids.shape, HEADS, HEAD_DIM) / 2
        # The swap: a function that wants (batch, length, heads, head_dim) is given (batch, heads, length, head_dim).
        x = x if swap else x.swapaxes(1, 2)
        scores, index = x @ x.mT, np.arange(x.shape[2])
        mask = visible(index[:, None], index)
        if shift_by_all:
            weights = np.exp(scores - scores.max((2, 3), keepdims=True)) * mask
            weights /= weights.sum(-1, keepdims=True)
        else:
            weights = special.softmax(np.where(mask, scores, -np.inf), axis=-1)
        return (weights @ x).swapaxes(1, 2).reshape(*ids.shape, -1) @ EMBED.T

    return logits


CAUSAL = attention_model()


def run(fn, length=24, **options):
    return jaxntp.audit_causality(fn, VOCAB, length, **options)


def with_leak(size, output, token, base=CAUSAL):
    def logits(ids):
        result = base(ids)
        result[:, output] += size * EMBED[ids[:, token]] @ EMBED.T
        return result

    return logits


def with_random_noise(ids):
    return CAUSAL(ids) + 1e-4 * RNG.normal(size=(*ids.shape, VOCAB)).astype(np.float32)


def test_a_causal_model_is_the_same_bit_for_bit():
    result = run(CAUSAL, tolerance=0)
    assert result and result.causal and (result.leak, result.largest_change, result.cuts) == (None, 0, 23)


def test_swapped_heads_and_positions_leak_from_the_first_output():
    result = run(attention_model(swap=True))
    assert not result and result.leak == (0, 1)


def test_a_mask_that_is_off_by_one_leaks_the_next_token():
    assert run(attention_model(lambda query, key: key <= query + 1)).leak == (0, 1)


@pytest.mark.parametrize("cuts", [None, 8])
@pytest.mark.parametrize(
    ("visible", "leak"),
    [
        (lambda query, key: (key <= query) | ((query >= 64) & (key // 64 == query // 64)), (64, 65)),
        (lambda query, key: (key <= query) | ((query == 63) & (key == 64)), (63, 64)),
    ],
    ids=["second-block-unmasked", "one-pair-across-the-edge"],
)
def test_a_leak_that_shows_only_at_or_past_a_block_boundary_is_named(visible, leak, cuts):
    assert run(attention_model(visible), 64 + 9, cuts=cuts).leak == leak


@pytest.mark.parametrize("pair", [(0, 1), (0, 23), (5, 17), (22, 23)])
def test_a_leak_of_one_part_in_100_000_between_any_one_pair_is_named(pair):
    assert run(with_leak(1e-5, *pair)).leak == pair


@pytest.mark.parametrize(
    "fn",
    [
        attention_model(shift_by_all=True),
        lambda ids: signal.fftconvolve(EMBED[ids], EMBED[None, :24], axes=1)[:, :24],
        lambda ids: attention_model(shift_by_all=True)(ids).astype(np.float64),
        lambda ids: attention_model(shift_by_all=True)(ids).astype(np.float16),
        with_random_noise,
    ],
    ids=["softmax-shifted-by-all-scores", "fft-convolution", "widened", "float16", "random"],
)
def test_float_noise_is_not_called_a_leak(fn):
    result = run(fn)
    assert result.causal and result.largest_change > 0


def test_a_leak_shows_above_random_noise_and_a_tolerance_of_zero_allows_no_rounding():
    assert run(with_leak(1e-3, 3, 9, with_random_noise)).leak == (3, 9)
    assert not run(attention_model(shift_by_all=True), tolerance=0)


@pytest.mark.parametrize("ruled_out", [-np.inf, -1e9])
def test_tokens_that_are_ruled_out_neither_break_the_audit_nor_hide_a_leak(ruled_out):
    def masked(fn):
        return lambda ids: np.where(np.arange(VOCAB) < 10, fn(ids), np.float32(ruled_out))

    assert run(masked(CAUSAL)).causal
    assert run(masked(with_leak(1e-4, 2, 7))).leak == (2, 7)


def test_bfloat16_outputs_and_a_reused_buffer_hide_no_leak():
    leaky, buffer = with_leak(0.1, 2, 7), np.empty((2, 24, VOCAB), np.float32)
    assert run(lambda ids: jnp.asarray(leaky(ids), jnp.bfloat16)).leak == (2, 7)
    assert run(lambda ids: np.positive(leaky(ids), out=buffer)).leak == (2, 7)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda ids: CAUSAL(ids) * np.nan, "NaN or infinite, first at position 0"),
        (lambda ids: np.where(np.arange(24)[:, None] == 9, np.inf, CAUSAL(ids)), "first at position 9"),
        (lambda ids: CAUSAL(ids) * (RNG.random(VOCAB) < 0.9), "dropout"),
        (lambda ids: CAUSAL(ids)[:, -1], "shape"),
        (lambda ids: (CAUSAL(ids), None), "returned a tuple"),
    ],
)
def test_outputs_that_cannot_be_judged_are_refused(fn, message):
    with pytest.raises(UserError, match=message):
        run(fn)


@pytest.mark.parametrize("wrong", [{"length": 1}, {"length": 10**9}, {"cuts": 0}, {"tolerance": np.nan}, {"rows": 1.5}])
def test_an_argument_out_of_range_is_refused_by_name(wrong):
    with pytest.raises(UserError, match=next(iter(wrong))):
        run(CAUSAL, **wrong)


def test_the_docstrings_examples_run():
    result = doctest.testmod(causality)
    assert result.attempted and not result.failed


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrapped_pytorch_layer_is_causal_with_its_mask_and_leaks_without(dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    embed, layer = torch.nn.Embedding(VOCAB, 16), torch.nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True)
    torch.nn.ModuleList([embed, layer]).to(getattr(torch, dtype))
    mask = torch.ones(24, 24, dtype=torch.bool).triu(1)
    assert run(lambda ids: layer(embed(torch.from_numpy(ids)), mask)).causal
    assert run(lambda ids: layer(embed(torch.from_numpy(ids)))).leak == (0, 1)


def test_an_audit_shows_its_progress_and_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    with progress.shown():
        jaxntp.audit_causality(lambda ids: ids.cumsum(1), vocab_size=10, length=5)
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(": ")[1].split()[0] for line in lines] == ["0%", "25%", "50%", "75%"]
    assert lines[-1].endswith("left")
