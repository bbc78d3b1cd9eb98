"""Copies of the studies in stored/, which earlier commits wrote. Its README says what each holds."""

import re
import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("stored")
FIRST, FADB8BE, SECOND = "format-1", "format-1-fadb8be", "format-2"


def copy_study(name, tmp_path, monkeypatch):
    """The copy becomes the working folder, and its files name it in place of /STUDY."""
    folder = shutil.copytree(STORED / name, tmp_path / "study")
    for file in (*folder.rglob("*.yaml"), *folder.rglob("*.json")):
        # From fadb8be on, checkpoints and results hash this file. Its base is found by content, as after a move.
        if file.name != "adapter_config.json" or name == FIRST:
            file.write_text(file.read_text().replace("/STUDY", str(folder)))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """As 52a20d9 stored it: two finished runs, and lambda-20 stopped after its first step of two."""
    return copy_study(FIRST, tmp_path, monkeypatch)


@pytest.fixture
def stored_fadb8be(tmp_path, monkeypatch):
    """Three finished runs and lambda-40 stopped after two steps of five, and the other commands' output."""
    folder = copy_study(FADB8BE, tmp_path, monkeypatch)
    for suite in ("suite.yaml", "improve-suite.yaml"):  # the user's own, after the changelog's upgrade step
        (folder / suite).write_text(re.sub(r"  refusals: .*", "", (folder / suite).read_text()))
    monkeypatch.setenv("FACTUAL_DPO_CACHE", str(folder / "cache"))
    return folder


@pytest.fixture
def stored_format_2(tmp_path, monkeypatch):
    """As 657e371 stored it: the same sweep with a benchmark, and the same two rounds of `improve`."""
    folder = copy_study(SECOND, tmp_path, monkeypatch)
    monkeypatch.setenv("FACTUAL_DPO_CACHE", str(folder / "cache"))
    return folder


@pytest.fixture(params=["stored", "stored_fadb8be", "stored_format_2"])
def each_stored(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["stored_fadb8be", "stored_format_2"])
def each_with_improve(request):
    return request.getfixturevalue(request.param)
