import errno
import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from factual_dpo import storage
from factual_dpo.errors import UserError
from factual_dpo.storage import locked, write_json
from factual_dpo.sweep.devices import Launch, divide
from factual_dpo.sweep.plan import read_sweep
from factual_dpo.sweep.status import sweep_status
from tests.sweep import rig

pytestmark = pytest.mark.slow

pytestmark = pytest.mark.usefixtures("stand_in")


@pytest.fixture
def sweep(tmp_path):
    return read_sweep(rig.write_sweep(tmp_path))


@pytest.fixture
def held(sweep, tmp_path):
    """The sweep as a process of its own, in the middle of its second run."""
    rig.script(sweep, "lambda-0", "hold")
    command = [sys.executable, rig.__file__, str(tmp_path / "sweep.yaml")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            rig.wait_for(lambda: rig.folder_of(sweep, "lambda-0").progress().step > 1)
            yield process
        finally:
            rig.script(sweep, "lambda-0", "")
            process.kill()


def states(sweep):
    return [run.state for run in sweep_status(sweep.folder.path)]


def started(sweep):
    return [row["name"].split("/")[1] for row in rig.events(sweep.folder.path, "start")]


def test_on_a_cpu_runs_go_in_turn_between_one_reference_pass_and_the_later_stages(sweep):
    result = rig.run(sweep)
    assert (result.failures, result.stopped) == ({}, False)
    order = [row["event"] for row in rig.events(sweep.folder.path)]
    assert order == ["reference", *["start", "end"] * 3, "eval", "report"]


def test_on_gpus_runs_go_side_by_side_and_never_share_one(sweep):
    rig.script(sweep, "dpo", "hold")

    def release():  # only a second slot can finish the last run while the first is held
        try:
            rig.wait_for(lambda: rig.folder_of(sweep, "lambda-20").finished, seconds=30)
        finally:
            rig.script(sweep, "dpo", "")

    threading.Thread(target=release).start()
    rig.run(sweep, divide(["GPU-a", "GPU-b"], None))
    ends = [(row["name"].split("/")[1], row["gpus"]) for row in rig.events(sweep.folder.path, "end")]
    assert ends == [("lambda-0", "GPU-b"), ("lambda-20", "GPU-b"), ("dpo", "GPU-a")]


def test_a_launch_config_takes_several_gpus_for_each_run(tmp_path):
    (tmp_path / "ddp.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 2\n")
    launch = Launch.read(tmp_path / "ddp.yaml")
    slots = divide(list("01234"), launch)
    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["0,1", "2,3"]
    assert "--num_processes 2" in " ".join(slots[0].launcher())
    with pytest.raises(UserError, match="starts 2 processes, and this machine shows 1"):
        divide(["0"], launch)


def test_failures_stop_no_other_run_are_explained_and_are_retried(tmp_path):
    sweep = read_sweep(rig.write_sweep(tmp_path, lambdas=[1, 2, 3]))
    for arm, script in {"dpo": "fail", "lambda-1": "crash", "lambda-2": "die"}.items():
        rig.script(sweep, arm, script)
    causes = list(rig.run(sweep).failures.values())
    assert causes[:2] == ["the loss is NaN", "exit code 1: RuntimeError: a library broke"]
    assert "SIGKILL" in causes[2]
    assert states(sweep) == ["failed", "finished", "failed", "failed", "finished"]
    assert [run.cause for run in sweep_status(sweep.folder.path) if run.cause] == causes
    assert len(rig.events(sweep.folder.path, "report")) == 1

    rig.script(sweep, "dpo", "crash")  # the old error must not be taken for the new one
    rig.script(sweep, "lambda-1", "")
    rig.script(sweep, "lambda-2", "")
    assert rig.run(sweep).failures == {"tiny/dpo/seed-0": "exit code 1: RuntimeError: a library broke"}
    assert started(sweep)[5:] == ["dpo", "lambda-1", "lambda-2"]


def test_a_failed_reference_pass_or_evaluation_still_leaves_runs_and_a_report(sweep):
    sweep.folder.path.mkdir()
    (sweep.folder.path / "fail-reference").touch()
    (sweep.folder.path / "fail-eval").touch()
    assert list(rig.run(sweep).failures) == ["eval"]
    assert states(sweep) == ["finished"] * 3
    assert rig.events(sweep.folder.path)[-1]["event"] == "report"


def test_a_log_that_cannot_be_written_fails_one_run_only(sweep):
    folder = rig.folder_of(sweep, "dpo")
    folder.path.mkdir(parents=True)
    folder.log_file.symlink_to("/dev/full")
    assert "No space left" in rig.run(sweep).failures["tiny/dpo/seed-0"]
    assert states(sweep) == ["failed", "finished", "finished"]


def test_a_full_disk_under_one_run_fails_that_run_only(sweep, monkeypatch):
    folder, publish = rig.folder_of(sweep, "dpo"), storage.publish

    def publish_elsewhere(scratch, path):
        if path.parent == folder.path:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        publish(scratch, path)

    rig.plan(sweep)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "publish", publish_elsewhere)
        assert "Cannot write" in rig.run(sweep).failures["tiny/dpo/seed-0"]
    assert states(sweep) == ["pending", "finished", "finished"]


def test_a_torn_progress_file_is_named_and_its_run_goes_on(sweep):
    rig.plan(sweep)
    folder = rig.folder_of(sweep, "dpo")
    folder.path.mkdir(parents=True)
    folder.progress_file.write_text('{"status": "runn')
    assert "progress.json is damaged" in sweep_status(sweep.folder.path)[0].cause
    assert rig.run(sweep).failures == {}


def test_a_run_that_another_process_holds_is_waited_for_and_not_repeated(sweep):
    folder = rig.folder_of(sweep, "dpo")
    holding = threading.Event()

    def train_by_hand():
        with locked(folder.path):
            holding.set()
            rig.wait_for(lambda: rig.folder_of(sweep, "lambda-20").finished)
            write_json(folder.summary_file, {})

    threading.Thread(target=train_by_hand).start()
    holding.wait()
    assert rig.run(sweep).failures == {}
    assert started(sweep) == ["lambda-0", "lambda-20"]
    assert states(sweep) == ["finished"] * 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_stops_and_the_same_command_goes_on(sweep, held, number):
    if signal.getsignal(number) == signal.SIG_IGN and number == signal.SIGHUP:
        pytest.skip("under nohup")
    os.killpg(held.pid, number)  # as a terminal sends it
    assert json.loads(held.communicate(timeout=30)[0]) == {"stopped": True, "failures": {}}
    assert states(sweep) == ["finished", "stopped", "pending"]
    assert not rig.events(sweep.folder.path, "eval")
    step = rig.folder_of(sweep, "lambda-0").progress().step

    rig.script(sweep, "lambda-0", "")
    assert not rig.run(sweep).stopped
    assert started(sweep) == ["dpo", "lambda-0", "lambda-0", "lambda-20"]
    assert rig.events(sweep.folder.path, "start")[2]["step"] == step


def test_a_second_ctrl_c_does_not_wait_for_a_stuck_run(sweep, held):
    rig.script(sweep, "lambda-0", "hold deaf")
    held.send_signal(signal.SIGINT)
    rig.wait_for(rig.folder_of(sweep, "lambda-0").stop_file.exists)
    assert held.poll() is None
    held.send_signal(signal.SIGINT)
    assert json.loads(held.communicate(timeout=30)[0])["stopped"]
    assert states(sweep) == ["finished", "stopped", "pending"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's parent-death signal")
def test_a_killed_sweep_leaves_no_orphan_and_no_lock(sweep, held):
    held.kill()
    rig.wait_for(lambda: states(sweep)[1] == "stopped")
    rig.script(sweep, "lambda-0", "")
    assert rig.run(sweep).failures == {}
    assert states(sweep) == ["finished"] * 3
