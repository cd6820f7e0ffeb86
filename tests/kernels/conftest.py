"""Random attention problems, and their solution in float64 NumPy."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused

from jaxntp.kernels import flash_attention
from jaxntp.kernels.forward_backward import Inputs
from jaxntp.kernels.implementations import kernels_for

PARTS = ("out", "max_logit", "dq", "dk", "dv")
_XLA_ATTENTION = jax.nn.dot_product_attention


class Problem(NamedTuple):
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    segment_ids: np.ndarray | None
    d_out: np.ndarray

    def solve(self, attend):
        """The output, the largest logit and the three gradients."""

        def parts(q, k, v, segment_ids, d_out):
            out, pull_back, max_logit = jax.vjp(lambda *qkv: attend(*qkv, segment_ids), q, k, v, has_aux=True)
            return out, max_logit, *pull_back(d_out)

        return jax.jit(parts)(*self)

    def exact(self, scale=None):
        """The same, one query at a time over the list of keys that it sees."""
        q, k, v, d_out = (np.asarray(x).astype(np.float64) for x in (self.q, self.k, self.v, self.d_out))
        segments = np.ones(q.shape[:2]) if self.segment_ids is None else self.segment_ids
        out, dq, dk, dv = (np.zeros_like(x) for x in (d_out, q, k, v))
        largest, scale = 0.0, scale or q.shape[3] ** -0.5
        for row, position in zip(*np.nonzero(segments), strict=True):
            seen = np.flatnonzero(segments[row, : position + 1] == segments[row, position])
            for head in range(q.shape[2]):
                query, keys = (row, position, head), (row, seen, head * k.shape[2] // q.shape[2])
                logits = k[keys] @ q[query] * scale
                largest = max(largest, np.abs(logits).max())
                weights = np.exp(logits - np.logaddexp.reduce(logits))
                out[query] = weights @ v[keys]
                d_scores = weights * ((v[keys] - out[query]) @ d_out[query]) * scale
                dq[query] = d_scores @ k[keys]
                dk[keys] += np.outer(d_scores, q[query])
                dv[keys] += np.outer(weights, d_out[query])
        return out, largest, dq, dk, dv

    def assert_close(self, found, expected):
        """Within 1e-5 in float32 and 2e-2 in half precision, of the largest entry where that is above 1."""
        tolerance = 1e-5 if self.q.dtype == np.float32 else 2e-2
        for part, actual, wanted in zip(PARTS[: len(found)], found, expected[: len(found)], strict=True):
            assert actual.dtype == (np.float32 if part == "max_logit" else self.q.dtype)
            assert actual.shape == np.shape(wanted)
            actual, wanted = (np.asarray(x).astype(np.float64) for x in (actual, wanted))
            allowed = (1e-5 if part == "max_logit" else tolerance) * max(1, np.abs(wanted).max())
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=allowed, equal_nan=False, err_msg=part)


def _problem(length, *, batch=2, heads=2, kv_heads=2, head_dim=16, value_dim=None, dtype="float32", segments=True):
    """With `segments`, ids come back after a gap, and padding lies at the start, in the middle and at the end."""
    random = np.random.default_rng(length)
    value_dim = value_dim or head_dim
    shapes = [(heads, head_dim), (kv_heads, head_dim), (kv_heads, value_dim), (heads, value_dim)]
    q, k, v, d_out = (random.normal(size=(batch, length, *shape)).astype(jnp.dtype(dtype)) for shape in shapes)
    layouts = np.array([[1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 0], [0, 7, 7, 3, 3, 3, 0, 7, 7, 7, 7]], np.int32)
    segment_ids = layouts[np.arange(batch) % 2][:, np.arange(length) * 11 // length]
    return Problem(q, k, v, segment_ids if segments else None, d_out)


def _implementation(name):
    if name.startswith("triton"):
        pytest.importorskip("jax.experimental.pallas.triton", reason="This JAX has no Triton back end.")
    if name == "triton":
        return lambda q, k, v, ids, **options: flash_attention(
            q, k, v, ids, kernels_for("triton", Inputs(q, k, v, ids).shape)[0], **options
        )
    return functools.partial(flash_attention, implementation=name)


def _packed_layout(q, k, v, *, q_seqlen, kv_seqlen, q_offsets, kv_offsets, scale, mask_type):
    """What cuDNN does with ragged offsets, after JAX's own checks and its conversion of them to places in memory."""
    assert mask_type == fused.MaskType.PADDING_CAUSAL
    given = q_seqlen, kv_seqlen, q_offsets, kv_offsets
    fused.check_layout(
        *(x.astype(jnp.float16) for x in (q, k, v)), None, *given, None, None, fused.AttentionLayout.BTNH
    )
    assert q_offsets.shape[1] == q_seqlen.shape[1] + 1
    converted = [x.ravel()[: q_seqlen.size] for x in fused._fix_seqlen_offsets(*given, q, k)]

    def slots(x, lengths, offsets):
        places = jnp.arange(x.shape[0] * x.shape[1])[:, None] - offsets // (x.shape[2] * x.shape[3])
        inside = (places >= 0) & (places < lengths)
        return jnp.where(inside.any(1), inside.argmax(1), -1), (places * inside).sum(1)

    (q_slot, q_place), (k_slot, k_place) = slots(q, *converted[::2]), slots(k, *converted[1::2])
    mask = (q_slot[:, None] == k_slot) & (q_place[:, None] >= k_place)
    flat = (x.reshape(1, -1, *x.shape[2:]).astype(jnp.float32) for x in (q, k, v))
    out = _XLA_ATTENTION(*flat, mask=mask[None, None], scale=scale)
    # cuDNN writes nothing for a token in no slot. Multiplied in, this NaN reaches the gradients too.
    return (out * jnp.where(q_slot < 0, jnp.nan, 1)[:, None, None]).reshape(q.shape).astype(q.dtype)


def _with_mask(q, k, v, *, implementation, **options):
    assert implementation == "cudnn" and q.shape[1] % 2 == 0 and q.shape[3] % 8 == 0
    return _XLA_ATTENTION(*(x.astype(jnp.float32) for x in (q, k, v)), **options).astype(q.dtype)


@pytest.fixture
def cudnn_stand_in(monkeypatch):
    """A CPU cannot run cuDNN. Plain XLA answers both of our calls to it, so that all the code around them runs."""
    monkeypatch.setattr(jax.nn, "dot_product_attention", _with_mask)
    monkeypatch.setattr(fused, "dot_product_attention", _packed_layout)


@pytest.fixture(scope="session")
def problem():
    return _problem


@pytest.fixture(scope="session")
def implementation():
    """Attention by name. On a CPU `pallas` and `splash` interpret TPU kernels, and `triton` the GPU kernel."""
    return _implementation
