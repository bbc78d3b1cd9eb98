"""A user's own modules, in a working folder of the test's."""

import sys
from pathlib import Path

import pytest

from factual_dpo import import_paths


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    """What is imported from it is forgotten afterwards, so that another test may use the same names."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    forget_modules_in(tmp_path)


def forget_modules_in(folder):
    for name, module in list(sys.modules.items()):
        if Path(vars(module).get("__file__") or "/").is_relative_to(folder) if module else False:
            del sys.modules[name]
            import_paths._loaded.pop(name, None)
