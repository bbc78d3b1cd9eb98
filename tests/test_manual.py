"""The manual stays true: its links lead somewhere, our keys are in it, and its Python example runs."""

import re
from pathlib import Path

import pytest

from factual_dpo.recipes.reading import FIELDS
from factual_dpo.recipes.recipe import OWN_KEYS
from factual_dpo.recipes.unsupported import REFUSED
from tests import tiny

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")), REPOSITORY / "benchmarks/README.md"]
PAGES += [REPOSITORY / "CHANGELOG.md"]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_our_keys_and_all_refusals_are_documented():
    from factual_dpo import FactualDPOConfig

    ours = {*OWN_KEYS, *FactualDPOConfig.__annotations__} & FIELDS.keys()
    assert {key for key in ours if f"`{key}`" not in (REPOSITORY / "docs/training.md").read_text()} == set()
    page = (REPOSITORY / "docs/from-trl.md").read_text()
    assert {key for key in REFUSED if f"`{key}" not in page} == set()


def test_the_five_lines_for_trl_users_train(tiny_model, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/from-trl.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.make_pairs(8))
    exec(code.replace(SMALL_MODEL, tiny_model("smollm2")), {})
    assert list(tmp_path.glob("runs/first/checkpoint-*/adapter_model.safetensors"))
