"""Checks before a run: `jaxntp doctor` examines this machine, and `jaxntp plan` says what a run needs."""
