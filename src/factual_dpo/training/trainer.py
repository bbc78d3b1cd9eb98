"""`FactualDPOTrainer`: TRL's `DPOTrainer` with the factuality margin, computed on a prefix tree."""

import inspect
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from datasets import Dataset
from peft import PeftModel
from peft.helpers import disable_input_dtype_casting
from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput
from trl import DPOTrainer

from factual_dpo.console import notice
from factual_dpo.data.loading import in_memory_rows
from factual_dpo.data.tokens import KEPT, tokenize_groups
from factual_dpo.errors import UserError
from factual_dpo.logprobs.families import family_of
from factual_dpo.logprobs.head import LOGP
from factual_dpo.logprobs.packer import PlacedPack
from factual_dpo.recipes.recipe import LossKeys
from factual_dpo.recipes.trainer_config import FactualDPOConfig, check_values
from factual_dpo.recipes.unsupported import refuse, refuse_overrides, refuse_unsupported_set_up
from factual_dpo.storage import cache_folder
from factual_dpo.training import set_up, starting_model
from factual_dpo.training.callbacks import MetricsFile
from factual_dpo.training.checkpoints import CheckpointTimer
from factual_dpo.training.data_account import print_account, require_labels
from factual_dpo.training.loop import NotFinite, StepLoop
from factual_dpo.training.machine import peak_memory_gb
from factual_dpo.training.metrics import Tally
from factual_dpo.training.objective import Comparisons
from factual_dpo.training.reference import Reference, ReferenceCache, reference_fingerprint, without_trained_adapter
from factual_dpo.training.sharding import configure_fsdp, reshard
from factual_dpo.training.steps import GroupTable, Step, StepLoader, packed_ahead


class FactualDPOTrainer(StepLoop):
    """Takes `DPOTrainer`'s arguments, with a `FactualDPOConfig` and labelled pairs or groups."""

    def __init__(
        self, model: Any, ref_model: Any = None, args: FactualDPOConfig | None = None, *more: Any, **options: Any
    ) -> None:
        refuse_overrides(options, "An argument")
        self._refuse_overrides()
        if args is None:
            args = FactualDPOConfig(f"{Path(model if isinstance(model, str) else model.name_or_path).name}-F-DPO")
        if not isinstance(args, FactualDPOConfig):
            raise UserError(f"`args` must be a FactualDPOConfig, not a {type(args).__name__}.")
        given = inspect.signature(DPOTrainer.__init__).bind(self, model, ref_model, args, *more, **options).arguments
        for name in ("data_collator", "compute_metrics"):
            if given.get(name) is not None:
                raise refuse(name, "rows are packed by the trainer, and their logits are never whole")
        check_values(args)  # again, for options assigned since the config was made
        refuse_unsupported_set_up(args, given.get("peft_config"))
        self._keys = LossKeys.of(args)
        self._loss_sources = self._keys.source_keys  # of the code that trains, whatever becomes of its file
        self._train_rows = given["train_dataset"] = _standard(given.get("train_dataset"))  # before any weights load

        asked, args = args, set_up.resolved_arguments(args, model_by_name=isinstance(model, str))
        precision = f"{args.mixed_precision}, tf32 {bool(args.tf32)}"
        # Before TRL shards it.
        fingerprint = reference_fingerprint(ref_model, precision=precision) if ref_model is not None else None
        given = starting_model.with_model_loaded(given, args)
        as_given = ref_model is None and given.get("peft_config") is None
        with set_up.steering_trl(args):
            super().__init__(**given)
        del self._train_rows
        if self.aux_loss_enabled:
            raise refuse("router_aux_loss_coef", "this model's config asks for a router loss; set the key to 0")
        if self.is_fsdp_enabled:
            configure_fsdp(self.accelerator.state.fsdp_plugin)
        set_up.train_in_float32(self.model)
        self._origin = starting_model.finish_loading(
            self.model, args, by_name=isinstance(model, str), copied_by_trl=as_given
        )
        self.add_callback(starting_model.RefuseIdleRun())

        self._packer = reference_packer = set_up.choose_packer(self.model, args, training=True)
        self._kernels = set_up.choose_kernels(self.model, asked, self._packer)
        family = family_of(self.model) if self._packer.packed else None
        if family and args.ddp_find_unused_parameters is None:
            self.accelerator.ddp_handler.find_unused_parameters = family.has_idle_parts  # a search after every pack
        if ref_model is not None:
            reference_packer = set_up.choose_packer(self.ref_model, args, training=False)
        elif args.process_index == 0:
            fingerprint = reference_fingerprint(self.model, precision=precision)
        self._fingerprint, self._precision = broadcast_object_list([fingerprint])[0], precision
        self._reference = Reference(
            ReferenceCache(cache_folder(args.cache_dir), self._fingerprint),
            reference_packer,
            self._starting_model,
            show_progress=args.process_index == 0 and not args.disable_tqdm,
            needed=self._keys.order.compares,
        )
        self._tables: dict[int, GroupTable] = {}
        self._unlogged, self._unlogged_seconds = Tally(), 0.0
        self._decide_on_checkpointing()
        self.add_callback(MetricsFile())
        self.add_callback(CheckpointTimer())

    def _refuse_overrides(self) -> None:
        refuse_overrides(vars(self), "The trainer")
        for kind in type(self).__mro__:
            if kind not in FactualDPOTrainer.__mro__:
                refuse_overrides(vars(kind), f"The class {kind.__name__}")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_overrides()  # again, for what has been assigned since
        return super().train(*args, **kwargs)

    def _decide_on_checkpointing(self) -> None:
        args, table = self.args, self._table(self.train_dataset)
        if not args._checkpoint_as_needed:
            return
        if set_up.fits_without_checkpointing(self.model, table, self._packer, args, sharded=self.is_fsdp_enabled):
            args.activation_checkpointing = args.gradient_checkpointing = False
        elif args.process_index == 0:
            notice("Activation checkpointing is on: by estimate, a pack would not fit in memory without it.")

    # Data

    def _prepare_dataset(self, dataset: Dataset, processing_class: Any, args: Any, dataset_name: str) -> Dataset:
        if _is_tokenized(dataset):
            return dataset
        groups = tokenize_groups(
            dataset if dataset is getattr(self, "_train_rows", None) else _standard(dataset),
            self._tokenizer,
            max_length=args.max_length,
            chat_template_kwargs=args.chat_template_kwargs,
            cache_dir=args.cache_dir,
            num_proc=args.dataset_num_proc,
            order=self._keys.order if dataset_name == "train" else self._keys.order.held_out,
        )
        if args.process_index == 0:
            print_account({dataset_name: groups}, self._keys, self._tokenizer)
        require_labels({dataset_name: groups}, self._keys)
        return groups.dataset

    def _table(self, dataset: Dataset) -> GroupTable:
        if id(dataset) not in self._tables:  # the table keeps the dataset alive, and so its id
            self._tables[id(dataset)] = GroupTable(dataset)
        return self._tables[id(dataset)]

    def get_train_dataloader(self) -> StepLoader:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        shuffled = args.train_sampling_strategy == "random"
        table = self._table(self.train_dataset)
        clusters = table.prompt_clusters() if args.group_by_prefix else None
        return StepLoader(
            table, self._packer, self._keys, args.pairs_per_step, seed if shuffled else None, clusters, self._is_over
        )

    def _is_over(self) -> bool:
        return self.is_in_train and self.control.should_training_stop

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> StepLoader:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise UserError("There is nothing to evaluate: give an `eval_dataset`.")
        dataset = self._prepare_dataset(dataset, self.processing_class, self.args, "eval")
        return StepLoader(self._table(dataset), self._packer, self._keys, self.args.pairs_per_step, None)

    # The reference

    def _fill_references(self) -> None:
        self._shard_if_needed()
        evaluated = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for dataset in (self.train_dataset, *evaluated):
            if dataset is not None:
                self._reference.logps(self._table(dataset))

    @contextmanager
    def _starting_model(self) -> Iterator[Any]:
        model, as_it_started = self.ref_model, nullcontext()
        outlived = self._weights_changed and not starting_model.is_restorable(self.model)
        if model is None and isinstance(self.model, PeftModel) and not outlived:
            model, as_it_started = self.model, without_trained_adapter(self.model)  # type: ignore[assignment]
        elif model is None:
            model = self._reload_starting_model() if outlived else self.model
        was_training = model.training
        with as_it_started, self.accelerator.autocast():
            yield model.eval()
            reshard(model)
        model.train(was_training)

    def _reload_starting_model(self) -> Any:
        """For pairs first seen after full fine-tuning has changed the only copy."""
        if not self.is_fsdp_enabled and (model := starting_model.load_again(self.model, self.args)) is not None:
            set_up.train_in_float32(model)
            if reference_fingerprint(model, precision=self._precision) == self._fingerprint:
                set_up.choose_packer(model, self.args, training=False)
                return model.to(self.args.device)
        raise UserError(
            "These pairs need the starting model, which full fine-tuning has changed and which cannot be loaded again. "
            "Give them as `eval_dataset` when you make the trainer, or pass a `ref_model`."
        )

    # The loss

    def _pack_loss(
        self, model: Any, step: Step, pack: PlacedPack, comparisons: Comparisons, logps: Tensor, reference: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A loss whose gradient is the pack's share of the step's, and the pack's scores.

        Where a group is split over packs, `logps` holds its other answers' log-probs as constants.
        """
        chosen, pack = step.comparisons_in(pack).to(self.args.device), pack.to(self.args.device)
        scores = pack.run(model)
        share = comparisons.loss(logps.index_copy(0, pack.places, scores[:, LOGP]), reference, chosen)
        # DDP and FSDP average the ranks' gradients, and we mean their sum.
        return share * self._packer.ranks, scores.detach()

    def compute_loss(self, model: Any, inputs: Step, return_outputs: bool = False, **_: Any) -> Tensor:
        """The loss of one item of the trainer's loaders, in one graph. Training itself goes a pack at a time."""
        if return_outputs:
            raise refuse("return_outputs", "the logits are never whole")
        self._shard_if_needed()
        device, packer = self.args.device, self._packer
        reference = self._reference.logps(inputs.table)[inputs.tokens].to(device)
        scores = [pack.to(device).run(model) for pack in inputs.packs]
        places = torch.cat([pack.places for pack in inputs.packs]).to(device)
        of_all_ranks = packer.collect(inputs.packs, scores, len(reference)).values[:, LOGP]
        loss = inputs.comparisons.to(device).loss(
            of_all_ranks.index_copy(0, places, torch.cat(scores)[:, LOGP]), reference
        )
        return loss.detach() + packer.ranks * (loss - loss.detach())

    def training_step(self, model: Any, inputs: Step, num_items_in_batch: Any = None) -> Tensor:
        started, device = time.perf_counter(), self.args.device
        if not self.model.training:  # setting it walks every module
            model.train()
        if callable(getattr(self.optimizer, "train", None)):  # schedule-free optimizers have modes too
            self.optimizer.train()
        reference = self._reference.logps(inputs.table)[inputs.tokens]
        on_device = inputs.comparisons.to(device), reference.to(device)
        tally, scores, logps = Tally(), [], torch.zeros(len(reference), device=device)
        # Under autocast, PEFT's float32 copy of each adapter's input would only be cast straight back.
        with disable_input_dtype_casting(self.model) if self.accelerator.native_amp else nullcontext():
            if inputs.parts:
                # They run first below, in this order, so that any dropout draws the same masks both times.
                with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                    first_pass = self._packer.score(model, inputs.parts, len(reference))
                logps, tally.computed_tokens = first_pass.values[:, LOGP], first_pass.computed_tokens
            for pack in inputs.packs:
                # FSDP would keep whole gradients on every rank if they were left unreduced.
                reduces = pack is inputs.packs[-1] or self.is_fsdp_enabled
                with nullcontext() if reduces else self.accelerator.no_sync(model):  # noqa: SIM117
                    with self.maybe_activation_offload_context:
                        share, pack_scores = self._pack_loss(model, inputs, pack, on_device[0], logps, on_device[1])
                        self.accelerator.backward(share)
                scores.append(pack_scores)
        tally.add(inputs.comparisons, self._packer.collect(inputs.packs, scores, len(reference)), reference)
        if not math.isfinite(tally.loss):  # every rank has the same scores, so all stop here
            raise NotFinite("loss", self.state.global_step + 1)
        self.state.num_input_tokens_seen += tally.sequence_tokens
        self._unlogged.update(tally)
        self._unlogged_seconds += time.perf_counter() - started
        return torch.tensor(tally.loss, device=device)

    def evaluation_loop(self, dataloader: StepLoader, *_: Any, metric_key_prefix: str = "eval", **__: Any) -> Any:
        self._refuse_overrides()
        table, packer, tally = dataloader.dataset, self._packer, Tally()
        self._shard_if_needed()
        reference = self._reference.logps(table)
        self.model.eval()
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        with self.accelerator.autocast():
            for step in packed_ahead(table, table.chunks(np.arange(len(table)), packer), packer, self._keys):
                tally.add(
                    step.comparisons, packer.score(self.model, step.packs, len(step.tokens)), reference[step.tokens]
                )
        reshard(self.model)
        metrics = {"loss": tally.loss, "num_tokens": self.state.num_input_tokens_seen} | tally.metrics()
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=named, num_samples=len(table))

    def predict(self, *_: Any, **__: Any) -> Any:
        raise refuse("predict", "the logits are never whole; use `evaluate`")

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and (tally := self._unlogged).sequence_tokens:
            logs |= tally.metrics()
            logs["num_tokens"] = self.state.num_input_tokens_seen
            logs["computed_tokens"] = tally.computed_tokens
            logs["tokens_per_second"] = tally.sequence_tokens / self._unlogged_seconds
            logs["peak_memory_gb"] = peak_memory_gb(self.args.device)
            self._unlogged, self._unlogged_seconds = Tally(), 0.0
        super().log(logs, start_time)


def _is_tokenized(dataset: Any) -> bool:
    return isinstance(dataset, Dataset) and set(dataset.column_names) == set(KEPT.names)


def _standard(dataset: Any) -> Dataset:
    return dataset if _is_tokenized(dataset) else in_memory_rows(dataset)
