"""Train a model and a loss of your own, then sample from the model and prove an interval for its test loss.

Run it as `python examples/own_model.py [FOLDER]`. Running it again resumes.
"""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxntp


class GatedConvolution(nn.Module):
    """Predicts each token from the few before it. jaxntp asks only for this call, and for logits."""

    vocab_size: int
    width: int = 64
    window: int = 8

    @nn.compact
    def __call__(self, ids: jax.Array, segment_ids: jax.Array, positions: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocab_size, self.width)(ids)
        # A row may hold several documents. `positions` restarts in each, so this hides the one before.
        earlier = [jnp.roll(x, back, axis=1) * (positions >= back)[..., None] for back in range(self.window)]
        x += nn.glu(nn.Dense(2 * self.width)(jnp.concatenate(earlier, axis=-1)))
        return nn.Dense(self.vocab_size)(nn.LayerNorm()(x))


def with_z_loss(logits: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    """One value for each token. The test loss and the interval stay those of plain cross-entropy."""
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return cross_entropy + 1e-3 * jax.nn.logsumexp(logits, axis=-1) ** 2


def main(folder: str = "runs/own-model") -> None:
    texts = [f"{a} plus {b} is {a + b}." for a in range(40) for b in range(40)]
    settings = {"data.tokenizer": "bytes", "data.seq_len": 32, "data.test_share": 0.2, "train.steps": 100}
    model = GatedConvolution(vocab_size=258)  # 256 bytes, a begin token and an end token
    jaxntp.train(jaxntp.configure(overrides=settings), folder, documents=texts, model=model, loss=with_z_loss)

    run = jaxntp.open_run(folder, model=model)  # a run stores weights, and no code
    print(run.model.sample("12 plus", temperature=0))
    summary = run.summary or {}  # None until the last step
    print(summary["headline"]["statement"])
    assert summary["headline"]["upper"] < summary["unigram_loss"]


if __name__ == "__main__":
    main(*sys.argv[1:])
