"""Each tutorial from top to bottom, on a tiny model. What it says is scripted, since random weights cannot speak."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.data.prompts import conversation_of, with_prompt
from factual_dpo.data.tables import read_rows
from factual_dpo.storage import read_json
from tests.improve import loop
from tests.own_code import own_folder as own_folder

pytestmark = pytest.mark.slow
NEED_AN_ACCOUNT = ("wandb login", "factual-dpo sync")


@pytest.fixture
def follow(own_folder, tiny_model, monkeypatch):
    """Saves each block that names its file, adds any other YAML to the last such file, and runs the commands."""
    for module in ("improve", "sweep"):
        monkeypatch.setattr(f"factual_dpo.{module}.run.run_locally", loop.in_this_process)

    def run(line):
        program, *words = shlex.split(line)
        if program == "cd":
            monkeypatch.chdir(*words)
            shutil.copytree(tiny_model("smollm2"), "HuggingFaceTB/SmolLM2-135M-Instruct")
            recipe = Path("recipes/smollm2-135m/fdpo.yaml")
            recipe.write_text(f"{recipe.read_text()}max_steps: 2\n")
        elif not line.startswith(NEED_AN_ACCOUNT):
            result = CliRunner().invoke(app, words, catch_exceptions=False)
            assert (program, result.exit_code) == ("factual-dpo", 0), result.output

    def follow(name):
        page, file = (Path(__file__).parents[1] / "docs" / name).read_text(), None
        for language, text in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
            if named := re.match(r"# (\S+)\n", text):
                Path(named[1]).write_text(text)
                file = Path(named[1]) if language == "yaml" else file
            elif language == "yaml":
                file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | yaml.safe_load(text)))
            elif language == "json":
                assert any(text in example.read_text() for example in Path("examples").rglob("*.jsonl"))
            elif language == "bash":
                list(map(run, text.replace("\\\n", " ").splitlines()))
        assert all(Path(path).exists() for path in re.findall(r"`(runs/.*?)`", page))

    return follow


def test_the_sweep_trains_a_loss_of_ones_own_and_ends_in_a_table(follow):
    follow("tutorial-sweep.md")
    runs = [row for row in read_rows("runs/first/report/results.csv") if row["arm"] != "base"]
    assert [row["status"] for row in runs] == ["finished"] * 15
    drifts = [row["factual_logratio"] for row in runs if row["arm"] == "lambda-20"]
    assert len(set(drifts)) == 6  # for each seed, the loss gave other weights than the built-in one


def test_the_logs_end_in_a_chat_in_the_words_of_training(follow, monkeypatch, capsys):
    def from_the_passage(prompt):
        return " ".join(re.search("Passage: (.*)", prompt)[1].split(" It ")[:1])

    loop.script_answers(monkeypatch, lambda prompt: f"{from_the_passage(prompt)} It won 7 prizes.", from_the_passage)
    follow("tutorial-logs.md")
    assert read_json(Path("runs/improved/report/verdict.json"))["models"][0]["ship"] != "base"
    exec(Path("chat.py").read_text(), chat := {})
    row = read_rows("examples/support-logs.jsonl")[0] | {"question": chat["question"], "passages": [chat["passage"]]}
    assert chat["messages"] == conversation_of(with_prompt(row, "The chat")) and "→" in capsys.readouterr().out
