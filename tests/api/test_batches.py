import jax
import numpy as np
import pytest

import jaxntp
from jaxntp.training import run as training


@pytest.mark.parametrize("overrides", [{"train.seed": 3}, {"train.steps": None, "train.epochs": 0.5}])
def test_batches_are_what_the_step_of_a_run_receives(overrides, configure, texts, tmp_path, monkeypatch):
    config, received = configure({"data.train": None, "mesh.data": 2, **overrides}), []
    run_steps = training.run_steps

    def with_a_step_that_only_listens(step, *args, **options):
        def listen(state, batch):
            received.append(jax.device_get(batch))
            return state, {"train/loss": np.float32(1), "train/tokens": np.int32(1)}

        return run_steps(listen, *args, **options | {"evaluate": lambda *_: {}, "save": lambda _: None})

    monkeypatch.setattr(training, "run_steps", with_a_step_that_only_listens)
    steps = jaxntp.train(config, tmp_path / "run", documents=texts).config.train.steps
    batch_at = jaxntp.batches(config, iter(texts))
    assert len(received) == steps > 3
    for step in reversed(range(steps)):
        jax.tree.map(np.testing.assert_array_equal, batch_at(step), received[step])
    with pytest.raises(jaxntp.UserError, match="step is -1"):
        batch_at(-1)
