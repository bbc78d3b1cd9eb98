"""The trainer that a recipe describes, with its model loaded."""

from collections.abc import Mapping
from typing import Any

from transformers import PrinterCallback, ProgressCallback
from trl import ModelConfig, get_quantization_config

from factual_dpo.console import notice
from factual_dpo.data.tokens import TokenizedGroups
from factual_dpo.models.files import locate
from factual_dpo.recipes.reading import library_config, peft_config_of
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.recipes.trainer_config import FactualDPOConfig
from factual_dpo.training.progress import BriefProgress
from factual_dpo.training.trainer import FactualDPOTrainer


def build_trainer(
    recipe: Recipe, args: FactualDPOConfig, tokenizer: Any, data: Mapping[str, TokenizedGroups]
) -> FactualDPOTrainer:
    model = library_config(recipe, ModelConfig)
    if model.load_in_4bit and model.dtype == "auto":
        model.dtype = "bfloat16" if args.bf16 else "float32"  # bitsandbytes needs a real type to compute in
    args.model_init_kwargs = {
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
        "device_map": {"": args.device.type} if model.load_in_4bit and args.device.type == "cpu" else None,
    } | (args.model_init_kwargs or {})
    args._n_gpu = min(args.n_gpu, 1)  # one process takes one GPU, however many it sees
    if "validation" not in data:
        args.eval_strategy, args.eval_on_start = "no", False
    continued = locate(model.model_name_or_path, model.model_revision).adapter
    if continued and args.process_index == 0:
        notice(
            f"Continuing the adapter {model.model_name_or_path}, which is also the reference. It keeps its own rank "
            "and modules, so `use_peft` and the `lora_*` keys do not apply."
        )
    trainer = FactualDPOTrainer(
        model.model_name_or_path,
        args=args,
        train_dataset=data["train"].dataset,
        eval_dataset=data["validation"].dataset if "validation" in data else None,
        processing_class=tokenizer,
        quantization_config=get_quantization_config(model),
        peft_config=None if continued else peft_config_of(recipe),
    )
    trainer.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
    trainer.add_callback(BriefProgress())
    return trainer
