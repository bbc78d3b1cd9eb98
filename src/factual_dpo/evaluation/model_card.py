"""An export's README.md: the recipe, and what was measured."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from factual_dpo.evaluation.summary import with_interval
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.runs.folders import RunFolder
from factual_dpo.storage import read_json


def model_card(run: RunFolder, recipe: Recipe, record: Mapping[str, Any], verdict: str | None) -> str:
    # A card is made to be published, so it shows the method and never a whole recipe, with its folders and accounts.
    shown = {key: value for key, value in recipe.method_keys().items() if value is not None}
    shown.pop("model_init_kwargs", None)
    shown["model_name_or_path"] = _public_name(recipe.model.model_name_or_path)
    shown["dataset_name"] = ", ".join(map(_public_name, recipe.data.names))
    adapter = record["kind"] == "adapter"
    metadata = {"library_name": "peft" if adapter else "transformers", "tags": ["dpo", "factual-dpo"]}
    if shown["model_name_or_path"] == recipe.model.model_name_or_path:
        metadata["base_model"] = recipe.model.model_name_or_path
    paragraphs = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {_text(shown['model_name_or_path'])}, trained with factual-dpo",
        f"This is {'an adapter, which needs `peft` and its base model' if adapter else 'a whole model'}. "
        f"It was trained by DPO with a factuality margin of λ = {recipe.loss.factuality_lambda:g}, "
        f"{'with' if recipe.loss.label_flipping else 'without'} label flipping.",
        "```python\nfrom transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
        "model = AutoModelForCausalLM.from_pretrained(folder)\ntokenizer = AutoTokenizer.from_pretrained(folder)\n```",
        "## Measured results",
        *([f"The sweep's verdict, over all of its seeds: {_text(verdict)}"] if verdict else []),
        *_results(run),
        *_merge_note(record["merge"]),
        "## Recipe",
        "\n".join(f"    {line}" for line in yaml.safe_dump(shown, allow_unicode=True).splitlines()),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _results(run: RunFolder) -> Iterator[str]:
    summary_file = run.eval_folder / "summary.json"
    if not summary_file.exists():
        yield "This run was not evaluated before it was exported. `factual-dpo eval` measures it."
        return
    summary = read_json(summary_file)
    sections = summary["sections"] | {
        f"benchmark-{name}": task["metrics"] for name, task in summary["benchmarks"].items()
    }
    rows = [
        f"| {_text(section)} | {_text(name)} | {with_interval(figure)} | {figure['items']} | {figure['unscored']} |"
        for section, figures in sections.items()
        for name, figure in figures.items()
    ]
    yield "This run's own figures. A larger reward margin alone is no proof of factuality: the loss asks for it."
    yield "\n".join(["| section | metric | value (95% interval) | items | unscored |", "|---" * 5 + "|", *rows])
    if verifier := summary["verifier"]:
        model = f", {_text(_public_name(verifier['model']))}" if verifier["model"] else ""
        yield f"Generated answers were scored by the {verifier['kind']} verifier{model}."
    yield from (f"Warning: {_text(warning)}" for warning in summary["warnings"])


def _merge_note(merge: Mapping[str, Any] | None) -> Iterator[str]:
    if merge:
        yield (
            f"The adapter was then merged into {merge['dtype']} weights. On {merge['answers']} answers "
            f"({merge['probes']}), that moved an answer's log-prob by {merge['mean_shift']:.2g} on average and "
            f"{merge['max_shift']:.2g} at most. Training moved it by {merge['adapter_effect']:.2g}."
        )


def _public_name(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


def _text(text: str) -> str:
    """Names come from users, and stay text in Markdown."""
    return re.sub(r"([\\`*\[\]<>|&!#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
