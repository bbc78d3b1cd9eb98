import json
import os
import socket
import subprocess
import sys

import pytest

from factual_dpo.runs.folders import RunFolder, StoppedOnRequest
from factual_dpo.training.run import train_recipe
from tests.training.jobs import job
from tests.wandb_files import offline_records

KEY = "k" * 40
LOG_ONE_POINT = """
import pathlib, sys
from factual_dpo.tracking import open_wandb_run
with open_wandb_run(pathlib.Path(sys.argv[1]), project="p", name="n", config={}) as run:
    run.log({"loss": 1})
"""


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resumed_run_continues_its_own_curve(tiny_model, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_API_KEY", KEY)
    settings = job(tiny_model(), tmp_path, report_to="wandb", wandb_group="study", wandb_config={"model": "tiny"})
    folder = RunFolder(settings["output_dir"])
    folder.path.mkdir()
    folder.stop_file.touch()
    with pytest.raises(StoppedOnRequest):
        train_recipe(**settings)
    folder.stop_file.unlink()
    train_recipe(**settings)
    wandb.teardown()

    files = sorted(folder.path.glob("wandb/offline-run-*/run-*.wandb"))
    records = [record for file in files for record in offline_records(file)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(files) == 2 and {(run.run_id, run.run_group) for run in runs} == {(runs[0].run_id, "study")}
    config = values(runs[0].config.update)
    assert [config[key] for key in ("model", "arm", "factuality_lambda", "seed")] == ["tiny", "lambda-5", 5, 42]
    points = [row for record in records if "train/loss" in (row := values(record.history.item))]
    for name in ("loss", "rewards/margins", "labels_differ/pairs"):
        curve = [(point["train/global_step"], point[f"train/{name}"]) for point in points]
        assert curve == [(row["step"], row[name]) for row in folder.metrics()]
    assert not any(KEY.encode() in file.read_bytes() for file in folder.path.rglob("*") if file.is_file())


@pytest.mark.parametrize(("key", "reason"), [(None, "has no key"), (KEY, "cannot be used online")], ids=["key", "net"])
@pytest.mark.slow
def test_without_a_key_or_a_network_it_logs_offline(tmp_path, key, reason):
    with socket.socket() as deaf:  # bound but not listening, so every connection is refused
        deaf.bind(("127.0.0.1", 0))
        environment = {name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_API_KEY")}
        environment |= {"WANDB_BASE_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}", "WANDB_INIT_TIMEOUT": "3"}
        environment |= {"WANDB_API_KEY": key} if key else {}
        command = [sys.executable, "-c", LOG_ONE_POINT, tmp_path]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert reason in result.stderr and "factual-dpo sync" in result.stderr
    (file,) = tmp_path.glob("wandb/offline-run-*/run-*.wandb")
    assert any(values(record.history.item).get("loss") == 1 for record in offline_records(file))
