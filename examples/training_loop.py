"""A whole training loop on jaxntp's core, with no run folder and no data layer: python examples/training_loop.py

Fork it. The model may be any Linen module, the loss any function of the logits, and the optimizer any of optax's.
"""

import jax
import numpy as np
import optax

import jaxntp
from jaxntp.batch import Batch, whole_rows
from jaxntp.config import ModelConfig
from jaxntp.model.loss import cross_entropy
from jaxntp.model.sharding import make_mesh
from jaxntp.training.step import init_state, make_step

STEPS, BATCH_SIZE, LENGTH, SEED = 100, 16, 32, 0

# The data are the bytes of a multiplication table, of which every tenth line is held out.
lines = np.random.default_rng(SEED).permutation([f"{a} times {b} is {a * b}.\n" for a in range(40) for b in range(40)])
train_ids, test_ids = (
    np.frombuffer("".join(part).encode(), np.uint8).astype(np.int32)
    for part in (np.delete(lines, np.s_[::10]), lines[::10])
)


def batch_at(ids: np.ndarray, number: int) -> Batch:
    """Random windows of the text. They depend only on the seed and the step, so a restart sees the same ones."""
    starts = np.random.default_rng([SEED, number]).integers(len(ids) - LENGTH, size=(BATCH_SIZE, 1))
    return whole_rows(ids[starts + np.arange(LENGTH + 1)])


def loss(logits: jax.Array, batch: Batch) -> jax.Array:
    """One value for each token: cross-entropy, and a z-loss that keeps the logits from drifting."""
    return cross_entropy(logits, batch) + 1e-4 * jax.nn.logsumexp(logits, axis=-1) ** 2


model = jaxntp.Decoder(ModelConfig(layers=2, heads=2, width=32, vocab_size=256))
schedule = optax.warmup_cosine_decay_schedule(0.0, 1e-2, warmup_steps=10, decay_steps=STEPS)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

# A copy of the model on each device. make_mesh(fsdp=4) or make_mesh(tensor=2) would split the weights.
state = init_state(model, optimizer, make_mesh(), length=LENGTH, seed=SEED)
step = make_step(model, loss, optimizer, state, seed=SEED)

for number in range(STEPS):
    state, metrics = step(state, batch_at(train_ids, number))
    if (number + 1) % 20 == 0:
        norm = metrics["norms/frobenius/embed/tokens"]
        print(f"step {number + 1:3}  loss {metrics['train/loss']:.3f}  norm of the embedding {norm:.2f}")

test = batch_at(test_ids, 0)
logits = jax.jit(model.apply)({"params": state.params}, test["inputs"], test["segment_ids"], test["positions"])
test_loss = float(cross_entropy(logits, test).mean())

# What the same bytes cost a model that knows only how often each occurs.
frequencies = np.bincount(train_ids, minlength=256) / len(train_ids)
unigram_loss = -np.log(frequencies[test["targets"]]).mean()
print(f"test loss {test_loss:.3f} nats a byte, against {unigram_loss:.3f} by byte frequencies")
assert test_loss < unigram_loss / 2
