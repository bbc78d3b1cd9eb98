import time

import pytest

from factual_dpo.errors import UserError
from factual_dpo.sweep.plan import read_sweep
from factual_dpo.sweep.settings import SlurmSettings
from tests.sweep.rig import write_sweep


def test_the_baseline_and_the_control_are_always_there(tmp_path):
    sweep = read_sweep(write_sweep(tmp_path, lambdas=[50, 2.5], seeds=[1, 0]))
    arms = ["dpo", "lambda-0", "lambda-2.5", "lambda-50"]
    assert [run.name for run in sweep.runs] == [f"tiny/{arm}/seed-{seed}" for seed in (1, 0) for arm in arms]
    made = [sweep.overrides_for(run) for run in sweep.runs[:4]]
    assert [(one["factuality_lambda"], one["label_flipping"], one["seed"]) for one in made] == [
        (0, False, 1),
        (0, True, 1),
        (2.5, True, 1),
        (50, True, 1),
    ]
    assert made[3]["output_dir"] == str(tmp_path / "out/tiny/lambda-50/seed-1")


def test_a_variant_gets_every_arm_unless_it_names_its_lambdas(tmp_path):
    variants = {"fast": {"learning_rate": 0.1}, "sft": {"lambdas": [100], "beta": 0.3}}
    sweep = read_sweep(write_sweep(tmp_path, lambdas=[0, 20], variants=variants, overrides={"learning_rate": 0.5}))
    rates = {run.label: sweep.overrides_for(run)["learning_rate"] for run in sweep.runs}
    assert rates == {
        **dict.fromkeys(["dpo", "lambda-0", "lambda-20", "lambda-100+sft"], 0.5),
        **dict.fromkeys(["dpo+fast", "lambda-0+fast", "lambda-20+fast"], 0.1),
    }
    assert "lambdas" not in sweep.overrides_for(sweep.runs[-1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lamdbas": [1]}, "unknown key `lamdbas`. Did you mean `lambdas`?"),
        ({"learning_rate": 1}, "Recipe keys go under `overrides`"),
        ({"lambdas": None}, "`lambdas` is missing"),
        ({"lambdas": []}, "`lambdas`: the list is empty"),
        ({"lambdas": 20}, "`lambdas` must be a list"),
        ({"lambdas": [20, 5, 20.0]}, "`lambdas`: 20 is listed twice"),
        ({"lambdas": [0, -0.0]}, "`lambdas`: 0 is listed twice"),
        ({"lambdas": [1.0000001, 1.0000002]}, "`lambdas`: 1 is listed twice"),
        ({"lambdas": [1, -1]}, "`lambdas`, entry 2"),
        ({"lambdas": [float("nan")]}, "`lambdas`, entry 1"),
        ({"lambdas": [True]}, "`lambdas`, entry 1"),
        ({"lambdas": ["nan"]}, "`lambdas`, entry 1"),
        ({"seeds": [False]}, "`seeds`, entry 1"),
        ({"slurm": {"nodes": True}}, "`slurm.nodes`: give a number"),
        ({"seeds": [1, 1]}, "`seeds`: 1 is listed twice"),
        ({"seeds": [0.5]}, "`seeds`, entry 1"),
        ({"recipes": ["gone.yaml"]}, "`recipes`: there is no file gone.yaml"),
        ({"recipes": ["recipe.yaml", "./recipe.yaml"]}, "twice"),
        ({"suite": "gone.yaml"}, "`suite`: there is no file gone.yaml"),
        ({"launch": "gone.yaml"}, "`launch`: there is no file gone.yaml"),
        ({"overrides": {"seed": 1}}, "the sweep sets `seed` itself"),
        ({"overrides": ["beta"]}, "`overrides` must hold `key: value` lines"),
        ({"variants": {"a": {"output_dir": "/elsewhere"}}}, "the sweep sets `output_dir` itself"),
        ({"variants": {"a": {"model_name_or_path": "other"}}}, "List another model under `recipes`"),
        ({"variants": {"a": {}}}, "overrides nothing"),
        ({"variants": {"../../up": {"beta": 1}}}, "becomes part of a folder's"),
        ({"variants": {"$(reboot)": {"beta": 1}}}, "becomes part of a folder's"),
        ({"slurm": {"partion": "gpu"}}, "unknown key `slurm.partion`. Did you mean `partition`?"),
        ({"slurm": {"partition": "gpu\nreboot"}}, "one line"),
        ({"slurm": {"time": "4h"}}, "`slurm.time`"),
        ({"slurm": {"gpus": "many"}}, "`slurm.gpus`"),
        ({"slurm": {"options": ["--array=0-3"]}}, "use `array_limit`"),
        ({"slurm": {"options": ["-a 0-3"]}}, "long form"),
    ],
)
def test_a_bad_sweep_file_is_refused_by_name(tmp_path, settings, message):
    file = write_sweep(tmp_path, **settings)
    with pytest.raises(UserError) as refusal:
        read_sweep(file)
    assert message in str(refusal.value)
    assert "sweep.yaml" in str(refusal.value)


@pytest.mark.parametrize(
    "slurm", [{"setup": ["export HF_TOKEN=hf_secret"]}, {"options": ["--export=ALL,WANDB_API_KEY=hf_secret"]}]
)
def test_a_token_is_kept_out_of_scripts_and_out_of_the_refusal(tmp_path, slurm):
    with pytest.raises(UserError, match="jobs inherit your environment") as refusal:
        read_sweep(write_sweep(tmp_path, slurm=slurm))
    assert "hf_secret" not in str(refusal.value)


def test_a_set_up_line_may_read_a_token_from_a_file(tmp_path):
    setup = ["export HF_TOKEN=$(cat ~/.token)", "export TOKENIZERS_PARALLELISM=false"]
    assert read_sweep(write_sweep(tmp_path, slurm={"setup": setup})).settings.slurm.setup == setup


@pytest.mark.parametrize("model", ["..", "../..", "/", "a/../../..", "report", "x/jobs", "a b;$(c)\n", "é" * 400])
def test_no_model_name_leaves_the_output_dir_or_takes_a_folder_of_ours(tmp_path, model):
    sweep = read_sweep(write_sweep(tmp_path, {"model_name_or_path": model}))
    folder = sweep.folder.folder_of(sweep.runs[0]).path.resolve()
    assert folder.parents[2] == tmp_path / "out"
    assert folder.parents[1].name not in ("report", "jobs")


def test_two_recipes_of_one_model_get_a_folder_each(tmp_path):
    file = write_sweep(tmp_path, recipes=["recipe.yaml", "full/recipe.yaml"])
    write_sweep(tmp_path / "full")
    assert list(read_sweep(file).recipes) == ["tiny", "tiny-full"]


def test_the_working_folder_comes_before_the_sweep_files(tmp_path, monkeypatch):
    file = write_sweep(tmp_path / "study")
    monkeypatch.chdir(write_sweep(tmp_path / "here", {"model_name_or_path": "nearer"}).parent)
    assert list(read_sweep(file).recipes) == ["nearer"]


def test_a_sweep_file_as_an_editor_saves_it(tmp_path):
    file = write_sweep(tmp_path)
    lines = ["recipes: [recipe.yaml]", "lambdas: [1e1, 20.0]", "seeds: [0]", "output_dir: 2026", "variants:"]
    lines += ["overrides:", "  learning_rate: 1e-6", "slurm:", "  time: 4:00:00", "  account: 1234", "  gpus: 2"]
    file.write_bytes("\ufeff".encode() + "\r\n".join(lines).encode())
    sweep = read_sweep(file)
    assert [run.arm for run in sweep.runs] == ["dpo", "lambda-0", "lambda-10", "lambda-20"]
    assert sweep.settings.overrides == {"learning_rate": 1e-6}
    slurm = sweep.settings.slurm
    assert (sweep.name, slurm.seconds, slurm.account, slurm.gpu_count) == ("2026", 4 * 3600, "1234", 2)


def test_numbers_in_quotes_are_numbers(tmp_path):
    file = write_sweep(tmp_path, lambdas=["20", "1e2"], seeds=["3"], slurm={"nodes": "2", "array_limit": "8"})
    settings = read_sweep(file).settings
    assert (settings.lambdas, settings.seeds) == ([20, 100], [3])
    assert (settings.slurm.nodes, settings.slurm.array_limit) == (2, 8)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 5400), ("2:30", 150), ("1:00:05", 3605), ("1-2", 93600), ("1-0:30", 88200), ("2-00:00:01", 172801)],
)
def test_times_are_read_as_sbatch_reads_them(text, seconds):
    assert SlurmSettings(time=text).seconds == seconds


def test_too_many_runs_are_refused_before_they_are_made(tmp_path):
    file = write_sweep(tmp_path, lambdas=list(range(2000)), seeds=list(range(2000)))
    started = time.process_time()
    with pytest.raises(UserError, match="4,002,000 runs, and the limit is 1,000"):
        read_sweep(file)
    assert time.process_time() - started < 3


@pytest.mark.parametrize(
    ("name", "models", "lambdas"),
    [
        ("lambda", 3, [0, 20, 40, 60, 80, 100]),
        ("paper", 3, [0, 2, 4, 6, 8, 10, 20, 30, 50, 100]),
        ("smollm2", 1, [0, 20, 50, 100]),
    ],
)
def test_the_shipped_sweeps_are_found_from_any_folder(tmp_path, monkeypatch, name, models, lambdas):
    monkeypatch.chdir(tmp_path)
    sweep = read_sweep(f"recipes/sweeps/{name}.yaml")
    assert sweep.settings.lambdas == lambdas
    assert len(sweep.runs) == models * (len(lambdas) + 1)
    assert sweep.folder.path == tmp_path / "runs" / name
