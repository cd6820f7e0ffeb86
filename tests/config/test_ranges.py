"""A key's annotation is its check, also in a config that is built directly."""

import math
import re

import numpy as np
import pytest

from jaxntp.config import ConstraintsConfig, DataConfig, MeshConfig, TrainConfig
from jaxntp.errors import UserError


@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        (TrainConfig, "beta2", 1, "train.beta2 is 1; it must be a number of at least 0 and below 1."),
        (TrainConfig, "seed", -1, "train.seed is -1; it must be a whole number from 0 to 2,147,483,647."),
        (TrainConfig, "batch_size", 2.5, "train.batch_size is 2.5; it must be a whole number above 0."),
        (TrainConfig, "batch_size", None, "train.batch_size is None; it must be a whole number above 0."),
        (TrainConfig, "learning_rate", "1e-3", "train.learning_rate is '1e-3'; it must be a number above 0."),
        (TrainConfig, "eps", math.inf, "train.eps is inf; it must be a finite number, above 0."),
        (TrainConfig, "schedule", "linear", "train.schedule cannot be 'linear'. It must be one of cosine, wsd."),
        (DataConfig, "packing", "pad", "data.packing cannot be 'pad'. It must be one of pack, truncate."),
        (DataConfig, "test_share", 0.6, "data.test_share is 0.6; it must be a number above 0 and at most 0.5."),
        (MeshConfig, "fsdp", True, "mesh.fsdp is True; it must be a whole number above 0."),
        (ConstraintsConfig, "spectral", 0.0, "constraints.spectral is 0.0; it must be a number from 1e-12 to 1e+12."),
    ],
)
def test_a_value_outside_its_range_is_refused_by_name(section, key, value, message):
    with pytest.raises(UserError, match=f"^{re.escape(message)}$"):
        section(**{key: value})


def test_the_ends_of_a_closed_range_and_numpys_numbers_are_allowed():
    config = TrainConfig(beta1=0, decay_share=1, steps=np.int64(5), learning_rate=np.float32(0.5), clip_norm=None)
    assert (config.beta1, config.decay_share, config.steps, config.learning_rate) == (0, 1, 5, 0.5)
