"""`factual-dpo export`: a trained model in a folder that plain transformers loads."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from factual_dpo.console import notice, say
from factual_dpo.errors import UserError
from factual_dpo.evaluation.merging import write_merge
from factual_dpo.evaluation.model_card import model_card
from factual_dpo.evaluation.subjects import finished_run
from factual_dpo.evaluation.weights import is_adapter
from factual_dpo.runs.folders import RunFolder, SweepFolder
from factual_dpo.storage import atomic, write_json, write_text

_DTYPES = ("float32", "bfloat16", "float16")
# Named one by one: a run's folder also holds checkpoints, logs and pickled arguments.
_WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json", "config.json", "*_config.json", "*.py")


def export(
    target: str | Path, *, output_dir: str | Path, merge: bool = False, dtype: str | None = None
) -> list[dict[str, Any]]:
    """Write a run, or a sweep's chosen arm, and return each written model's record, which is also its export.json.

    A sweep of several models gives a subfolder for each.
    """
    path, output = Path(target).expanduser(), Path(output_dir).expanduser().resolve()
    if dtype is not None and (dtype not in _DTYPES or not merge):
        raise UserError(f"`--dtype` goes with `--merge`, and is one of {', '.join(_DTYPES)}.")
    if output.exists() and (not output.is_dir() or any(output.iterdir()) or output == Path.cwd()):
        raise UserError(f"{output} is in use, and nothing is overwritten. Give a new `--output_dir`.")
    if SweepFolder(path).manifest_file.exists():
        choices = _choose(SweepFolder(path))
    elif RunFolder(path).recipe_file.exists():
        choices = [("", RunFolder(path), None)]
    else:
        raise UserError(f"{path} is not a run or a sweep: it has no recipe.yaml and no sweep.json.")
    with atomic(output) as scratch:
        records = [_write(run, scratch / subfolder, merge, dtype, verdict) for subfolder, run, verdict in choices]
    say(f"Wrote {output}")
    return records


def _choose(sweep: SweepFolder) -> list[tuple[str, RunFolder, str | None]]:
    """For each model: its subfolder, its run, and the verdict's sentence."""
    from factual_dpo.evaluation.verdict import judge_sweep

    verdicts = judge_sweep(sweep.path)
    choices: list[tuple[str, RunFolder, str | None]] = []
    for verdict in verdicts:
        runs = [run for run in sweep.runs() if (run.model, run.label) == (verdict.model, verdict.chosen)]
        finished = [run for run in runs if sweep.folder_of(run).finished]
        if not finished:
            raise UserError(f"No λ is chosen for {verdict.model}. {verdict.sentence} Or name one run's folder.")
        run = min(finished, key=lambda run: run.seed)  # the best seed would be picked for its luck
        say(f"{verdict.sentence}\nExporting {run.name}")
        choices.append((verdict.model if len(verdicts) > 1 else "", sweep.folder_of(run), verdict.sentence))
    return choices


def _write(run: RunFolder, folder: Path, merge: bool, dtype: str | None, verdict: str | None) -> dict[str, Any]:
    recipe, weights = finished_run(run)
    if not any(run.path.glob("*.safetensors")):
        raise UserError(f"{run.path} holds no weights. Copy the whole folder of the run, or train it again.")
    folder.mkdir(parents=True)
    record: dict[str, Any] = {"kind": "adapter" if is_adapter(run.path) else "full", "merge": None}
    if merge and is_adapter(run.path):
        dtype = dtype or (recipe.model.dtype if recipe.model.dtype in _DTYPES else "bfloat16")
        as_trained = replace(weights, dtype=recipe.model.dtype) if recipe.model.dtype in _DTYPES else weights
        record = {"kind": "merge", "merge": write_merge(as_trained, recipe, folder, str(dtype))}
    else:
        if merge:
            notice("This run trained all of its weights, so there is nothing to merge: they are copied as they are.")
        for file in {file for pattern in _WEIGHT_FILES for file in run.path.glob(pattern)}:
            shutil.copyfile(file, folder / file.name)
    weights.tokenizer().save_pretrained(folder)
    write_text(folder / "README.md", model_card(run, recipe, record, verdict))
    write_json(folder / "export.json", record)
    return record
