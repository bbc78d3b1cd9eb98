"""Our trainer and stock TRL's on the same tiny job. SGD throughout, since Adam hides a gradient's scale."""

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

from factual_dpo import FactualDPOConfig, FactualDPOTrainer
from tests import tiny

SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def chat(rows):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return Dataset.from_list(
        [row | {name: [{"role": roles[name], "content": row[name]}] for name in roles.keys() & row} for row in rows]
    )


def lora(**options):
    return LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)


def ours(model, folder, rows=None, *, peft="lora", trainer_options=None, **settings):
    return FactualDPOTrainer(
        model,
        args=FactualDPOConfig(output_dir=str(folder), **SETTINGS | settings),
        train_dataset=chat(tiny.make_pairs(8) if rows is None else rows),
        peft_config=lora() if peft == "lora" else peft,
        **trainer_options or {},
    )


def swapped(row):
    return row | {"chosen": row["rejected"], "rejected": row["chosen"], "h_w": row["h_l"], "h_l": row["h_w"]}


def oracle(
    model, folder, rows, *, factuality_lambda=0.0, label_flipping=True, peft="lora", trainer_options=None, **settings
):
    """Stock TRL computes F-DPO once λ·Δh is added to its reference log-prob of the chosen answer."""
    rows = [swapped(row) if label_flipping and row["h_w"] > row["h_l"] else row for row in rows]
    fixed = {"precompute_ref_log_probs": True, "activation_checkpointing": False}
    trainer = DPOTrainer(
        model,
        args=DPOConfig(output_dir=str(folder), **SETTINGS | fixed | settings),
        train_dataset=chat([row | {"chat_template_kwargs": {"enable_thinking": False}} for row in rows]),
        peft_config=lora() if peft == "lora" else peft,
        **trainer_options or {},
    )
    trainer.train_dataset = trainer.train_dataset.map(
        lambda row: {"ref_chosen_logps": row["ref_chosen_logps"] + factuality_lambda * (row["h_l"] - row["h_w"])}
    )
    return trainer


def weights(trainer):
    return torch.cat([p.detach().flatten().cpu() for p in trainer.model.parameters() if p.requires_grad])


def update(trainer):
    """How far training moves the weights: a stricter thing to compare than where they end."""
    before = weights(trainer)
    trainer.train()
    return weights(trainer) - before


def assert_same(found, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (found - expected).norm() <= tolerance * expected.norm(), (found - expected).norm() / expected.norm()
