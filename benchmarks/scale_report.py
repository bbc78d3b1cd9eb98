"""Time and peak memory of `factual-dpo report` at 30 and at 300 synthetic runs.

    python benchmarks/scale_report.py

Each run has the results of the paper's recipe on 45,000 pairs: 3,800 logged steps, 2,250 pairs and 200 generated
answers on each of validation and test, and 817 benchmark questions.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.synthetic_sweep import plan, write_study

LAMBDAS = (0, 2, 4, 6, 8, 10, 20, 50, 100)  # and `dpo`: ten arms


def measure(models: int, seeds: int) -> None:
    runs = plan([f"model-{n}" for n in range(models)], LAMBDAS, range(seeds))
    with tempfile.TemporaryDirectory() as folder:
        write_study(folder, runs, prompts=200, pairs=2250, questions=817, steps=3800)
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "factual_dpo", "report", folder], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit("The report failed.")
        print(
            f"{len(runs)} runs ({models} models, {seeds} seeds): {time.perf_counter() - started:.0f} s, "
            f"{usage.ru_utime + usage.ru_stime:.0f} CPU s, peak {usage.ru_maxrss / 1024:.0f} MB",  # Linux counts kB
            flush=True,
        )


if __name__ == "__main__":
    measure(models=1, seeds=3)
    measure(models=10, seeds=3)
    measure(models=1, seeds=30)
