import subprocess
import sys

import pytest
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.errors import UserError
from factual_dpo.improve import run
from factual_dpo.runs.folders import SweepFolder
from tests.improve.loop import in_this_process


def invoke(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False).output


@pytest.mark.slow
def test_the_demo_ends_with_answers_before_and_after_and_repeats_no_work(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "run_locally", in_this_process)  # the wheel's test starts the processes
    command = ("demo", "--model", tiny_model("smollm2"), "--output_dir", tmp_path / "demo")
    output = invoke(*command)
    sweep = SweepFolder(tmp_path / "demo")
    references = [sweep.folder_of(each).summary()["reference"] for each in sweep.runs()]
    # λ = 0 leaves out the groups that differ only in false claims, so the next arm computes those.
    assert sum(each["computed"] for each in references) == references[-1]["cached"] > 0
    assert all((sweep.report_folder / name).exists() for name in ("trade_off.png", "reward_margin.png"))
    ending = output[output.index("before and after") :]
    again = invoke(*command)
    assert "lambda-20" in ending and again.endswith(ending) and "Finished" not in again


def test_init_never_overwrites_an_edit(tmp_path):
    invoke("init", tmp_path)
    recipe = tmp_path / "recipes/qwen3-8b/fdpo.yaml"
    assert "Qwen/Qwen3-8B" in recipe.read_text()
    invoke("init", tmp_path)
    recipe.write_text("beta: 0.2")
    with pytest.raises(UserError, match=r"fdpo\.yaml exists and differs"):
        invoke("init", tmp_path)
    assert recipe.read_text() == "beta: 0.2"


def test_help_imports_nothing_heavy():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "factual_dpo", "--help"], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "typer" in imported and not imported & {"torch", "pandas", "datasets", "transformers"}
