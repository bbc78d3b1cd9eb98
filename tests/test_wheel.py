import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]


@pytest.mark.wheel
def test_the_wheel_runs_the_main_job_outside_the_checkout(tiny_model, tmp_path):
    def run(*command, cwd=tmp_path):
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"})
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", REPOSITORY)  # the wheel is built from the sdist
    venv.create(tmp_path / "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/factual-dpo"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("dist/*.whl"))
    # This lends it our dependencies, but not the checkout: the .pth files of a folder added this way are not read.
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import factual_dpo; print(factual_dpo.__file__)").startswith(str(packages))

    assert "Verdict for" in run(command, "demo", "--model", tiny_model("smollm2"))
    run(command, "init", "project")
    project = tmp_path / "project"
    sweep = project / "recipes/sweeps/smollm2.yaml"
    edited = sweep.read_text().replace("[0, 20, 50, 100]", "[20]")
    sweep.write_text(f"{edited}overrides: {{model_name_or_path: '{tiny_model('smollm2')}', max_steps: 2}}\n")
    run(command, "sweep", sweep, cwd=project)
    assert "lambda-20" in (project / "runs/smollm2/report/results.csv").read_text()
    assert (project / "launch/accelerate/ddp.yaml").exists() and (project / "evals/truthfulqa.yaml").exists()
