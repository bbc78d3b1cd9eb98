import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from factual_dpo.errors import UserError

Record = dict[str, Any]

BY_FILE: dict[str, Callable[[Record, Path], Record]] = {
    "sweep.json": lambda record, _: {"grid": {}, "twins": {}, "about": {}} | record,
}


def unsealed_checkpoints(run: Path, token_remarks: Iterable[str]) -> list[Path]:
    """Those from before resume.json and origin.json. The run's identity.json vouches for them, once it has matched."""
    try:
        identity = json.loads((run / "identity.json").read_bytes())
    except (OSError, ValueError):
        return []
    needed = ("trainer_state.json", "*model*.safetensors", "scheduler.pt", "rng_state*.pth")
    found = [
        checkpoint
        for checkpoint in run.glob("checkpoint-*[0-9]")
        if {"settings", "content"} <= set(identity) and identity["format_version"] == 1
        if all(any(checkpoint.glob(name)) for name in needed)
        if not any((checkpoint / name).exists() for name in ("resume.json", "origin.json"))
    ]
    if found and any(remark.startswith("tokenised unlike TRL") for remark in token_remarks):
        raise UserError(
            f"An earlier release saved {max(found)}, and scored other tokens of some of these conversations, so the "
            "run cannot go on as it began. To start from step 1 instead, choose another `output_dir`."
        )
    return found
