import json
import os
import subprocess
import sys

import pytest

from jaxntp.hardware.accelerators import ACCELERATORS, Accelerator
from jaxntp.kernels import blocked, tpu
from jaxntp.model.decoder import count_params
from jaxntp.preflight import doctor, installation

TINY = (
    "model.layers=1",
    "model.width=16",
    "model.heads=2",
    "model.vocab_size=256",
    "data.seq_len=16",
    "mesh.data=2",
    "train.learning_rate=0.006",
)
H100 = "NVIDIA H100 80GB HBM3, 580.82.07, 9.0"
CUDA_13 = {"jax-cuda13-plugin": "0.12.1"}


@pytest.fixture(autouse=True)
def nvidia_smi(tmp_path, monkeypatch):
    """Until this is called there is none. It answers a query with the fields asked for, and refuses those it lacks."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("JAXNTP_CACHE", str(tmp_path / "cache"))
    for name in ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)

    def install(*gpus, failure=None):
        (tmp_path / "nvidia-smi").write_text(
            f"""#!{sys.executable}
import sys
if {failure!r}:
    print({failure!r})
    sys.exit(9)
assert sys.argv[2] == "--format=csv,noheader"
for gpu in {gpus!r}:
    known = dict(zip(("name", "driver_version", "compute_cap"), gpu.split(", ")))
    fields = sys.argv[1].removeprefix("--query-gpu=").split(",")
    if not known.keys() >= set(fields):
        print("Field is not a valid field to query.")
        sys.exit(2)
    print(", ".join(known[field] for field in fields))
"""
        )
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.mark.slow
def test_a_healthy_machine_has_every_kernel_timed_and_learns_with_an_mfu_by_its_peak(command, monkeypatch):
    monkeypatch.setitem(ACCELERATORS, "cpu", Accelerator(1e9, 1))
    status, out, _ = command("doctor", *TINY, "--json")
    report = json.loads(out)
    assert (status, report["healthy"], report["problems"]) == (0, True, [])
    assert report["versions"]["jax"] == sys.modules["jax"].__version__
    trials = {trial["name"]: trial["milliseconds"] for trial in report["attention"]["trials"]}
    assert {"blocked", "tpu:128", "splash:128"} <= trials.keys() and list(trials.values()) == sorted(trials.values())
    assert ("triton:32" in trials) != ("triton" in report["attention"]["left_out"])
    steps = report["steps"]
    assert steps["last_loss"] < steps["first_loss"] - 0.5
    # Four 16 x 16 projections, three 16 x 64 and the 256 x 16 head; a query sees 8.5 keys, twice over 16 channels.
    flops = 6 * (4 * 256 + 3 * 1024 + 4096 + 8.5 * 2 * 16)
    assert steps["mfu"] == pytest.approx(steps["tokens_per_second"] * flops / 2e9)


@pytest.mark.slow
def test_the_table_names_a_wrong_kernel_and_an_idle_gpu_and_the_steps_still_run(command, monkeypatch, nvidia_smi):
    nvidia_smi(H100)
    monkeypatch.setattr(tpu, "attend", lambda inputs, tile, scale: blocked.attend(inputs._replace(segment_ids=None)))
    status, out, _ = command("doctor", *TINY)
    assert status == 1 and "No problem" not in out
    for words in (
        "tpu:128 attention kernel was rejected, because its output differs",
        "JAX is not using it",
        "unknown for this device",
    ):
        assert words in out


@pytest.mark.parametrize(
    ("gpus", "installed", "variables", "remedy"),
    [
        ([H100], {}, {}, "pip install 'jax[cuda13]'"),
        (["NVIDIA A100-SXM4-40GB, 550.54.15, 8.0"], {}, {}, "pip install 'jax[cuda12]'"),
        ([H100, "Tesla V100-SXM2-16GB, 580.82.07, 7.0"], CUDA_13, {}, "too old for CUDA 13"),
        (["Tesla T4, 470.82.01"], {}, {}, "version 525 or later"),
        ([H100], CUDA_13 | {"jax-cuda12-plugin": "0.12.1"}, {}, "clash"),
        ([H100], {"jax-cuda12-plugin": "0.10.2"}, {}, "--upgrade 'jax[cuda12]'"),
        ([H100], CUDA_13, {"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS is cpu"),
        ([H100], CUDA_13, {"CUDA_VISIBLE_DEVICES": ""}, "hides every GPU"),
        ([H100], CUDA_13, {"LD_LIBRARY_PATH": "/usr/local/cuda/lib64"}, "Try without it"),
        ([H100], CUDA_13, {}, "JAX_PLATFORMS=cuda python"),
    ],
)
def test_each_cause_of_an_idle_gpu_has_its_remedy(nvidia_smi, monkeypatch, gpus, installed, variables, remedy):
    nvidia_smi(*gpus)
    for name, value in ({"JAX_PLATFORMS": ""} | variables).items():
        monkeypatch.setenv(name, value)
    assert remedy in installation.unused_gpu({"jaxlib": "0.12.1"} | installed)


def test_steps_that_run_out_of_memory_are_a_finding_beside_the_rest(command, monkeypatch):
    def exhausted(*_, **__):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1024 bytes.")

    monkeypatch.setattr(doctor, "init_state", exhausted)
    status, out, _ = command("doctor", *TINY, "--json")
    report = json.loads(out)
    assert (status, report["steps"]) == (1, None) and report["attention"]["trials"]
    assert "lower train.microbatch_size" in report["problems"][0]


def test_a_setting_changes_doctors_own_model_and_a_preset_replaces_it():
    own = doctor.trial_config(None, ["train.batch_size=8"], "gpu", 4).resolved(1)
    assert (count_params(own.model), own.train.batch_size) == (124_439_808, 8)
    assert doctor.trial_config(None, [], "cpu", 1).model == doctor.trial_config("minintp-7", [], "gpu", 4).model


def test_a_driver_that_does_not_answer_is_quoted(nvidia_smi):
    nvidia_smi(failure="Failed to initialize NVML: Driver/library version mismatch")
    assert "version mismatch" in installation.unused_gpu({})


def test_a_jax_that_cannot_start_is_a_finding_and_no_traceback():
    words = [sys.executable, "-m", "jaxntp", "doctor", "--json"]
    done = subprocess.run(words, env=os.environ | {"JAX_PLATFORMS": "cuda"}, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["devices"]) == (1, None) and "JAX does not start" in report["problems"][0]
