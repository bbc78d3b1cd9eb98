"""`make test-gpu`: the GPU tests and a short benchmark, with both results in one file."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import torch

from factual_dpo.storage import read_json, write_json


def run_tests(report: Path) -> dict[str, str]:
    subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu", f"--junitxml={report}"], check=False)
    return {
        f"{case.get('classname')}::{case.get('name')}": case[0].tag if len(case) else "passed"
        for case in ElementTree.parse(report).iter("testcase")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="PAIRS:COUNT")
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device, so there is nothing to check.")

    with tempfile.TemporaryDirectory() as folder:
        tests = run_tests(Path(folder) / "tests.xml")
        speed_file = Path(folder) / "speed.json"
        command = [sys.executable, str(Path(__file__).with_name("speed.py")), options.data, "--output", str(speed_file)]
        subprocess.run([*command, "--models", "qwen3-8b", "--repeats", "1"], check=False)
        speed = read_json(speed_file) if speed_file.exists() else None
    write_json(options.output, {"tests": tests, "speed": speed})
    print(f"The results are in {options.output}.")
    sys.exit(0 if speed and set(tests.values()) == {"passed"} else 1)


if __name__ == "__main__":
    main()
