"""`.ci/compile-for-tpu` when pip fails. The stand-in for pip installs nothing, so libtpu is never loaded."""

import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("fails_on", "says", "lowered"),
    [
        ("[tpu]", "ERROR: No matching distribution found for libtpu", True),
        ("[tpu]", "ERROR: ResolutionImpossible", True),
        (".[tpu]", "ERROR: jaxntp and libtpu have conflicting dependencies", False),
    ],
)
def test_the_step_is_only_lowered_if_libtpu_is_the_cause_whatever_pip_says(sandbox, fails_on, says, lowered):
    shutil.copytree(ROOT / ".ci", sandbox.folder / ".ci")
    shutil.copy(ROOT / "setup.cfg", sandbox.folder)
    (programs := sandbox.folder / ".venv/bin").mkdir(parents=True)
    for name in ("make", "pytest"):
        (programs / name).write_text(f'#!/bin/sh\nrecord {name} "$@"\n')
        (programs / name).chmod(0o755)
    path = f"{programs}:{sandbox.environment['PATH']}"
    result = sandbox.run(sandbox.folder / ".ci/compile-for-tpu", PATH=path, PIP_FAILS_ON=fails_on, PIP_SAYS=says)
    assert says in result.stderr and result.returncode == (0 if lowered else 1)
    assert ("NOT COMPILED" in result.stdout) == bool(sandbox.calls("pytest")) == lowered
