"""Several devices, or an array's tasks, give the answers of one."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from architectures import config_of
from joblib.externals import loky

from factual_dpo import evaluate
from factual_dpo.answers import sampler
from factual_dpo.answers.grader import Grader, answer_of
from factual_dpo.answers.question import Question
from factual_dpo.answers.sampler import Sampler, SamplerSettings
from factual_dpo.answers.scorer import Scorer
from factual_dpo.errors import UserError
from factual_dpo.evaluation import benchmarks, pair_scores
from factual_dpo.models import generation, gpus, loading
from factual_dpo.models.ref import ModelRef
from factual_dpo.models.replies import Reply
from factual_dpo.storage import read_records
from factual_dpo.verifiers.settings import VerifierSettings
from tests import tiny
from tests.evaluation.made_runs import make_run, make_sweep, write_data, write_suite
from tests.evaluation.test_benchmarks import sentences, write_truthfulqa
from tests.tiny_nli import save_span_detector

QUESTIONS = [Question.of({"prompt": row["prompt"]}) for row in tiny.make_pairs(9)]
ANSWERS = {"verifier": {"kind": "reference", "match": "exact"}, "max_new_tokens": 6}


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """From then on there are two devices and an empty cache, and this process cannot write an answer."""

    def switch():
        monkeypatch.setenv("FACTUAL_DPO_CACHE", str(tmp_path / "other-cache"))
        monkeypatch.setattr(gpus, "visible_devices", lambda: ["cpu", "cpu"])
        monkeypatch.setattr(sampler, "_PROMPTS_PER_PART", 4)
        monkeypatch.delattr(generation, "generate")

    return switch


@pytest.fixture
def measure(tmp_path, tiny_model):
    sweep = make_sweep(tmp_path / "sweep", tiny_model(), write_data(tmp_path / "data", answer="Rome"))
    suite = write_suite(tmp_path / "suite.yaml", pairs=False, generation=ANSWERS)

    def measure(name, **options):
        evaluate(sweep.path, suite=suite, output_dir=tmp_path / name, **options)
        return [read_records(file) for file in sorted((tmp_path / name).rglob("generation-*.jsonl"))]

    return measure


@pytest.mark.slow
def test_two_workers_give_ones_samples_and_evaluation(tiny_model, measure, elsewhere):
    def samples():
        settings = SamplerSettings(max_new_tokens=6, temperature=1.0, samples=3)
        return Sampler(ModelRef.of(tiny_model()), settings).draw(QUESTIONS)

    alone = samples(), measure("one")
    elsewhere()
    assert (samples(), measure("two")) == alone and len(alone[1]) == 8


@pytest.mark.slow
def test_two_workers_start_once_and_give_ones_pair_scores_benchmarks_and_answers(
    tiny_model, tmp_path, monkeypatch, elsewhere
):
    sweep = make_sweep(tmp_path / "sweep", tiny_model(), write_data(tmp_path / "data", answer="Rome"))
    asked = {"tasks": ["truthfulqa_mc1"], "task_data": str(write_truthfulqa(tmp_path / "mc.json", sentences(5)))}
    suite = write_suite(tmp_path / "suite.yaml", benchmarks=asked, generation=ANSWERS)
    monkeypatch.setattr(pair_scores, "_PAIRS_PER_CHUNK", 2)
    monkeypatch.setattr(benchmarks, "_QUESTIONS_PER_CHUNK", 2)

    def measure(name):
        evaluate(sweep.path, suite=suite, output_dir=tmp_path / name)
        return [read_records(file) for file in sorted((tmp_path / name).rglob("eval/*.jsonl"))]

    alone = measure("one")
    elsewhere()
    monkeypatch.delattr(loading, "load_model")
    monkeypatch.setattr(loky, "ProcessPoolExecutor", start := Mock(wraps=loky.ProcessPoolExecutor))
    assert measure("two") == alone and len(alone) == 20 and min(map(len, alone)) > 2
    assert start.call_count == 2


def test_shards_write_nothing_and_leave_no_answer_to_the_evaluation(measure, tmp_path, monkeypatch):
    alone = measure("one")
    monkeypatch.setenv("FACTUAL_DPO_CACHE", str(tmp_path / "other-cache"))
    assert measure("two", shard="0/2") == measure("two", shard="1/2") == []
    monkeypatch.delattr(generation, "generate")
    assert measure("two") == alone


def test_shards_also_answer_for_arms_that_have_answers_under_other_settings(measure, tmp_path, monkeypatch):
    def files():
        return {file: file.read_bytes() for file in (tmp_path / "results").rglob("*") if file.is_file()}

    short, before = measure("results"), files()
    write_suite(tmp_path / "suite.yaml", pairs=False, generation=ANSWERS | {"max_new_tokens": 9})
    assert measure("results", shard="0/1") == short and files() == before
    monkeypatch.delattr(generation, "generate")
    assert measure("results") != short


def test_an_adapter_is_loaded_once_for_many_batches(tiny_model, tmp_path, monkeypatch):
    run, loads, attach = (
        make_run(tmp_path / "run", tiny_model(), write_data(tmp_path / "data")),
        [],
        loading.attach_adapter,
    )
    monkeypatch.setattr(loading, "attach_adapter", lambda *given, **more: loads.append(1) or attach(*given, **more))
    for weights in (ModelRef.of(str(run.path)), ModelRef(tiny_model(), trained=run.path)):
        Sampler(weights, SamplerSettings(max_new_tokens=2, batch_size=1)).draw(QUESTIONS)
    assert len(loads) == 2


@pytest.mark.slow
def test_two_workers_give_ones_scores_and_keep_their_verifier_until_it_is_released(tmp_path, elsewhere):
    """No two share a process, in which one's loading would change the other's default dtype."""
    settings = VerifierSettings(kind="spans", model=save_span_detector(tmp_path / "spans"), batch_size=1)
    question = Question.of({"prompt": "How old is it?", "evidence": "Rome is old."})
    answers = [answer_of(question, Reply(f"It has {number} kings. Rome is old."), settings) for number in range(9)]
    alone = Scorer(settings).score(answers)
    elsewhere()
    scorer = Scorer(settings)
    assert scorer.score(answers) == alone and len({it.step_scores[0] for it in alone}) > 1
    workers = {child.pid for child in psutil.Process().children() if "LokyProcess" in " ".join(child.cmdline())}
    assert len(workers) == 2 and scorer.ask(lambda _: os.getpid()) in workers
    assert scorer.ask(id) == scorer.ask(id)
    scorer.release()
    assert not any(map(psutil.pid_exists, workers))


@pytest.mark.slow
def test_a_workers_refusal_reaches_the_user(tiny_model, elsewhere):
    elsewhere()
    grader = Grader(VerifierSettings(kind="spans", model=tiny_model()))
    with pytest.raises(UserError, match="no span detector"):
        grader.grade([Question.of({"prompt": "How old?", "evidence": "Rome is old."})], [Reply("Rome has 7 kings.")])
    grader.release()


def test_a_batch_follows_the_free_memory(monkeypatch):
    """On a stand-in for a card that holds Qwen3-8B, whose keys take 144 KiB a token."""
    model, sizes = SimpleNamespace(config=config_of("qwen3-8b"), device="cuda", dtype=torch.bfloat16), []
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    for free in (0, 7, 60, 1000):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free * 2**30, None))
        sizes.append(generation.batch_size_for(model))
    assert sizes == [1, 16, 128, 256]
