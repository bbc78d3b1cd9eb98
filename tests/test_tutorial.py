"""The tutorial from top to bottom, on tiny models. What they say and read is scripted, since random weights cannot."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.data.prompts import DEFAULT_TEMPLATE, fill_template
from factual_dpo.improve import run
from factual_dpo.verifiers.reader import Reading, _TextToTextReader
from tests.improve import loop
from tests.tiny_nli import save_text_to_text

TUTORIAL = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.DOTALL)


def price_in(text):
    """Both scripted models know only prices."""
    found = re.search(r"\d+ euros", text)
    return found[0] if found and re.search("cost\\?|price", text) else None


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path, tiny_model, monkeypatch, capsys):
    def read(_, asked):
        return [Reading(float(bool(price)), price) for price in (price_in(" ".join(each)) for each in asked)]

    monkeypatch.setattr(_TextToTextReader, "read", read)
    monkeypatch.setattr(run, "run_locally", loop.in_this_process)
    loop.script_answers(monkeypatch, lambda _: "1 euro", lambda prompt: price_in(prompt) or loop.SILENT)
    monkeypatch.chdir(tmp_path)
    printed = {}
    for program, *words in map(shlex.split, "".join(blocks("bash")).splitlines()):
        if program == "cd":
            monkeypatch.chdir(*words)
            shutil.copytree(tiny_model("smollm2"), "HuggingFaceTB/SmolLM2-135M-Instruct")
            save_text_to_text(Path("google/flan-t5-base"))
            logs = Path("examples/support-logs.jsonl")
            assert blocks("json")[0] in logs.read_text()
            logs.write_text("".join(logs.read_text().splitlines(keepends=True)[:80]))
            continue
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert (program, result.exit_code) == ("factual-dpo", 0), result.output
        printed[words[0]] = result.output
    assert list(printed) == ["init", "check", "improve", "export"] and "beats the untrained" in printed["export"]
    assert all(Path(name).exists() for name in re.findall(r"`(runs/.*?)`", TUTORIAL))

    exec(blocks("python")[0], chat := {})
    assert chat["prompt"] == fill_template(DEFAULT_TEMPLATE, chat["question"], chat["passage"])
    assert capsys.readouterr().out.count("→") == 3
