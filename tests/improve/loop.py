"""Small jobs for `improve`: prompts, a scripted reader, scripted answers, and its stages in this process."""

import re
from contextlib import contextmanager

import yaml

from factual_dpo import train_recipe
from factual_dpo.cli.app import app
from factual_dpo.models import generation
from factual_dpo.models.replies import Reply
from factual_dpo.sweep.commands import stage_command
from factual_dpo.sweep.local import SweepResult
from tests import tiny
from tests.scripted_chat import data_of, scripted_chat

SILENT = "The passage does not say."


def passage(number):
    return f"Tower {number} stands by the old north river. The king had it made of blue stone from the far hills. " + (
        f"It was built in {1500 + number}." if number % 3 else "Nobody lives in it today."
    )


def logs(count=60):
    """Every third passage leaves the year out."""
    return [{"question": f"When was tower {n} built?", "passages": [passage(n)]} for n in range(count)]


def year_in(text):
    found = re.search(r"built in (\d{4})", text)
    return found and found[1]


def perfect(prompt):
    return f"In {year_in(prompt)}." if year_in(prompt) else SILENT


def read_well(request):
    year = year_in(data_of(request)["evidence"])
    return f'{{"answer": {year or "null"}}}'


@contextmanager
def scripted_reader(script=read_well):
    with scripted_chat(script) as (url, requests):
        yield {"kind": "reader", "model": "reader", "base_url": url, "retries": 0}, requests


def options(folder, model, rows=None, **recipe):
    keys = {"use_cpu": True, "lora_r": 4, "pairs_per_step": 8, "learning_rate": 0.01} | recipe
    (folder / "keys.yaml").write_text(yaml.safe_dump(keys))
    (folder / "no-sft.yaml").write_text("variants: {}")  # one arm fewer to train
    return {
        "prompts": tiny.write_jsonl(folder / "logs.jsonl", logs() if rows is None else rows),
        "model": model,
        "output_dir": folder / "out",
        "recipe": folder / "keys.yaml",
        "sweep": folder / "no-sft.yaml",
        "max_new_tokens": 6,
    }


def in_this_process(sweep, references, todo, slots, stages):
    """Stands in for `run_locally`, whose processes would spend their time on imports."""
    for entry in todo:
        train_recipe(entry.recipe_file)
    for stage in stages:
        app(stage_command(stage, sweep)[3:], standalone_mode=False)
    return SweepResult(sweep.folder.path)


def script_answers(monkeypatch, untrained, trained):
    """Random weights say nothing that can be graded. Each script is a function of the prompt's text."""

    def generate(model, tokenizer, prompts, samples=1, **_):
        has_adapter = any("lora_" in name for name, _ in model.named_parameters())
        texts = map(trained if has_adapter else untrained, tokenizer.batch_decode(prompts))
        return [[Reply(text, tokens=3)] * samples for text in texts]

    monkeypatch.setattr(generation, "generate", generate)
