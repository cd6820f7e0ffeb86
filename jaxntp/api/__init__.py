"""The functions of `jaxntp.__all__` that the commands call. Each returns what its command prints with `--json`."""
