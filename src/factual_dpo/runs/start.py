"""Taking a folder for a run: as its only writer, and never over what the run reads or does not continue."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from factual_dpo.claim import claim
from factual_dpo.console import notice
from factual_dpo.errors import UserError
from factual_dpo.recipes.inputs import Inputs, data_source
from factual_dpo.recipes.reading import stored_recipe
from factual_dpo.recipes.recipe import Recipe, write_recipe
from factual_dpo.runs.folders import STAGING, Progress, RunFolder, StoppedOnRequest, checkpoints_in
from factual_dpo.runs.identity import Damaged, Identity, listed
from factual_dpo.storage import cache_folder, locked

# All that a run writes in its folder and that starting again removes. The summary goes first, so that a kill cannot
# leave a finished run without weights.
_RESULTS = (
    *("summary.json", "checkpoint-*[0-9]", "adapter_model.safetensors", "adapter_config.json", "model*.safetensors*"),
    *("config.json", "generation_config.json", "ref", "README.md", "training_args.bin"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "additional_chat_templates"),
    *("metrics.jsonl", "origin.json", "wandb.json", "eval", STAGING),
)
_WRITES = (*_RESULTS, "recipe.yaml", "identity.json", "progress.json")
_ELSEWHERE = "Choose another `output_dir`"
START_AFRESH = "To start from step 1 instead, choose another `output_dir` and name no checkpoint."


def refuse_writing_over_model(output_dir: str, model: str) -> None:
    """For the trainer alone, whose folder may hold anything else of its caller's."""
    files = [file for file in Path(model).expanduser().glob("*") if file.is_file()]
    claim(output_dir, _WRITES, files, by="train", fix=f"{_ELSEWHERE}.", named=True, dry_run=True)


class Start:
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
        self._claim(dry_run=True)
        self._identity = Identity.of(self._recipe, self._inputs, self._pairs_per_step)
        with locked(folder.path):
            self._refuse_other_work()
            if not self._results():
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
                checkpoint = resume_point(True)
        if checkpoint is None:
            if self._named or (not self._overwrite and checkpoints_in(self._folder.path)):
                checkpoint = resume_point(self._named or True)
            for path in self._results() if self._overwrite else ():
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        self._record()
        return checkpoint

    def _claim(self, *, dry_run: bool = False) -> None:
        recipe, folder = self._recipe, self._folder.path
        reads: list[str | Path | None] = [model := recipe.model.model_name_or_path]
        reads += map(data_source, recipe.data.names)
        reads += [recipe.model.ref().files.base] if Path(model).is_dir() else []  # an adapter's
        if folder.resolve() in (Path(source).resolve() for source in reads if source):
            raise UserError(f"{folder} holds the model or the data, which could be lost. {_ELSEWHERE}.")
        reads += [cache_folder(recipe.operation.cache_dir), self._named if self._overwrite else None]
        reads += [] if self._reads_its_own_recipe() else [self._recipe_file]
        claim(folder, _WRITES, reads, by="train", proof=["identity.json"], fix=f"{_ELSEWHERE}.", dry_run=dry_run)

    def _reads_its_own_recipe(self) -> bool:
        """The copy that this very run stored. Only the places of its files may have changed since."""
        own = self._folder.recipe_file
        if not (self._recipe_file and own.exists() and own.samefile(self._recipe_file)):
            return False
        places = dict.fromkeys(("model_name_or_path", "dataset_name"))
        return stored_recipe(own).result_keys() | places == self._recipe.result_keys() | places

    def _results(self) -> list[Path]:
        return [path for pattern in _RESULTS for path in self._folder.path.glob(pattern)]

    def _refuse_other_work(self) -> None:
        folder, changes = self._folder, []
        try:
            changes = (stored := Identity.read(folder.identity_file)).diff(self._identity)
            self._same_command = stored.start == self._identity.start and not changes and not folder.finished
        except Damaged as fault:
            if folder.identity_file.exists():
                notice(f"{fault} It is left aside, since each checkpoint has a record of its own.")
        if self._overwrite:
            return
        way_out = f"{_ELSEWHERE}, or add `--overwrite_output_dir true` to discard it and start again."
        if self._named:  # discarding could take the checkpoint with it
            way_out = START_AFRESH if changes else f"{_ELSEWHERE}."
        if folder.finished:
            raise UserError(f"{folder.path} holds a finished run. {way_out}")
        if changes and checkpoints_in(folder.path):
            raise UserError(f"{folder.path} holds checkpoints of a different run:{listed(changes)}{way_out}")

    def _record(self) -> None:
        folder, recipe = self._folder, self._recipe
        self._claim()
        self._identity.write(folder.identity_file)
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
