"""Weights & Biases: one run for each folder of ours, which never prompts and works without a key or a network."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from factual_dpo.console import notice
from factual_dpo.runs.folders import RunFolder
from factual_dpo.storage import read_json, write_json

_SECONDS_TO_CONNECT = 30.0
_SECONDS_TO_FINISH = 120.0  # what is not uploaded by then stays on disk for `sync`


def project_name(chosen: str | None) -> str:
    return chosen or os.environ.get("WANDB_PROJECT") or "factual-dpo"


@contextmanager
def open_wandb_run(
    folder: Path,
    *,
    project: str | None,
    group: str | None = None,
    name: str,
    config: Mapping[str, Any],
    job_type: str = "train",
) -> Iterator[Any]:
    import wandb

    options = {
        "project": project_name(project),
        "id": _run_id(folder),
        "resume": "allow",
        "dir": folder,
        "group": group,
        "name": name,
        "job_type": job_type,
        "config": dict(config),
        "settings": wandb.Settings(
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", _SECONDS_TO_CONNECT)),
            finish_timeout=_SECONDS_TO_FINISH,
        ),
    }
    run = _start(options)
    if run.offline:
        whole = folder.parent if job_type == "report" else folder  # the sweep, so that its runs go too
        notice(f"W&B is logging offline. To upload, run this where there is a network: factual-dpo sync {whole}")
    exit_code = 1
    try:
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code)


def _run_id(folder: Path) -> str:
    """Random and kept, not derived from the run's name: W&B never takes the id of a deleted run again."""
    file = RunFolder(folder).tracking_file
    if not file.exists():
        write_json(file, {"id": uuid.uuid4().hex[:12]})
    return read_json(file)["id"]


def _start(options: Mapping[str, Any]) -> Any:
    import wandb

    if wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
        return wandb.init(**options)
    try:
        if wandb.login(prompt=False, verify=False):
            return wandb.init(**options)
        notice("W&B has no key here; `wandb login` sets one.")
    except (wandb.Error, TimeoutError) as error:
        notice(f"W&B cannot be used online: {str(error).splitlines()[0]}")
        wandb.teardown()  # its service would go on trying
    return wandb.init(**options, mode="offline")
