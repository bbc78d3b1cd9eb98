"""What programs and stored files may rely on in every later release. Add to promised.txt and stored/; never remove."""

import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

import factual_dpo
from factual_dpo.cli.app import app
from factual_dpo.errors import NewerFormatError
from factual_dpo.evaluation import suite
from factual_dpo.labelling import score_cache
from factual_dpo.recipes.reading import FIELDS
from factual_dpo.recipes.unsupported import REFUSED
from factual_dpo.runs.folders import RunFolder
from factual_dpo.sweep import settings
from factual_dpo.training.reference_cache import ReferenceCache
from factual_dpo.verifiers.settings import VerifierSettings
from tests.training.jobs import saved_weights
from tests.training.trainers import assert_same

HERE = Path(__file__).parent
SECTIONS = [settings.SweepSettings, settings.SlurmSettings, VerifierSettings, suite.Suite, suite.Benchmarks]
SECTIONS += [suite.Generation, suite.Helpfulness, suite.Tolerances]


def surface():
    """For each public thing, its arguments, flags or keys. An argument that can be positional has its place."""
    found = {"recipe": sorted(FIELDS.keys() - REFUSED.keys())}
    for name in factual_dpo.__all__:
        public = getattr(factual_dpo, name)
        parameters = inspect.signature(public).parameters.values() if inspect.isfunction(public) else []
        found[name] = [
            it.name if it.kind is it.KEYWORD_ONLY else f"{place}:{it.name}" for place, it in enumerate(parameters)
        ]
    for name, command in typer.main.get_command(app).commands.items():
        found[f"factual-dpo/{name}"] = [flag for option in command.params for flag in option.opts]
    return found | {f"keys/{section.__name__}": list(section.model_fields) for section in SECTIONS}


def test_the_public_surface_is_the_promised_one():
    promised = {name: set(parts) for name, *parts in map(str.split, (HERE / "promised.txt").read_text().splitlines())}
    assert {name: set(parts) for name, parts in surface().items()} == promised


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A study as format 1 stored it: two finished runs, and lambda-20 stopped after its first step of two."""
    folder = shutil.copytree(HERE / "stored" / "format-1", tmp_path / "study")
    for file in (*folder.rglob("*.yaml"), *folder.rglob("*.json")):
        file.write_text(file.read_text().replace("/STUDY", str(folder)))
    monkeypatch.chdir(folder)
    return folder


def test_a_stored_sweep_opens_and_its_checkpoint_resumes(stored):
    assert [run.state for run in factual_dpo.sweep_status("sweep")] == ["finished", "finished", "stopped"]
    assert '<th scope="row">λ = 0' in factual_dpo.build_report("sweep").read_text()
    assert factual_dpo.export("sweep/model/lambda-0/seed-0", output_dir="exported")

    run = RunFolder("sweep/model/lambda-20/seed-0")
    first_row = run.metrics()[0]
    factual_dpo.train_recipe(run.recipe_file)
    assert run.metrics()[0] == first_row and len(run.metrics()) == 2
    factual_dpo.train_recipe(run.recipe_file, output_dir="afresh")
    assert_same(saved_weights(run.path, "lora_B"), saved_weights("afresh", "lora_B"))


def test_stored_caches_scores_and_labels_open(stored, monkeypatch):
    (file,) = sorted(stored.glob("cache/reference/*/*.npz"))[:1]
    with np.load(file) as kept:
        found = list(ReferenceCache(stored / "cache", file.parent.name).sums(kept["keys"].ravel()))
        np.testing.assert_array_equal(found[0].logps, kept["logps"].ravel())

    monkeypatch.setattr(score_cache, "open_verifier", lambda *_: pytest.fail("the stored scores were not found"))
    factual_dpo.score_file("answers.jsonl", "again.jsonl", verifier={"kind": "reference", "cache_dir": "cache"})
    assert factual_dpo.build_pairs("scores.jsonl", "paired.jsonl")["pairs"] == 2
    assert factual_dpo.load_pairs("labels.jsonl")["h_w"][:] == [0, 1]


@pytest.mark.parametrize(
    ("file", "opening"),
    [
        ("sweep/sweep.json", lambda: factual_dpo.sweep_status("sweep")),
        ("sweep/model/dpo/seed-0/summary.json", lambda: factual_dpo.build_report("sweep")),
        ("sweep/model/dpo/seed-0/eval/pairs-test.jsonl", lambda: factual_dpo.build_report("sweep")),
        ("labels.jsonl", lambda: factual_dpo.load_pairs("labels.jsonl")),
        ("scores.jsonl", lambda: factual_dpo.build_pairs("scores.jsonl", "paired.jsonl")),
    ],
)
def test_a_newer_format_is_refused_by_name(stored, file, opening):
    (stored / file).write_text((stored / file).read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(NewerFormatError, match=rf"{Path(file).name}.* has format_version 2"):
        opening()
