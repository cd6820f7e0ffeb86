"""The checks of `gpu_check`, on whichever device JAX offers."""

from __future__ import annotations

import contextlib
import io
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import sentencepiece
from etils import epath

from benchmarks.ours import default_step
from jaxntp.batch import whole_rows
from jaxntp.config import Config, DataConfig, MeshConfig, ModelConfig, TrainConfig
from jaxntp.kernels.candidates import candidates
from jaxntp.kernels.forward_backward import Shape
from jaxntp.kernels.race import race
from jaxntp.runs import checkpoints
from jaxntp.training.loop import run_steps
from jaxntp.training.mesh import place_batch
from jaxntp.training.step import init_state

SHAPES = (
    Shape(3, 1000, 4, 2, 64, 64, "bfloat16"),
    Shape(3, 129, 2, 2, 128, 128, "bfloat16"),
    Shape(3, 511, 2, 1, 32, 96, "float32"),
)
RUN = Config(
    ModelConfig(layers=4, heads=4, width=256, vocab_size=1024),
    DataConfig(seq_len=256),
    TrainConfig(steps=300, batch_size=32, learning_rate=2e-3, eval_every=0, save_every=0),
    MeshConfig(1),
)


def kernel(name: str, shapes: tuple[Shape, ...] = SHAPES) -> dict[str, str]:
    """The verdict on each of the back end's tile sizes, at shapes that `jaxntp doctor` does not try by default."""
    verdicts, device = {}, jax.devices()[0]
    for shape in shapes:
        label = " ".join(f"{key}={value}" for key, value in shape._asdict().items())
        names, left_out = candidates(name, shape, device, max_logit=False)
        verdicts |= {f"{each} {label}": f"not offered: {cause}" for each, cause in left_out.items()}
        for each, trial in race(names, shape, device, afresh=True).items():
            verdicts[f"{each} {label}"] = f"FAILED: {trial.fault}" if trial.fault else "matches the reference"
    return verdicts


def training(config: Config = RUN, files: str = "*.py") -> dict[str, Any]:
    """Our loop and checkpoints on the standard library. The model must beat the unigram one on unseen files."""
    config = config.resolved(rows=1)
    texts = [file.read_text("utf-8") for file in sorted(Path(sysconfig.get_path("stdlib")).glob(files))]
    tokenizer = _tokenizer(texts[1::8], config.model.vocabulary)
    test = np.concatenate(tokenizer.encode(texts[::8]), dtype=np.int32)
    train = np.concatenate(tokenizer.encode([text for index, text in enumerate(texts) if index % 8]), dtype=np.int32)
    step, mesh = default_step(config)

    def batch(tokens: np.ndarray, seed: int) -> Any:
        starts = np.random.default_rng(seed).integers(len(tokens) - config.data.seq_len, size=config.train.batch_size)
        return whole_rows(tokens[starts[:, None] + np.arange(config.data.seq_len + 1)])

    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(checkpoints.CheckpointWriter(epath.Path(folder), keep=1)) as writer:
            state = run_steps(
                step,
                init_state(config, mesh),
                lambda number: place_batch(batch(train, number), mesh),
                config.train,
                record=lambda row, _: rows.append(row),
                evaluate=lambda state, last: {},
                save=lambda state: writer.save(int(state.step), {"params": state.params}),
                should_stop=lambda: False,
            )
        restored = checkpoints.restore_newest(epath.Path(folder), {"params": state.params})
    assert restored is not None
    unseen = batch(test, 0)
    test_loss = float(step(state._replace(**restored[1]), place_batch(unseen, mesh))[1]["train/loss"])
    counts = np.bincount(train, minlength=config.model.vocabulary) + 1
    unigram_loss = float(np.log(counts.sum() / counts)[unseen["targets"]].mean())
    return {
        "passed": test_loss < unigram_loss,
        "test_loss": test_loss,
        "unigram_loss": unigram_loss,
        **{name: rows[-1][name] for name in ("step", "train/loss", "norms/B", "norms/C")},
    }


def _tokenizer(texts: list[str], size: int) -> sentencepiece.SentencePieceProcessor:
    model = io.BytesIO()
    lines = (line for text in texts for line in text.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=size, model_type="bpe", minloglevel=2
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
