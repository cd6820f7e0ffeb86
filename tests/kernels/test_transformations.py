"""Attention under the transformations that a training step wraps it in, and on the way to an accelerator."""

import functools
import importlib.util

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh
from jax.sharding import PartitionSpec as P

AXES = ("rows", "heads")
HEADS = P("rows", None, "heads")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def as_in_a_model(attend, mesh, *, check_vma):
    """One rematerialized layer in a scan, with each device on its own rows and heads."""

    def on_shard(*inputs):
        out, max_logit = attend(*inputs)
        return out, max_logit.reshape(1, 1)

    specs = {"in_specs": (HEADS, HEADS, HEADS, P("rows")), "out_specs": (HEADS, P(*AXES))}
    layer = jax.checkpoint(jax.shard_map(on_shard, mesh=mesh, check_vma=check_vma, **specs))

    def model(q, k, v, segment_ids):
        _, (out, max_logits) = jax.lax.scan(lambda _, q: (None, layer(q, k, v, segment_ids)), None, q[None])
        return out[0], max_logits.max()

    return model


@pytest.mark.parametrize("check_vma", [True, slow(False)])
@pytest.mark.parametrize(
    ("name", "length"), [("reference", 20), ("blocked", 20), ("blocked", 513), ("pallas", 130), slow("splash", 130)]
)
def test_sharded_scanned_and_rematerialized_attention_matches_numpy(problem, implementation, name, length, check_vma):
    case = problem(length, heads=4)
    mesh = jax.make_mesh((2, 2), AXES, axis_types=(AxisType.Auto,) * 2)
    case.assert_close(case.solve(as_in_a_model(implementation(name), mesh, check_vma=check_vma)), case.exact())


@pytest.mark.parametrize(
    ("name", "length"), [("blocked", 20), slow("blocked", 513), ("pallas", 130), slow("triton", 70)]
)
def test_vmap_over_rows_matches_numpy(problem, implementation, name, length):
    def attend(*inputs):
        out, max_logits = jax.vmap(implementation(name))(*(x[:, None] for x in inputs))
        return out[:, 0], max_logits.max()

    case = problem(length)
    case.assert_close(case.solve(attend), case.exact())


HAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
TARGETS = {
    ("pallas", "tpu"): ("TPU v5 lite", "tpu_custom_call"),
    ("tpu:2048", "tpu"): ("TPU v5 lite", "tpu_custom_call"),
    ("splash", "tpu"): ("TPU v5 lite", "tpu_custom_call"),  # which gives way to ours in a checked `shard_map`
    ("tpu:128", "tpu"): ("TPU v5 lite", "tpu_custom_call"),
    ("pallas", "cuda"): ("NVIDIA H100", "triton" if HAS_TRITON else "mosaic_gpu"),
    ("mosaic", "cuda"): ("NVIDIA H100", "mosaic_gpu"),
    ("mosaic:128", "cuda"): ("NVIDIA H100", "mosaic_gpu"),
}


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize(("name", "platform"), TARGETS)
@pytest.mark.parametrize(
    "shape",
    [
        {"length": 1000, "heads": 12, "kv_heads": 4, "head_dim": 96},
        slow({"length": 100, "head_dim": 64, "value_dim": 512, "segments": False}),
    ],
    ids=["grouped", "wide-values"],
)
def test_forward_and_backward_lower_to_the_platforms_own_kernels(problem, implementation, name, platform, shape):
    kind, target = TARGETS[name, platform]
    device = AbstractDevice(device_kind=kind, num_cores=1 if platform == "tpu" else None, platform=platform)
    mesh = AbstractMesh((2, 2), AXES, axis_types=(AxisType.Auto,) * 2, abstract_device=device)
    model = as_in_a_model(implementation(name), mesh, check_vma=True)
    with use_abstract_mesh(mesh):
        traced = jax.jit(lambda case: case.solve(model)).trace(problem(dtype="bfloat16", **shape))
        lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
    calls = [line for line in lines if "stablehlo.custom_call" in line and target in line.partition("(")[0]]
    for kernel in ("forward", "backward") if platform == "tpu" else ("forward", "query", "key"):
        assert any(f"{kernel}_kernel" in call for call in calls)


@pytest.mark.parametrize("name", ["blocked", slow("pallas")])
def test_scratch_memory_of_forward_and_backward_is_linear_in_the_length(problem, implementation, name):
    def scratch_per_token(length):
        compiled = jax.jit(lambda case: case.solve(implementation(name))).lower(problem(length, batch=1)).compile()
        return compiled.memory_analysis().temp_size_in_bytes / length

    assert np.all(np.diff([scratch_per_token(length) for length in (512, 2560, 5120)]) <= 0)


def test_the_hopper_kernel_takes_no_axis_of_the_callers_mesh_for_one_of_its_grid(problem, implementation, monkeypatch):
    """Such an index is lowered from the device's number, which the kernel has no use for."""
    dialect = importlib.import_module("jax.experimental.mosaic.gpu.launch_context")
    monkeypatch.setattr(dialect.LaunchContext, "device_id", lambda self: pytest.fail("the kernel asked for its device"))
    device = AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="cuda")
    mesh = AbstractMesh((2, 2, 2), ("batch", "head", "block"), (AxisType.Auto,) * 3, abstract_device=device)
    attend = jax.shard_map(
        implementation("mosaic"), mesh=mesh, in_specs=P("batch"), out_specs=(P("batch"), P()), check_vma=False
    )
    with use_abstract_mesh(mesh):
        traced = jax.jit(lambda case: case.solve(attend)).trace(problem(128, batch=4, dtype="bfloat16"))
        assert "key_kernel" in traced.lower(lowering_platforms=("cuda",)).as_text()
