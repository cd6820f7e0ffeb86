"""A model's loss on text, during a run and after it: `jaxntp eval`."""
