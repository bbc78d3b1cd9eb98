import subprocess
import sys

import pytest
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.errors import UserError
from factual_dpo.runs.folders import Progress
from factual_dpo.storage import locked, write_json
from factual_dpo.sweep.plan import read_sweep
from factual_dpo.sweep.status import sweep_status
from tests.sweep import rig


@pytest.fixture
def sweep(tmp_path):
    sweep = read_sweep(rig.write_sweep(tmp_path, lambdas=[20, 40, 60]))
    rig.plan(sweep)
    write_json(rig.folder_of(sweep, "dpo").summary_file, {})
    rig.folder_of(sweep, "lambda-0").record(Progress("running", 12, 40, seconds_left=3725))
    rig.folder_of(sweep, "lambda-20").record(Progress("running", 7, 40, seconds_left=5))
    failed = rig.folder_of(sweep, "lambda-40")
    failed.record(Progress("failed", 3, 40, error="[bold]row 7\x1b[2J is bad"))
    failed.log_file.touch()
    return sweep


def test_status_shows_state_step_time_left_cause_and_log(sweep):
    with locked(rig.folder_of(sweep, "lambda-0").path):
        output = CliRunner().invoke(app, ["status", str(sweep.folder.path)]).output
    rows = [[cell.strip() for cell in line.split("│")[2:5]] for line in output.splitlines() if "│ tiny/" in line]
    assert rows == [
        ["finished", "", ""],
        ["running", "12/40", "1:02:05"],
        ["killed", "7/40", ""],
        ["failed", "3/40", ""],
        ["pending", "", ""],
    ]
    assert f"failed: [bold]row 7\\x1b[2J is bad\n  log: {rig.folder_of(sweep, 'lambda-40').log_file}" in output


def test_status_takes_one_run_too_and_names_any_other_folder(sweep, tmp_path):
    assert [run.step for run in sweep_status(rig.folder_of(sweep, "lambda-20").path)] == [7]
    with pytest.raises(UserError, match=r"has no sweep\.json"):
        sweep_status(tmp_path)


def test_a_newer_format_is_refused_by_name(sweep):
    rig.folder_of(sweep, "lambda-20").progress_file.write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format_version 99"):
        sweep_status(sweep.folder.path)


def test_status_outlives_a_controller_that_is_down(sweep, tmp_path, monkeypatch, capsys):
    (sweep.folder.path / "jobs/slurm-0001").mkdir()
    (tmp_path / "squeue").write_text("#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert len(sweep_status(sweep.folder.path)) == 5
    assert "Unable to contact" in capsys.readouterr().err


def test_status_imports_nothing_heavy(sweep):
    command = [sys.executable, "-X", "importtime", "-m", "factual_dpo", "status", str(sweep.folder.path)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "factual_dpo.sweep.status" in imported
    assert not imported & {"torch", "transformers", "datasets", "pandas", "numpy", "wandb", "matplotlib"}
