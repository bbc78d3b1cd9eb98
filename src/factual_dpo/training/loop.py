"""Every private method of transformers' `Trainer` that we override; tests/training/test_loop.py guards the list."""

import math
import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers.trainer import TRAINING_ARGS_NAME
from trl import DPOTrainer

from factual_dpo.errors import UserError
from factual_dpo.models.files import Origin
from factual_dpo.storage import naming_failed_write
from factual_dpo.training.checkpoints import STAGING, last_checkpoint, publish_checkpoint
from factual_dpo.training.sharding import gathered_adapters, is_sharded, reshard
from factual_dpo.training.steps import Step, StepLoader


class NotFinite(UserError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"The {what} of step {step} is NaN or infinite. Training stopped before that step changed any weight, and "
            "earlier checkpoints are kept. Lower `learning_rate`, or use bf16 or float32 in place of fp16."
        )


class StepLoop(DPOTrainer):
    """transformers' training loop, fed whole steps, with atomic checkpoints."""

    model: Any
    optimizer: Any
    _origin: Origin
    _staging = False
    _weights_changed = False

    def _fill_references(self) -> None:
        """Called once the model is placed, while it still has its starting weights."""
        raise NotImplementedError

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            found = last_checkpoint(Path(self.args.output_dir))
            if found is None:
                raise UserError(f"{self.args.output_dir} holds no whole checkpoint to resume from.")
            resume_from_checkpoint = str(found)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._fill_references()
        self._weights_changed = True
        super()._load_from_checkpoint(*args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._fill_references()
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
        return str(Path(folder) / STAGING) if self._staging else folder

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if trial is not None:  # a hyperparameter search keeps its own folders
            super()._save_checkpoint(model, trial)
            return
        reshard(self.model)
        self._staging = True
        staging = Path(self.args.output_dir) / STAGING
        try:
            with naming_failed_write(staging):
                super()._save_checkpoint(model, trial)
        except UserError:
            shutil.rmtree(staging, ignore_errors=True)  # gives back the room to record the failure
            raise
        finally:
            self._staging = False
        if best := self.state.best_model_checkpoint:
            self.state.best_model_checkpoint = str(Path(self.args.output_dir) / Path(best).name)
        self.accelerator.wait_for_everyone()
        publish_checkpoint(self.args, self.state)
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

    def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
        return dataset  # TRL's pass runs before FSDP places the model, and its cache misses when β or the seed changes
