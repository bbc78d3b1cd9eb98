"""Every command in the manual runs, in a project from `init` whose models are tiny ones under their Hub ids."""

import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

import factual_dpo
from factual_dpo.bundled import write_out
from factual_dpo.cli.app import app
from factual_dpo.import_paths import load
from factual_dpo.improve import run
from factual_dpo.recipes.reading import FIELDS
from factual_dpo.training.run import train_recipe
from tests import tiny
from tests.improve import loop
from tests.own_code import own_folder as own_folder
from tests.tiny_nli import save_text_to_text

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES if "tutorial" not in page.stem)  # those have their own tests
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm2",
    "Qwen/Qwen3-8B": "qwen3",
    "Qwen/Qwen2.5-14B-Instruct": "qwen2",
    "meta-llama/Meta-Llama-3-8B-Instruct": "llama",
    "MODEL": "smollm2",
}
SMALL = {"use_cpu": True, "bf16": False, "dtype": "float32", "load_in_4bit": False, "max_steps": 2, "report_to": "none"}
LABELLING = (REPOSITORY / "docs/labelling.md").read_text().partition("## Rows")[0]
OTHER_PROGRAMS = (
    r"accelerate launch|vllm|sbatch|scancel|`options`|benchmarks/|\.py |pytest|--(mem|cpus|gres|gpus|qos|num_processes)"
)
# These are only parsed: they need the Hub's data sets, a cluster, a judge or a W&B account.
ONLY_PARSED = ("arc_easy", "--shards", "judge.yaml", "--watch")


def commands():
    """Those in code blocks, and those in a table that name their output. Rank tests cover `accelerate launch`."""
    text = MANUAL.replace("\\\n", " ").replace("-m factual_dpo.train", "\nfactual-dpo train")
    lines = re.findall(r"^factual-dpo ([^&\n]*)", text, re.MULTILINE)
    lines += re.findall(r"\| `factual-dpo (.* --output .*?)`", text)
    assert len(lines) > 20
    return list(dict.fromkeys(shlex.join(shlex.split(line, comments=True)) for line in lines))


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("project")
    write_out(folder)
    for recipe in folder.glob("recipes/*/*dpo.yaml"):
        recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | SMALL))
    for name, family in MODELS.items():
        shutil.copytree(tiny_model(family), folder / name)
    # Random weights would never end an answer.
    (folder / "MODEL/generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, 384, 4))}))
    save_text_to_text(folder / "google/flan-t5-base")

    pairs = [row | {"evidence": f"The {row['chosen']}"} for row in tiny.make_pairs(200)]
    answers = [
        {"prompt": row["prompt"], "evidence": row["evidence"], "response": row[side], "correct": side == "chosen"}
        for row in pairs
        for side in ("chosen", "rejected")
    ]
    files = {
        ("pairs", "vector-institute/Factuality_Alignment/train"): pairs,
        ("answers", "prompts", "true"): answers[:80],
        ("scores",): [row | {"step_scores": [0.9 if row["correct"] else 0.2]} for row in answers],
    }
    for names, rows in files.items():
        for name in names:
            tiny.write_jsonl(folder / f"{name}.jsonl", rows)
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", MANUAL, re.DOTALL):
        (folder / name).write_text(code)
    suite = folder / "evals/grounded.yaml"
    suite.write_text(suite.read_text().replace("max_new_tokens: 256", "max_new_tokens: 8"))

    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACTUAL_DPO_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(run, "run_locally", loop.in_this_process)
        loop.script_answers(patch, lambda _: "In 1234.", loop.perfect)
        with loop.scripted_reader() as (reader, _):
            logs = [row | {"response": "In 1501."} for row in loop.logs()]
            given = loop.options(folder, tiny_model("smollm2"), logs, max_steps=1) | {"output_dir": "runs/lambda"}
            run.improve_model(**given, verifier=reader)
        train_recipe("recipes/smollm2-135m/fdpo.yaml", dataset_name="pairs.jsonl", output_dir="runs/my-run")
        Path("runs/paper").symlink_to("lambda")
        Path("runs/mine").symlink_to("lambda")
    return folder


@pytest.mark.parametrize("command", commands())
def test_the_command_runs(command, project, own_folder, tmp_path, monkeypatch):
    name, *words = shlex.split(command)
    if any(mark in command for mark in ONLY_PARSED):
        assert typer.main.get_command(app).commands[name].make_context(name, words).params
        return
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    if name in ("sweep", "improve"):  # checked, with its batch scripts; the wheel's and Slurm's tests train sweeps
        shutil.rmtree("runs")
        words.append("--dry_run")
    result = CliRunner().invoke(app, [name, *words], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    for flag in {"--output", "--output_dir"} & set(words) if "--dry_run" not in words else ():
        assert Path(words[words.index(flag) + 1]).stat().st_size


def test_every_flag_and_python_name_that_it_shows_exists():
    commands = typer.main.get_command(app).commands.values()
    known = {flag for command in commands for option in command.params for flag in option.opts + option.secondary_opts}
    known |= {f"--{key}" for key in (*FIELDS, "config", "help")}
    own_lines = [line for line in MANUAL.splitlines() if not re.search(OTHER_PROGRAMS, line)]
    assert set(re.findall(r"(?<![\w-])--[a-z_]+(?![\w-])", "\n".join(own_lines))) - known == set()
    names = set(re.findall(r"`factual_dpo\.(\w+)", MANUAL)) | set(re.findall(r"`(\w+)` \|$", LABELLING, re.MULTILINE))
    assert {"improve_model", "Compared", "corrupt_answers"} <= names
    assert all(callable(getattr(factual_dpo, name)) for name in names)


def test_the_example_of_ones_own_verifier_does_what_it_says(project, own_folder, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, own_folder / "project"))
    found = load("my_verifiers:numbers")("How long?", ["14 days", "Since 2020"], "14 or 30 days")
    assert found == {"false_spans": [(6, 8)]}


def test_the_script_on_data_runs(project, monkeypatch):
    monkeypatch.chdir(project)
    (code,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/data.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert len(names["pairs"]) == 200
