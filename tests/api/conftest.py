import json
from pathlib import Path

import pytest

import jaxntp


@pytest.fixture(scope="session")
def configure(tiny_settings):
    """The config of `tiny_run`, under overrides."""
    base = dict(word.split("=") for word in tiny_settings) | {"mesh.data": 1}
    return lambda overrides=None: jaxntp.configure(None, base | (overrides or {}))


@pytest.fixture(scope="session")
def texts(configure):
    """The documents of `tiny_run`."""
    return [json.loads(line)["text"] for line in Path(configure().data.train[0]).read_text().splitlines()]
