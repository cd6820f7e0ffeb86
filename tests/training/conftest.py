import os
import subprocess
import sys

import pytest


@pytest.fixture
def start():
    """Start `jaxntp WORDS...` as a real process, with `devices` CPU devices. Whatever is left running is killed."""
    started = []

    def launch(*words, devices=1, prefix=(), **variables):
        environment = os.environ | {
            "JAX_NUM_CPU_DEVICES": str(devices),
            **{name: str(value) for name, value in variables.items()},
        }
        command = [*prefix, sys.executable, "-m", "jaxntp", *map(str, words)]
        started.append(subprocess.Popen(command, env=environment, stdout=-1, stderr=-1, text=True))
        return started[-1]

    yield launch
    for process in started:
        with process:
            process.kill()


@pytest.fixture(scope="session")
def wait_for():
    """Poll until `condition()` holds, failing if `process` ends first."""

    def wait(process, condition):
        while not condition():
            try:
                process.wait(0.002)
            except subprocess.TimeoutExpired:
                continue
            pytest.fail(f"the process ended first:\n{process.communicate()[1]}")

    return wait
