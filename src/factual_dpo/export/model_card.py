"""An export's README.md: the recipe, and what was measured."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from factual_dpo.answers.judged import OUTCOMES
from factual_dpo.evaluation.summary import with_interval
from factual_dpo.export.training_prompt import training_prompt
from factual_dpo.models.files import Origin, adapter_config, is_adapter
from factual_dpo.models.ref import ModelRef
from factual_dpo.models.vllm import rank_of, serve_command
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.report.paper_tables import markdown_text as _text
from factual_dpo.report.settings import file_name
from factual_dpo.runs.folders import checkpoints_in

_NO_PATH = "BASE_FOLDER"  # a card is made to be published


def model_card(
    folder: Path,
    weights: ModelRef,
    recipe: Recipe | None,
    results: Mapping[str, Any] | None,
    record: Mapping[str, Any],
    verdict: Sequence[str],
) -> str:
    """Of the export in `folder`. Only a run has a `recipe`: of any other adapter, nothing is claimed."""
    adapter = record["kind"] == "adapter"
    source = weights.trained or folder
    base = adapter_config(folder)["base_model_name_or_path"] if adapter else weights.name
    if record["kind"] == "merge":
        base = weights.files.base
    metadata: dict[str, Any] = {"library_name": "peft" if adapter else "transformers"}
    metadata |= {"tags": ["dpo", "factual-dpo"]} if recipe else {}
    if file_name(base) == base and not Path(base).exists():
        metadata["base_model"] = base
    paragraphs = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {_text(file_name(base))}, {'trained' if recipe else 'adapted, and exported'} with factual-dpo",
        f"This is {'an adapter, which needs `peft` and its base model' if adapter else 'a whole model'}."
        + (_method(recipe) if recipe else ""),
        *([f"These are the weights of {_text(source.name)}, saved during the run."] if _is_checkpoint(source) else []),
        *_loading(weights, adapter),
        *_prompting(recipe, Origin.read(folder)),
        *_serving(folder, metadata.get("base_model", _NO_PATH), weights, record["merge"]),
        "## Measured results",
        *map(_text, verdict),
        *_results(results),
        *_merge_note(record["merge"]),
        *(["## Recipe", _shown_recipe(recipe)] if recipe else []),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _is_checkpoint(folder: Path) -> bool:
    return folder in checkpoints_in(folder.parent)


def _method(recipe: Recipe) -> str:
    if recipe.loss.loss_type == ["sft"]:
        return " It was trained on the preferred answers alone (SFT), with no comparison and no margin."
    if weight := recipe.loss.order.preference_weight:
        return (
            f" It was trained by DPO on answers ranked by their worth, at a preference weight of {weight:g} and a price"
            f" of λ = {recipe.loss.factuality_lambda:g} for each false claim."
        )
    return (
        f" It was trained by DPO with a factuality margin of λ = {recipe.loss.factuality_lambda:g}, "
        f"{'with' if recipe.loss.label_flipping else 'without'} label flipping."
    )


def _shown_recipe(recipe: Recipe) -> str:
    # A card is made to be published, so it shows the method and never a whole recipe, with its folders and accounts.
    left_out = {"model_init_kwargs", *(vars(recipe.adapter) if is_adapter(recipe.model.model_name_or_path) else ())}
    shown = {key: value for key, value in recipe.method_keys().items() if value is not None and key not in left_out}
    shown["model_name_or_path"] = file_name(recipe.model.model_name_or_path)
    shown["dataset_name"] = ", ".join(map(file_name, recipe.data.names))
    return _block(yaml.safe_dump(shown, allow_unicode=True))


def _loading(weights: ModelRef, adapter: bool) -> Iterator[str]:
    """With the wrong class, transformers would leave an adapter out, and only warn."""
    kind = "AutoModelForImageTextToText" if adapter and weights.is_inside_wrapper else "AutoModelForCausalLM"
    yield (
        f"```python\nfrom transformers import {kind}, AutoTokenizer\n\n"
        'folder = "."  # where this file is\n'
        f"model = {kind}.from_pretrained(folder)\ntokenizer = AutoTokenizer.from_pretrained(folder)\n```"
    )
    if adapter and weights.four_bit:
        kind, nested = weights.four_bit
        yield (
            "It trained on a 4-bit base. To get the same model, pass `quantization_config=BitsAndBytesConfig("
            f'load_in_4bit=True, bnb_4bit_quant_type="{_text(kind)}", bnb_4bit_use_double_quant={bool(nested)})`.'
        )
    if adapter and weights.options:
        yield f"Its base was loaded with {_text(str(weights.options))}."


def _prompting(recipe: Recipe | None, origin: Origin) -> Iterator[str]:
    if turns := recipe and training_prompt(recipe):
        yield "Ask it in the words that it was trained with. Your own texts take the places in braces."
        for turn in turns:
            yield f"The {_text(turn['role'])} message:"
            yield _block(turn["content"])
    if variables := origin.chat_template_kwargs:
        yield f"Its chat template defaults to the arguments that it was trained with: {_text(str(variables))}."


def _serving(folder: Path, base: str, weights: ModelRef, merge: Mapping[str, Any] | None) -> Iterator[str]:
    # By itself, vLLM would narrow float32 weights, and lose the update that the merge kept.
    command = ["vllm", "serve", ".", *(["--dtype", merge["dtype"]] if merge else [])]
    if is_adapter(folder):
        config = adapter_config(folder)
        command = serve_command(base, config.get("revision"), rank_of(config))
        command += ["--lora-modules", "trained=.", "--tokenizer", ".", "--generation-config", "."]
    if is_adapter(folder) and (weights.four_bit or weights.options):
        yield "vLLM would load another base than the one that it trained on. To serve it, export it with `--merge`."
    else:
        asking = " Ask the server for the model `trained`." if is_adapter(folder) else ""
        base_note = f" Put its base's folder in place of {_NO_PATH}." if _NO_PATH in command else ""
        yield f"In this folder, this serves it with vLLM.{base_note}{asking}"
        yield _block(shlex.join(command))
    yield "In this folder, this uploads it to the Hub."
    yield _block("hf upload YOUR_ACCOUNT/MODEL_NAME . --private")
    yield "It decodes greedily and without penalties, as `factual-dpo eval` does. To sample, set `top_k` too."


def _block(text: str) -> str:
    """Indented, so that no text in it can close it."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _results(summary: Mapping[str, Any] | None) -> Iterator[str]:
    if summary is None:
        yield "No results go with this export. `factual-dpo eval` measures it."
        return
    sections = dict(summary["sections"])
    for section, parts in summary["by_answerability"].items():
        for part, figures in parts.items():
            sections[f"{section}, {part}"] = {name: figures[name] for name in OUTCOMES if name in figures}
    sections |= {f"benchmark-{name}": task["metrics"] for name, task in summary["benchmarks"].items()}
    rows = [
        f"| {_text(section)} | {_text(name)} | {with_interval(figure)} | {figure['items']} | {figure['unscored']} |"
        for section, figures in sections.items()
        for name, figure in figures.items()
    ]
    yield "This run's own figures. A larger reward margin alone is no proof of factuality: the loss asks for it."
    yield "\n".join(["| section | metric | value (95% interval) | items | unscored |", "|---" * 5 + "|", *rows])
    if verifier := summary["verifier"]:
        model = f", {_text(file_name(verifier['model']))}" if verifier["model"] else ""
        yield f"Generated answers were scored by the {verifier['kind']} verifier{model}."
    yield from (f"Warning: {_text(warning)}" for warning in summary["warnings"])


def _merge_note(merge: Mapping[str, Any] | None) -> Iterator[str]:
    if merge:
        yield (
            f"The adapter was then merged into {merge['dtype']} weights. On {merge['answers']} answers "
            f"({merge['probes']}), that moved an answer's log-prob by {merge['mean_shift']:.2g} on average and "
            f"{merge['max_shift']:.2g} at most. Training moved it by {merge['adapter_effect']:.2g}."
        )
    if merge and merge.get("base") == "dequantised":
        yield "It trained on a 4-bit base, so it was merged into that base's values, written out in full."
