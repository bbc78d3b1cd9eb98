"""Taking a folder for a run: as its only writer, and never over what the run reads or does not continue."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from factual_dpo.errors import UserError
from factual_dpo.recipes.inputs import Inputs, data_source
from factual_dpo.recipes.reading import stored_recipe
from factual_dpo.recipes.recipe import Recipe, write_recipe
from factual_dpo.runs.folders import RESUME_RECORD, STAGING, Progress, RunFolder, StoppedOnRequest, checkpoints_in
from factual_dpo.runs.identity import STEP_SIZE, differences, run_identity, stored_identity
from factual_dpo.storage import cache_folder, locked, write_json

# All that a run writes in its folder and that starting again removes. The summary goes first, so that a kill cannot
# leave a finished run without weights.
_WEIGHTS = ("checkpoint-*[0-9]", "adapter_model.safetensors", "adapter_config.json", "model*.safetensors*")
_RESULTS = (
    *("summary.json", *_WEIGHTS, "config.json", "generation_config.json", "ref", "README.md", "training_args.bin"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "additional_chat_templates"),
    *("metrics.jsonl", "origin.json", "wandb.json", "eval", STAGING),
)
_RECORDS = ("recipe.yaml", "identity.json", "progress.json")
_ELSEWHERE = "Choose another `output_dir`"
START_AFRESH = "To start from step 1 instead, choose another `output_dir` and name no checkpoint."


def refuse_writing_over(output_dir: str | Path, called: str, source: str | Path) -> None:
    """Refuse a source that is the run's folder, or that lies in something which a run replaces or removes."""
    folder, path = Path(output_dir).resolve(), Path(source).expanduser()
    links = [file for file in path.iterdir() if file.is_symlink()] if path.is_dir() else []
    if path.resolve() == folder or any(_is_replaced(folder, file) for file in (path, *links)):
        raise UserError(
            f"{called} ({source}) lies where a run in {output_dir} writes, and could be lost. {_ELSEWHERE}."
        )


def _is_replaced(folder: Path, path: Path) -> bool:
    places = (path.resolve(), path.parent.resolve() / path.name)  # a link's target, and the link itself
    tops = [place.relative_to(folder).parts[0] for place in places if folder.resolve() in place.parents]
    return any(fnmatch(top, pattern) for top in tops for pattern in (*_RESULTS, *_RECORDS))


class Claim:
    """One start of a run. Until `begin`, it changes nothing of the work that the folder holds."""

    def __init__(self, recipe: Recipe, recipe_file: str | Path | None, inputs: Inputs, pairs_per_step: int) -> None:
        self._folder = RunFolder(str(recipe.operation.output_dir))
        self._recipe, self._recipe_file = recipe, recipe_file
        self._overwrite, self._named = recipe.start.overwrite_output_dir, recipe.start.resume_from_checkpoint
        self._inputs, self._pairs_per_step = inputs, pairs_per_step
        self._same_command = self._records_its_end = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the folder, and record in it how the run ends if it does not finish."""
        folder = self._folder
        if not self._is_ours() and (found := self._found((*_RESULTS, folder.recipe_file.name))):
            what = "a model" if self._found(_WEIGHTS) else f"a file, {found[0].name},"
            raise UserError(f"{folder.path} holds {what} that no run of ours made. {_ELSEWHERE}.")
        self._protect_inputs()
        self._identity = run_identity(self._recipe, self._inputs)
        self._identity["settings"][STEP_SIZE] = self._pairs_per_step
        self._identity["start"] = {"overwrite_output_dir": self._overwrite, "resume_from_checkpoint": self._named}
        with locked(folder.path):
            self._refuse_other_work()
            if not self._found(_RESULTS):
                self._record()
            elif not self._overwrite:
                self._record_running()
            try:
                yield
            except BaseException as error:
                if self._records_its_end:
                    self._record_end(error)
                raise

    def begin(self, resume_point: Callable[[str | bool], str]) -> str | None:
        """Call once all inputs have loaded. Returns the checkpoint to go on from.

        `resume_point` vouches for a checkpoint, or given True finds the last.
        """
        checkpoint = None
        if self._same_command and (self._overwrite or self._named):
            with suppress(UserError):  # those two keys have done their work, unless nothing since can be resumed
                self._refuse_unknown_origin(Path(last := resume_point(True)))
                checkpoint = last
        if checkpoint is None:
            if self._named or (not self._overwrite and checkpoints_in(self._folder.path)):
                checkpoint = resume_point(self._named or True)
                self._refuse_unknown_origin(Path(checkpoint))
            for path in self._found(_RESULTS) if self._overwrite else ():
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        self._record()
        return checkpoint

    def _protect_inputs(self) -> None:
        recipe, output_dir = self._recipe, self._folder.path
        model = recipe.model.model_name_or_path
        sources = [("`model_name_or_path`", model), *(("`dataset_name`", data_source(n)) for n in recipe.data.names)]
        with suppress(OSError, ValueError):
            adapter = json.loads((Path(model) / "adapter_config.json").read_bytes())
            sources += [("The adapter's base model", base)] if (base := adapter.get("base_model_name_or_path")) else []
        if (cache := cache_folder(recipe.operation.cache_dir)).resolve() != output_dir.resolve():
            sources.append(("`cache_dir`", str(cache)))
        if self._named and self._overwrite:
            sources.append(("With `overwrite_output_dir`, the checkpoint to resume", self._named))
        if self._recipe_file and not self._reads_its_own_recipe():
            sources.append(("The recipe", str(self._recipe_file)))
        for called, source in sources:
            refuse_writing_over(output_dir, called, source)

    def _reads_its_own_recipe(self) -> bool:
        """The copy that this very run stored. Only the places of its files may have changed since."""
        own = self._folder.recipe_file
        if not (self._recipe_file and self._is_ours() and own.exists() and own.samefile(self._recipe_file)):
            return False
        places = dict.fromkeys(("model_name_or_path", "dataset_name"))
        return stored_recipe(own).result_keys() | places == self._recipe.result_keys() | places

    def _is_ours(self) -> bool:
        folder = self._folder
        return folder.identity_file.exists() or (folder.recipe_file.exists() and folder.progress_file.exists())

    def _found(self, patterns: tuple[str, ...]) -> list[Path]:
        return [path for pattern in patterns for path in self._folder.path.glob(pattern)]

    def _refuse_other_work(self) -> None:
        folder = self._folder
        stored = stored_identity(folder)
        changes = differences(stored, self._identity) if stored else []
        same_start = stored is not None and stored.get("start") == self._identity["start"]
        self._same_command = same_start and not changes and not folder.finished
        if self._overwrite:
            return
        way_out = f"{_ELSEWHERE}, or add `--overwrite_output_dir true` to discard it and start again."
        if self._named:  # discarding could take the checkpoint with it
            way_out = START_AFRESH if changes else f"{_ELSEWHERE}."
        if folder.finished:
            raise UserError(f"{folder.path} holds a finished run. {way_out}")
        if changes and checkpoints_in(folder.path):
            raise UserError(f"{folder.path} holds checkpoints of a different run:{_listed(changes)}{way_out}")

    def _refuse_unknown_origin(self, checkpoint: Path) -> None:
        """A checkpoint of the first release has no record of its own, so its run's has to speak for it."""
        if (checkpoint / RESUME_RECORD).exists():
            return
        run = RunFolder(checkpoint.resolve().parent)
        if (stored := stored_identity(run)) is None:
            raise UserError(
                f"Nothing says which settings and data made {checkpoint}. Restore {run.identity_file}. {START_AFRESH}"
            )
        if changes := differences(stored, self._identity):
            raise UserError(f"{checkpoint} is of a different run:{_listed(changes)}{START_AFRESH}")

    def _record(self) -> None:
        folder, recipe = self._folder, self._recipe
        write_json(folder.identity_file, self._identity)
        unchanged = (
            self._reads_its_own_recipe() and stored_recipe(folder.recipe_file).input_keys() == recipe.input_keys()
        )
        if not unchanged:
            write_recipe(folder.recipe_file, recipe.flat())
        self._record_running()

    def _record_running(self) -> None:
        self._folder.record(Progress("running"))
        self._records_its_end = True

    def _record_end(self, error: BaseException) -> None:
        stopped = isinstance(error, StoppedOnRequest | KeyboardInterrupt)
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        ending = Progress("stopped") if stopped else Progress("failed", error=cause)
        last = self._folder.progress()
        self._folder.record(replace(ending, step=last.step, max_steps=last.max_steps, seconds_left=last.seconds_left))


def _listed(changes: list[str]) -> str:
    return "".join(f"\n  {change}" for change in changes) + "\n"
