"""The model that training starts from: loaded as everywhere else, able to change, and with a true reference."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import GenerationConfig, TrainerCallback

from factual_dpo.console import notice
from factual_dpo.errors import UserError
from factual_dpo.models.files import ModelFiles, Origin, lasting_options
from factual_dpo.models.loading import keep_4bit_as_trained, load_model, stored_embeddings
from factual_dpo.models.origin import describe_base, four_bit_of, trained_base_weights
from factual_dpo.models.ref import ModelRef
from factual_dpo.recipes.unsupported import refuse_unsupported_set_up
from factual_dpo.training.reference import REFERENCE_ADAPTER

_TRAINED_ADAPTER = "default"  # the only name that TRL knows
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_AS_PEFT_MODEL = "Pass `PeftModel.from_pretrained(base, folder, is_trainable=True)`, or the adapter's folder."


def with_model_loaded(given: Mapping[str, Any], args: Any) -> dict[str, Any]:
    """`DPOTrainer`'s arguments, with a model in place of a name. TRL's loading takes no adapter and checks nothing."""
    ready = {name: value for name, value in given.items() if name != "self"} | {"args": args}
    if isinstance(name := ready["model"], str):
        options = _loading_options(args)
        if (quantization := ready.pop("quantization_config", None)) is not None:
            if "quantization_config" in options:
                raise UserError("`quantization_config` is both an argument and in `model_init_kwargs`. Keep one.")
            options["quantization_config"] = quantization
        ref = _ref(name, options)
        if ready.get("processing_class") is None:
            ready["processing_class"] = ref.tokenizer()
        ready["model"] = _load(ref.files, options)
    elif args.model_init_kwargs:
        notice("The model is already loaded, so `model_init_kwargs` is ignored.")
    if "image" in ready["model"].input_modalities and args.ddp_find_unused_parameters is None:
        args.ddp_find_unused_parameters = True  # text leaves the vision tower without gradients
    _refuse_unclear_adapters(ready["model"], args, ready.get("peft_config"), ready.get("ref_model"))
    if ready.get("peft_config") is None and ready.get("ref_model") is None:  # with a `ref_model`, it can be evaluated
        _refuse_frozen(ready["model"])
    return ready


def finish_loading(model: Any, args: Any, *, by_name: bool, copied_by_trl: bool) -> Origin:
    """Once TRL has put its adapters on. Returns what is to be saved beside the weights."""
    keep_4bit_as_trained(model)
    if copied_by_trl and isinstance(model, PeftModel):
        # TRL's copy misses the weights whose names end in the adapter's: LoRA on embeddings, and trained tokens.
        weights = model.state_dict()
        for name, weight in weights.items():
            if name.endswith(f".{_TRAINED_ADAPTER}"):
                weights[name.removesuffix(_TRAINED_ADAPTER) + REFERENCE_ADAPTER].copy_(weight)
    facts = {"max_length": args.max_length, "chat_template_kwargs": args.chat_template_kwargs}
    if getattr(model, "peft_config", None):
        for adapter in model.peft_config.values():
            if not (adapter.revision or Path(model.name_or_path).exists()):
                adapter.revision = getattr(model, "loaded_revision", None)
        if args.should_save:
            facts |= describe_base(model) | {"model_init_kwargs": (by_name and args.model_init_kwargs) or {}}
    else:
        _make_savable(model)
    return Origin(**facts)


def _make_savable(model: Any) -> None:
    """transformers loads a generation config that contradicts itself, and refuses it only as the weights are saved."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        tokens = {name: getattr(model.generation_config, name) for name in _SPECIAL_TOKENS}
        model.generation_config = GenerationConfig(**tokens)


def is_restorable(model: Any) -> bool:
    """Whether switching adapters gives the starting model back after training. Trained biases would stay."""
    return isinstance(model, PeftModel) and not trained_base_weights(model)


def load_again(model: Any, args: Any) -> Any:
    """The base of `model` from its files, on the CPU; None if they are gone."""
    options = {"dtype": model.dtype, **_loading_options(args), "device_map": None}
    try:
        files = ModelFiles(model.name_or_path, options.get("revision"), None, options["trust_remote_code"])
        return load_model(files, **options) if files.base else None
    except UserError:
        return None


class RefuseIdleRun(TrainerCallback):
    """Asks the optimizer and its schedule, since either may be the caller's own."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        _refuse_frozen(parts["model"])
        trained = {weight for weight in parts["model"].parameters() if weight.requires_grad}
        groups = [group for group in parts["optimizer"].param_groups if not trained.isdisjoint(group["params"])]
        # Layer-wise optimizers have a stand-in here, with a plain tensor in its one group.
        if not groups and not args.optim.endswith("layerwise"):
            raise UserError("The optimizer holds no weight that trains. Make it after the adapter is put on.")
        if groups and all(group.get("initial_lr", group.get("lr")) == 0 for group in groups):
            raise UserError("`learning_rate` is 0, so the run would change no weight. Set it above 0.")
        schedule = getattr(parts["lr_scheduler"], "scheduler", parts["lr_scheduler"])
        factors = getattr(schedule, "lr_lambdas", None)
        if factors and not any(factor(step) for step in range(state.max_steps) for factor in factors):
            raise UserError(
                f"The learning rate is 0 in all of the run's {state.max_steps} steps, since warm-up starts from 0, so "
                "it would change no weight. Set `warmup_steps: 0`, or train for more steps."
            )


def _loading_options(args: Any) -> dict[str, Any]:
    options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
    return options | ({"device_map": None} if args.distributed_state.distributed_type == "MULTI_GPU" else {})


def _ref(name: str, options: Mapping[str, Any]) -> ModelRef:
    return ModelRef(name, revision=options.get("revision"), trust_remote_code=options["trust_remote_code"])


def _load(files: ModelFiles, options: Mapping[str, Any]) -> Any:
    model = load_model(files, trainable=True, **options)
    model.loaded_revision = files.revision
    if files.adapter:
        model.active_peft_config.base_model_name_or_path = files.base  # where it was found
        # Embeddings that came with the adapter must leave with it, also if they do not train.
        saved_anyway = model.active_peft_config.modules_to_save or []
        brought = zip(("embed_tokens", "lm_head"), stored_embeddings(model, files.adapter), strict=True)
        if any(shape and name not in saved_anyway for name, shape in brought):
            model.save_pretrained = functools.partial(model.save_pretrained, save_embedding_layers=True)
        _note_other_loading(files.adapter, options)
    return model


def _note_other_loading(adapter: Path, options: Mapping[str, Any]) -> None:
    origin = Origin.read(adapter)
    if origin.four_bit and origin.four_bit != four_bit_of(options.get("quantization_config")):
        notice(f"warning: {adapter} was trained on a base in 4-bit {origin.four_bit[0]}, and this run's is another.")
    if origin.model_init_kwargs and origin.model_init_kwargs != lasting_options(options):
        notice(f"warning: {adapter} was trained with other `model_init_kwargs`: {origin.model_init_kwargs}.")


def _refuse_unclear_adapters(model: Any, args: Any, peft_config: Any, ref_model: Any) -> None:
    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    if peft_config is not None and (layers or isinstance(model, PeftModel)):
        raise UserError(
            "The model has an adapter already, which `peft_config` would replace. Leave `peft_config` out to continue "
            "that adapter, or start from its merge (`factual-dpo export ADAPTER --output_dir DIR --merge`)."
        )
    if any(layer.merged for layer in layers):
        raise UserError("The model's adapter is merged, so it gets no gradient. Call `unmerge_adapter()` first.")
    if ref_model is not None:
        return
    if isinstance(model, PeftModel):
        if model.active_adapters != [_TRAINED_ADAPTER]:
            raise UserError(
                f"The model's active adapter is `{'`, `'.join(model.active_adapters)}`, and only one named "
                f"`{_TRAINED_ADAPTER}` can be trained. Leave `adapter_name` out when you load or make it."
            )
        refuse_unsupported_set_up(args, model.active_peft_config)  # TRL's copy would change the base a second time
    elif layers and args.distributed_state.distributed_type == "FSDP":
        raise UserError(f"Under FSDP, an adapter from `load_adapter` would have the wrong reference. {_AS_PEFT_MODEL}")


def _refuse_frozen(model: Any) -> None:
    if not any(weight.requires_grad for weight in model.parameters()):
        fix = "Load the adapter with `is_trainable=True`." if hasattr(model, "peft_config") else "Give a `peft_config`."
        raise UserError(f"Every weight of the model is frozen, so the run would change nothing. {fix}")
