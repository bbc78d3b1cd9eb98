"""W&B's real client uploads real offline logs to a mock on loopback."""

import os
import shutil
import subprocess
import sys
import threading

import pytest

from factual_dpo.errors import UserError
from factual_dpo.storage import locked
from factual_dpo.sweep import sync
from factual_dpo.sweep.sync import sync_runs
from tests.sweep.mock_servers import mock_wandb
from tests.sweep.rig import wait_for

pytestmark = pytest.mark.slow

LOG_A_RUN_AND_ITS_RESUME = """
import sys, time
from pathlib import Path
from factual_dpo.tracking import open_wandb_run

for steps in (range(400), range(400, 800)):
    with open_wandb_run(Path(sys.argv[1]), project="facts", name="run", config={}) as run:
        for step in steps:
            run.log({"step": step, "padding": "x" * 200})
    time.sleep(1)  # W&B names a log by the second
"""


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logged")
    subprocess.run([sys.executable, "-c", LOG_A_RUN_AND_ITS_RESUME, folder], check=True, capture_output=True)
    return folder


@pytest.fixture
def run_dir(logged, tmp_path):
    ignored = shutil.ignore_patterns("latest-run", "debug*.log")
    return shutil.copytree(logged, tmp_path / "my sweep/tiny/dpo/seed-0", ignore=ignored)


@pytest.fixture
def server(tmp_path, monkeypatch):
    with mock_wandb() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("HOME", str(tmp_path))  # nobody's own login or settings
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server


def steps_on(server):
    (rows,) = server.history.values()
    return [rows[line]["step"] for line in sorted(rows)]


def test_a_resumed_run_is_uploaded_once_as_one_curve(run_dir, server):
    assert sync_runs(run_dir.parents[2]) == 2
    assert steps_on(server) == list(range(800))
    assert sync_runs(run_dir.parents[2]) == 0


def test_watch_gets_past_a_killed_runs_log_follows_the_growing_one_and_ends_with_the_run(run_dir, server, monkeypatch):
    monkeypatch.setattr(sync, "_WATCH_SECONDS", 0.2)
    killed, log = sorted(run_dir.glob("wandb/offline-run-*/*.wandb"))
    whole = log.read_bytes()
    for torn in (killed, log):
        os.truncate(torn, torn.stat().st_size // 2)
    holding, seen_meanwhile = threading.Event(), []

    def go_on_training():
        with locked(run_dir):
            holding.set()
            wait_for(lambda: server.history and steps_on(server)[-1:] > [400])
            seen_meanwhile.extend(steps_on(server))
            with log.open("ab") as stream:
                stream.write(whole[stream.tell() :])

    threading.Thread(target=go_on_training, daemon=True).start()
    holding.wait()
    sync_runs(run_dir, watch=True)
    before_the_kill = sum(step < 400 for step in seen_meanwhile)
    assert 0 < before_the_kill < len(seen_meanwhile)
    assert seen_meanwhile[-1] < 799
    assert steps_on(server) == [*range(before_the_kill), *range(400, 800)]


def test_a_log_that_grew_since_its_upload_goes_on_at_the_same_steps(run_dir, server):
    log = max(run_dir.glob("wandb/offline-run-*/*.wandb"))
    whole = log.read_bytes()
    os.truncate(log, len(whole) // 2)
    assert sync_runs(run_dir) == 2
    log.write_bytes(whole)
    assert sync_runs(run_dir) == 1
    (rows,) = server.history.values()
    assert {(row["_step"], row["step"]) for row in rows.values()} == {(step, step) for step in range(800)}


@pytest.mark.parametrize("fault", ["no key", "refused key"])
def test_a_missing_login_is_an_error_and_loses_nothing(run_dir, server, monkeypatch, fault):
    if fault == "no key":
        monkeypatch.delenv("WANDB_API_KEY")
    server.refusing = True
    with pytest.raises(UserError, match="wandb login"):
        sync_runs(run_dir)
    assert not list(run_dir.rglob("*.synced"))


def test_a_server_that_never_answers_ends_in_an_error(run_dir, server, monkeypatch):
    monkeypatch.setattr(sync, "_PATIENCE_SECONDS", 3)
    monkeypatch.setattr(sync, "_PATIENCE_SECONDS_A_FILE", 0)
    server.shutdown()  # it still listens
    with pytest.raises(UserError, match="did not take the logs in 3 s"):
        sync_runs(run_dir)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(UserError, match="There is no folder"):
        sync_runs(os.fspath(tmp_path / "gone"))
