"""Time our sampler beside transformers' `generate` and its continuous batching, on the same grounded prompts.

    python benchmarks/sampler.py halueval-qa.jsonl:64 --output result.json

The file holds prompts, or questions with passages. README.md in this folder explains the figures.
"""

import argparse
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
from architectures import SHAPES, build_model
from tables import samplers
from transformers import AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from factual_dpo.answers.question import read_questions
from factual_dpo.logprobs.cpu_linear import onednn_is_faster
from factual_dpo.models.chat_template import prompt_token_ids
from factual_dpo.models.generation import batch_size_for, generate
from factual_dpo.models.ref import Loader, ModelRef
from factual_dpo.storage import write_json
from factual_dpo.training.machine import hardware_name

NEW_TOKENS = 32
JOBS = {"4 samples": (4, 0.7), "greedy": (1, 0.0)}  # answers a prompt, and the temperature
Answers = list[tuple[str, int]]  # each one's text and tokens, prompt by prompt
Prompts = list[list[int]]


def ours(model: Any, tokenizer: Any, prompts: Prompts, samples: int, temperature: float, _: int) -> Answers:
    drawing: dict[str, Any] = {"temperature": temperature, "samples": samples}
    drawing |= {"batch_size": batch_size_for(model)} if model.device.type == "cuda" else {}
    answers = generate(model, tokenizer, prompts, max_new_tokens=NEW_TOKENS, **drawing)
    return [(answer.text or "", answer.tokens or 0) for own in answers for answer in own]


def in_batches(model: Any, tokenizer: Any, prompts: Prompts, samples: int, temperature: float, rows: int) -> Answers:
    """Sorted by length, so that little is padded."""
    order, found = sorted(range(len(prompts)), key=lambda index: len(prompts[index])), {}
    for start in range(0, len(order), rows // samples):
        batch = order[start : start + rows // samples]
        inputs = tokenizer.pad({"input_ids": [prompts[i] for i in batch]}, padding_side="left", return_tensors="pt")
        written = model.generate(**inputs.to(model.device), generation_config=_config(tokenizer, samples, temperature))
        found |= zip(batch, written[:, inputs.input_ids.shape[1] :].unflatten(0, (-1, samples)).tolist(), strict=True)
    return [_answer(tokenizer, tokens) for index in range(len(prompts)) for tokens in found[index]]


def continuous(model: Any, tokenizer: Any, prompts: Prompts, samples: int, temperature: float, rows: int) -> Answers:
    # Left to itself, it takes most of the machine's memory for its cache. Without flash attention, every query of a
    # pass also meets the keys of all its requests, so small passes are much faster than the default ones.
    limits = ContinuousBatchingConfig(max_batch_tokens=256, max_requests_per_batch=rows, page_size=32, num_blocks=2048)
    limits.auto_switch_to_flash = False  # in bf16 it would fetch a kernel from the Hub, which may refuse these pages
    outputs = list(model.generate_batch(prompts, _config(tokenizer, samples, temperature), limits).values())
    if len(outputs) != samples * len(prompts) or any(output.error for output in outputs):
        raise RuntimeError("Continuous batching did not answer every prompt.")
    outputs.sort(key=lambda output: prompts.index(output.prompt_ids))
    return [_answer(tokenizer, output.generated_tokens) for output in outputs]


def _config(tokenizer: Any, samples: int, temperature: float) -> GenerationConfig:
    drawing = {"temperature": temperature, "top_k": 0, "num_return_sequences": samples} if temperature else {}
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=bool(temperature), **drawing, **ends)


def _answer(tokenizer: Any, tokens: list[int]) -> tuple[str, int]:
    body = tokens[: tokens.index(tokenizer.eos_token_id)] if tokenizer.eos_token_id in tokens else tokens
    return tokenizer.decode(body, skip_special_tokens=True), len(body)


# Each with the batch sizes to try, in answers.
CONTESTANTS: dict[str, tuple[Callable[..., Answers], tuple[int, ...]]] = {
    "ours": (ours, (0,)),
    "`generate`": (in_batches, (256, 1024) if torch.cuda.is_available() else (16, 32, 64)),
    "continuous batching": (continuous, (16, 32)),
}


def load(name: str, tokenizer: str | None = None) -> tuple[Any, Any]:
    """By our loader, so that all have the same matrix products; or one of `SHAPES`, with random weights."""
    if name not in SHAPES:
        return Loader().load(ModelRef.of(name))
    torch.manual_seed(0)
    model = build_model(name, torch.bfloat16 if torch.cuda.is_available() else torch.float32)
    return model.eval(), AutoTokenizer.from_pretrained(tokenizer)


def compete(name: str, prompts: Prompts, job: str, repeats: int, tokens: str | None = None) -> dict[str, Any]:
    def run(contestant: str, size: int) -> tuple[float, Answers]:
        model, tokenizer = load(name, tokens)
        torch.manual_seed(0)
        started = time.perf_counter()
        answers = CONTESTANTS[contestant][0](model, tokenizer, prompts, *JOBS[job], size)
        print(job, contestant, size or "", f"{(seconds := time.perf_counter() - started):.1f} s", flush=True)
        return seconds, answers

    results: dict[str, Any] = {}
    for contestant, (_, sizes) in CONTESTANTS.items():
        (seconds, answers), size = min((run(contestant, size), size) for size in sizes)
        results[contestant] = {"size": size, "runs": [seconds], "answers": answers}
    for _ in range(repeats - 1):
        for contestant, result in results.items():
            result["runs"].append(run(contestant, result["size"])[0])
    own = results["ours"]["answers"]
    for result in results.values():
        answers = result.pop("answers")
        result |= {"seconds": median(result["runs"]), "tokens": sum(tokens for _, tokens in answers)}
        result |= {"same_as_ours": sum(a == b for a, b in zip(answers, own, strict=True))} if job == "greedy" else {}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="FILE:PROMPTS")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokenizer", help="for a model that is built with random weights")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()

    source, _, count = options.data.rpartition(":")
    model, tokenizer = load(options.model, options.tokenizer)
    questions = read_questions(source, None)[: int(count)]
    prompts = [prompt_token_ids(tokenizer, each.messages, {}) for each in questions]
    record = {"hardware": hardware_name(model.device), "onednn": onednn_is_faster(), "model": options.model}
    record |= {"data": Path(source).stem, "prompts": len(prompts), "prompt_tokens": sum(map(len, prompts))}
    record["versions"] = {name: version(name) for name in ("torch", "transformers")}
    del model
    record["jobs"] = {job: compete(options.model, prompts, job, options.repeats, options.tokenizer) for job in JOBS}
    write_json(options.output, record)
    print(samplers(record))


if __name__ == "__main__":
    main()
