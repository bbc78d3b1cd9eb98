"""`make test-gpu`: what one card can settle, the riskiest first. It needs no network, and each stage can run alone.

    python benchmarks/gpu_check.py [STAGE ...]

A failed test, a missed target and a stage that did not run to its end are all failures.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import torch
from architectures import make_tokenizer
from speed import one_card

from factual_dpo.storage import read_json, write_json

REPOSITORY = Path(__file__).parents[1]
STAGE_SECONDS = 8 * 60
TARGET_UTILISATION = 0.45
# Each stage's tests, of which a GPU runs those marked `gpu`, and the name of their twins for a rehearsal.
TESTS = {
    "tree": (
        ["tests/logprobs/test_forward.py", "tests/logprobs/test_attention.py", "tests/logprobs/test_families.py"],
        "precisions",
    ),
    "trainer": (["tests/training/test_trainer.py"], "cpu"),
    "fusion": (["tests/logprobs/test_fusion.py"], "left_out"),
    "sampling": (["tests/models/test_generation.py"], "cpu"),
    "memory": (["tests/training/test_full_size.py"], "four_layers"),
}


class Job(NamedTuple):
    file: str  # under $FACTUAL_DPO_TEST_DATA
    rows: int
    target: float  # times as fast as tuned TRL with Liger


JOBS = {
    "halueval": Job("pairs/halueval-qa.jsonl", 256, 2.0),
    "groups": Job("groups/ragtruth-qa.jsonl", 32, 4.5),
    "ultrafeedback": Job("pairs/ultrafeedback.jsonl", 64, 1.5),
}
STAGES = [*TESTS, *(name + precision for precision in ("", "-4bit") for name in JOBS), "sampler"]


class Check:
    def __init__(self, data: Path, tokenizer: str | None, scratch: Path, *, rehearsal: bool) -> None:
        self._data, self._tokenizer, self._scratch, self._rehearsal = data, tokenizer, scratch, rehearsal

    def run(self, stage: str) -> dict[str, Any]:
        """Its record, in which `faults` says all that keeps it from passing."""
        started, result = time.monotonic(), self._scratch / stage
        job = JOBS.get(stage.removesuffix("-4bit"), JOBS["halueval"])
        if stage not in TESTS and not (self._data / job.file).exists():
            return {"faults": [f"did not run: there is no {job.file} in $FACTUAL_DPO_TEST_DATA"]}
        code = _run_python(self._arguments(stage, job, result))
        record: dict[str, Any] = {"faults": []}
        if result.exists() and stage in TESTS:
            record = _test_results(result)
        elif result.exists():
            record |= read_json(result)
            record |= {} if stage == "sampler" else against_target(record["results"][0], job, self._rehearsal)
        if code:
            record["faults"].append("ran out of time" if code == -signal.SIGKILL else f"ended with exit code {code}")
        return record | {"seconds": time.monotonic() - started}

    def _arguments(self, stage: str, job: Job, result: Path) -> list[str]:
        if stage in TESTS:
            paths, twins = TESTS[stage]
            chosen = ["-m", "not gpu", "-k", twins] if self._rehearsal else ["-m", "gpu"]
            return ["-m", "pytest", "-q", "-rP", f"--junitxml={result}", *chosen, *paths]
        files = [file for each in JOBS.values() if (file := self._data / each.file).exists()]
        self._tokenizer = self._tokenizer or make_tokenizer(files, self._scratch / "tokenizer")
        model, rows = ("tiny", 2) if self._rehearsal else ("qwen3-8b", job.rows)
        flags = [f"{self._data / job.file}:{rows}", "--tokenizer", self._tokenizer, "--output", str(result)]
        if stage == "sampler":
            return ["benchmarks/sampler.py", *flags, "--model", model]
        flags += ["--models", model, "--repeats", "1", "--only_tuned_trl", *["--in_4bit"] * stage.endswith("-4bit")]
        return ["benchmarks/speed.py", *flags, "--smallest_trl_batch", "8"]


def against_target(result: dict[str, Any], job: Job, rehearsal: bool = False) -> dict[str, Any]:
    ours, theirs = (result["contestants"][name] for name in ("ours", "tuned TRL"))
    ratio, used = theirs["epoch_seconds"] / ours["epoch_seconds"], ours["utilisation"]
    missed = [f"misses {job.target}×"] * (ratio < job.target)
    missed += [f"misses {TARGET_UTILISATION:.0%}"] * (used < TARGET_UTILISATION)
    return {"summary": f"{ratio:.2f}× tuned TRL, utilisation {used:.0%}", "faults": [] if rehearsal else missed}


def _run_python(arguments: list[str]) -> int:
    offline = os.environ | {"HF_HUB_OFFLINE": "1"} | one_card()
    with subprocess.Popen([sys.executable, *arguments], cwd=REPOSITORY, env=offline, start_new_session=True) as process:
        try:
            return process.wait(STAGE_SECONDS)
        except subprocess.TimeoutExpired:
            return -signal.SIGKILL
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with the contestant, which holds the card


def _test_results(report: Path) -> dict[str, Any]:
    cases = ElementTree.parse(report).iter("testcase")
    tests = {f"{case.get('classname')}::{case.get('name')}": case[0].tag if len(case) else "passed" for case in cases}
    faults = [f"{name}: {outcome}" for name, outcome in tests.items() if outcome != "passed"]
    return {"tests": tests, "summary": f"{len(tests) - len(faults)} of {len(tests)} tests", "faults": faults}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--tokenizer", help="a local folder; by default one is learnt from the data")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with a tiny shape and no targets")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage `{min(unknown)}`")
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("torch finds no CUDA device, so there is nothing to check.")

    data, stages = Path(os.environ.get("FACTUAL_DPO_TEST_DATA", "")).resolve(), options.stages or STAGES
    records = read_json(options.output).get("stages", {}) if options.output.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(data, options.tokenizer, Path(scratch), rehearsal=options.rehearse)
        for stage in stages:
            records[stage] = check.run(stage) | {"rehearsal": options.rehearse, "tokenizer": options.tokenizer}
            write_json(options.output, {"stages": records})
    for stage, record in ((stage, records[stage]) for stage in stages):
        said = filter(None, [record.get("summary"), *record["faults"]])
        print(f"{stage}: {'FAILED' if record['faults'] else 'passed'}. {'; '.join(said)}")
    print(f"The results are in {options.output}.")
    sys.exit(any(records[stage]["faults"] for stage in stages))


if __name__ == "__main__":
    main()
