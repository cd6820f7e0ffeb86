import itertools
import os
import signal
import subprocess
import tarfile
import time

import pytest

POD = ("pod", "--zone", "here")
TRAIN = ("--type", "v5e-16", "--spot", "--", "train", "--out", "gs://bucket/run")
ONCE = "[[ -e ../once ]] && exit 0; touch ../once; "


def changes(sandbox):
    return [call[3] for call in sandbox.calls("gcloud") if call[3] in ("create", "delete")]


def exists(sandbox):
    return (sandbox.folder / "worker0").exists()


def then(states, status):
    """What a command does: once, on either worker, the slice goes through these states, and both exit."""
    return (
        '[[ -e $SANDBOX/done${PWD//\\//} ]] && exit 0; touch "$SANDBOX/done${PWD//\\//}"; '
        f'[[ $PWD == */worker1/* ]] || tr , "\\n" <<<"{states}" >"$SANDBOX/states"; exit {status}'
    )


def idling(sandbox, *options):
    process = sandbox.start("tpu.sh", "run", *POD, *options, *TRAIN, JAXNTP_DOES="idle")
    sandbox.wait_until(lambda: len(sandbox.calls("idle")) == 2)
    return process


def test_run_makes_the_slice_installs_and_trains_on_every_worker(sandbox):
    (sandbox.folder / "my run.yaml").write_text("the settings")
    options = ("--project=mine", "--keep", "--copy", "my run.yaml")
    result = sandbox.run("tpu.sh", "run", *POD, *options, *TRAIN, JAXNTP_DOES="cat m*")
    assert result.returncode == 0
    assert result.stdout.count("the settings") == 2
    assert "billed until you run" in result.stderr
    assert sandbox.calls("jaxntp") == [["train", "--cluster", "tpu", "--out", "gs://bucket/run"]] * 2
    assert all({"--zone=here", "--project=mine"} <= set(call) for call in sandbox.calls("gcloud"))
    (create,) = (call for call in sandbox.calls("gcloud") if "create" in call)
    assert {"--accelerator-type=v5litepod-16", "--runtime-version=v2-alpha-tpuv5-lite", "--spot"} <= set(create)
    source = sandbox.folder / "worker1/jaxntp-launch/source.tar.gz"
    assert f"jaxntp[tpu] @ file://{source}" in [call[-1] for call in sandbox.calls("uv")]
    with tarfile.open(source) as archive:
        assert {"setup.cfg", "jaxntp/cli/main.py", "configs/minintp-4.yaml"} <= set(archive.getnames())
    assert not list(sandbox.folder.glob("tmp.*"))


def test_every_worker_downloads_its_own_copy_from_a_bucket(sandbox):
    assert sandbox.run("tpu.sh", "run", *POD, "--copy", "gs://bucket/my corpus/", *TRAIN).returncode == 0
    downloads = [call[-2:] for call in sandbox.calls("gcloud") if call[:2] == ["storage", "cp"]]
    assert downloads == [["gs://bucket/my corpus", "files/"]] * 2


@pytest.mark.parametrize("words", [["--data", "gs://b/c"], ["--test-data=gs://b/c"], ["data.train=gs://b/*.jsonl"]])
def test_data_in_a_bucket_is_left_for_jaxntp_to_read(sandbox, words):
    assert sandbox.run("tpu.sh", "run", *POD, *TRAIN, *words).returncode == 0
    assert [call[-len(words) :] for call in sandbox.calls("jaxntp")] == [words] * 2


def test_variables_reach_the_command_again_on_a_slice_that_replaces_another(sandbox):
    does = 'record token "$HF_TOKEN"; ' + then("SUSPENDED SERVICE", 1)
    assert sandbox.run("tpu.sh", "run", *POD, "--env=HF_TOKEN=abc", *TRAIN, JAXNTP_DOES=does).returncode == 0
    assert sandbox.calls("token") == [["abc"]] * 4


def test_more_than_the_boot_disk_holds_is_refused_before_queueing(sandbox):
    (sandbox.folder / "corpus").mkdir()
    with (sandbox.folder / "corpus/tokens.bin").open("wb") as sparse:
        sparse.truncate(45 << 30)
    copies = ("--copy", "corpus", "--copy", "gs://bucket/more")
    result = sandbox.run("tpu.sh", "run", *POD, *copies, *TRAIN, BUCKET_BYTES=str(1000 << 30))
    assert (result.returncode, changes(sandbox)) == (2, [])
    assert "--copy brings 1045 GiB" in result.stderr


def test_output_that_would_go_with_the_slice_is_refused_before_queueing(sandbox):
    result = sandbox.run("tpu.sh", "run", *POD, "--type=v4-8", "--", "export", "gs://bucket/run", "--out", "model")
    assert (result.returncode, changes(sandbox)) == (2, [])
    assert "Add --keep" in result.stderr


@pytest.mark.parametrize(
    ("states", "status"),
    [
        ("UNREACHABLE,SUSPENDING SERVICE,SUSPENDING SERVICE,SUSPENDED SERVICE", 143),
        ("ACTIVE,ACTIVE,SUSPENDED SERVICE", 2),
        ("FAILED", 1),
        *((f"ACTIVE {node}", 2) for node in ("PREEMPTED", "TERMINATED", "STOPPED", "UNKNOWN")),
        *((f"ACTIVE {node}", 1) for node in ("REPAIRING", "NONE")),  # for longer than its patience
    ],
)
def test_a_lost_slice_is_made_again_without_using_up_restarts(sandbox, states, status):
    assert sandbox.run("tpu.sh", "run", *POD, "--restarts=0", *TRAIN, JAXNTP_DOES=then(states, status)).returncode == 0
    assert changes(sandbox) == ["create", "delete", "create", "delete"]
    assert len(sandbox.calls("jaxntp")) == 4


@pytest.mark.parametrize(
    "nodes", ["REPAIRING RESTARTING REIMAGING STOPPING STARTING", "HIDING HIDDEN UNHIDING STATE_UNSPECIFIED DELETING"]
)
def test_a_node_that_may_come_back_is_waited_for(sandbox, nodes):
    does = then(",".join(f"ACTIVE {node}" for node in (*nodes.split(), "READY")), 2)
    assert sandbox.run("tpu.sh", "run", *POD, "--restarts=0", *TRAIN, JAXNTP_DOES=does).returncode == 0
    assert (changes(sandbox), len(sandbox.calls("jaxntp"))) == (["create", "delete"], 4)


def test_a_replacement_that_is_refused_at_first_is_asked_for_again(sandbox):
    does = '[[ -e $SANDBOX/fail-create ]] || echo 2 >"$SANDBOX/fail-create"; ' + then("SUSPENDED SERVICE", 1)
    assert sandbox.run("tpu.sh", "run", *POD, *TRAIN, JAXNTP_DOES=does).returncode == 0
    assert changes(sandbox) == ["create", "delete", "create", "create", "create", "delete"]


@pytest.mark.parametrize(("does", "status", "starts"), [("exit 2", 2, 1), ("exit 1", 1, 2), (ONCE + "exit 1", 0, 2)])
def test_a_crash_is_retried_up_to_the_limit_and_a_mistake_never(sandbox, does, status, starts):
    assert sandbox.run("tpu.sh", "run", *POD, "--restarts=1", *TRAIN, JAXNTP_DOES=does).returncode == status
    assert len(sandbox.calls("jaxntp")) == 2 * starts
    assert changes(sandbox) == ["create", "delete"]


@pytest.mark.parametrize("states", ["", "SUSPENDING USER,SUSPENDED USER", "ACTIVE DELETING,DELETING,", "SUSPENDING,"])
def test_a_slice_that_somebody_deleted_is_not_made_again(sandbox, states):
    result = sandbox.run("tpu.sh", "run", *POD, *TRAIN, JAXNTP_DOES=then(states, 1))
    assert (result.returncode, changes(sandbox).count("create"), exists(sandbox)) == (2, 1, False)
    assert "has been deleted" in result.stderr


def test_a_request_that_fails_is_explained_and_not_repeated(sandbox):
    result = sandbox.run("tpu.sh", "run", *POD, *TRAIN, REQUEST_GOES="ACCEPTED,FAILED")
    assert (result.returncode, changes(sandbox)) == (2, ["create", "delete"])
    assert "failed: no capacity" in result.stderr


@pytest.mark.parametrize(
    ("failures", "environment", "status"),
    [
        ({}, {}, 0),
        ({"create": 1}, {}, 2),
        ({}, {"AFTER_CREATE": "exit 1"}, 0),
        ({}, {"AFTER_CREATE": "kill -s INT 0"}, 130),
        ({}, {"AFTER_CREATE": "echo 7 >fail-list"}, 0),
        ({"describe": 9}, {"REQUEST_GOES": "FAILED"}, 2),
        ({"scp": 99}, {}, 1),
        ({"ssh": 99}, {}, 1),
        ({"delete": 3}, {}, 0),
        ({}, {"JAXNTP_DOES": 'echo 99 >"$SANDBOX/fail-list"'}, 0),
    ],
)
def test_whatever_fails_no_slice_of_its_making_is_left(sandbox, failures, environment, status):
    for verb, count in failures.items():
        (sandbox.folder / f"fail-{verb}").write_text(str(count))
    result = sandbox.run("tpu.sh", "run", *POD, *TRAIN, **environment)
    assert (result.returncode, exists(sandbox)) == (status, False), result.stderr
    assert "billed" not in result.stderr and not list(sandbox.folder.glob("tmp.*"))


def test_a_slice_that_cannot_be_deleted_is_an_error_that_names_the_remedy(sandbox):
    (sandbox.folder / "fail-delete").write_text("5")
    result = sandbox.run("tpu.sh", "run", *POD, *TRAIN)
    assert (result.returncode, exists(sandbox)) == (1, True)
    assert subprocess.run(result.stderr.rpartition("you run: ")[2], shell=True, env=sandbox.environment).returncode == 0
    assert not exists(sandbox)


def test_a_slice_that_was_there_before_or_that_another_made_first_is_left_alone(sandbox):
    raced = sandbox.run("tpu.sh", "run", *POD, *TRAIN, BEFORE_CREATE="echo ACTIVE >states; mkdir worker0 worker1")
    after = sandbox.run("tpu.sh", "run", *POD, *TRAIN)
    assert (raced.returncode, after.returncode, changes(sandbox)) == (2, 0, ["create"])
    assert "billed until you run" in after.stderr


@pytest.mark.parametrize("action", [("create", "--type=v4-8"), ("run", *TRAIN)])
def test_a_request_that_is_interrupted_while_provisioning_is_deleted_once_it_can_be(sandbox, action):
    process = sandbox.start("tpu.sh", action[0], *POD, *action[1:], REQUEST_GOES="PROVISIONING")
    assert any("is PROVISIONING" in line for line in process.stderr)
    os.killpg(process.pid, signal.SIGINT)
    sandbox.wait_until(lambda: changes(sandbox).count("delete") > 6)
    os.killpg(process.pid, signal.SIGINT)
    (sandbox.folder / "next").write_text("ACTIVE\n")
    (sandbox.folder / "next").replace(sandbox.folder / "states")
    assert (sandbox.finish(process).returncode, exists(sandbox)) == (130, False)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM])
def test_a_signal_makes_the_command_save_and_deletes_the_slice_with_nobody_reading(sandbox, send, number):
    process = idling(sandbox)
    process.stdout.close()
    process.stderr.close()
    send(process.pid, number)
    assert (process.wait(120), exists(sandbox)) == (128 + number, False)
    assert sandbox.calls("signal") == [["INT"]] * 2


def test_a_burst_of_signals_does_not_cut_the_deletion_short(sandbox):
    process = idling(sandbox)
    for number in itertools.cycle([signal.SIGHUP, signal.SIGTERM, signal.SIGINT]):
        os.killpg(process.pid, number)
        time.sleep(0.001)
        if process.poll() is not None:
            break
    (sandbox.folder / "finish").touch()
    sandbox.finish(process)
    assert not exists(sandbox)


def test_a_closed_pipe_leaves_no_slice(sandbox):
    process = sandbox.start("tpu.sh", "run", *POD, *TRAIN)
    process.stdout.close()
    process.stderr.close()
    assert process.wait(120) and "create" in changes(sandbox) and not exists(sandbox)


def test_the_workers_delete_the_slice_of_a_launcher_that_was_killed(sandbox):
    sandbox.environment["JAXNTP_ABANDONED_SECONDS"] = "1"
    process = idling(sandbox)
    os.killpg(process.pid, signal.SIGKILL)
    sandbox.finish(process)
    assert exists(sandbox)
    (sandbox.folder / "finish").touch()
    sandbox.wait_until(lambda: not exists(sandbox))


def test_a_repeated_connection_does_not_repeat_the_command(sandbox):
    assert sandbox.run("tpu.sh", "run", *POD, *TRAIN, CONNECTIONS="2").returncode == 0
    assert len(sandbox.calls("jaxntp")) == 2


def test_ctrl_c_stops_the_command_on_every_worker_of_a_slice_that_is_kept(sandbox):
    process = idling(sandbox, "--keep")
    os.killpg(process.pid, signal.SIGINT)
    assert (sandbox.finish(process).returncode, exists(sandbox)) == (130, True)
    assert sandbox.calls("signal") == [["INT"]] * 2


def test_the_command_outlives_its_launcher_and_is_followed_again(sandbox):
    first = idling(sandbox, "--keep")
    os.killpg(first.pid, signal.SIGTERM)
    other = sandbox.run("tpu.sh", "run", *POD, *TRAIN, "train.seed=1")
    assert other.returncode == 2
    assert "Another jaxntp command is running" in other.stderr

    second = sandbox.start("tpu.sh", "run", *POD, *TRAIN)
    assert [second.stdout.readline() for _ in range(2)] == ["jaxntp speaks\n"] * 2
    (sandbox.folder / "finish").touch()
    assert sandbox.finish(second).returncode == 0
    sandbox.finish(first)
    assert len(sandbox.calls("jaxntp")) == 2


def test_each_action_works_alone(sandbox):
    url = "git+https://example.com/jaxntp.git@abc"
    for action, *options in (
        ["create", "--type=v4-16"],
        ["create"],
        ["install", "--source", url],
        ["stop"],
        ["delete"],
        ["delete"],
    ):
        assert sandbox.run("tpu.sh", action, *POD, *options).returncode == 0
    assert changes(sandbox) == ["create", "delete"]
    assert [call[-1] for call in sandbox.calls("uv") if "install" in call] == [f"jaxntp[tpu] @ {url}"] * 2
