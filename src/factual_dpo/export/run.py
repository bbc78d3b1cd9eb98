"""`factual-dpo export`: a trained model in a folder that plain transformers loads."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from factual_dpo.claim import writer_of
from factual_dpo.console import notice, say
from factual_dpo.decision.card import losses_of
from factual_dpo.decision.verdict import Verdict, judge_model
from factual_dpo.errors import UserError
from factual_dpo.evaluation.reading import read_beside_base, read_results
from factual_dpo.evaluation.results import BASE
from factual_dpo.evaluation.stored_runs import StoredRuns, refuse_changed, run_of, token_keys
from factual_dpo.evaluation.targets import eval_folder_of
from factual_dpo.export.merging import DTYPES, UncheckedMerge, write_merge
from factual_dpo.export.model_card import model_card
from factual_dpo.export.serving import (
    files_in,
    keep_base_config,
    on_disk,
    with_defaults,
    write_decoding,
    write_tokenizer,
)
from factual_dpo.models.chat_template import template_options
from factual_dpo.models.files import (
    ADAPTER_CONFIG,
    ORIGIN_FILE,
    ModelFiles,
    Origin,
    adapter_config,
    is_adapter,
    locate,
    stored_shapes,
)
from factual_dpo.models.origin import refuse_unsaved_weights
from factual_dpo.models.ref import ModelRef
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.report import wording
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import atomic, read_json, write_json, write_text

# Named one by one: a run's folder also holds checkpoints, logs and pickled arguments.
_WEIGHT_FILES = ("*.safetensors", "adapter_model.bin")
_OTHER_FILES = ("*.safetensors.index.json", "config.json", "*_config.json", "*.py")


def export(
    target: str | Path,
    *,
    output_dir: str | Path,
    merge: bool = False,
    dtype: str | None = None,
    arm: str | None = None,
    max_hallucinated: float | None = None,
) -> list[dict[str, Any]]:
    """Write a run, a checkpoint, an adapter or the arm that a sweep ships, and return each written model's record.

    The record is also its export.json. A sweep of several models gives a subfolder for each. `arm` names another
    arm of a sweep, such as "lambda-20", and `max_hallucinated` chooses one as it does in `build_report`.
    """
    path, output = Path(target).expanduser(), Path(output_dir).expanduser().resolve()
    if dtype is not None and (dtype not in DTYPES or not merge):
        raise UserError(f"`--dtype` goes with `--merge`, and is one of {', '.join(DTYPES)}.")
    if output.exists() and (not output.is_dir() or any(output.iterdir()) or output == Path.cwd()):
        raise UserError(f"{output} is in use, and nothing is overwritten. Give a new `--output_dir`.")
    for folder in (output, *output.parents[:-1]):
        if writer_of(folder) == "train":  # it deletes its checkpoints and results when it makes new ones
            raise UserError(
                f"{folder} belongs to the run {folder.parent}, which may replace it. Give another `--output_dir`."
            )
    if SweepFolder(path).manifest_file.exists():
        choices = _choose(SweepFolder(path), arm, max_hallucinated)
    elif arm is not None or max_hallucinated is not None:
        raise UserError(
            f"`{'--arm' if arm else '--max_hallucinated'}` names an arm of a sweep, and {path} has no sweep.json."
        )
    elif run_of(path) or is_adapter(path):
        choices = [("", path, _losses_of_run(path))]
    else:
        raise UserError(
            f"{path} is not a run or a sweep, nor an adapter: it has no recipe.yaml, sweep.json or {ADAPTER_CONFIG}."
        )
    with atomic(output) as scratch:
        try:
            records = [_write(source, scratch / part, merge, dtype, verdict) for part, source, verdict in choices]
        except UncheckedMerge as error:
            kept = scratch.replace(tempfile.mkdtemp(prefix=f"{output.name}-unchecked-", dir=output.parent))
            raise UserError(f"{error}\nIt is kept in {kept}, but was not compared with its adapter.") from None
    say(f"Wrote {output}")
    return records


def _choose(sweep: SweepFolder, arm: str | None, limit: float | None) -> list[tuple[str, Path, list[str]]]:
    """For each model that has something to ship: its subfolder, its run's folder, and the verdict in paragraphs."""
    choices, refusals, is_one = [], [], len({run.model for run in sweep.runs()}) == 1
    for results in read_results(sweep):
        verdict = judge_model(results, limit)
        if not arm and limit is None:
            _refuse_other_limit(sweep, verdict)
        finished = [run for run in sweep.runs() if run.model == verdict.model and sweep.folder_of(run).finished]
        words = wording.words(verdict.ship_reasons + verdict.margin_reasons)
        if runs := [run for run in finished if run.label == (arm or verdict.ship)]:
            run = min(runs, key=lambda run: run.seed)  # the best seed would be picked for its luck
            said = [f"The sweep's verdict, over all of its seeds: {words}", wording.card_words(verdict)]
            said = said if run.label == verdict.ship else [f"{arm} was asked for by name. {said[0]}"]
            said += map(wording.words, losses_of(results, results.arms[run.label]))
            say("\n".join([*said, f"Exporting {run.name}"]))
            choices.append(("" if is_one else verdict.model, sweep.folder_of(run).path, said))
            continue
        labels = ", ".join(dict.fromkeys(run.label for run in finished))
        way_out = f"To export an arm anyway, name one of {labels} with `--arm`." if labels else "No run has finished."
        if arm:
            raise UserError(f"{verdict.model} has no finished arm `{arm}`. {way_out.replace(' anyway', '')}")
        if verdict.ship != BASE:
            raise UserError(f"No λ is chosen for {verdict.model}. {words} {way_out}")
        refusals.append(f"{verdict.model} is not exported. {wording.words(verdict.ship_reasons)} {way_out}")
    if not choices:
        raise UserError("\n".join(refusals))
    for refusal in refusals:
        notice(refusal)
    return choices


def _refuse_other_limit(sweep: SweepFolder, verdict: Verdict) -> None:
    """Whoever has just read a report expects its arm."""
    file = sweep.report_folder / "verdict.json"
    for shown in read_json(file, damaged={}).get("models", ()) if file.exists() else ():
        limit = shown.get("max_hallucinated")
        if shown["model"] == verdict.model and limit not in (None, verdict.max_hallucinated):
            raise UserError(
                f"The report of {sweep.path} was made with `--max_hallucinated {limit}`. Give that here too, or run "
                "`factual-dpo report` without it first."
            )


def _losses_of_run(source: Path) -> list[str]:
    """Against the model that it started from, which `eval` measured beside it or once for its sweep."""
    if not (run := run_of(source)):
        return []
    folder, of_sweep = eval_folder_of(run, source), run.path.resolve().parent.parent / BASE / "eval"
    results = read_beside_base(folder, folder / BASE if (folder / BASE).exists() else of_sweep)
    return list(map(wording.words, losses_of(results, results.arms["run"])))


def _write(source: Path, folder: Path, merge: bool, dtype: str | None, verdict: list[str]) -> dict[str, Any]:
    weights, recipe, results = _checked(source, needs_base=merge and is_adapter(source))
    folder.mkdir(parents=True)
    base = on_disk(weights.base.files) if _is_at_hand(weights) else None
    record: dict[str, Any] = {"kind": "adapter" if is_adapter(source) else "full", "merge": None}
    if merge and is_adapter(source):
        record = {"kind": "merge", "merge": write_merge(weights, base, recipe, folder, dtype)}
    else:
        if merge:
            notice("This run trained all of its weights, so there is nothing to merge: they are copied as they are.")
        for file in files_in(source, *_WEIGHT_FILES, *_OTHER_FILES):
            shutil.copyfile(file, folder / file.name)
        if is_adapter(source) and _is_at_hand(weights):  # the base may have moved, and a Hub model may move on
            found = {"base_model_name_or_path": weights.files.base, "revision": weights.files.revision}
            write_text(folder / ADAPTER_CONFIG, json.dumps(adapter_config(source) | found, indent=2))
        elif base:
            keep_base_config(base, folder)
    _save_trained_mode(weights, base, recipe, source, folder)
    write_text(folder / "README.md", model_card(folder, weights, recipe, results, record, verdict))
    write_json(folder / "export.json", record)
    for file in files_in(folder, *_WEIGHT_FILES):  # safetensors ignores the umask, and a server may be another user
        shutil.copymode(folder / "export.json", file)
    return record


def _save_trained_mode(
    weights: ModelRef, base: ModelFiles | None, recipe: Recipe | None, source: Path, folder: Path
) -> None:
    """The recipe stays behind, so the tokenizer and the origin must say how to prompt and to load the export."""
    keys, tokenizer = token_keys(recipe, source), weights.tokenizer()
    variables = dict(keys.chat_template_kwargs or {})
    if template := variables.pop("chat_template", None):
        tokenizer.chat_template = tokenizer.get_chat_template(template)
    if tokenizer.chat_template and (recipe or (source / ORIGIN_FILE).exists()):  # else its mode is not known
        defaults, own = template_options(variables, {}), tokenizer.chat_template
        named = isinstance(own, dict) and {name: with_defaults(each, defaults) for name, each in own.items()}
        tokenizer.chat_template = named or with_defaults(own, defaults)
    write_tokenizer(tokenizer, base, folder)
    write_decoding(tokenizer, base, folder)
    facts: dict[str, Any] = {"max_length": keys.max_length, "chat_template_kwargs": variables or None}
    if is_adapter(folder):
        facts |= {"four_bit": weights.four_bit, "model_init_kwargs": weights.options}
    (Origin.read(source) if is_adapter(folder) else Origin()).model_copy(update=facts).write(folder)


def _checked(source: Path, *, needs_base: bool) -> tuple[ModelRef, Recipe | None, dict[str, Any] | None]:
    """The weights, with their recipe and `eval`'s summary where they have one. All of them must belong together."""
    from factual_dpo.models.loading import refuse_unfit_adapter

    recipe = results = None
    if run := run_of(source):
        recipe = StoredRuns().recipe(run, finished=source == run.path)
        weights = recipe.model.ref(source)
        if (summary_file := eval_folder_of(run, source) / "summary.json").exists():
            results = read_json(summary_file)
    else:
        files = locate(source)
        weights = replace(
            ModelRef.of(str(source)), name=files.base, revision=files.revision, trained=source, as_saved=False
        )
    if not [stored_shapes(file) for file in files_in(source, *_WEIGHT_FILES)]:
        raise UserError(f"{source} holds no weights. Copy the whole folder of the run, or train it again.")
    if is_adapter(source):
        refuse_unsaved_weights(source)
    if not (needs_base or _is_at_hand(weights)):  # a run may be copied to another machine without it
        notice(f"The starting model {weights.name} is not there, so the export is not checked against it.")
        return weights, recipe, results
    if run and recipe:
        refuse_changed(run, recipe)
    if is_adapter(source) and Path(weights.files.base).is_dir():
        refuse_unfit_adapter(weights.files, **weights.options)
    if results and results["weights"] not in (None, weights.key):
        raise UserError(f"The results in {summary_file.parent} are of other weights. Run `factual-dpo eval {source}`.")
    return weights, recipe, results


def _is_at_hand(weights: ModelRef) -> bool:
    return Path(weights.name).exists() or not Path(weights.name).is_absolute()
