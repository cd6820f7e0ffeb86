"""Proved intervals for a model's loss: `jaxntp certify` and `jaxntp compare`."""
