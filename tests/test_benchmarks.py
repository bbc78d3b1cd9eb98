import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import gpu_check
import pytest
import tables
import torch
from transformers import AutoModelForCausalLM

from factual_dpo.storage import read_json
from tests import tiny

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
def test_the_speed_benchmark_gives_everyone_the_same_job(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    speed, contestant = (runpy.run_path(str(BENCHMARKS / name)) for name in ("speed.py", "contestant.py"))
    # In this process: a fresh one for each would spend minutes on imports.
    in_process = {"run": lambda job: contestant["run"](job, str(tmp_path))}
    speed["main"].__globals__.update(in_process, matmul_peak=lambda *_: 1e9)
    groups = tiny.write_jsonl(tmp_path / "groups.jsonl", tiny.make_groups(5))
    flags = ["--models", tiny_model("smollm2"), "--repeats", "1", "--pairs_per_step", "2"]
    monkeypatch.setattr(
        sys, "argv", ["speed.py", "demo:4", f"{groups}:5", "--output", str(tmp_path / "speed.json"), *flags]
    )
    speed["main"]()

    result, of_groups = read_json(tmp_path / "speed.json")["results"]
    figures = result["contestants"]
    assert {entry["pairs"] for entry in figures.values()} == {4}
    assert 0 < 1.5 * figures["ours"]["computed_tokens"] < figures["tuned TRL"]["computed_tokens"]
    # Embeddings cost nothing, and the head costs only where a token is scored.
    model, ours = AutoModelForCausalLM.from_pretrained(tiny_model("smollm2")), figures["ours"]
    layers = sum(weight.numel() for name, weight in model.named_parameters() if name.endswith("proj.weight"))
    scored, rest = divmod(ours["flops"] / 4 - layers * ours["computed_tokens"], model.lm_head.weight.numel())
    assert rest == 0 and 0 < scored < ours["computed_tokens"]
    assert {entry["pairs"] for entry in of_groups["contestants"].values()} == {16}
    assert "16 groups pairs in 5 groups" in capsys.readouterr().out


def test_a_batch_that_the_kernel_kills_ends_the_tuning_and_not_the_benchmark(monkeypatch):
    def process(command, **_):
        size = json.loads(command[-1])["batch_size"]
        return subprocess.CompletedProcess(command, -9 if size == 4 else 0, json.dumps({"epoch_seconds": 8 / size}), "")

    monkeypatch.syspath_prepend(BENCHMARKS)
    speed = runpy.run_path(str(BENCHMARKS / "speed.py"))
    monkeypatch.setattr(subprocess, "run", process)
    trials = speed["tune_trl"]({"contestant": "tuned TRL", "pairs_per_step": 8})
    assert [trial["batch_size"] for trial in trials] == [2, 1]


def test_the_gpu_check_has_every_gpu_test_and_fails_at_a_miss_or_a_stage_that_cannot_run(tmp_path):
    staged = {BENCHMARKS.parent / path for paths, _ in gpu_check.TESTS.values() for path in paths}
    assert staged == {
        file for file in BENCHMARKS.parent.glob("tests/**/test_*.py") if "mark." + "gpu" in file.read_text()
    }

    def faults(seconds, utilisation):
        contestants = {
            "ours": {"epoch_seconds": seconds, "utilisation": utilisation},
            "tuned TRL": {"epoch_seconds": 6},
        }
        return gpu_check.against_target({"contestants": contestants}, gpu_check.JOBS["halueval"])["faults"]

    assert [len(faults(*figures)) for figures in ((3, 0.45), (4, 0.5), (2, 0.4))] == [0, 1, 1]
    assert gpu_check.Check(tmp_path, None, tmp_path, rehearsal=False).run("groups")["faults"]


def test_on_a_node_with_several_cards_a_stage_sees_the_first_alone(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert gpu_check._run_python(["-c", "import os; exit(int(os.environ['CUDA_VISIBLE_DEVICES']))"]) == 4


def test_a_failed_stage_fails_the_gpu_check(tmp_path, monkeypatch):
    monkeypatch.setenv("FACTUAL_DPO_TEST_DATA", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "groups", "--rehearse", "--output", str(tmp_path / "out.json")])
    with pytest.raises(SystemExit) as ended:
        gpu_check.main()
    assert ended.value.code == 1


@pytest.mark.wheel  # with the others that leave the checkout
@pytest.mark.timeout(1200)
def test_the_gpu_check_is_rehearsed_from_a_bare_checkout_without_a_network(tmp_path):
    checkout, data = tmp_path / "checkout", tmp_path / "data"
    for name in ("src", "tests", "benchmarks", "recipes", "launch", "evals", "examples"):
        shutil.copytree(BENCHMARKS.parent / name, checkout / name, ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(BENCHMARKS.parent / name, checkout)
    for name, job in gpu_check.JOBS.items():
        tiny.write_jsonl(data / job.file, tiny.make_groups(2) if name == "groups" else tiny.make_pairs(2))
    # The libraries alone, without the record of this package's installation. dill knows them by the folder's name.
    (libraries := tmp_path / "site-packages").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "factual_dpo" not in entry.name:
            (libraries / entry.name).symlink_to(entry)
    own = {"PYTHONPATH": libraries, "FACTUAL_DPO_TEST_DATA": data, "HF_HOME": tmp_path / "empty"}
    own |= {"HF_ENDPOINT": "http://127.0.0.1:9", "PIP_NO_INDEX": 1}
    without_network = ["unshare", "--net"] if os.geteuid() == 0 else []
    command = [*without_network, "make", "test-gpu", f"PYTHON={Path(sys.executable).resolve()}", "GPU_CHECK=--rehearse"]
    subprocess.run(command, cwd=checkout, env=os.environ | {name: str(it) for name, it in own.items()}, check=True)
    stages = read_json(checkout / "runs/gpu-check.json")["stages"]
    assert list(stages) == gpu_check.STAGES and all(it.get("summary") or it["jobs"] for it in stages.values())


def test_the_sampler_benchmark_gives_everyone_the_same_job(tiny_model):
    results = runpy.run_path(str(BENCHMARKS / "sampler.py"))["compete"](tiny_model(), [[5, 9, 200], [17]], "greedy", 1)
    assert [result["same_as_ours"] for result in results.values()] == [2, 2, 2]


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_a_pages_tables_are_those_of_the_stored_results(page):
    """If not, run benchmarks/tables.py."""
    assert tables.with_tables(page.read_text()) == page.read_text()


def test_a_stale_table_is_written_anew():
    written = tables.with_tables("Before.\n<!-- table: study-d -->\n| stale |\n<!-- end -->\nAfter.")
    assert "stale" not in written and "| `base` | 97.0 (91.0 to 100.0) |" in written and written.endswith("After.")
