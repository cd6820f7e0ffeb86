"""Somebody else's training loop can use the norms and the attention without loading what our own needs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HEAVY = {
    *("grain", "tensorflow", "tensorflow_datasets", "array_record", "pyarrow", "pandas", "pydantic"),
    *("sentencepiece", "tokenizers", "huggingface_hub", "safetensors", "transformers", "torch", "constriction"),
    *("matplotlib", "PIL", "tensorboardX", "orbax", "tensorstore", "flax"),
}
PROGRAM = """
import sys
import jax.numpy as jnp
import jaxntp, jaxntp.norms
from jaxntp.kernels import flax_attention

q = jnp.ones((1, 8, 2, 4))
jaxntp.norms.spectral_norms(q, stacked=2)
jaxntp.norms.read_norms(jaxntp.norms.track_norms(stacked=2).init(q))
for implementation in ("auto", "pallas"):
    jaxntp.flash_attention(q, q, q, implementation=implementation)
flax_attention(q, q, q, mask=jnp.tri(8))
print(*{name.partition(".")[0] for name in sys.modules})
"""


def test_the_norms_and_the_attention_load_no_data_plotting_or_checkpoint_library():
    loaded = set(
        subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[1], text=True).split()
    )
    assert "optax" in loaded and loaded & HEAVY == set()


@pytest.mark.parametrize("start", ["jaxntp.configure", "jaxntp.prepare", "import jaxntp.cli.train"])
def test_a_bucket_is_opened_with_fsspec_even_where_tensorflow_is_installed(start, tmp_path):
    """One switch serves all of epath's schemes. With gs://, a failure of this test would ask Google for credentials."""
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    program = f"""
import sys; sys.path.append({str(tmp_path)!r})
import fsspec.implementations.memory, jaxntp
from etils import epath
fsspec.register_implementation("s3", fsspec.implementations.memory.MemoryFileSystem, clobber=True)
{start}
assert not epath.Path("s3://bucket/absent").exists()
"""
    environment = {name: value for name, value in os.environ.items() if name != "EPATH_USE_TF"}
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], env=environment, check=True)
