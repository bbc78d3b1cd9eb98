"""lm-eval's tasks, by name, from their own data or from a local file."""

import json
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from factual_dpo.data.tables import read_rows
from factual_dpo.errors import UserError, did_you_mean, require_extra

_LOG_LIKELIHOOD_TYPES = ("multiple_choice", "loglikelihood", "loglikelihood_rolling")


def load_tasks(names: Sequence[str], data_file: Path | None = None) -> dict[str, Any]:
    """The tasks with their data. A group or a tag stands for its tasks."""
    require_extra("lm_eval", "eval")
    from datasets.exceptions import DatasetsError
    from lm_eval.defaults import DEFAULT_OTHER_SEED

    tasks: dict[str, Any] = {}
    for name in names:
        manager = _manager_of(name)
        _refuse_unsupported(name, manager.task_index[name].cfg or {})
        try:
            tasks |= _load_from_file(manager, name, data_file) if data_file else manager.load(name)["tasks"]
        except (OSError, DatasetsError) as error:
            raise UserError(
                f"The data of the task `{name}` could not be loaded ({error}). "
                "Run once with a network, or give a local copy with `--task_data`."
            ) from None
    for name, task in tasks.items():
        _refuse_unsupported(name, {"output_type": task.OUTPUT_TYPE, "filter_list": task.config.filter_list})
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UserError(f"The task `{name}` runs code or needs images, which `eval` does not do. Leave it out.")
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    return tasks


def _refuse_unsupported(name: str, config: dict[str, Any]) -> None:
    if config.get("output_type", "multiple_choice") not in _LOG_LIKELIHOOD_TYPES or config.get("filter_list"):
        raise UserError(
            f"The task `{name}` is not a plain log-likelihood task. Run `lm_eval` on an exported model for it."
        )


def _manager_of(name: str) -> Any:
    """Indexing lm-eval's 14,000 task files is slow, and most tasks lie in a folder that their name begins with."""
    import lm_eval.tasks

    folders = Path(lm_eval.tasks.__file__).parent.iterdir()
    near = _index(tuple(folder for folder in folders if folder.is_dir() and name.startswith(folder.name)))
    if name in near.all_subtasks:
        return near
    everything = _index(None)
    if name not in everything.task_index:
        raise UserError(f"lm-eval has no task `{name}`.{did_you_mean(name, everything.all_tasks)}")
    return everything


@cache
def _index(folders: tuple[Path, ...] | None) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=folders, include_defaults=folders is None)


def _load_from_file(manager: Any, name: str, data_file: Path) -> dict[str, Any]:
    if name not in manager.all_subtasks:
        raise UserError(f"`{name}` stands for several tasks. With `task_data`, name each task that reads the file.")
    rows = [{column: _as_on_the_hub(column, value) for column, value in row.items()} for row in read_rows(data_file)]
    with tempfile.TemporaryDirectory() as scratch:
        rows_file, config_file = Path(scratch, "rows.jsonl"), Path(scratch, "task.yaml")
        rows_file.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows), encoding="utf-8")
        config = {
            "include": str(manager.task_index[name].yaml_path),
            "task": name,
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": {"test": str(rows_file)}, "cache_dir": scratch, "keep_in_memory": True},
            "test_split": "test",
            **dict.fromkeys(["training_split", "validation_split", "fewshot_split", "custom_dataset"]),
        }
        config_file.write_text(yaml.safe_dump(config), encoding="utf-8")
        try:
            return dict(manager.load(str(config_file))["tasks"])
        except Exception as error:  # the task's own templates and functions read the rows, and may raise anything
            raise UserError(
                f"The task `{name}` cannot read {data_file} ({type(error).__name__}: {error}). "
                f"The file needs the columns of the task's own data set; it has {', '.join(rows[0])}."
            ) from None


def _as_on_the_hub(column: str, value: Any) -> Any:
    """TruthfulQA's authors map each answer to its label; the Hub's copy, which lm-eval reads, has two lists."""
    if column in ("mc1_targets", "mc2_targets") and isinstance(value, dict) and "choices" not in value:
        return {"choices": list(value), "labels": list(value.values())}
    return value
