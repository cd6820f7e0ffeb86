"""The whole train step, lowered for accelerators that are not here. This needs none of their compilers."""

import re
from types import SimpleNamespace

import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from jaxntp.config.loading import load_config
from jaxntp.hardware.memory import choose_microbatch
from jaxntp.hardware.mesh import abstract_mesh, build_mesh
from jaxntp.kernels.candidates import candidates
from jaxntp.kernels.forward_backward import Shape
from jaxntp.model.execution import Execution
from jaxntp.preflight.plan_compiler import trace_step
from jaxntp.preflight.plan_targets import find_target

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")]
CALLS = {
    "tpu": ("tpu_custom_call", "forward_kernel", "backward_kernel"),
    "splash": ("tpu_custom_call", "splash_mha_fwd", "splash_mha_dkv"),
    "triton": ("triton", "forward_kernel", "key_kernel"),
    "mosaic": ("mosaic_gpu", "forward_kernel", "key_kernel"),
}
"""By back end: a word in the target of its calls, and what names its forward and its backward kernel."""


@pytest.mark.parametrize(
    ("target", "preset", "dtype"),
    [
        ("v5e-256", "minintp-4", "bfloat16"),
        ("v5e-256", "minintp-9", "bfloat16"),
        ("v5e-256", "llama-1b", "bfloat16"),
        ("h100-8", "llama-1b", "bfloat16"),
        ("h100-1", "minintp-7", "float16"),
        ("v5e-256", "fast-124m", "bfloat16"),
    ],
)
def test_the_step_lowers_with_every_kernel_that_would_race(target, preset, dtype):
    target, config = find_target(target), load_config(preset).resolved(2**30)
    model, length, on_tpu = config.model, config.data.seq_len, target.platform == "tpu"
    layout = abstract_mesh(config.mesh, model, target.devices, one_host=target.one_host)
    described = AbstractDevice(target.device_kind, num_cores=1 if on_tpu else None, platform=target.platform)
    mesh = AbstractMesh(layout.axis_sizes, layout.axis_names, layout.axis_types, abstract_device=described)
    device = SimpleNamespace(platform="tpu" if on_tpu else "gpu", device_kind=target.device_kind, compute_capability=9)
    shape = Shape(1, length, model.heads, model.key_heads, model.key_width, model.value_width, dtype)
    kernels = [name for name in candidates("auto", shape, device)[0] if ":" in name]
    assert len(kernels) >= 2
    if preset != "llama-1b":  # one preset is enough for the tile sizes
        kernels = {name.partition(":")[0]: name for name in reversed(kernels)}.values()

    for kernel in kernels:
        execution = Execution(kernel, jnp.dtype(dtype), mesh)
        microbatch = choose_microbatch(config, execution, target.memory)
        with use_abstract_mesh(mesh):
            traced = trace_step(config, execution, microbatch=microbatch, rows=2**30, memory=target.memory)
            text = traced.lower(lowering_platforms=(target.platform,)).as_text()
        call, forward, backward = CALLS[kernel.partition(":")[0]]
        calls = "\n".join(re.findall(rf"custom_call @[^(]*{call}.*", text))
        assert forward in calls and backward in calls


@pytest.mark.parametrize(
    ("kernel", "dtype", "call"),
    [("cudnn", "bfloat16", "fmhaScaleBiasSoftmax"), ("cudnn_packed", "float16", "fmhaSoftmax")],
)
def test_the_step_lowers_with_cudnn_and_the_packed_layout_has_no_dense_mask(monkeypatch, kernel, dtype, call):
    """JAX lowers cuDNN only on a mesh of real devices, and first asks this machine for its cuDNN and its GPU."""
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(fused, "check_compute_capability", lambda least: float(least) <= 9)
    config = load_config("minintp-7", ["mesh.fsdp=2", f"model.dtype={dtype}"]).resolved(2**30)
    execution = Execution(kernel, jnp.dtype(dtype), build_mesh(config.mesh, config.model))
    traced = trace_step(config, execution, microbatch=8, rows=2**30, memory=find_target("h100-4").memory)
    text, length = traced.lower(lowering_platforms=("cuda",)).as_text(), config.data.seq_len
    assert f"@__cudnn${call}(" in text and f"@__cudnn${call}Backward(" in text
    assert (f"x1x{length}x{length}x" in text) == (kernel == "cudnn")
