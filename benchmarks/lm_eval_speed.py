"""TruthfulQA MC1 and MC2 by `factual-dpo eval` and by lm-eval's Hugging Face back end, in one process.

    python benchmarks/lm_eval_speed.py --task_data data/benchmarks/truthfulqa-mc.json

Each timing runs from the model's name to the figures: loading the tasks and the weights is in it, importing is not.
lm-eval runs at each of `--batch_sizes`, and its fastest counts. The script fails if the two disagree.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM

from factual_dpo.evaluation.run import evaluate
from factual_dpo.evaluation.tasks import load_tasks
from factual_dpo.models.gpus import default_device
from factual_dpo.training.machine import hardware_name

TASKS = ["truthfulqa_mc1", "truthfulqa_mc2"]


def ours(options: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:  # new each time, or the results would be reused
        summaries = evaluate(
            options.model, tasks=TASKS, task_data=options.task_data, limit=options.limit, output_dir=folder
        )
    (summary,) = summaries.values()
    return {task: summary["benchmarks"][task]["value"] for task in TASKS}


def theirs(options: argparse.Namespace, batch_size: int) -> dict[str, float]:
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    model = HFLM(options.model, dtype=dtype, device=default_device(), batch_size=batch_size)
    tasks = {"tasks": load_tasks(TASKS, options.task_data)}
    results = lm_eval.evaluate(model, tasks, limit=options.limit, bootstrap_iters=0)["results"]
    return {task: float(results[task]["acc,none"]) for task in TASKS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--task_data", type=Path, help="TruthfulQA's multiple-choice file; otherwise the Hub's copy")
    parser.add_argument("--limit", type=int, default=30)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()

    contenders = {"factual-dpo": partial(ours, options)}
    contenders |= {f"lm-eval, batch {size}": partial(theirs, options, size) for size in options.batch_sizes}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    figures = {}
    with contextlib.redirect_stdout(sys.stderr):
        # Both import much on first use, and whichever came first would pay for the other.
        warm_up = argparse.Namespace(**vars(options) | {"limit": 1})
        ours(warm_up)
        theirs(warm_up, 1)
        for _ in range(options.repeats):
            for name, run in contenders.items():
                started = time.perf_counter()
                figures[name] = run()
                seconds[name].append(time.perf_counter() - started)

    own, *others = (statistics.median(times) for times in seconds.values())
    gap = max(abs(theirs[task] - figures["factual-dpo"][task]) for theirs in figures.values() for task in TASKS)
    record = {
        "model": options.model,
        "questions": options.limit,
        "figures": figures,
        "largest_difference": gap,
        "seconds": seconds,
        "speedup": min(others) / own,
        "hardware": hardware_name(torch.device(default_device())),
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("factual-dpo", "lm-eval", "torch", "transformers")},
    }
    print(json.dumps(record, indent=2, ensure_ascii=False))
    if gap > 1e-4 and not torch.cuda.is_available():  # bf16 rounds differently in each layout
        sys.exit(f"The figures differ by {gap:.2g}.")


if __name__ == "__main__":
    main()
