"""`make test-gpu`: as much as one card can settle in a few minutes, the riskiest first, in one file of results."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from factual_dpo.storage import read_json, write_json

REPOSITORY = Path(__file__).parents[1]
STAGES = {
    "the tree against the plain path": ["tests/logprobs", "tests/training/test_trainer.py"],
    "sampling": ["tests/models/test_generation.py"],
    "the memory estimate": ["tests/training/test_full_size.py"],
}
# Each file of the public data sets, with the rows to take and the target against tuned TRL.
JOBS = {
    "pairs/halueval-qa.jsonl": (256, 1.7),
    "groups/ragtruth-qa.jsonl": (32, 4.0),
    "pairs/ultrafeedback.jsonl": (64, 1.3),
}
TARGET_UTILISATION = 0.3
OUT_OF_TIME = "out of time"


def run_until(deadline: float, *arguments: str) -> None:
    with subprocess.Popen([sys.executable, *arguments], cwd=REPOSITORY, start_new_session=True) as process:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGKILL)  # with the contestant, which holds the card


def run_tests(paths: list[str], report: Path, deadline: float) -> dict[str, str]:
    run_until(deadline, "-m", "pytest", "-m", "gpu", "-rP", f"--junitxml={report}", *paths)
    if not report.exists():
        return {" ".join(paths): OUT_OF_TIME}
    cases = ElementTree.parse(report).iter("testcase")
    return {f"{case.get('classname')}::{case.get('name')}": case[0].tag if len(case) else "passed" for case in cases}


def against_targets(speed: dict[str, Any]) -> list[str]:
    lines, targets = [], {Path(name).stem: target for name, (_, target) in JOBS.items()}
    for result in speed.get("results", []):
        ours, theirs = (result["contestants"][name] for name in ("ours", "tuned TRL"))
        ratio, target = theirs["epoch_seconds"] / ours["epoch_seconds"], targets.pop(result["data"], None)
        verdict = "no target" if target is None else f"{'meets' if ratio >= target else 'MISSES'} {target}×"
        used = f"{'meets' if ours['utilisation'] >= TARGET_UTILISATION else 'MISSES'} {TARGET_UTILISATION:.0%}"
        lines.append(
            f"{result['data']}: {ratio:.2f}× tuned TRL ({verdict}), utilisation {ours['utilisation']:.0%} ({used})"
        )
    return lines + [f"{name}: not measured" for name in targets]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", metavar="FILE:ROWS", help="in place of those in $FACTUAL_DPO_TEST_DATA")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device, so there is nothing to check.")

    deadline, record = time.monotonic() + 60 * options.minutes, {"tests": {}, "speed": {}}
    public = Path(os.environ.get("FACTUAL_DPO_TEST_DATA", "")).resolve()
    found = [f"{public / name}:{rows}" for name, (rows, _) in JOBS.items() if (public / name).exists()]
    with tempfile.TemporaryDirectory() as folder:
        for number, (stage, paths) in enumerate(STAGES.items()):
            record["tests"][stage] = run_tests(paths, Path(folder) / f"{number}.xml", deadline)
            write_json(options.output, record)
        speed_file = Path(folder) / "speed.json"
        flags = ["--models", "qwen3-8b", "--repeats", "1", "--only_tuned_trl", "--smallest_trl_batch", "4"]
        flags += ["--tokenizer", options.tokenizer, "--output", str(speed_file)]
        run_until(deadline, "benchmarks/speed.py", *(options.data or found or ["demo:96"]), *flags)
        record["speed"] = read_json(speed_file) if speed_file.exists() else {}
    write_json(options.output, record)

    for stage, tests in record["tests"].items():
        print(f"{stage}: {list(tests.values()).count('passed')} of {len(tests)} passed")
    print(*against_targets(record["speed"]), f"The results are in {options.output}.", sep="\n")
    all_passed = all(set(tests.values()) == {"passed"} for tests in record["tests"].values())
    sys.exit(0 if all_passed and record["speed"] else 1)


if __name__ == "__main__":
    main()
