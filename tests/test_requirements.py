"""What setup.cfg asks for on machines other than this one."""

import configparser
import importlib.metadata
import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

SETUP = configparser.ConfigParser()
SETUP.read(Path(__file__).parents[1] / "setup.cfg")
REQUIRED = {each.name: each for each in map(Requirement, SETUP["options"]["install_requires"].strip().splitlines())}


@pytest.mark.parametrize(
    ("system", "machine", "python", "has_wheel"),
    [
        ("linux", "x86_64", "3.11", True),
        ("linux", "x86_64", "3.14", True),
        ("darwin", "arm64", "3.13", True),
        ("win32", "AMD64", "3.12", True),
        ("linux", "aarch64", "3.12", False),
        ("linux", "x86_64", "3.15", False),
    ],
)
def test_constriction_is_required_exactly_where_it_has_a_wheel(system, machine, python, has_wheel):
    machine = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    assert REQUIRED["constriction"].marker.evaluate(machine) == has_wheel


@pytest.mark.parametrize(("extra", "plugin"), [("cuda", "jax-cuda13-plugin"), ("cuda12", "jax-cuda12-plugin")])
def test_each_cuda_extra_brings_its_plugin(extra, plugin):
    (asked,) = Requirement(SETUP["options.extras_require"][extra].strip()).extras
    offered = map(Requirement, importlib.metadata.requires("jax"))
    assert plugin in [each.name for each in offered if each.marker and each.marker.evaluate({"extra": asked})]


@pytest.mark.parametrize("extra", ["tpu", "cuda", "cuda12"])
def test_no_accelerator_extra_lets_pip_try_an_unsupported_jax(extra):
    assert Requirement(SETUP["options.extras_require"][extra].strip()).specifier == REQUIRED["jax"].specifier


def test_no_allowed_protobuf_is_older_than_the_code_that_tfds_imports():
    """Generated code refuses to load in an older runtime."""
    (schema,) = (file for file in importlib.metadata.files("tensorflow-metadata") if file.name == "schema_pb2.py")
    (lowest,) = REQUIRED["protobuf"].specifier
    assert Version(lowest.version) >= Version(re.search(r"Protobuf Python Version: (\S+)", schema.read_text())[1])
