"""Folders in Hugging Face's format, written here tensor by tensor. test_loading_parity.py compares logits."""

import fnmatch
import json
import shutil

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxntp
from jaxntp.config import MeshConfig
from jaxntp.data import load_tokenizer
from jaxntp.data.tokenizers.training import train_tokenizer
from jaxntp.errors import UserError
from jaxntp.hardware.mesh import build_mesh, param_shardings
from jaxntp.hf.export_tokenizer import write_tokenizer
from jaxntp.runs.model_loader import load_sharded

SETTINGS = {
    "model_type": "llama",
    "vocab_size": 20,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
LAYER = {
    "input_layernorm": (8,),
    "post_attention_layernorm": (8,),
    "self_attn.q_proj": (8, 8),
    "self_attn.k_proj": (4, 8),
    "self_attn.v_proj": (4, 8),
    "self_attn.o_proj": (8, 8),
    "mlp.gate_proj": (12, 8),
    "mlp.up_proj": (12, 8),
    "mlp.down_proj": (8, 12),
}
SHAPES = {"embed_tokens": (20, 8), "norm": (8,)} | {f"layers.{i}.{k}": v for i in (0, 1) for k, v in LAYER.items()}
RNG = np.random.default_rng(0)
TENSORS = {f"model.{name}.weight": RNG.normal(size=shape).astype(jnp.bfloat16) for name, shape in SHAPES.items()}


def write(folder, tensors=TENSORS, *, shards=1, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SETTINGS | settings))
    homes = {
        name: f"part-{i % shards}.safetensors" if shards > 1 else "model.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(homes.values()):
        save_file({name: tensor for name, tensor in tensors.items() if homes[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def assert_holds_the_tensors(params):
    second_key_head = TENSORS["model.layers.1.self_attn.k_proj.weight"][2:].astype(np.float32)
    np.testing.assert_array_equal(np.asarray(params["layers"]["attention"]["key"])[1, :, 1], second_key_head.T)
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype(np.float32)}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub's client: one repository, and a cache that shows what was downloaded."""
    repository, cache = tmp_path / "repository", tmp_path / "commit"

    def download(repo_id, *, allow_patterns, **options):
        if repo_id != "owner/model":
            raise OSError("404 Client Error")
        cache.mkdir(exist_ok=True)
        for file in repository.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return repository, cache


@pytest.mark.parametrize("shards", [1, 3])
def test_bfloat16_tensors_arrive_exactly_in_float32(tmp_path, shards):
    assert_holds_the_tensors(jaxntp.load(write(tmp_path, shards=shards)).params)


def test_weights_go_straight_to_their_shards(tmp_path):
    mesh = MeshConfig(fsdp=2, tensor=2)
    params = load_sharded(write(tmp_path), lambda model: param_shardings(model, build_mesh(mesh, model))).params
    assert_holds_the_tensors(params)
    assert params["layers"]["mlp"]["up"].addressable_shards[0].data.shape == (2, 4, 6)


def test_bare_names_old_buffers_and_a_copy_of_a_tied_head_are_accepted(tmp_path):
    tensors = {name.removeprefix("model."): tensor for name, tensor in TENSORS.items()}
    tensors |= {"layers.0.self_attn.rotary_emb.inv_freq": np.ones(1), "lm_head.weight": tensors["embed_tokens.weight"]}
    assert_holds_the_tensors(jaxntp.load(write(tmp_path, tensors)).params)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "prefix", ["_orig_mod.", "module.", "module._orig_mod.module.", "model.", "_forward_module.net._orig_mod."]
)
def test_wrappers_prefixes_on_every_weight_are_dropped(tmp_path, prefix, tied):
    tensors = TENSORS if tied else TENSORS | {"lm_head.weight": np.ones((20, 8), np.float32)}
    wrapped = {prefix + name: tensor for name, tensor in tensors.items()}
    assert_holds_the_tensors(jaxntp.load(write(tmp_path, wrapped, shards=2, tie_word_embeddings=tied)).params)


def test_a_wrapper_around_each_layer_is_dropped(tmp_path):
    wrapped = {name.replace(".mlp.", "._orig_mod.mlp."): tensor for name, tensor in TENSORS.items()}
    assert_holds_the_tensors(jaxntp.load(write(tmp_path, wrapped)).params)


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("with_base", "files"),
    [
        (True, ["adapter_config.json", "adapter_model.safetensors"]),
        (False, ["adapter_config.json", "adapter_model.safetensors"]),
        (True, ["adapter_model.safetensors"]),
        (True, ["adapter_model.bin"]),
    ],
)
def test_an_adapter_is_refused_with_the_way_to_merge_it(hub, on_hub, with_base, files):
    repository, cache = hub
    (write(repository) if with_base else repository).mkdir(exist_ok=True)
    for file in files:
        (repository / file).write_text("{}")
    with pytest.raises(UserError, match=rf"adapter \({files[0]}\).*merge_and_unload"):
        jaxntp.load("owner/model" if on_hub else repository)
    if "adapter_config.json" in files:
        assert not list(cache.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("change", "settings", "named"),
    [
        ({"model.norm.weight": None}, {}, "lack model.norm.weight"),
        ({}, {"tie_word_embeddings": False}, "lack lm_head.weight"),
        ({}, {"num_hidden_layers": 10**9}, "1000000000 layers"),
        ({}, {"num_hidden_layers": 1}, "hold model.layers.1."),
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(2)}, {}, "q_norm"),
        ({"model.layers.1.mlp.up_proj.weight": np.ones((8, 12))}, {}, r"up_proj.weight has shape \(8, 12\)"),
        ({"model.layers.1.mlp.up_proj.weight": np.ones((12, 8), np.int8)}, {}, "I8.*quantized"),
        ({"model.layers.0.self_attn.o_proj.bias": np.ones(8)}, {"attention_bias": True}, "attention_bias"),
        ({"lm_head.weight": np.ones((20, 8))}, {}, "tie_word_embeddings"),
        ({"module.model.norm.weight": np.ones(8)}, {}, "both .*module.model.norm.weight"),
        ({"model.layers.0.self_attn.q_proj.lora_A.default.weight": np.ones((2, 8))}, {}, "LoRA.*merge_and_unload"),
    ],
)
def test_tensors_that_are_not_the_configs_are_refused_by_name(tmp_path, change, settings, named):
    tensors = {name: tensor for name, tensor in (TENSORS | change).items() if tensor is not None}
    with pytest.raises(UserError, match=named):
        jaxntp.load(write(tmp_path, tensors, **settings))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", "{", "config.json is damaged"),
        ("config.json", "[]", "no JSON object"),
        ("part-1.safetensors", "version https://git-lfs", "part-1.safetensors is damaged"),
        ("part-1.safetensors", None, "part-1.safetensors is missing"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../a.safetensors"}}', "beside it"),
        ("model.safetensors.index.json", None, "pytorch_model.bin"),
    ],
)
def test_a_broken_or_absent_file_is_named(tmp_path, file, content, message):
    (write(tmp_path, shards=2) / file).unlink()
    if content is not None:
        (tmp_path / file).write_text(content)
    with pytest.raises(UserError, match=message):
        jaxntp.load(tmp_path)


def test_a_row_longer_than_the_sliding_window_is_refused(tmp_path):
    model = jaxntp.load(write(tmp_path, model_type="mistral", sliding_window=4))
    with pytest.raises(UserError, match="at most 4 tokens"):
        model.logits([1, 2, 3, 4, 5])


def test_without_a_tokenizer_ids_work_and_text_says_why_not(tmp_path):
    model = jaxntp.load(write(tmp_path))
    assert jaxntp.audit_causality(model.logits, 20, 4).causal
    with pytest.raises(UserError, match=r"no tokenizer\.json"):
        model.sample("a")


def test_a_tokenizer_with_ids_past_the_embedding_is_not_used(tmp_path):
    write_tokenizer(load_tokenizer("bytes"), write(tmp_path), 8)
    with pytest.raises(UserError, match=r"258 tokens.*20 rows"):
        jaxntp.load(tmp_path).tokenizer.encode("a")


def test_only_the_files_in_use_are_downloaded(hub):
    repository, cache = hub
    needed = {file.name for file in write(repository, shards=2).iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "README.md"):
        (repository / name).touch()
    assert_holds_the_tensors(jaxntp.load("owner/model").params)
    assert {file.name for file in cache.iterdir()} == needed


def test_a_hub_model_with_only_a_sentencepiece_file_brings_its_added_tokens(hub):
    repository = write(hub[0], TENSORS | {"model.embed_tokens.weight": np.zeros((300, 8), np.float32)}, vocab_size=300)
    (repository / "tokenizer.model").write_bytes(train_tokenizer(["some text to learn"], 270).model)
    (repository / "added_tokens.json").write_text('{"<|end|>": 299}')
    (repository / "special_tokens_map.json").write_text('{"eos_token": "<|end|>"}')
    tokenizer = jaxntp.load("owner/model").tokenizer
    assert (tokenizer.eos_id, tokenizer.encode("<|end|>")) == (299, [299])


def test_a_refused_config_downloads_no_weights(hub):
    repository, cache = hub
    write(repository, model_type="gemma")
    with pytest.raises(UserError, match=r"owner/model.*gemma"):
        jaxntp.load("owner/model")
    assert [file.name for file in cache.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("runs/defualt", "runs/defualt does not exist"),
        ("defualt", "defualt does not exist"),
        ("./owner/model", "does not exist"),
        ("runs", "not a folder that holds a run"),
        ("owner/other", "not a folder here.*404"),
    ],
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(hub, tmp_path, name, message):
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match=message):
        jaxntp.load(name)


def test_tied_weights_may_be_stored_as_the_head_alone(tmp_path):
    as_head = {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in TENSORS.items()}
    first, second = (jaxntp.load(write(tmp_path / name, each)) for name, each in (("a", TENSORS), ("b", as_head)))
    np.testing.assert_array_equal(first.logits([1, 2, 3]), second.logits([1, 2, 3]))


def test_a_pad_token_beyond_the_embedding_is_dropped_and_sampling_stops_at_any_listed_end(tmp_path):
    import tokenizers

    words = {f"w{number}": number for number in range(19)} | {"</s>": 19}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    backend.add_special_tokens(["[PAD]"])
    backend.save(str(write(tmp_path) / "tokenizer.json"))
    drawn = jaxntp.load(tmp_path).sample("w1", tokens=8, temperature=2).split()
    assert len(drawn) > 3 and drawn[3] not in drawn[:3]
    stopping = jaxntp.load(write(tmp_path, eos_token_id=[19, words[drawn[3]]]))
    assert stopping.sample("w1", tokens=8, temperature=2).split() == drawn[:3]
