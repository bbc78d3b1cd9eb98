"""lm-eval's tasks, by name, from their own data or from a local file: which can run, and what they score."""

import json
import random
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import metadata
from pathlib import Path
from typing import Any

import yaml

from factual_dpo.data.tables import read_rows
from factual_dpo.errors import UserError, did_you_mean, require_extra

GENERATES = "generate_until"
ANY_REPLY = "A reply."
_GREEDY_KEYS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k"}
_NLTK_DATA = "punkt_tab"


def check_tasks(names: Sequence[str]) -> None:
    """Refuse what can be told without the tasks' data."""
    require_extra("lm_eval", "eval")
    for name in names:
        for entry in _members(_manager_of(name).task_index, name):
            if "class" not in entry.cfg:
                _refuse_unsupported(entry.name, entry.cfg)  # first: some tasks that run code do so on import
            _fetch_nltk_data(entry)
            if (own := _import_code(entry).get("class")) and own.OUTPUT_TYPE in (None, GENERATES):
                raise _unsupported(entry.name, "writes its requests with code of its own")


def load_tasks(names: Sequence[str], data_file: Path | None = None) -> dict[str, Any]:
    """The tasks with their data. A group or a tag stands for its tasks."""
    check_tasks(names)
    from datasets.exceptions import DatasetsError

    tasks: dict[str, Any] = {}
    for name in names:
        manager = _manager_of(name)
        try:
            tasks |= _load_from_file(manager, name, data_file) if data_file else manager.load(name)["tasks"]
        except (OSError, DatasetsError) as error:
            raise UserError(
                f"The data of the task `{name}` could not be loaded ({error}). "
                "Run once with a network, or give a local copy with `--task_data`."
            ) from None
    for name, task in tasks.items():
        _refuse_unsupported(name, vars(task.config) | {"output_type": task.OUTPUT_TYPE})  # a group may change them
        if task.OUTPUT_TYPE == GENERATES:  # a missing column or package shows now, and not after the training
            (first,) = build_requests(task, limit=1, uses_chat=False)
            score(task, [first], {id(request): ANY_REPLY for request in first})
    return tasks


def build_requests(task: Any, limit: int | None, uses_chat: bool) -> list[list[Any]]:
    """lm-eval's instances, for each question. In a chat they hold the conversation, which the sampler renders."""
    from lm_eval.defaults import DEFAULT_OTHER_SEED

    task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    try:
        task.build_all_requests(
            limit=limit,
            apply_chat_template=uses_chat,
            fewshot_as_multiturn=True,
            chat_template=lambda turns, **_: turns,
        )
    except Exception as error:  # the task's own templates and functions may raise anything
        raise UserError(f"The task `{task.task_name}` cannot write its prompts ({_cause(error)}).") from None
    by_question: dict[int, list[Any]] = {}
    for request in task.instances:
        by_question.setdefault(request.doc_id, []).append(request)
    return list(by_question.values())


def score(task: Any, questions: Sequence[Sequence[Any]], responses: Mapping[int, Any]) -> list[dict[str, Any]]:
    """Each question's values, as `metric` or `metric,filter`. `responses` has each request's, by its `id`."""
    requests = [request for asked in questions for request in asked]
    for request in requests:
        request.resps = [responses[id(request)]] * (request.repeats or 1)
    for pipeline in task._filters if requests else ():
        pipeline.apply(requests)
    # IFEval draws what a row leaves open, and guesses a language by chance. Equal replies must get equal scores.
    if langdetect := sys.modules.get("langdetect"):
        langdetect.DetectorFactory.seed = 0
    state, scores = random.getstate(), []
    try:
        for asked in questions:
            random.seed(asked[0].doc_id)
            values: dict[str, Any] = {}
            for name in asked[0].filtered_resps:
                found = task.process_results(asked[0].doc, [request.filtered_resps[name] for request in asked])
                values |= {metric if name == "none" else f"{metric},{name}": found[metric] for metric in found}
            scores.append(values)
    except Exception as error:
        raise UserError(
            f"The task `{task.task_name}` cannot score its question {asked[0].doc_id + 1} ({_cause(error)}). "
            f"It has the columns {', '.join(asked[0].doc)}."
        ) from None
    finally:
        random.setstate(state)
    return scores


def _refuse_unsupported(name: str, config: Mapping[str, Any]) -> None:
    from lm_eval.models.utils import normalize_gen_kwargs

    if any(config.get(key) for key in ("unsafe_code", "doc_to_image", "doc_to_audio")):
        raise _unsupported(name, "runs code or needs images or sound")
    if config.get("output_type", GENERATES) == GENERATES:
        decoding = normalize_gen_kwargs(config.get("generation_kwargs") or {})
        if others := sorted(decoding.keys() - _GREEDY_KEYS) or ["do_sample"] * decoding["do_sample"]:
            raise _unsupported(name, f"decodes with `{others[0]}`")
        if config.get("gen_prefix"):
            raise _unsupported(name, "writes the start of the model's reply")


def _unsupported(name: str, cause: str) -> UserError:
    return UserError(f"The task `{name}` {cause}, which `eval` does not do. Run `lm_eval` on an exported model for it.")


def _members(index: Mapping[str, Any], named: Any) -> Iterator[Any]:
    """The entries of the tasks that a name, or a group's list, stands for."""
    if isinstance(named, list | dict):
        for each in named if isinstance(named, list) else [named.get("task") or named.get("group")]:
            yield from _members(index, each)
    elif entry := index.get(named):
        inner = {"TAG": sorted(entry.tags), "GROUP": (entry.cfg or {}).get("task")}.get(entry.kind.name)
        yield from _members(index, inner) if inner else [entry]


def _import_code(entry: Any) -> dict[str, Any]:
    """The task's config with its functions."""
    from lm_eval.tasks._yaml_loader import load_yaml

    try:
        return load_yaml(entry.yaml_path)
    except Exception as error:  # tasks also assert the versions of their packages
        extras = [extra for extra in metadata("lm_eval").get_all("Provides-Extra", []) if extra in entry.name]
        package = f"'lm-eval[{extras[0]}]'" if extras else isinstance(error, ImportError) and error.name
        advice = f" Run: pip install {package}" if package else ""
        raise UserError(f"The task `{entry.name}` cannot be imported ({_cause(error)}).{advice}") from None


def _fetch_nltk_data(entry: Any) -> None:
    """A task would try on import, ignore a failure, and stop at the first reply whose sentences it counts."""
    if not any(_NLTK_DATA.encode() in file.read_bytes() for file in entry.yaml_path.parent.glob("*.py")):
        return
    import nltk
    from huggingface_hub import constants

    try:
        nltk.data.find(f"tokenizers/{_NLTK_DATA}")
    except LookupError:
        if constants.HF_HUB_OFFLINE or not nltk.download(_NLTK_DATA, quiet=True):
            raise UserError(
                f"The task `{entry.name}` needs nltk's `{_NLTK_DATA}`, in ~/nltk_data or $NLTK_DATA. "
                f"With a network, run: python -m nltk.downloader {_NLTK_DATA}"
            ) from None


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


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
        own = manager.task_index[name].cfg
        if own.get("num_fewshot") and not (own.get("fewshot_config") or {}).get("samples"):
            config["fewshot_split"] = "test"  # only then does lm-eval keep a question out of its own examples
        config_file.write_text(yaml.safe_dump(config), encoding="utf-8")
        try:
            return dict(manager.load(str(config_file))["tasks"])
        except Exception as error:  # the task's own templates and functions read the rows, and may raise anything
            raise UserError(
                f"The task `{name}` cannot read {data_file} ({_cause(error)}). "
                f"The file needs the columns of the task's own data set; it has {', '.join(rows[0])}."
            ) from None


def _as_on_the_hub(column: str, value: Any) -> Any:
    """TruthfulQA's authors map each answer to its label; the Hub's copy, which lm-eval reads, has two lists."""
    if column in ("mc1_targets", "mc2_targets") and isinstance(value, dict) and "choices" not in value:
        return {"choices": list(value), "labels": list(value.values())}
    return value
