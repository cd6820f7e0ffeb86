"""The norms that the step logs, against NumPy and against a loop that uses only the public functions."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxntp
from jaxntp import bounds, norms
from jaxntp.config import Config, DataConfig, MeshConfig, ModelConfig, TrainConfig
from jaxntp.hardware.mesh import build_mesh, param_shardings, place_batch, replicated
from jaxntp.model.execution import Execution
from jaxntp.training.from_config import init_state, make_step
from jaxntp.training.tracking import init_tracking, track

ROWS, LENGTH, LOGITS = 100, 8, np.array([1.5, 40], np.float32)
SHAPE = {"layers": 2, "heads": 2, "width": 8, "vocab_size": 16, "mlp_width": 4}


def config_of(block):
    train = TrainConfig(steps=3, batch_size=4, warmup_steps=0, learning_rate=0.05)
    return Config(ModelConfig(block, **SHAPE).resolved(LENGTH), DataConfig(seq_len=LENGTH), train)


def tracked(params, config, steps=1):
    def run(params):
        def step(state, _):
            return track(state, params, LOGITS, config, ROWS)

        return jax.tree.map(lambda x: x[-1], jax.lax.scan(step, init_tracking(params, config.model), length=steps)[1])

    return jax.device_get(jax.jit(run)(params))


def numpy_weight_norms(params, order):
    """B_l, a matrix at a time."""
    result = []
    for layer in range(2):
        own = jax.tree.map(lambda weight, layer=layer: weight[layer].astype(np.float64), params["layers"])
        first, second = (
            np.diag(own[name]["gain"]) if name in own else np.eye(8) for name in ("attention_norm", "mlp_norm")
        )
        matrices = [first @ own["attention"][name][:, head] for name in ("query", "key", "value") for head in (0, 1)]
        matrices += [second @ own["mlp"][name] for name in ("gate", "up") if name in own["mlp"]]
        matrices += [*own["attention"]["output"], own["mlp"]["down"]]
        result.append(max(np.linalg.norm(matrix, order) for matrix in matrices))
    return result


@pytest.mark.parametrize("block", ["paper", "llama", "gpt2"])
def test_both_products_match_numpys_norms_in_the_float64_formula(block, random_params):
    config = config_of(block)
    params = random_params(config.model, scale=1.0)
    metrics = tracked(params, config, steps=200)
    sizes = {"heads": 2, "width": 8, "vocab_size": 16, "rows": ROWS, "length": LENGTH, "head_norm": 1}
    for suffix, order in (("_spectral_estimate", 2), ("", "fro")):
        setting = bounds.Setting(weight_norms=numpy_weight_norms(params, order), max_logits=LOGITS, **sizes)
        np.testing.assert_allclose(metrics[f"norms/B{suffix}"], setting.weight_norms, rtol=1e-5)
        assert metrics[f"norms/log_s_L{suffix}"] == pytest.approx(sum(bounds.log_block_lipschitz(setting)), rel=1e-5)
    assert metrics["norms/tau"] == pytest.approx(bounds.tau(setting), rel=1e-5)
    whole = np.linalg.norm(params["layers"]["attention"]["query"].reshape(2, -1), axis=1)
    np.testing.assert_allclose(metrics["norms/frobenius/attention/query"], whole, rtol=1e-5)


def test_zero_weights_give_products_of_one(random_params):
    config = config_of("llama")
    metrics = tracked(random_params(config.model, scale=0.0), config)
    assert metrics["norms/log_s_L"] == metrics["norms/log_s_L_spectral_estimate"] == metrics["norms/tau"] == 0


@pytest.mark.slow
def test_the_estimate_is_the_same_on_a_mesh_and_no_matrix_is_gathered_for_it(random_params):
    config = config_of("llama")
    params, mesh = random_params(config.model), build_mesh(MeshConfig(1, 2, 2), config.model)
    sharded, whole = jax.device_put(params, param_shardings(config.model, mesh)), replicated(mesh)
    state = jax.jit(functools.partial(init_tracking, model=config.model), out_shardings=whole)(sharded)
    step = jax.jit(lambda state, params: track(state, params, LOGITS, config, ROWS), out_shardings=whole)
    compiled = step.lower(state, sharded).compile()
    for name, value in tracked(params, config).items():
        np.testing.assert_allclose(compiled(state, sharded)[1][name], value, rtol=1e-5)
    gathered = re.findall(r"f32\[([\d,]*)\]\S* all-gather", compiled.as_text())
    largest_vectors = max(vectors.size for vectors in state.values())
    assert gathered and all(np.prod([int(size) for size in shape.split(",")]) <= largest_vectors for shape in gathered)


class OutsideModel(nn.Module):
    """The paper's decoder as somebody else might write it. It returns logits and each layer's C."""

    @nn.compact
    def __call__(self, x):
        def weight(name, *shape):
            return self.param(name, nn.initializers.zeros, shape)

        norm, max_logits = nn.LayerNorm(1e-5, use_bias=False, use_scale=False), []
        for layer in range(2):
            q, k, v = (
                jnp.einsum("bld,dhk->blhk", x, weight(f"{name}{layer}", 8, 2, width))
                for name, width in (("query", 4), ("key", 4), ("value", 8))
            )
            mixed, max_logit = jaxntp.flash_attention(q, k, v, implementation="reference")
            x = norm(x + jnp.einsum("blhk,hkd->bld", mixed, weight(f"output{layer}", 2, 8, 8)))
            x = norm(x + nn.relu(x @ weight(f"up{layer}", 8, 4)) @ weight(f"down{layer}", 4, 8))
            max_logits.append(max_logit)
        return x @ weight("head", 16, 8).T, jnp.stack(max_logits)


@pytest.mark.slow
def test_a_plain_flax_loop_gets_our_log_s_l_from_the_public_functions(random_batch):
    config, batch = config_of("paper"), random_batch([[LENGTH]] * 4, LENGTH, 16)
    mesh = build_mesh(MeshConfig(1), config.model)
    our_step, ours = (
        make_step(config, Execution("reference", mesh=mesh), microbatch=4, rows=ROWS),
        init_state(config, mesh),
    )

    start = jax.tree.map(np.array, ours.params)
    stacks = start["layers"]["attention"] | start["layers"]["mlp"]
    params = {f"{name}{layer}": stack[layer] for name, stack in stacks.items() for layer in (0, 1)}
    params["head"] = start["head"]["output"]
    angles = np.arange(LENGTH)[:, None] / 1e4 ** (np.arange(4) / 4)
    x = start["embed"]["tokens"][batch["inputs"]] + np.stack([np.sin(angles), np.cos(angles)], -1).reshape(LENGTH, 8)
    per_head = {"query*": (0, 2), "key*": (0, 2), "value*": (0, 2), "output*": (1, 2)}
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(optax.cosine_decay_schedule(0.05, 3, 0.01), 0.9, 0.99, weight_decay=0.1),
        norms.track_norms(matrix_axes=per_head, spectral=False),
    )

    def loss(params):
        logits, max_logits = OutsideModel().apply({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean(), max_logits

    @jax.jit
    def their_step(params, state):
        gradient, max_logits = jax.grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(gradient, state, params)
        frobenius = norms.read_norms(state)["frobenius"]
        weight_norms = [jnp.hstack([frobenius[f"{name}{layer}"] for name in stacks]).max() for layer in (0, 1)]
        product = norms.log_lipschitz_product(weight_norms, max_logits, heads=2, rows=ROWS, length=LENGTH, width=8)
        return optax.apply_updates(params, updates), state, product

    state, products = optimizer.init(params), set()
    for _ in range(3):
        ours, metrics = our_step(ours, place_batch(batch, mesh))
        params, state, product = their_step(params, state)
        np.testing.assert_allclose(product, metrics["norms/log_s_L"], rtol=1e-5)
        products.add(round(float(product), 2))
    assert len(products) == 3
