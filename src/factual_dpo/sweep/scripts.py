"""Batch scripts. Apart from the user's own set-up lines, every value in them is quoted."""

import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from factual_dpo.sweep.devices import Launch
from factual_dpo.sweep.queue import job_name, node_sizes
from factual_dpo.sweep.settings import SlurmSettings

_WARNING_SECONDS = 300
# CPUs and megabytes. Left unasked, many sites give a job one CPU and too little memory to load a model.
_FOR_A_GPU, _WITHOUT_GPU = (8, 65536), (4, 16384)
_USABLE_MEMORY = 0.9  # sites keep some of a node's for the system


@dataclass(frozen=True)
class Resources:
    """What one task asks for, and how it starts its processes."""

    nodes: int = 1
    gpus: int = 0  # on each node
    launch: Launch | None = None
    processes: int = 1  # on all nodes together


def render(
    template: str,
    stage: str,
    jobs_folder: Path,
    slurm: SlurmSettings,
    resources: Resources,
    *,
    tasks: int | None = None,
    **values: Any,
) -> str:
    """The script of one job, or of an array of `tasks`."""
    from huggingface_hub.constants import HF_HOME

    environment = Environment(
        loader=PackageLoader("factual_dpo.sweep"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(quote=lambda value: shlex.quote(str(value)), command=shlex.join)
    exports = {"HF_HOME": str(Path(HF_HOME).resolve()), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    return environment.get_template(f"{template}.sbatch.jinja").render(
        directives=_directives(stage, jobs_folder, slurm, resources, tasks),
        exports=exports,
        working_folder=Path.cwd(),
        python=sys.executable,
        setup=slurm.setup,
        resources=resources,
        is_array=tasks is not None,
        **values,
    )


def _directives(stage: str, jobs: Path, slurm: SlurmSettings, resources: Resources, tasks: int | None) -> list[str]:
    gpu_type = (slurm.gpus or "").rpartition(":")[0]
    at_once = f"%{slurm.array_limit}" if slurm.array_limit else ""
    # A warning that came as soon as a short job started would requeue it for ever.
    warning = min(_WARNING_SECONDS, slurm.seconds // 4) if slurm.seconds else _WARNING_SECONDS
    ours = {
        "job-name": job_name(jobs, stage),
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "nodes": resources.nodes,
        "ntasks-per-node": 1,
        "gres": ":".join(filter(None, ["gpu", gpu_type, str(resources.gpus)])) if resources.gpus else None,
        **_cpus_and_memory(slurm, gpu_type, resources.gpus),
        "array": None if tasks is None else f"0-{tasks - 1}{at_once}",
        "open-mode": "append",
        "signal": f"B:USR1@{warning}",
    }
    options = [f"--{name}={value}" for name, value in ours.items() if value is not None]
    return [_directive(option) for option in _later_wins([*options, "--requeue", *slurm.options])]


def _cpus_and_memory(slurm: SlurmSettings, gpu_type: str, gpus: int) -> dict[str, str]:
    """The usual amounts, or the job's share of the largest node if that is less. The user's options come first."""
    given = dict(option.partition("=")[::2] for option in slurm.options)
    usual = tuple(gpus * amount for amount in _FOR_A_GPU) if gpus else _WITHOUT_GPU
    shares = []
    for node_cpus, node_megabytes, gres in node_sizes(given.get("--partition", slurm.partition)):
        kinds = re.findall(r"\bgpu:(?:([^:,(]+):)?(\d+)", gres)
        if not gpus or sum(int(count) for kind, count in kinds if gpu_type in ("", kind)) >= gpus:
            share = gpus / sum(int(count) for _, count in kinds) if gpus else 1 / 4
            shares.append((max(int(share * node_cpus), 1), int(share * node_megabytes * _USABLE_MEMORY)))
    cpus, megabytes = map(min, usual, max(shares, key=lambda share: share[::-1], default=usual))
    # Slurm refuses two ways of asking for one thing. A site that does not count memory gives its nodes 1 MB.
    asked = {}
    if not given.keys() & {"--cpus-per-task", "--cpus-per-gpu"}:
        asked["cpus-per-task"] = str(cpus)
    if megabytes and not given.keys() & {"--mem", "--mem-per-cpu", "--mem-per-gpu"}:
        asked["mem"] = f"{megabytes}M"
    return asked


def _later_wins(options: Sequence[str]) -> list[str]:
    return list({option.partition("=")[0]: option for option in options}.values())


def _directive(option: str) -> str:
    """sbatch splits these lines itself, at spaces and `#`, and knows double quotes and backslashes."""
    name, _, value = option.partition("=")
    if not re.search(r"""[\s#"'\\]""", value):
        return option
    escaped = re.sub(r'(["\\])', r"\\\1", value)
    return f'{name}="{escaped}"'
