"""Logits against transformers', for models that it saved and models that we exported."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxntp
from jaxntp.config import ModelConfig
from jaxntp.data import load_tokenizer
from jaxntp.hf.export import export
from jaxntp.runs.language_model import LanguageModel

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(258, size=(2, 40))
SIZES = {"vocab_size": 258, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "rope_theta": 500_000.0}
SCALED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 8.0, "rope_theta": 100.0}
LLAMA_3 = SIZES | {"intermediate_size": 48, "rope_parameters": SCALED | {"original_max_position_embeddings": 100}}
NEOX = SIZES | {"intermediate_size": 48, "num_attention_heads": 2}
TEXT = "The capital of France is Paris.\n\ndef add(a, b):\n    return a + b  # 加法 🙂\n" * 4


def their_logits(model, ids):
    import torch
    import transformers

    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not (Path(model).exists() and report["unexpected_keys"])
    with torch.no_grad():
        return theirs(torch.tensor(ids)).logits.numpy()


@pytest.mark.parametrize(
    ("kind", "settings", "dtype", "shard_size"),
    [
        ("llama", LLAMA, "float32", "1GB"),
        ("llama", LLAMA | {"head_dim": 12, "tie_word_embeddings": True, "rms_norm_eps": 0.01}, "bfloat16", "20KB"),
        ("mistral", LLAMA | {"sliding_window": IDS.shape[1]}, "float16", "1GB"),
        ("qwen2", LLAMA, "float32", "1GB"),
        ("llama", LLAMA_3, "float32", "1GB"),
        ("qwen3", LLAMA | {"head_dim": 16, "tie_word_embeddings": True}, "bfloat16", "1GB"),
        ("gpt_neox", NEOX, "float16", "20KB"),
        (
            "gpt_neox",
            NEOX | {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 0.5},
            "float32",
            "1GB",
        ),
        ("gpt_neox", NEOX | {"hidden_act": "gelu_fast", "tie_word_embeddings": True}, "float32", "1GB"),
        ("gpt2", SIZES, "float32", "1GB"),
        ("gpt2", SIZES | {"n_inner": 40, "tie_word_embeddings": False}, "bfloat16", "20KB"),
    ],
)
def test_a_random_model_that_transformers_saved_gives_its_logits(tmp_path, kind, settings, dtype, shard_size):
    import torch
    import transformers

    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    theirs.to(getattr(torch, dtype)).save_pretrained(tmp_path, max_shard_size=shard_size)
    np.testing.assert_allclose(jaxntp.load(tmp_path).logits(IDS), their_logits(tmp_path, IDS), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("kind", "settings"), [("llama", LLAMA), ("gpt2", SIZES), ("gpt_neox", NEOX)])
def test_weights_saved_from_a_compiled_data_parallel_model_give_its_logits(tmp_path, kind, settings):
    import torch
    import transformers
    from safetensors.torch import save_file

    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    with torch.no_grad():
        expected = theirs(torch.tensor(IDS)).logits.numpy()
    wrapped = torch.nn.DataParallel(torch.compile(theirs, backend="eager")).state_dict()
    assert all(name.startswith("module._orig_mod.") for name in wrapped)
    theirs.config.save_pretrained(tmp_path)
    save_file({name: tensor.clone() for name, tensor in wrapped.items()}, tmp_path / "model.safetensors")
    np.testing.assert_allclose(jaxntp.load(tmp_path).logits(IDS), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_heads": 2, "rope_base": 500_000},
        {"head_dim": 12, "qkv_bias": True, "tie_embeddings": False, "norm_eps": 0.01},
        {"rope_base": 100, "rope_stretch": 8, "rope_kept_wavelength": 12.5, "rope_stretched_wavelength": 99.5},
        {"qk_norm": True, "kv_heads": 2, "head_dim": 12},
        {
            "block": "gpt2",
            "positions": "rotary",
            "parallel_residual": True,
            "rope_share": 0.5,
            "activation": "gelu_exact",
        },
        {"block": "gpt2", "positions": "rotary", "kv_heads": 2, "output_bias": False, "tie_embeddings": False},
        {"block": "gpt2"},
        {"block": "gpt2", "kv_heads": 2, "qkv_bias": False, "tie_embeddings": False, "mlp_width": 40},
    ],
)
def test_transformers_gives_an_exported_model_our_logits(tmp_path, random_params, settings):
    import transformers

    config = ModelConfig(width=32, vocab_size=260, **settings).resolved(40)
    ours = LanguageModel(config, random_params(config), load_tokenizer("bytes"), 40)
    np.testing.assert_allclose(their_logits(export(ours, tmp_path), IDS), ours.logits(IDS), rtol=0, atol=1e-4)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.encode(TEXT + "e\u0301") == [256, *(TEXT + "e\u0301").encode()]


@pytest.mark.parametrize("hub_id", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def test_a_published_model_gives_transformers_ids_and_logits(hub_id):
    import transformers

    ours = jaxntp.load(hub_id)
    ids = ours.tokenizer.encode(TEXT)
    assert ids == transformers.AutoTokenizer.from_pretrained(hub_id).encode(TEXT, add_special_tokens=False)
    difference = np.abs(ours.logits([ids]) - their_logits(hub_id, [ids])).max()
    print(f"{hub_id}: the largest difference over {len(ids)} tokens is {difference:.1e}")
    assert difference < 1e-3


def test_pythia_gives_transformers_ids_and_losses():
    """Single logits cannot be compared: transformers' own move by 0.02 between float32 and float64."""
    import transformers
    from scipy.special import log_softmax

    hub_id = "EleutherAI/pythia-70m"
    ours = jaxntp.load(hub_id)
    ids = ours.tokenizer.encode(TEXT)
    assert ids == transformers.AutoTokenizer.from_pretrained(hub_id).encode(TEXT, add_special_tokens=False)
    both = [log_softmax(np.float64(logits[0]), -1) for logits in (ours.logits([ids]), their_logits(hub_id, [ids]))]
    losses = [-each[np.arange(len(ids) - 1), ids[1:]].mean() for each in both]
    print(f"{hub_id}: losses {losses}, largest difference {np.abs(both[0] - both[1]).max():.1e}")
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


@pytest.mark.parametrize("kind", ["GPT2", "GPTNeoX", "Qwen2"])
def test_a_vocabulary_with_merges_gives_transformers_ids(tmp_path, kind):
    import tokenizers
    import transformers

    text = TEXT + "It'S 2024, cafe\u0301  <|endoftext|> x<|tool|>"
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([text] * 3, vocab_size=330, special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save_model(str(tmp_path))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|tool|>": trained.get_vocab_size()}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": f"{kind}Tokenizer"}))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    assert load_tokenizer(tmp_path).encode(text) == expected


def test_loading_imports_neither_torch_nor_transformers():
    script = "import sys, jaxntp; jaxntp.load('distilbert/distilgpt2'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"safetensors", "torch", "transformers"} & set(modules) == {"safetensors"}
