from pathlib import Path

import pytest


def test_it_installs_once_for_each_source(sandbox):
    url = "git+https://example.com/jaxntp.git@abc"
    for source in ([], [], ["--source", url], ["--source", url], []):
        assert sandbox.run("gpu.sh", "--venv", "env", *source, "--", "train").returncode == 0
    checkout = f"{Path(__file__).parents[2]}[cuda]"
    assert [call[-1] for call in sandbox.calls("pip")] == [checkout, f"jaxntp[cuda] @ {url}", checkout]


def test_the_chosen_gpus_and_the_exit_status_are_passed_on(sandbox):
    assert sandbox.run("gpu.sh", "--venv=env", "--gpus=1,3", "--", "train", JAXNTP_DOES="exit 2").returncode == 2
    assert sandbox.calls("settings") == [["cuda,cpu", "", "1,3"]]


@pytest.mark.parametrize(("lack", "message"), [("NO_GPU", "finds no GPU"), ("PYTHON_IS_OLD", "PYTHON=python3.12")])
def test_an_unfit_machine_is_refused_before_installing(sandbox, lack, message):
    result = sandbox.run("gpu.sh", "--venv=env", "--", "train", **{lack: "1"})
    assert (result.returncode, sandbox.calls("pip")) == (2, [])
    assert message in result.stderr


@pytest.mark.parametrize(
    ("gpus", "options", "extra"),
    [
        ("580.65.06, 7.5\\n580.65.06, 10.0", [], "[cuda]"),
        ("575.57.08, 9.0", [], "[cuda12]"),
        ("580.65.06, 9.0\\n580.65.06, 7.0", [], "[cuda12]"),
        ('Field "compute_cap" is not a valid field to query.', [], "[cuda12]"),
        ("535.183.01, 9.0", ["--cuda=13"], "[cuda]"),
    ],
)
def test_an_old_driver_or_gpu_gets_cuda_12(sandbox, gpus, options, extra):
    assert sandbox.run("gpu.sh", "--venv=env", *options, "--", "train", GPUS=gpus).returncode == 0
    assert sandbox.calls("pip")[0][-1].endswith(extra)


def test_another_cuda_replaces_the_plugin_that_is_there(sandbox):
    sandbox.run("gpu.sh", "--venv=env", "--", "train")
    (sandbox.folder / "env/lib/python3.12/site-packages/jax_cuda13_plugin").mkdir(parents=True)
    sandbox.run("gpu.sh", "--venv=env", "--cuda=12", "--", "train")
    _, removed, added = sandbox.calls("pip")
    assert {"uninstall", "jax-cuda13-plugin", "jax-cuda13-pjrt"} <= set(removed) and added[-1].endswith("[cuda12]")


@pytest.mark.parametrize("script", ["gpu.sh", "slurm.sh"])
def test_doctor_may_fall_back_to_the_cpu_and_say_why(sandbox, script):
    assert sandbox.run(script, "--venv=env", "--", "doctor").returncode == 0
    assert sandbox.calls("settings") == [["", "", ""]]
