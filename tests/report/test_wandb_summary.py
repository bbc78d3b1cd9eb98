import json
import subprocess
import sys

import pytest

from factual_dpo.storage import read_json
from tests.synthetic_sweep import plan, write_study
from tests.wandb_files import offline_records


@pytest.mark.slow
def test_the_figures_the_table_and_the_verdict_go_to_a_run_in_the_sweeps_group(tmp_path, monkeypatch):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    runs = plan()
    sweep = write_study(tmp_path / "sweep", runs, unfinished=runs[:1], name="study", wandb_project="trial")
    command = [sys.executable, "-X", "importtime", "-m", "factual_dpo", "report", str(sweep.path)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert f"factual-dpo sync {sweep.path}\n" in process.stderr  # so that the runs are uploaded too

    (file,) = sweep.report_folder.glob("wandb/offline-run-*/run-*.wandb")
    records = list(offline_records(file))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.run_group, run.job_type) == ("trial", "study", "report")
    logged = {item.key or item.nested_key[0] for record in records for item in record.history.item}
    assert logged >= {"results", *(path.stem for path in sweep.report_folder.glob("*.png"))}
    summary = {item.key: item.value_json for record in records for item in record.summary.update}
    assert (
        json.loads(summary["verdict/tiny"]) == read_json(sweep.report_folder / "verdict.json")["models"][0]["sentence"]
    )
    (table,) = file.parent.glob("files/media/table/*.table.json")
    assert [row[1] for row in json.loads(table.read_text())["data"]] == ["dpo", "lambda-0", "lambda-20", "base"]
