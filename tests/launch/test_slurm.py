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


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ("", "TERM@300"),
        *((f"--time={unlimited}", "TERM@300") for unlimited in ("0", "0-0", "UNLIMITED", "infinite", "-1")),
        *((f"--time={long}", "TERM@300") for long in ("20", "19:01", "08:09:09", "1-0", "0-1", "0-0:20")),
        *((f"--time={four}", "TERM@60") for four in ("4", "04:00", "3:09", "0:240", "00:04:00", "0-0:4", "0-0:03:01")),
        ("--time=60 --time=8", "TERM@120"),
        ("--time=60 --time-min=8", "TERM@120"),
        ("--time=60 --signal=R:TERM@900", "R:TERM@900"),
        ("--time=2", None),
        ("--time=0:30", None),
    ],
)
def test_the_warning_comes_after_the_job_has_worked_in_each_of_slurms_time_formats(sandbox, options, warning):
    """sbatch(1): minutes, minutes:seconds, hours:minutes:seconds, days-hours[:minutes[:seconds]]; rounded up."""
    result = sandbox.run("slurm.sh", "--dry-run", *options.split(), "--", "train")
    signals = [word.removeprefix("--signal=") for word in result.stdout.split() if word.startswith("--signal=")]
    assert (result.returncode, signals) == (0, [warning] if warning else [])
    assert ("not requeued" in result.stderr) == (warning is None)


def test_a_limit_from_sbatchs_environment_counts_too(sandbox):
    assert "--signal=TERM@60 " in sandbox.run("slurm.sh", "--dry-run", "--", "train", SBATCH_TIMELIMIT="4").stdout


@pytest.mark.parametrize(("seconds", "requeued"), [(300, False), (3600, True)])
def test_a_job_that_the_partitions_limit_stops_as_it_starts_is_not_requeued(sandbox, seconds, requeued):
    times = {"SLURM_JOB_START_TIME": "1000", "SLURM_JOB_END_TIME": str(1000 + seconds)}
    result = sandbox.run("slurm.sh", "--venv=env", "--", "train", JAXNTP_DOES="exit 143", **times)
    assert bool(sandbox.calls("scontrol")) == requeued != ("again with --time" in result.stderr)


def test_a_variable_passes_a_site_that_exports_none(sandbox):
    job = {"JAXNTP_DOES": 'record got "${USERS_A-}" "${USERS_B-}"', "USERS_A": "a", "USERS_B": "b"}
    sandbox.run("slurm.sh", "--venv=env", "--env=USERS_A", "--", "train", SBATCH_EXPORT="NONE", **job)
    assert sandbox.calls("got") == [["a", ""]] and "--export=ALL" in sandbox.calls("srun")[0]


def test_cpus_per_gpu_takes_the_place_of_the_default_for_each_task(sandbox):
    assert sandbox.run("slurm.sh", "--venv=env", "--cpus-per-gpu=12", "--", "train").returncode == 0
    assert sandbox.calls("job") == [["0"]]
    assert not any("--cpus-per-task" in word for word in sandbox.calls("srun")[0])


def test_a_command_for_one_process_is_one_task_with_all_the_gpus(sandbox):
    sandbox.run("slurm.sh", "--venv=env", "--gpus-per-node=4", "--", "sample", "model")
    assert {"--gpus-per-node=4", "--ntasks-per-node=1"} <= set(sandbox.calls("sbatch")[0])
