"""The launchers run for real, against the stand-ins in fakes/: nothing here reaches a cloud or a scheduler."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LAUNCH = HERE.parents[1] / "launch"


class Sandbox:
    """A folder in which the stand-ins keep their state and record how they were called."""

    awkward = ("two  words", "it's", '"quoted"', "$(touch hit)", "`touch hit`", "a\nb\n", "", "*", "\\&;#~!", "é中")

    def __init__(self, folder):
        self.folder = folder
        (folder / "calls").mkdir()
        self.environment = {
            "PATH": f"{HERE / 'fakes'}:/usr/bin:/bin",
            "HOME": os.fspath(folder),
            "TMPDIR": os.fspath(folder),
            "SANDBOX": os.fspath(folder),
            "FAKES": os.fspath(HERE / "fakes"),
            "JAXNTP_POLL_SECONDS": "0",
            "JAXNTP_PATIENCE_POLLS": "5",
        }

    def start(self, script, *words, **environment):
        """In a process group of its own, like a command typed at a terminal."""
        return subprocess.Popen(
            ["env", "--default-signal", LAUNCH / script, *words],
            cwd=self.folder,
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def finish(self, process):
        try:
            stdout, stderr = process.communicate(timeout=120)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        assert not list(self.folder.rglob("hit")), "a shell ran a user's argument"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, script, *words, **environment):
        return self.finish(self.start(script, *words, **environment))

    def calls(self, program):
        """The arguments of each call, oldest first."""
        files = sorted((self.folder / "calls").glob(f"{program}.*"))
        return [file.read_text("utf-8").split("\0")[:-1] for file in files]

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)
