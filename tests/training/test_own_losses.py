"""`loss_type: [package.module:function]`."""

import sys
from textwrap import dedent

import pytest
import torch

import factual_dpo
from factual_dpo import FactualDPOConfig, UserError, train_recipe
from factual_dpo.cli.training import run_training
from factual_dpo.recipes.reading import read_recipe, stored_recipe
from factual_dpo.recipes.recipe import write_recipe
from factual_dpo.runs.folders import RunFolder, SweepFolder, SweepRun
from factual_dpo.sweep.plan import read_sweep
from factual_dpo.sweep.planned_runs import check_recipes
from tests import tiny
from tests.sweep import rig
from tests.sweep.private_slurm import private_slurm
from tests.training.jobs import job, run_jobs, saved_weights
from tests.training.test_run import stop_after_one_step
from tests.training.trainers import SETTINGS, assert_same, ours, update

HINGE = ["my_losses:hinge"]
SOURCE = """
    import pathlib
    import torch

    pathlib.Path("imported").touch()
    TARGET = 1

    def margin(it):
        return it.logratios[:, 0] - it.logratios[:, 1]

    def hinge(it):
        assert it.lengths.min() > 0 and it.lengths.shape == it.logratios.shape == (len(it.delta_h), 2)
        return (TARGET - it.beta * (margin(it) - it.factuality_lambda * it.delta_h)).relu()

    def in_place(it):
        it.delta_h.zero_()
        return it.logratios.mul_(0.1).square().sum(1)

    def squares(it): return (0.1 * it.logratios).square().sum(1)
    def mean(it): return hinge(it).mean()
    def column(it): return hinge(it)[:, None]
    def nothing(it): hinge(it)
    def detached(it): return hinge(it).detach()
    def flat(it): return hinge(it).sign()
    def raises(it): return it.margin
    def centred(it): return (margin(it) - margin(it).mean()).square()
    def by_length(it): return hinge(it) / it.lengths.max()
    def float32_only(it): return it.logratios @ torch.tensor([-1.0, 1.0])
    def later(it): return hinge(it) if it.beta == 0.1 else 1 / 0
"""


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "my_losses.py").write_text(dedent(SOURCE))
    yield file
    sys.modules.pop("my_losses", None)


def edit(module):
    module.write_text(module.read_text().replace("TARGET = 1", "TARGET = 2"))


def grouped(count):
    """Groups of three answers, the worst of which has a false span."""
    return [
        {
            "prompt": row["prompt"],
            "answers": [
                {"response": row["chosen"], "h": 0},
                {"response": f"Maybe. {row['chosen']}", "h": 0.5},
                {"response": row["rejected"], "h": 1, "false_spans": [[0, 3]]},
            ],
        }
        for row in tiny.make_pairs(count)
    ]


@pytest.mark.parametrize(
    ("own", "built_in", "settings"),
    [
        (HINGE, ["hinge"], {}),
        (HINGE, ["hinge"], {"packing": False}),
        (HINGE, ["hinge"], {"rows": grouped(8), "factuality_mask": True, "max_tokens_per_pack": 30}),
        ([*HINGE, "sigmoid", "sft"], ["hinge", "sigmoid", "sft"], {"loss_weights": [0.5, 2.0, 0.1]}),
        (["my_losses:in_place", "hinge"], ["my_losses:squares", "hinge"], {}),
    ],
)
def test_it_trains_as_the_built_in_one(tiny_model, tmp_path, own, built_in, settings):
    settings = {"factuality_lambda": 5.0, "max_tokens_per_pack": 150} | settings
    found, expected = (ours(tiny_model(), tmp_path, loss_type=names, **settings) for names in (own, built_in))
    assert_same(update(found), update(expected), 1e-6)
    assert found.state.log_history[1]["loss"] == pytest.approx(expected.state.log_history[1]["loss"])


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((name, "one loss for each comparison") for name in ("mean", "column", "nothing")),
        *((name, "gradient") for name in ("detached", "flat")),
        *((name, "depend on packing") for name in ("centred", "by_length")),
        ("raises", r"AttributeError.*my_losses.py, line \d+"),
        ("float32_only", "RuntimeError"),
        ("hing", "`hinge`"),
    ],
)
def test_an_unfit_function_is_named_before_weights_load(tmp_path, name, fault):
    with pytest.raises(UserError, match=f"my_losses:{name}`.*{fault}"):
        train_recipe(model_name_or_path="absent", dataset_name="absent", loss_type=f"my_losses:{name}", dry_run=True)


def test_an_exception_in_training_names_the_function(tiny_model, tmp_path):
    with pytest.raises(UserError, match="`my_losses:later` raised ZeroDivisionError"):
        ours(tiny_model(), tmp_path, loss_type=["my_losses:later"], beta=0.2).train()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"loss_type": ["absent_module:hinge"]}, "Cannot import `absent_module:hinge`"),
        ({"loss_type": HINGE, "f_divergence_type": "forward_kl"}, "forward_kl` does not apply to .*my_losses:hinge"),
        ({"loss_type": ["my_losses:squares", "sft"], "factuality_lambda": 5}, "squares` ignores `factuality_lambda`"),
    ],
)
def test_a_key_that_it_would_not_honour_is_refused(tmp_path, settings, named):
    with pytest.raises(UserError, match=named):
        FactualDPOConfig(tmp_path, **SETTINGS | settings)


def test_its_source_is_part_of_the_run(tiny_model, tmp_path, module):
    settings = job(tiny_model(), tmp_path, loss_type=HINGE, max_steps=2)
    stop_after_one_step(settings)
    ours(tiny_model(), tmp_path / "python", loss_type=HINGE, save_strategy="steps", max_steps=1).train()
    source = module.read_text()
    edit(module)
    with pytest.raises(UserError, match="source of my_losses:hinge changed"):
        train_recipe(**settings)
    with pytest.raises(UserError, match="source of my_losses:hinge changed"):
        ours(tiny_model(), tmp_path / "python", loss_type=HINGE).train(resume_from_checkpoint=True)
    module.write_text(f"{source}\ndef another(it): return it\n")
    assert train_recipe(**settings)["steps"] == 2


def test_a_stored_run_never_imports_it(tiny_model, tmp_path, module):
    sweep, planned = SweepFolder(tmp_path / "sweep"), SweepRun("tiny", "lambda-5", 5.0, 0)
    sweep.record("sweep", [planned])
    run = sweep.folder_of(planned)
    write_recipe(tmp_path / "recipe.yaml", job(tiny_model(), tmp_path, output_dir=str(run.path), max_steps=1))
    tiny.write_jsonl(tmp_path / "pairs/test.jsonl", tiny.make_pairs(14)[11:])
    run_training(["--config", "recipe.yaml", "--loss_type", *HINGE])
    (tmp_path / "imported").unlink()
    del sys.modules["my_losses"]

    assert stored_recipe(run.recipe_file).loss.loss_type == HINGE
    factual_dpo.evaluate(sweep.path)
    factual_dpo.export(run.path, output_dir="exported")
    assert factual_dpo.build_report(sweep.path).exists()
    assert [each.state for each in factual_dpo.sweep_status(sweep.path)] == ["finished"]
    assert not (tmp_path / "imported").exists()
    module.unlink()
    assert all(summary["complete"] for summary in factual_dpo.evaluate(run.path, output_dir="again").values())


def test_a_sweep_keeps_its_baseline_and_refuses_another_source(tiny_model, tmp_path, module, monkeypatch):
    rig.use_stand_in(monkeypatch.setattr)
    file = rig.write_sweep(tmp_path, rig.tiny_recipe(tiny_model(), tmp_path))
    with (tmp_path / "recipe.yaml").open("a") as recipe:
        recipe.write("loss_type: [my_losses:hinge]\n")
    assert read_recipe("recipe.yaml").loss.loss_type == HINGE
    assert [it.recipe.loss.loss_type for it in check_recipes(read_sweep(file))] == [["sigmoid"], HINGE, HINGE]
    rig.finish_with_stand_in(file)
    edit(module)
    with pytest.raises(UserError, match=r"data:\s+\S+lambda-0/seed-0:\s+the source of my_losses:hinge changed"):
        factual_dpo.run_sweep(file)


def test_a_grid_of_losses_has_plain_folder_names(tmp_path):
    sweep = read_sweep(rig.write_sweep(tmp_path, grid={"loss_type": [HINGE, ["my_losses.hinge:x"], ["hinge"]]}))
    assert len(sweep.variants) == 3 and not any(":" in run.name for run in sweep.runs)


@pytest.mark.slow
def test_on_two_ranks_with_filler_packs(tiny_model, tmp_path):
    run_jobs("ddp", [job(tiny_model(), tmp_path, "own", loss_type=HINGE)])
    train_recipe(**job(tiny_model(), tmp_path, "built-in", loss_type=["hinge"]))
    assert RunFolder("own").summary()["world_size"] == 2
    assert_same(saved_weights("own", "lora_B"), saved_weights("built-in", "lora_B"))


@pytest.mark.slurm
def test_on_slurm(tiny_model, tmp_path):
    recipe = rig.tiny_recipe(tiny_model(), tmp_path) | {"loss_type": HINGE}
    sweep = read_sweep(file := rig.write_sweep(tmp_path, recipe, lambdas=[0]))
    with private_slurm():
        factual_dpo.run_sweep(file, slurm=True)
        rig.wait_for((sweep.folder.report_folder / "index.html").exists, seconds=400, pause=1)
    run = rig.folder_of(sweep, "lambda-0")
    train_recipe(run.recipe_file, loss_type=["hinge"], output_dir="built-in")
    assert torch.equal(saved_weights(run.path), saved_weights("built-in"))
