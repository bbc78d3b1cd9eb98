"""What is asked of a vLLM server before any training, against a scripted one."""

from contextlib import suppress

import pytest
import yaml

from factual_dpo import build_pairs, evaluate, improve_model, run_sweep
from factual_dpo.errors import UserError
from factual_dpo.evaluation.suite import Suite
from factual_dpo.improve.defaults import job_of
from factual_dpo.improve.options import ImproveOptions
from factual_dpo.models import gpus, loading
from factual_dpo.models.files import ModelFiles
from factual_dpo.models.vllm import _is_same_model, serve_command
from factual_dpo.sweep import devices, server
from factual_dpo.sweep import run as sweep_run
from tests import tiny
from tests.evaluation.made_runs import make_run, write_data, write_suite
from tests.improve import loop
from tests.models.test_vllm import routes, vllm
from tests.tiny_nli import save_nli_model


class Trained(Exception):
    pass


def verify(question, evidence, response):
    return {"false_spans": []}


def generation(url):
    return {"verifier": {"kind": "reference", "match": "exact"}, "vllm_url": url}


@pytest.fixture
def sweep(tmp_path, tiny_model, monkeypatch):
    def train(*_):
        raise Trained

    def sweep(url, slurm=False, **keys):
        recipe = {"model_name_or_path": tiny_model(), "dataset_name": str(write_data(tmp_path / "data", answer="Rome"))}
        recipe |= {"use_peft": True, "lora_r": 32, "lora_target_modules": "all-linear", "use_cpu": True, "bf16": False}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"report_to": "none"} | keys))
        write_suite(tmp_path / "suite.yaml", generation=generation(url))
        plan = {
            "recipes": ["recipe.yaml"],
            "suite": "suite.yaml",
            "lambdas": [20],
            "seeds": [0],
            "output_dir": str(tmp_path / "out"),
        }
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(plan))
        run_sweep(tmp_path / "sweep.yaml", slurm=slurm)

    monkeypatch.setattr(sweep_run, "run_locally", train)
    monkeypatch.setattr(sweep_run, "require_slurm", lambda: None)
    monkeypatch.setattr(sweep_run, "cluster_has_gpus", lambda: False)
    return sweep


def test_training_starts_only_once_the_server_has_taken_an_adapter_of_its_shape(sweep, tiny_model, tmp_path):
    refusal = r"(?s)rank 32 is greater.*VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve .* --max-lora-rank 32"
    with vllm(tiny_model()) as (url, _), pytest.raises(UserError, match=refusal):
        sweep(url)
    with vllm(tiny_model("llama"), max_rank=32) as (url, _), pytest.raises(UserError, match="must come from"):
        sweep(url)
    with vllm(tiny_model(), max_rank=32) as (url, requests), pytest.raises(Trained):
        sweep(url)
    assert routes(requests) == ["models", "load_lora_adapter", "unload_lora_adapter"]
    assert not list(tmp_path.rglob("adapter_config.json"))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"load_in_4bit": True}, "other weights"), ({"use_peft": False}, "only adapters"), ({"slurm": True}, "own node")],
)
def test_what_a_server_cannot_measure_is_refused_before_training(sweep, tiny_model, keys, cause):
    with vllm(tiny_model(), max_rank=32) as (url, _), pytest.raises(UserError, match=cause):
        sweep(url, **keys)


def test_improve_asks_before_it_samples(tmp_path, tiny_model):
    given = loop.options(tmp_path, tiny_model()) | {"verifier": "tests.sweep.test_server:verify"}
    with vllm(tiny_model(), loads_adapters=False) as (url, requests), pytest.raises(UserError, match="did not load"):
        improve_model(**given, vllm_url=url)
    assert "completions" not in routes(requests)


def test_a_4_bit_run_is_not_measured_on_whole_weights_and_improve_trains_on_the_served_ones(tmp_path, tiny_model):
    run = make_run(tmp_path / "run", tiny_model(), write_data(tmp_path / "data", answer="Rome"), load_in_4bit=True)
    with vllm(tiny_model()) as (url, _), pytest.raises(UserError, match="other weights"):
        evaluate(run.path, suite=write_suite(tmp_path / "suite.yaml", pairs=False, generation=generation(url)))

    large = tiny.save_model(tmp_path / "large", "qwen3", hidden_size=2048, num_hidden_layers=1)
    options = {"model": large, "output_dir": tmp_path / "out", "verifier": "reference"}
    jobs = (
        job_of(ImproveOptions.of(options | {"vllm_url": it}), "", {"train": [{}]}, None, has_gpu=True)
        for it in (None, url)
    )
    assert [job.recipe["load_in_4bit"] for job in jobs] == [True, False]


def test_a_pinned_revision_must_be_the_served_one():
    wanted = ModelFiles("owner/model", "abc")
    command = serve_command(wanted.base, wanted.revision, 16)
    assert command[command.index("--revision") + 1] == "abc"
    assert _is_same_model({"id": command[command.index("--served-model-name") + 1], "root": wanted.base}, wanted)
    assert not _is_same_model({"id": wanted.base, "root": wanted.base}, wanted)
    for snapshot, is_same in (("abc", True), ("def", False)):
        assert _is_same_model({"id": "x", "root": f"/hub/models--owner--model/snapshots/{snapshot}"}, wanted) == is_same


@pytest.fixture
def cards(monkeypatch):
    """Stand-ins with these shares free. As with a driver, their numbers do not follow a later CUDA_VISIBLE_DEVICES."""
    loaded_on, place = set(), loading.placement

    def placement(dtype, device, four_bit=None):
        loaded_on.add(device or gpus.default_device())
        return place(dtype, "cpu", four_bit)

    def cards(*free):
        monkeypatch.setattr(gpus, "_all_gpus", lambda: range(len(free)))
        monkeypatch.setattr(gpus, "_free_shares", lambda: free)
        monkeypatch.setattr(gpus, "_left", set())
        gpus._leave_filled.cache_clear()
        return loaded_on

    monkeypatch.setattr(loading, "placement", placement)
    return cards


def test_training_keeps_off_the_cards_that_a_server_here_has_filled(cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    cards(0.99, 0.08, 0.97)
    server.leave_its_gpus(Suite(generation=generation("http://another-node:8000/v1")))
    assert devices.visible_gpus() == ["4", "5", "6"]
    server.leave_its_gpus(here := Suite(generation=generation("http://localhost:8000/v1")))
    assert devices.visible_gpus() == ["4", "6"]
    assert gpus.visible_devices() == ["cuda:0", "cuda:2"]
    cards(0.08, 0.08)
    with pytest.raises(UserError, match="no GPU to train on"):
        server.leave_its_gpus(here)


@pytest.mark.parametrize(("free", "expected"), [((0.08, 0.99), "cuda:1"), ((0.08,), "cuda:0")])
def test_a_verifier_loads_on_the_servers_card_only_if_there_is_no_other(cards, tiny_model, tmp_path, free, expected):
    verifier = {"kind": "nli", "model": save_nli_model(tmp_path / "nli")}
    logs = tiny.write_jsonl(tmp_path / "logs.jsonl", [{"prompt": "the river?", "evidence": "The river is old."}])
    loaded_on, short = cards(*free), {"max_new_tokens": 5, "keep_cut_off": True}
    with vllm(tiny_model()) as (url, _), suppress(UserError):  # random weights may give no pair
        build_pairs(logs, tmp_path / "pairs.jsonl", model=tiny_model(), vllm_url=url, verifier=verifier, **short)
    assert loaded_on == {expected}


def test_pairs_are_scored_beside_the_server_and_not_on_its_card(cards, tiny_model, tmp_path):
    run = make_run(tmp_path / "run", tiny_model(), write_data(tmp_path / "data", answer="Rome"))
    loaded_on = cards(0.08, 0.99)
    with vllm(tiny_model()) as (url, _):
        evaluate(run.path, suite=write_suite(tmp_path / "suite.yaml", generation=generation(url)))
    assert loaded_on == {"cuda:1"}
