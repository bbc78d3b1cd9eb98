import sys

import pytest

from factual_dpo.errors import UserError
from factual_dpo.import_paths import load, source_key
from tests.own_code import own_folder as own_folder

FILES = {
    "own_code.py": (
        '"""My experiments."""\nimport json\nfrom own_kit.sizes import twice\n\nSCALE = 3\nUNUSED = 1\n\n'
        "def helper(x):\n    return x + 1\n\n"
        "def shape(x):\n    return SCALE * twice(helper(x))\n\n"
        "def other(x):\n    return json.dumps(x + UNUSED)\n"
    ),
    "own_kit/__init__.py": "",
    "own_kit/sizes.py": "from .numbers import TWO\n\ndef twice(x):\n    return TWO * x\n",
    "own_kit/numbers.py": "TWO = 2\nTEN = 10\n",
}


@pytest.fixture
def edit(own_folder, tmp_path, monkeypatch):
    (tmp_path / "own_kit").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    return lambda name, old, new: (tmp_path / name).write_text(FILES[name].replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "new", "result"),
    [
        ("own_code.py", "SCALE * twice", "SCALE + twice", 7),
        ("own_code.py", "x + 1", "x + 2", 18),
        ("own_code.py", "SCALE = 3", "SCALE = 5", 20),
        ("own_kit/sizes.py", "TWO * x", "TWO - x", 0),
        ("own_kit/numbers.py", "TWO = 2", "TWO = 4", 24),
    ],
)
def test_an_edit_of_what_it_uses_changes_the_key_and_the_function(edit, file, old, new, result):
    before = source_key("own_code:shape")
    assert load("own_code:shape")(1) == 12
    edit(file, old, new)
    assert source_key("own_code:shape") != before
    assert load("own_code:shape")(1) == result


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("own_code.py", "def other(x):", "import math\n\ndef third():\n    pass\n\ndef other(x):"),
        ("own_code.py", "UNUSED = 1", "UNUSED = 2  # for `other`"),
        ("own_code.py", "My experiments", "Ours"),
        ("own_kit/numbers.py", "TEN = 10", "TEN = 11"),
    ],
)
def test_an_edit_of_the_rest_does_not(edit, file, old, new):
    before = source_key("own_code:shape")
    edit(file, old, new)
    assert source_key("own_code:shape") == before


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("own_code.py:shape", "my_code:f"),
        ("own_cod:shape", "working folder"),
        ("own_code:shap", "Did you mean `shape`"),
        ("own_code:SCALE", "no function"),
    ],
)
def test_a_wrong_path_is_named(edit, path, cause):
    with pytest.raises(UserError, match=cause):
        load(path)


def test_a_module_that_fails_is_shown_with_its_line(edit):
    edit("own_code.py", "UNUSED = 1", "UNUSED = 1 / 0")
    with pytest.raises(UserError, match=r"ZeroDivisionError.*own_code.py, line 6"):
        load("own_code:shape")
