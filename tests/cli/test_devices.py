"""Where commands keep compiled programs. Real processes join over loopback."""

import os
import socket
import subprocess
import sys

import pytest

PROGRAM = """
import argparse, jax
from jaxntp.cli import devices

parser = argparse.ArgumentParser()
devices.add_cluster_flags(parser)
devices.set_up_process(parser.parse_args())
print(jax.config.values["jax_compilation_cache_dir"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("caches", "kept"), [("a", True), ("aa", True), ("ab", False)])
def test_a_job_keeps_compiled_programs_if_it_is_one_process_or_its_hosts_share_the_cache(caches, kept, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", str(len(caches))
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM, *job, "--process-id", str(host)],
            env=environment | {"JAXNTP_CACHE": str(tmp_path / cache)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for host, cache in enumerate(caches)
    ]
    printed = [process.communicate(timeout=300)[0].strip() for process in processes]
    assert printed == [str(tmp_path / "a/compiled") if kept else "None"] * len(caches)
    assert not any(tmp_path.glob("*/compiled/*"))
