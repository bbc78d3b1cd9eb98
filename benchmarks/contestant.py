"""One contestant's epoch, in a process of its own so that its peak memory is its own. Started by speed.py."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from architectures import build_model, quantise
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer

from factual_dpo import FactualDPOConfig, FactualDPOTrainer
from factual_dpo.training.machine import peak_memory_gb

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Stopwatch:
    def __enter__(self) -> "Stopwatch":
        self._started = self._now()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = self._now() - self._started

    @staticmethod
    def _now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()


class LastEpoch(TrainerCallback):
    """On a GPU an epoch before it warms up, since both contestants compile their kernels at first use."""

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.watch = Stopwatch().__enter__()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.watch.__exit__()


class CountingTrl(DPOTrainer):
    """Stock TRL, with its reference pass timed and its padded tokens counted."""

    reference_seconds = 0.0
    computed_tokens = scored_tokens = 0
    largest_batch = 0

    def _precompute_ref_logps(self, *args: Any) -> Dataset:
        with Stopwatch() as watch:
            dataset = super()._precompute_ref_logps(*args)
        self.reference_seconds += watch.seconds
        return dataset

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any) -> torch.Tensor:
        self.computed_tokens += inputs["input_ids"].numel()
        self.scored_tokens += inputs["completion_mask"].sum()  # a tensor, so that no step waits for it
        self.largest_batch = max(self.largest_batch, inputs["input_ids"].numel())
        return super().training_step(model, inputs, *args)


def trl_settings(job: dict[str, Any]) -> dict[str, Any]:
    batch, on_gpu = job["batch_size"], torch.cuda.is_available()
    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": -(-job["pairs_per_step"] // batch)}
    settings |= {"precompute_ref_log_probs": True, "activation_checkpointing": job["checkpointing"]}
    settings |= {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}
    # On an H100 the padding spares cuDNN a new plan for every shape.
    return settings | ({"use_liger_kernel": True} if on_gpu else {"pad_to_multiple_of": None})


def run(job: dict[str, Any], scratch: str) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    model = build_model(job["model"], torch.bfloat16 if on_gpu else torch.float32)
    head = model.get_output_embeddings().weight
    layers = sum(it.weight.numel() for it in model.modules() if isinstance(it, torch.nn.Linear)) - head.numel()
    if job.get("in_4bit"):
        quantise(model)
    epochs = 1 + on_gpu
    shared = {"output_dir": scratch, "use_cpu": not on_gpu, "bf16": on_gpu, "max_length": job["max_length"]}
    shared |= {"num_train_epochs": epochs, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    inputs = {
        "train_dataset": Dataset.from_list(json.loads(Path(job["rows_file"]).read_text())),
        "processing_class": AutoTokenizer.from_pretrained(job["tokenizer"]),
        "peft_config": LoraConfig(r=32, lora_alpha=64, target_modules=PROJECTIONS, task_type="CAUSAL_LM"),
    }
    if job["contestant"].endswith("TRL"):
        if on_gpu:  # outside the timed spans, but about a minute for 8B weights, in each trial of a stage
            sys.modules[DPOTrainer.__module__].hash_module = lambda _: scratch
        trainer = CountingTrl(model, args=DPOConfig(**shared, **trl_settings(job)), **inputs)
        trainer.train_dataset = trainer.train_dataset.map(
            lambda row: {"length": len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))}
        )
        reference_seconds, pairs = trainer.reference_seconds, len(trainer.train_dataset)
    else:
        own = {key: job[key] for key in ("pairs_per_step", "max_tokens_per_pack")}
        args = FactualDPOConfig(**shared, **own, factuality_lambda=20, cache_dir=scratch)
        trainer = FactualDPOTrainer(model, args=args, **inputs)
        with Stopwatch() as reference:
            trainer._fill_references()
        reference_seconds = reference.seconds
        steps = list(trainer.get_train_dataloader())
        pairs = sum(len(step.comparisons.labels) for step in steps)
        trainer.scored_tokens = epochs * sum(len(it.pack.targets.places) for step in steps for it in step.packs)

    trainer.add_callback(epoch := LastEpoch())
    trainer.train()
    logged = sum(row.get("computed_tokens", 0) for row in trainer.state.log_history)
    computed = getattr(trainer, "computed_tokens", logged) // epochs
    return {
        "pairs": pairs,
        "epoch_seconds": epoch.watch.seconds,
        "reference_seconds": reference_seconds,
        "computed_tokens": computed,
        "token_budget": getattr(trainer, "largest_batch", job["max_tokens_per_pack"]),
        "peak_memory_gb": peak_memory_gb(trainer.args.device),
        # With LoRA a weight costs 2 FLOPs a token forward and 2 backward. Embeddings are only looked up.
        "flops": 4 * (layers * computed + head.numel() * int(trainer.scored_tokens) // epochs),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = run(json.loads(sys.argv[1]), folder)
        except torch.OutOfMemoryError:
            result = {"out_of_memory": True}
    print(f"\n{json.dumps(result)}")
