import jax
import jax.numpy as jnp
import pytest

from jaxntp.config.loading import load_config
from jaxntp.hardware.memory import activation_bytes, choose_microbatch, choose_speedups, estimate_memory
from jaxntp.hardware.mesh import abstract_mesh
from jaxntp.kernels.forward_backward import RESIDUALS
from jaxntp.model import decoder
from jaxntp.model.execution import Execution
from jaxntp.model.matmul import MATMULS
from jaxntp.model.speedups import Speedups

GIB = 2**30
DIFFERENCE = [(1, (3, 2)), (-1, (3, 1)), (-1, (2, 2)), (1, (2, 1))]
"""Of (layers, rows): it leaves what one more layer keeps of one more row."""


def fitted(platform, devices, memory, preset, *overrides):
    config = load_config(preset, overrides).resolved(10**6)
    mesh = abstract_mesh(config.mesh, config.model, devices, one_host=False)
    execution = type("Described", (Execution,), {"platform": platform})(dtype=jnp.bfloat16, mesh=mesh)
    microbatch = choose_microbatch(config, execution, memory)
    return config, choose_speedups(config, execution, microbatch, memory), microbatch // execution.row_shards, execution


@pytest.mark.parametrize(
    ("devices", "gib", "settings", "saved", "rows"),
    [
        (8, 59, ["llama-1b"], (RESIDUALS, MATMULS), 8),
        (8, 59, ["llama-1b", "train.microbatch_size=128"], (RESIDUALS,), 16),
        (256, 15.75, ["llama-7b"], (RESIDUALS,), 1),
        (256, 15.75, ["llama-7b", "train.microbatch_size=512"], (), 2),
        (256, 11, ["llama-7b"], (), 1),
    ],
)
def test_remat_keeps_what_the_memory_has_room_for(devices, gib, settings, saved, rows):
    config, speedups, chosen, execution = fitted("gpu", devices, int(gib * GIB), *settings)
    assert (speedups.saved, chosen, speedups.unroll) == (saved, rows, MATMULS in saved)
    assert estimate_memory(config.model, execution, rows * config.data.seq_len, speedups) < gib * GIB


def test_a_step_that_barely_fits_spends_nothing_on_speed():
    _, speedups, rows, _ = fitted("gpu", 256, 9 * GIB, "llama-7b")
    assert (rows, speedups.saved, speedups.unroll, speedups.hold_head) == (1, (), False, False)
    assert speedups.logits_per_chunk == Speedups().logits_per_chunk


@pytest.mark.parametrize(
    ("platform", "settings", "unrolled"),
    [
        ("gpu", [None], True),
        ("gpu", [None, "model.unroll=false"], False),
        ("gpu", [None, "model.layers=100"], False),
        ("tpu", ["minintp-7"], False),
        ("tpu", ["minintp-7", "model.unroll=true"], True),
        ("cpu", ["minintp-7"], False),
    ],
)
def test_layers_are_unrolled_where_it_pays_unless_the_config_says(platform, settings, unrolled):
    assert fitted(platform, 1, None, *settings)[1].unroll == unrolled


@pytest.mark.parametrize("block", ["paper", "llama", "gpt2", "gpt2 model.norm_place=post model.activation=swiglu"])
@pytest.mark.parametrize("saved", [(), (RESIDUALS,), (RESIDUALS, MATMULS)], ids=str)
def test_the_estimate_for_a_layer_and_a_token_is_what_jax_keeps_under_remat(block, saved):
    execution = Execution(dtype=jnp.bfloat16)

    def kept_and_estimated(layers, rows):
        shape = [*f"model.block={block}".split(), f"model.layers={layers}", "model.kv_heads=2", "model.remat=true"]
        model, ids = load_config(None, shape).model.resolved(8), jnp.zeros((rows, 8), jnp.int32)

        module = decoder.Decoder(model, "blocked", jnp.bfloat16, Speedups(saved=saved))

        def backward(params):
            return jax.vjp(lambda params: module.hidden_states(params, ids)[0], params)[1]

        kept = jax.tree.leaves(jax.eval_shape(backward, decoder.param_shapes(model)))
        return jnp.array(
            [sum(x.size * x.dtype.itemsize for x in kept), rows * 8 * activation_bytes(model, execution, saved)]
        )

    kept, estimated = sum(sign * kept_and_estimated(*size) for sign, size in DIFFERENCE)
    assert kept == estimated > 0
