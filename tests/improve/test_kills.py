"""`improve` as a real command: killed in each stage, and on Slurm."""

import subprocess
import sys
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from factual_dpo import sweep_status
from factual_dpo.storage import read_json, read_records
from factual_dpo.sweep.queue import queued_jobs
from tests.improve import loop
from tests.sweep.private_slurm import private_slurm
from tests.sweep.rig import wait_for
from tests.tiny_nli import tiny_default_nli_in


def command(given, *flags):
    named = [f"--{name}={value}" for name, value in given.items() if name != "prompts"]
    return [sys.executable, "-m", "factual_dpo", "improve", str(given["prompts"]), *named, "--rounds=2", *flags]


def kill(process):
    for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def weights_under(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.glob("*/*/seed-*/*.safetensors")}


@pytest.mark.slow
def test_killed_in_each_stage_it_ends_with_the_same_weights_and_pays_for_nothing_twice(
    tmp_path, tiny_model, monkeypatch
):
    tiny_default_nli_in(tmp_path, monkeypatch)
    given = loop.options(tmp_path, tiny_model("smollm2"), loop.logs(150), save_steps=2, pairs_per_step=4)
    out, cache, started = given["output_dir"], tmp_path / "cache", []

    def read_until_killed(request):
        if len(requests) == 20:
            kill(started[-1])
        return loop.read_well(request)

    def sampled():
        return [row["key"] for file in cache.glob("replies/*/*.jsonl") for row in read_records(file)]

    stages = {
        "sampling": sampled,
        "verifying": lambda: started[-1].poll() is not None,
        "training": lambda: list(out.glob("*/lambda-0/seed-0/checkpoint-*")),
        "evaluating": lambda: list(out.glob("*/base/eval/work/answers-*")),
        "training again": lambda: list(out.glob("*/*round-2/seed-0/checkpoint-*")),
    }
    with loop.scripted_reader(read_until_killed) as (reader, requests):
        flags = ["--lambdas=0", "--verifier=reader", "--verifier_model=reader", f"--verifier_url={reader['base_url']}"]
        flags.append("--concurrency=1")
        monkeypatch.setenv("FACTUAL_DPO_CACHE", str(cache))
        for stage, has_begun in stages.items():
            started.append(subprocess.Popen(command(given, *flags)))
            wait_for(has_begun, seconds=200, pause=0.01)
            if stage != "verifying":
                kill(started[-1])
            assert not (out / "report").exists(), stage
            assert stage != "sampling" or len(sampled()) < 4 * (90 + 16)
        subprocess.run(command(given, *flags), check=True)
        assert len(requests) == 150 + 1  # the call that the kill left unanswered
        assert (
            len(sampled()) == len(set(sampled())) == 2 * 4 * (90 + 16) + 150 + 3 * 60
        )  # samples, readings, held-out answers
        assert all("Resuming from" in log.read_text() for log in out.glob("*/*/seed-0/train.log"))
        scores = Counter(
            (file.parent, row["key"]) for file in cache.glob("scores/*/*.jsonl") for row in read_records(file)
        )
        assert set(scores.values()) == {1}

        monkeypatch.setenv("FACTUAL_DPO_CACHE", str(tmp_path / "other-cache"))
        subprocess.run(command(given | {"output_dir": tmp_path / "unbroken"}, *flags), check=True)
    assert len(weights_under(out)) == 2 and weights_under(out) == weights_under(tmp_path / "unbroken")


@pytest.mark.slurm
def test_two_rounds_run_on_slurm(tmp_path, tiny_model, monkeypatch):
    tiny_default_nli_in(tmp_path, monkeypatch)
    truths = [{"answer": year} if (year := loop.year_in(loop.passage(n))) else {"answerable": False} for n in range(60)]
    given = loop.options(
        tmp_path, tiny_model("smollm2"), [row | truth for row, truth in zip(loop.logs(), truths, strict=True)]
    )
    given["sweep"].write_text("{variants: {}, slurm: {shards: 2}}")
    line, out = command(given, "--verifier=reference", "--lambdas=20", "--slurm"), given["output_dir"]
    with private_slurm():
        assert subprocess.check_output(line, text=True).count("Submitted draw") == 2
        assert "Nothing was started" in subprocess.check_output(line, text=True)
        wait_for(lambda: not queued_jobs(out / "jobs"), seconds=500, pause=1)
        assert [(run.state, run.evaluated) for run in sweep_status(out)] == [("finished", True)] * 4
        assert "All rounds are finished" in subprocess.check_output(line, text=True)
    (verdict,) = read_json(out / "report/verdict.json")["models"]
    assert verdict["ship"] and not verdict["provisional"]
    assert read_json(out / "improve/round-2.json")["answered_by"] in ("lambda-0", "lambda-20")
    for stage, before in (
        ("sample", "Sampling"),
        ("eval", "Answering the"),
    ):  # the arrays had left them nothing to write
        assert [before in log.read_text() for log in out.glob(f"jobs/slurm-*/{stage}.log")] == [False, False]

    monkeypatch.setenv("FACTUAL_DPO_CACHE", str(tmp_path / "other-cache"))
    subprocess.run(
        command(given | {"output_dir": tmp_path / "alone"}, "--verifier=reference", "--lambdas=20"), check=True
    )
    assert len(files := [*out.glob("improve/round-*/*.jsonl"), *out.rglob("generation-test.jsonl")]) > 5
    assert all(read_records(file) == read_records(tmp_path / "alone" / file.relative_to(out)) for file in files)
