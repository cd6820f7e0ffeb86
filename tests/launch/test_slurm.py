import pytest


def test_there_is_a_task_for_each_gpu_and_the_users_options_win(sandbox):
    options = ["--nodes", "2", "--gpus-per-node", "h100:4", "--cpus-per-task=12", "--comment=a b"]
    sandbox.run("slurm.sh", "--venv=env", *options, "--", "train", "minintp-4")
    (sbatch,), (srun,) = sandbox.calls("sbatch"), sandbox.calls("srun")
    assert {"--nodes=2", "--gpus-per-node=h100:4", "--ntasks-per-node=4", "--comment=a b"} <= set(sbatch)
    assert "--cpus-per-task=12" in srun
    assert srun[-5:] == [f"{sandbox.folder}/env/bin/jaxntp", "train", "--cluster", "slurm", "minintp-4"]


@pytest.mark.parametrize(
    ("does", "restarts_so_far", "status", "requeued"),
    [
        ("exit 143", 2, 0, True),
        ("exit 143", 3, 143, False),
        ("kill -s TERM $BATCH_SHELL; exit 143", 0, 143, False),
        ("exit 130", 0, 130, False),
        ("exit 2", 0, 2, False),
        ("exit 0", 0, 0, False),
    ],
)
def test_only_a_job_that_saved_at_its_time_limit_is_requeued(sandbox, does, restarts_so_far, status, requeued):
    job = {"JAXNTP_DOES": does, "SLURM_RESTART_COUNT": str(restarts_so_far)}
    sandbox.run("slurm.sh", "--venv=env", "--restarts=3", "--", "train", **job)
    assert sandbox.calls("job") == [[str(status)]]
    assert sandbox.calls("scontrol") == [["requeue", "77"]] * requeued


def test_cpus_per_gpu_takes_the_place_of_the_default_for_each_task(sandbox):
    assert sandbox.run("slurm.sh", "--venv=env", "--cpus-per-gpu=12", "--", "train").returncode == 0
    assert sandbox.calls("job") == [["0"]]
    assert not any("--cpus-per-task" in word for word in sandbox.calls("srun")[0])


def test_a_command_for_one_process_is_one_task_with_all_the_gpus(sandbox):
    sandbox.run("slurm.sh", "--venv=env", "--gpus-per-node=4", "--", "sample", "model")
    assert {"--gpus-per-node=4", "--ntasks-per-node=1"} <= set(sandbox.calls("sbatch")[0])
