"""The whole train step, lowered for accelerators that are not here. This needs none of their compilers."""

import re
from types import SimpleNamespace

import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from jaxntp.analysis.plan_compiler import trace_step
from jaxntp.analysis.plan_targets import find_target
from jaxntp.config.loading import load_config
from jaxntp.kernels.candidates import candidates
from jaxntp.kernels.forward_backward import Shape
from jaxntp.model.execution import Execution
from jaxntp.training.hardware import choose_microbatch
from jaxntp.training.mesh import abstract_mesh

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")]
CALLS = {"tpu": "tpu_custom_call", "triton": "triton", "mosaic": "mosaic_gpu"}


@pytest.mark.parametrize(
    ("target", "preset"),
    [
        ("v5e-256", "minintp-4"),
        ("v5e-256", "minintp-9"),
        ("v5e-256", "llama-1b"),
        ("h100-8", "llama-1b"),
        ("v5e-256", "fast-124m"),
    ],
)
def test_the_step_lowers_with_every_kernel_that_would_race(target, preset):
    target, config = find_target(target), load_config(preset).resolved(2**30)
    model, length, on_tpu = config.model, config.data.seq_len, target.platform == "tpu"
    layout = abstract_mesh(config.mesh, model, target.devices, one_host=target.one_host)
    described = AbstractDevice(target.device_kind, num_cores=1 if on_tpu else None, platform=target.platform)
    mesh = AbstractMesh(layout.axis_sizes, layout.axis_names, layout.axis_types, abstract_device=described)
    device = SimpleNamespace(platform="tpu" if on_tpu else "gpu", device_kind=target.device_kind, compute_capability=9)
    shape = Shape(1, length, model.heads, model.key_heads, model.key_width, model.value_width, "bfloat16")
    kernels, _ = candidates("pallas", shape, device, max_logit=True)
    assert len(kernels) >= 2

    for kernel in kernels:
        execution = Execution(kernel, jnp.dtype(jnp.bfloat16), mesh)
        microbatch = choose_microbatch(config, execution, target.memory)
        with use_abstract_mesh(mesh):
            traced = trace_step(config, execution, microbatch=microbatch, rows=2**30, memory=target.memory)
            text = traced.lower(lowering_platforms=(target.platform,)).as_text()
        calls = "\n".join(re.findall(rf"custom_call @[^(]*{CALLS[kernel.partition(':')[0]]}.*", text))
        assert "forward_kernel" in calls and ("backward_kernel" if on_tpu else "key_kernel") in calls
