import json
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

from jaxntp.config import ModelConfig
from jaxntp.config.model import BLOCKS
from jaxntp.errors import UserError
from jaxntp.runs import compressed
from jaxntp.runs.compressed import Compressed, Quantized, Tensor


def random_model(block="llama", width=16, spread=2.0, rank=2, **features):
    config, rng = ModelConfig(block, 2, 2, width, 40, mlp_width=24, **features).resolved(8), np.random.default_rng(0)

    def part(*shape):
        levels = rng.laplace(0, spread, shape).round().clip(-127, 127).astype(np.int8)
        return Quantized(levels, rng.uniform(0.01, 0.1, shape[0]).astype(np.float16))

    tensors = {}
    for name, (stack, rows, columns) in compressed.stack_shapes(config).items():
        own = rank * (rows > 1)
        tensors[name] = Tensor(part(stack, rows, columns), part(stack, rows, own), part(stack, own, columns))
    return Compressed(config, 8, tensors)


@pytest.mark.parametrize("block", ["llama", "gpt2", "paper"])
@pytest.mark.parametrize("spread", [0.0, 0.2, 200.0])
def test_a_file_gives_back_the_architecture_and_every_weight_bit_for_bit(block, spread):
    model = random_model(block, spread=spread)
    decoded = compressed.decode(compressed.encode(model))
    assert (decoded.config.resolved(8), decoded.context) == (model.config, 8)
    jax.tree.map(np.testing.assert_array_equal, decoded.params(), model.params())


def header_of(content):
    return zlib.decompress(content[7 : 7 + int.from_bytes(content[5:7], "little")])


def test_a_plain_blocks_header_is_the_first_releases_byte_for_byte():
    stored = (Path(__file__).parent / "weights-format-1.bin").read_bytes()
    assert header_of(compressed.encode(compressed.decode(stored))) == header_of(stored)


@pytest.mark.parametrize("block", ["llama", "gpt2", "paper"])
def test_the_header_gains_only_the_features_that_differ_from_the_blocks(block):
    features = {"norm": "rms", "norm_place": "post", "activation": "gelu", "positions": "learned", "mlp_bias": True}
    model, plain = random_model(block, **features), compressed.encode(random_model(block))
    content = compressed.encode(model)
    keys, before = (json.loads(header_of(each))["model"].keys() for each in (content, plain))
    assert len(before) == 13
    assert keys - before == {key for key, value in features.items() if value != getattr(BLOCKS[block], key)}
    assert compressed.decode(content).config.resolved(8) == model.config


@pytest.mark.parametrize(("key", "value"), [("shiny", True), ("activation", "shiny")])
def test_a_header_with_a_feature_of_a_later_release_is_refused_by_name(key, value):
    settings = json.loads(header_of(compressed.encode(random_model())))
    header = zlib.compress(json.dumps(settings | {"model": settings["model"] | {key: value}}).encode())
    with pytest.raises(UserError, match=r"shiny.*Upgrade"):
        compressed.decode(b"JNTP\x01" + len(header).to_bytes(2, "little") + header)


def test_a_weight_is_its_dense_part_plus_its_factors_and_a_gain_is_about_one():
    model = random_model()
    dense, left, right = (part.levels[1] * float(part.steps[1]) for part in model.tensors["layers/attention/output"])
    layers = model.params()["layers"]
    np.testing.assert_allclose(layers["attention"]["output"][1], (dense + left @ right).reshape(2, 8, 16), atol=1e-6)
    gain = model.tensors["layers/mlp_norm/gain"].dense
    np.testing.assert_allclose(layers["mlp_norm"]["gain"][0], 1 + gain.levels[0, 0] * float(gain.steps[0]), atol=1e-6)


def test_the_file_is_just_above_the_entropy_of_its_levels():
    model = random_model(width=256, rank=0)
    matrices = [levels for tensor in model.tensors.values() for levels in tensor.dense.levels]
    entropy = sum(each.size * stats.entropy(np.unique(each, return_counts=True)[1], base=2) for each in matrices) / 8
    assert entropy < len(compressed.encode(model)) < 1.01 * entropy


def test_a_newer_a_foreign_and_a_cut_file_are_refused_by_name():
    content = compressed.encode(random_model())
    for changed, message in [
        (content[:4] + b"\x02" + content[5:], "format_version 2"),
        (b"PK" + content, "does not hold compressed weights"),
        (content[:40], "damaged"),
        (content[:200], "damaged"),
        (content[:-99] + bytes([content[-99] ^ 1]) + content[-98:], "damaged"),
    ]:
        with pytest.raises(UserError, match=message):
            compressed.decode(changed)


def test_a_stored_file_of_format_1_still_decodes_to_its_levels():
    stored = compressed.decode((Path(__file__).parent / "weights-format-1.bin").read_bytes())
    levels = [part.levels.ravel() for tensor in stored.tensors.values() for part in tensor]
    assert all(list(each) == [index**2 % 7 - 2 for index in range(len(each))] for each in levels)
    assert stored.params()["head"]["norm"]["gain"][:3].tolist() == [0.5, 0.75, 1.5]
