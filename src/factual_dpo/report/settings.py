"""What was trained on and measured, in words. A page gets passed around, so it names files and not where they lie."""

from pathlib import PurePath
from typing import Any

from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.evaluation.results import ModelResults
from factual_dpo.report.wording import name_of
from factual_dpo.runs.folders import SweepFolder, SweepRun

_SHOWN_KEYS = (
    *("loss_type", "preference_weight", "beta", "learning_rate", "num_train_epochs", "max_steps", "pairs_per_step"),
    *("lora_r", "dtype", "load_in_4bit", "factuality_mask"),
)


def file_name(given: object) -> str:
    """A Hub id stays whole."""
    return PurePath(str(given)).name if PurePath(str(given)).is_absolute() else str(given)


def verifier_name(kind: object, model: object) -> str:
    return f"{kind} ({file_name(model)})" if model else str(kind)


def settings_of(sweep: SweepFolder, results: ModelResults) -> dict[str, str]:
    arms = [arm for arm in results.arms.values() if arm.runs]
    arm, found = results.plain_arm("lambda-0") or arms[0], {}
    recipe = _recipe_in(sweep, arm.runs)
    if recipe:
        names = recipe.get("dataset_name")
        found["Model"] = file_name(recipe.get("model_name_or_path"))
        found["Data"] = ", ".join(map(file_name, names if isinstance(names, list) else [names]))
    found |= sweep.manifest()["about"]
    for split in ("validation", "test"):
        counts = [
            f"{max(len(done.sections.get(f'{kind}-{split}', ())) for done in results.evaluations):,} {unit}"
            for kind, unit in (("generation", "prompts"), ("pairs", "pairs"))
            if any(f"{kind}-{split}" in done.sections for done in results.evaluations)
        ]
        found |= {split.capitalize(): " and ".join(counts)} if counts else {}
    if verifier := next((done.verifier for done in reversed(results.evaluations) if done.verifier), None):
        labelled = ", which also made the training labels" if verifier["made_training_labels"] else ""
        found["Verifier of validation and test"] = verifier_name(verifier["kind"], verifier["model"]) + labelled
    found["Seeds"] = ", ".join(map(str, sorted({run.seed for each in arms for run in each.runs})))
    if recipe:
        used = {key: recipe.get(key) for key in _SHOWN_KEYS if recipe.get(key) not in (None, False, -1)}
        used = used if recipe.get("use_peft") else {key: value for key, value in used.items() if key != "lora_r"}
        written = (f"{key} {' + '.join(own) if isinstance(own, list) else own}" for key, own in used.items())
        found[f"Recipe of {name_of(arm.label)}"] = ", ".join(written)
    return found


def _recipe_in(sweep: SweepFolder, runs: list[SweepRun]) -> dict[str, Any]:
    for run in runs:
        try:
            return read_yaml(sweep.folder_of(run).recipe_file)
        except (UserError, OSError):
            continue  # not started, or damaged
    return {}
