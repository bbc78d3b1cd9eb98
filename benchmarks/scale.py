"""Time and peak memory of each data stage on synthetic input.

    python benchmarks/scale.py --pairs 45000 --answers 1500
    python benchmarks/scale.py --pairs 450000 --answers 15000

Each stage runs in a fresh process, so its peak memory includes its imports. Tokenising counts the loaded pairs
in its memory, but not their loading in its time.
"""

import argparse
import json
import multiprocessing
import random
import resource
import string
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from factual_dpo.console import print_table
from factual_dpo.data.tables import write_rows


def synthetic_pairs(count: int, characters: int) -> Iterator[dict[str, Any]]:
    """Every text is a random stretch of one long text, whose words are as unevenly frequent as a language's."""
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 7))) for _ in range(5000)]
    corpus = " ".join(draw.choices(words, [1 / rank for rank in range(1, 5001)], k=500_000))

    def text(share: float) -> str:
        start = draw.randrange(len(corpus) - characters)
        return corpus[start : start + int(characters * share * draw.uniform(0.5, 1.5))]

    for number in range(count):
        texts = {"prompt": f"{number}: {text(0.2)}", "chosen": text(0.4), "rejected": text(0.4)}
        yield texts | {"h_w": draw.randrange(2), "h_l": draw.randrange(2)}


def synthetic_scores(count: int) -> Iterator[dict[str, Any]]:
    draw = random.Random(0)
    for number in range(count):
        correct = draw.random() < 0.5
        scores = [draw.betavariate(8 if correct else 4, 2) for _ in range(draw.randint(1, 15))]
        yield {"prompt": f"question {number // 3}", "step_scores": scores, "correct": correct}


def load(folder: Path, model: str) -> Callable[[], Any]:
    from factual_dpo.data.splits import load_splits

    return lambda: load_splits(folder / "pairs.jsonl")


def audit(folder: Path, model: str) -> Callable[[], Any]:
    from factual_dpo.data.audit import audit_pairs

    return lambda: audit_pairs(folder / "pairs.jsonl", model=model)


def tokenise(folder: Path, model: str) -> Callable[[], Any]:
    from transformers import AutoTokenizer

    from factual_dpo.data.loading import load_pairs
    from factual_dpo.data.tokens import tokenize_groups

    pairs, tokenizer = load_pairs(folder / "pairs.jsonl"), AutoTokenizer.from_pretrained(model)
    return lambda: tokenize_groups(pairs, tokenizer, max_length=2048, cache_dir=folder / "cache")


def plan(folder: Path, model: str) -> Callable[[], Any]:
    """An epoch's steps as the first of 8 ranks packs them, 32 pairs a step."""
    import torch

    from factual_dpo import FactualDPOConfig
    from factual_dpo.logprobs.packer import Packer
    from factual_dpo.recipes.recipe import LossKeys
    from factual_dpo.training.steps import GroupTable, StepLoader

    dataset, packer = tokenise(folder, model)().dataset, Packer(True, 4096, torch.device("cpu"), ranks=8)
    keys = LossKeys.of(FactualDPOConfig(str(folder), use_cpu=True, bf16=False))
    return lambda: sum(1 for _ in StepLoader(GroupTable(dataset), packer, keys, 32, 0))


def aggregate(folder: Path, model: str) -> Callable[[], Any]:
    from factual_dpo.labelling.aggregate import aggregate_scores

    return lambda: aggregate_scores(folder / "scores.jsonl", folder / "aggregate")


# Each prepares its stage and returns the call to time. The second tokenising finds the first one's cache.
STAGES = {"load": load, "audit": audit, "tokenise": tokenise, "tokenise_cached": tokenise}
STAGES |= {"plan": plan, "aggregate": aggregate}


def measure(stage: str, folder: Path, model: str) -> dict[str, float]:
    work = STAGES[stage](folder, model)
    started, cpu_started = time.perf_counter(), time.process_time()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    return {"seconds": round(seconds, 1), "cpu_seconds": round(cpu_seconds, 1), "peak_gb": round(peak / 1e9, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=45_000)
    parser.add_argument("--characters", type=int, default=1500, help="the mean size of a pair")
    parser.add_argument("--answers", type=int, default=15_000, help="for aggregate")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    parser.add_argument("--stages", nargs="+", choices=list(STAGES), default=list(STAGES))
    parser.add_argument("--output", type=Path, help="also write the figures to this JSON file")
    options = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_rows(folder / "pairs.jsonl", synthetic_pairs(options.pairs, options.characters))
        write_rows(folder / "scores.jsonl", synthetic_scores(options.answers))
        for stage in options.stages:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                results[stage] = fresh.submit(measure, stage, folder, options.model).result()
    title = f"{options.pairs:,} pairs of {options.characters:,} characters; {options.answers:,} answers"
    rows = [[stage, *figures.values()] for stage, figures in results.items()]
    print_table(title, ["stage", "seconds", "CPU seconds", "peak GB"], rows)
    if options.output:
        sizes = {name: getattr(options, name) for name in ("pairs", "characters", "answers", "model")}
        options.output.write_text(json.dumps(sizes | {"stages": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
