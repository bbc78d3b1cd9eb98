"""Time one epoch of ours and of tuned TRL on the same model, comparisons and number of steps.

    python benchmarks/speed.py halueval-qa.jsonl:32 ultrafeedback.jsonl:8 ragtruth-qa.jsonl:8 --output result.json

Each argument is a file of pairs or groups, and how many rows to take. TRL gets each group's comparisons as pairs.
README.md in this folder explains the figures.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import timeit
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
from architectures import SHAPES
from tables import speed_details, speed_ratios

from factual_dpo import load_pairs
from factual_dpo.data.groups import answers_of, comparisons, is_pair, marks_of
from factual_dpo.logprobs.cpu_linear import linear, onednn_is_faster
from factual_dpo.recipes.inputs import data_source
from factual_dpo.storage import write_json
from factual_dpo.sweep.devices import Slot, visible_gpus
from factual_dpo.training.machine import hardware_name

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_GPU = torch.cuda.is_available()
WITHOUT_ONEDNN = "ours, without oneDNN"
AT_TRL_BUDGET = "ours, at tuned TRL's token budget"
PEAK_SHAPES = [(2048, 2048, 2048), (2000, 2000, 2000), (1024, 576, 1536), (1024, 1536, 576)]
Job = dict[str, Any]


def one_card() -> dict[str, str]:
    """For a child's environment. TRL's trainer refuses a single process that sees several."""
    return Slot(tuple(visible_gpus()[:1]), None).environment


def run(job: Job) -> dict[str, Any]:
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | one_card()
    if job["contestant"] == WITHOUT_ONEDNN:
        environment["FACTUAL_DPO_ONEDNN"] = "0"
    command = [sys.executable, str(Path(__file__).with_name("contestant.py")), json.dumps(job)]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    if finished.returncode == -signal.SIGKILL:  # how Linux ends a process that outgrows the host's memory
        return {"out_of_memory": True}
    if finished.returncode:
        sys.exit(f"{job['contestant']} failed:\n{finished.stderr}")
    result = json.loads(finished.stdout.splitlines()[-1])
    print(job["contestant"], job.get("batch_size", ""), result, file=sys.stderr)
    return result


def tune_trl(job: Job, smallest: int = 1) -> list[dict[str, Any]]:
    """Trials, fastest first. The batch doubles while that is faster and fits; checkpointing is a last resort."""
    trials: list[dict[str, Any]] = []
    for checkpointing in (False, True):
        batch_size = smallest
        while batch_size <= job["pairs_per_step"]:
            choice = {"batch_size": batch_size, "checkpointing": checkpointing}
            result = run(job | choice)
            if result.get("out_of_memory"):
                break
            trials.append(choice | result)
            if len(trials) > 1 and result["epoch_seconds"] > trials[-2]["epoch_seconds"]:
                break
            batch_size *= 2
        if trials:
            return sorted(trials, key=lambda trial: trial["epoch_seconds"])
        if smallest > 1:
            return tune_trl(job, smallest // 2)
    sys.exit("TRL runs out of memory on a single pair. Lower --max_length.")


def matmul_peak(dtype: torch.dtype, device: str) -> float:
    """The device's best measured FLOP/s. The fastest shape differs by processor: the largest need not be it."""

    def rate(rows: int, inner: int, columns: int) -> float:
        left, right = (torch.randn(size, inner, dtype=dtype, device=device) for size in (rows, columns))
        seconds = min(timeit.repeat(lambda: linear(left, right)[0, 0].item(), number=1, repeat=20))
        return 2 * rows * inner * columns / seconds

    scale = 4 if ON_GPU else 1
    return max(rate(*(scale * size for size in shape)) for shape in PEAK_SHAPES)


def summarise(runs: list[dict[str, Any]], peak_flops: float) -> dict[str, Any]:
    figures = {key: median(result[key] for result in runs) for key in runs[0]}
    figures["pairs_per_second"] = figures["pairs"] / figures["epoch_seconds"]
    return figures | {"utilisation": figures["flops"] / figures["epoch_seconds"] / peak_flops, "runs": runs}


def as_pairs(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Labels change no one's time, and with these λ applies to any data."""
    answers = answers_of(row)
    return [
        {"prompt": row["prompt"], "chosen": answers[a].response, "rejected": answers[b].response, "h_w": 0, "h_l": 1}
        for a, b in ([(0, 1)] if is_pair(row) else comparisons(*marks_of(answers), flipping=True))
    ]


def compete(model: str, data: str, options: argparse.Namespace, scratch: Path, peak_flops: float) -> dict[str, Any]:
    source, _, count = data.rpartition(":")
    taken = [row for row in load_pairs(data_source(source)).take(int(count)) if as_pairs(row)]
    pairs, has_groups = [pair for row in taken for pair in as_pairs(row)], not all(map(is_pair, taken))
    rows = [{key: row[key] for key in ("prompt", "answers")} for row in taken] if has_groups else pairs
    files = {name: scratch / f"{name}-{options.data.index(data)}.json" for name in ("rows", "pairs")}
    files["rows"].write_text(json.dumps(rows))
    files["pairs"].write_text(json.dumps(pairs))
    settings = {key: vars(options)[key] for key in ("pairs_per_step", "max_length", "in_4bit")}
    settings["max_tokens_per_pack"] = options.max_tokens_per_pack or (4096 if ON_GPU or has_groups else 1024)
    base = {"model": model, "tokenizer": options.tokenizer if model in SHAPES else model, **settings}
    base |= {"rows_file": str(files["rows"])}

    names = ["ours", *([WITHOUT_ONEDNN] if onednn_is_faster() and not ON_GPU else []), "tuned TRL"]
    jobs = {name: base | {"contestant": name} for name in names}
    pairs_per_step = math.ceil(len(pairs) / len(rows) * options.pairs_per_step)
    jobs["tuned TRL"] |= {"rows_file": str(files["pairs"]), "pairs_per_step": pairs_per_step}
    trials = tune_trl(jobs["tuned TRL"], options.smallest_trl_batch)
    choice = {key: trials[0][key] for key in ("batch_size", "checkpointing")}
    jobs["tuned TRL"] |= choice
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    runs["tuned TRL"].append({key: value for key, value in trials[0].items() if key not in choice})
    for repeat in range(options.repeats):
        for name in names:
            if len(runs[name]) == repeat:  # the winning trial was tuned TRL's first run
                runs[name].append(run(jobs[name]))
    if not options.only_tuned_trl:  # for memory, which follows the tokens in one pass
        names.insert(1, AT_TRL_BUDGET)
        runs[AT_TRL_BUDGET] = [run(jobs["ours"] | {"max_tokens_per_pack": runs["tuned TRL"][0]["token_budget"]})]
    if failed := [name for name in names if any(result.get("out_of_memory") for result in runs[name])]:
        sys.exit(f"{failed[0]} runs out of memory. Lower --max_length or --max_tokens_per_pack.")
    result = {"model": model, "data": Path(source).stem, "pairs": len(pairs), **settings}
    result |= {"groups": len(rows)} if has_groups else {}
    result["tuned_trl"] = choice | {"trials": trials}
    result["contestants"] = {name: summarise(runs[name], peak_flops) for name in names}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", metavar="FILE:ROWS")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=list(SHAPES)[:3] if ON_GPU else [SMALL_MODEL])
    parser.add_argument("--tokenizer", default=SMALL_MODEL, help="for the models built with random weights")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pairs_per_step", type=int, default=32 if ON_GPU else 8)
    parser.add_argument("--max_length", type=int, default=2048 if ON_GPU else 1024)
    parser.add_argument("--max_tokens_per_pack", type=int, help="1024 for pairs on a CPU, else 4096")
    parser.add_argument("--in_4bit", action="store_true", help="QLoRA, for all contestants")
    parser.add_argument("--only_tuned_trl", action="store_true", help="skip ours at TRL's token budget")
    parser.add_argument("--smallest_trl_batch", type=int, default=1, help="where tuning TRL starts, if it fits")
    options = parser.parse_args()

    device = "cuda" if ON_GPU else "cpu"
    peak_flops = matmul_peak(torch.bfloat16 if ON_GPU else torch.float32, device)
    record: dict[str, Any] = {
        "hardware": hardware_name(torch.device(device)),
        "precision": "bf16" if ON_GPU else "float32",
        "measured_peak_flops": peak_flops,
        "versions": {name: version(name) for name in ("torch", "transformers", "trl", "peft", "accelerate")},
        "results": [],
    }
    for model in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            for data in options.data:
                record["results"].append(compete(model, data, options, Path(scratch), peak_flops))
                write_json(options.output, record)
    print(speed_ratios(record), speed_details(record), sep="\n\n")


if __name__ == "__main__":
    main()
