"""The choice of an implementation, before anything is run, and what a caller is told about a mistake."""

import importlib.util
import logging
import subprocess
import sys
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxntp.errors import UserError
from jaxntp.kernels import choose_attention, flash_attention
from jaxntp.kernels.candidates import candidates
from jaxntp.kernels.forward_backward import Shape

HAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
SHAPE = {"length": 64, "heads": 2, "kv_heads": 1, "head_dim": 16, "value_dim": 16, "dtype": jnp.bfloat16}


def gpu(kind, capability):
    return SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)


V5E, V2 = (SimpleNamespace(platform="tpu", device_kind=kind) for kind in ("TPU v5 lite", "TPU v2"))
H100, A100 = gpu("NVIDIA H100", "9.0"), gpu("NVIDIA A100", "8.0")
T4, AMD = gpu("Tesla T4", "7.5"), gpu("AMD Instinct MI300X", "gfx942")
L4, B200 = gpu("NVIDIA L4", "8.9"), gpu("NVIDIA B200", "10.0")
CARDS = A100, L4, H100, B200, gpu("NVIDIA GeForce RTX 5090", "12.0")


@pytest.fixture
def without(monkeypatch):
    """Take a back end away, as a JAX that lacks it does."""

    def remove(back_end):
        module = {"mosaic": "mosaic_gpu"}.get(back_end, back_end)
        monkeypatch.delitem(sys.modules, f"jaxntp.kernels.{back_end}", raising=False)
        monkeypatch.delattr(importlib.import_module("jax.experimental.pallas"), module, raising=False)
        monkeypatch.setitem(sys.modules, f"jax.experimental.pallas.{module}", None)

    return remove


@pytest.mark.parametrize(
    ("target", "changes", "expected", "reason"),
    [
        (None, {}, "blocked", "CPU"),
        (V5E, {}, "splash:128", "TPU v5 lite"),
        (V5E, {"length": 512}, "splash:256", "nothing was timed"),
        (V5E, {"length": 2048}, "splash:512", "nothing was timed"),
        (V5E, {"length": 2048, "dtype": jnp.float32}, "tpu:512", "nothing was timed"),
        *((card, {"dtype": dtype}, "cudnn", card.device_kind) for card in CARDS for dtype in ("bfloat16", "float16")),
        (A100, {"dtype": jnp.float32}, *(("triton:32", "A100") if HAS_TRITON else ("blocked", "no Triton"))),
        (T4, {"dtype": jnp.float16}, "blocked", "compute capability 8.0"),
        (AMD, {}, "blocked", "NVIDIA"),
        (V2, {}, "blocked", "v4 or later"),
        (V5E, {"dtype": jnp.float16}, "blocked", "float16"),
        (H100, {"head_dim": 512}, "blocked", "limit of 256"),
    ],
)
def test_the_untimed_guess_follows_the_device_and_logs_why(caplog, target, changes, expected, reason):
    with caplog.at_level(logging.INFO, "jaxntp.kernels"):
        chosen = choose_attention("auto", **SHAPE | changes, device=target, check=False)
    assert chosen.implementation == expected
    assert reason in chosen.reason
    assert caplog.messages[-1] == f"Attention uses the `{expected}` implementation, because {chosen.reason}."
    assert len(caplog.messages) == 1 + ("no Triton" in reason)


@pytest.mark.parametrize(
    ("requested", "target", "expected"),
    [
        ("auto", H100, "cudnn cudnn_packed triton:128 triton:64 mosaic:128 mosaic:64 blocked"),
        ("pallas", H100, "triton:128 triton:64 mosaic:128 mosaic:64"),
        ("mosaic", H100, "mosaic:128 mosaic:64"),
        ("cudnn", H100, "cudnn cudnn_packed"),
        ("auto", B200, "cudnn cudnn_packed triton:128 triton:64 blocked"),
        ("auto", A100, "cudnn triton:128 triton:64 blocked"),
        ("auto", L4, "cudnn triton:128 triton:64 blocked"),
        ("auto", T4, "blocked"),
        ("splash", V5E, "splash:512 splash:256 splash:128 splash:1024 splash:2048"),
        (
            "auto",
            V5E,
            "splash:512 splash:256 splash:128 splash:1024 splash:2048 "
            "tpu:512 tpu:256 tpu:128 tpu:1024 tpu:2048 blocked",
        ),
    ],
)
def test_who_races(requested, target, expected):
    names, _ = candidates(requested, Shape(16, 2048, 12, 12, 64, 64, "bfloat16"), target)
    assert names == [name for name in expected.split() if HAS_TRITON or "triton" not in name]


def test_without_triton_only_a_gpu_that_is_left_with_no_kernel_is_warned(without, caplog):
    without("triton")
    assert choose_attention("pallas", **SHAPE, device=H100, check=False).implementation == "mosaic:128"
    assert choose_attention("auto", **SHAPE, device=A100, check=False).implementation == "cudnn"
    assert "<0.12.2" not in caplog.text
    assert "has no Triton back end" in choose_attention("auto", **SHAPE | {"dtype": "float32"}, device=A100).reason
    assert [record.levelname for record in caplog.records if "<0.12.2" in record.message] == ["WARNING"]


@pytest.mark.parametrize("missing", ["triton", "mosaic"])
def test_the_tpu_kernel_outlives_a_gpu_back_end(without, missing):
    without(missing)
    q = np.ones((1, 9 + len(missing), 2, 4 + (missing == "triton")), np.float32)
    assert flash_attention(q, 0 * q, q, implementation="pallas")[0] == pytest.approx(q)
    with pytest.raises(UserError, match=r"has no .* back end"):
        flash_attention(*[q.astype(np.float16)] * 3, implementation=f"{missing}:64")


@pytest.mark.parametrize(("name", "target"), [("reference", H100), ("blocked", V5E)])
def test_a_named_implementation_is_kept(name, target):
    assert choose_attention(name, **SHAPE, device=target).implementation == name


def test_mosaic_can_be_asked_for_on_an_h100():
    assert choose_attention("mosaic", **SHAPE, device=H100, check=False).implementation == "mosaic:128"


@pytest.mark.parametrize(
    ("name", "target", "cause"),
    [
        ("pallas", T4, "Tesla T4"),
        ("mosaic", A100, "Hopper"),
        ("mosaic", None, "Hopper"),
        ("cudnn", T4, "compute capability 8.0"),
        ("splash", A100, "TPU v4 or later"),
        ("flash", None, "auto, reference"),
    ],
)
def test_a_named_implementation_that_cannot_run_is_refused(name, target, cause):
    with pytest.raises(UserError, match=cause):
        choose_attention(name, **SHAPE, device=target, check=False)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"q": ones(8, 4, 16)}, r"\(batch, length, heads, head_dim\)"),
        ({"q": ones(1, 0, 4, 16)}, "no empty axis"),
        ({"q": ones(1, 4, 8, 16)}, "agree in batch and length"),
        ({"k": ones(1, 8, 2, 32)}, "q and k in head_dim"),
        ({"v": ones(1, 8, 4, 16)}, "k and v in heads"),
        ({"q": ones(1, 8, 3, 16)}, "multiple"),
        ({"v": ones(1, 8, 2, 16, dtype=np.float16)}, "Cast all"),
        ({"segment_ids": ones(8, dtype=np.int32)}, r"\(1, 8\)"),
        ({"segment_ids": ones(1, 8)}, "integers"),
        ({"implementation": "tpu:100"}, "auto, reference, blocked, pallas"),
        ({"q": ones(1, 8, 4, 257), "k": ones(1, 8, 2, 257), "implementation": "pallas"}, "limit of 256"),
        ({"implementation": "mosaic"}, "bfloat16 or float16"),
        (dict.fromkeys("qkv", ones(1, 8, 2, 16, dtype=np.float16)) | {"implementation": "mosaic"}, "Hopper GPU"),
    ],
)
def test_a_mistake_is_named(changes, cause):
    with pytest.raises(UserError, match=cause):
        flash_attention(**{"q": ones(1, 8, 4, 16), "k": ones(1, 8, 2, 16), "v": ones(1, 8, 2, 16)} | changes)


def test_the_default_on_a_cpu_works_without_importing_pallas():
    script = (
        "import sys, numpy, jaxntp; q = numpy.ones((1, 8, 2, 4));"
        "assert jaxntp.flash_attention(q, -q, q)[1] == 2; assert 'jax.experimental.pallas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
