"""Every private method of transformers' `Trainer` that we override; tests/training/test_loop.py guards the list."""

import math
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers.trainer import TRAINING_ARGS_NAME
from trl import DPOTrainer

from factual_dpo.console import notice
from factual_dpo.errors import UserError
from factual_dpo.logprobs.attention import steer_sdpa
from factual_dpo.models.files import Origin
from factual_dpo.runs.folders import STAGING
from factual_dpo.runs.identity import Damaged, Identity
from factual_dpo.runs.start import START_AFRESH, refuse_writing_over_model
from factual_dpo.storage import naming_failed_write
from factual_dpo.training import resume
from factual_dpo.training.checkpoints import on_main_rank, publish_checkpoint
from factual_dpo.training.machine import refuse_emulated_bf16
from factual_dpo.training.sharding import ddp_in_place_of_fsdp, gathered_adapters, has_4bit_weights, is_sharded, reshard
from factual_dpo.training.steps import Step, StepLoader


class NotFinite(UserError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"The {what} of step {step} is NaN or infinite. Training stopped before that step changed any weight, and "
            "earlier checkpoints are kept. Lower `learning_rate`, use bf16 or float32 in place of fp16, or mend a loss "
            "of your own. Each makes a new run, so give it another `output_dir`."
        )


class StepLoop(DPOTrainer):
    """transformers' training loop, fed whole steps, with atomic checkpoints."""

    model: Any
    optimizer: Any
    _origin: Origin
    _staging = False
    _weights_changed = False
    _fingerprint: str  # of the reference model
    _loss_sources: dict[str, str]
    _known_identity: Identity | None = None
    _vouched_for: str | None = None

    def __init__(self, model: Any, args: Any, ref_model: Any = None, **options: Any) -> None:
        steer_sdpa()
        if args.mixed_precision == "bf16" and not args.use_cpu:
            refuse_emulated_bf16("Set `bf16=False, fp16=True`, and load the model in float16 or float32.")
        with ddp_in_place_of_fsdp(args) if has_4bit_weights(model) or has_4bit_weights(ref_model) else nullcontext():
            super().__init__(model, ref_model, args, **options)

    def _fill_references(self) -> None:
        """Called once the model is placed, while it still has its starting weights."""
        raise NotImplementedError

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        for model in (self.model, self.ref_model):
            if source := getattr(model, "name_or_path", None):
                refuse_writing_over_model(self.args.output_dir, source)
        checkpoint = None
        if resume_from_checkpoint:
            checkpoint = on_main_rank(self.args, lambda: self._resume_point(resume_from_checkpoint))
            if self.args.ignore_data_skip:
                notice("`ignore_data_skip` is left aside: skipping costs no time here, and keeps the resume exact.")
                self.args.ignore_data_skip = False
        try:
            return super().train(checkpoint, *args, **kwargs)
        finally:
            self._known_identity = self._vouched_for = None  # either may change before the next call

    def _identity(self) -> Identity:
        if self._known_identity is None:
            content = {"the starting model": self._fingerprint, **self._loss_sources}
            self._known_identity = resume.training_identity(self.args, self.model, self.train_dataset, content)
        return self._known_identity

    def _resume_point(self, wanted: str | Path | bool) -> str:
        """The named checkpoint, or for True the last whole one, if going on from it is exact."""
        if wanted == self._vouched_for:
            return str(wanted)
        if isinstance(wanted, bool):
            checkpoint = resume.last_whole_checkpoint(Path(self.args.output_dir))
        else:
            checkpoint = Path(wanted).expanduser()
            self.args.resume_from_checkpoint = str(checkpoint)
            try:
                resume.check_whole(checkpoint)
            except Damaged as fault:
                raise UserError(f"{fault} Name a whole checkpoint-N folder. {START_AFRESH}") from None
        resume.check_continues(checkpoint, self._identity(), self.model, sharded=self.is_fsdp_enabled)
        if self.args.load_best_model_at_end and (best := resume.best_checkpoint_beside(checkpoint)):
            try:
                resume.check_whole(best)
            except Damaged as fault:
                raise UserError(f"{fault} `load_best_model_at_end` needs it, so restore it. {START_AFRESH}") from None
        self._vouched_for = str(checkpoint)
        return self._vouched_for

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._fill_references()
        self._weights_changed = True
        load = partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        resume.load_checkpoint(Path(resume_from_checkpoint), self.model, load)

    def _load_best_model(self) -> None:
        resume.load_checkpoint(Path(self.state.best_model_checkpoint), self.model, super()._load_best_model)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if resume_from_checkpoint and (best := resume.best_checkpoint_beside(Path(resume_from_checkpoint))):
            self.state.best_model_checkpoint = str(best) if best.exists() else None
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self._fill_references()
        # A new PEFT wrapper is in training mode and the loaded layers in it are not, and those would not checkpoint.
        self.model.train()
        return prepared

    def _shard_if_needed(self) -> None:
        """For a pass before training. Until FSDP has placed the model, only rank 0 may have real weights."""
        if self.is_fsdp_enabled and not is_sharded(self.model):
            self.create_optimizer()  # accelerate shards a model only together with its optimizer
            self.model, self.optimizer = self.accelerator.prepare(self.model, self.optimizer)
            self.model_wrapped = self.model

    def get_resumed_dataloader(self, loader: StepLoader, steps_taken: int) -> StepLoader:
        # From a checkpoint at `max_steps`, transformers would take one step more.
        return loader.after(len(loader) if self.state.global_step >= self.state.max_steps else steps_taken)

    def get_total_train_batch_size(self, args: Any) -> int:
        return args.pairs_per_step

    def _get_num_items_in_batch(self, *_: Any) -> None:
        """Steps weight their own loss."""

    def _track_num_input_tokens(self, *_: Any) -> None:
        """`training_step` counts them."""

    def floating_point_ops(self, inputs: Step) -> int:
        return 0  # transformers' count is for padded rows and full fine-tuning

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm = super()._get_grad_norm(*args, **kwargs)
        # fp16's loss scaler makes infinite gradients on purpose, and skips those steps.
        if self.accelerator.scaler is None and not math.isfinite(norm.item()):
            raise NotFinite("gradient", self.state.global_step + 1)
        self._weights_changed = True
        return norm

    def _get_output_dir(self, trial: Any) -> str:
        folder = super()._get_output_dir(trial)
        # At the end transformers clears out all but the best checkpoint here, and would take a named one too.
        hidden = self._staging or (trial is None and self.args.resume_from_checkpoint)
        return str(Path(folder) / STAGING) if hidden else folder

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if trial is not None:  # a hyperparameter search keeps its own folders
            super()._save_checkpoint(model, trial)
            return
        reshard(self.model)
        staging = Path(self.args.output_dir) / STAGING
        if self.args.should_save:
            shutil.rmtree(staging, ignore_errors=True)  # a killed run's files would pass for this checkpoint's
        self.accelerator.wait_for_everyone()
        self._staging = True
        try:
            with naming_failed_write(staging):
                super()._save_checkpoint(model, trial)
        except UserError:
            shutil.rmtree(staging, ignore_errors=True)  # gives back the room to record the failure
            raise
        finally:
            self._staging = False
        if (best := self.state.best_model_checkpoint) and Path(best).parent == staging:
            self.state.best_model_checkpoint = str(Path(self.args.output_dir) / Path(best).name)
        self.accelerator.wait_for_everyone()
        weights = resume.trained_weights_hash(self.model)
        publish_checkpoint(self.args, self.state, lambda it: resume.seal(it, self._identity(), weights))
        self.accelerator.wait_for_everyone()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not (is_sharded(self.model) and isinstance(self.model, PeftModel)):
            super().save_model(output_dir, _internal_call)
            return
        self._save(output_dir, state_dict=gathered_adapters(self.model))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        with naming_failed_write(folder):
            super()._save(output_dir, state_dict)
        if self.args.should_save:
            self._origin.write(folder)
            (folder / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # a pickle that nothing reads, with `hub_token` in it
