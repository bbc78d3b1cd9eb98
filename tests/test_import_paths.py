import importlib
import subprocess
import sys

import pytest

from factual_dpo.errors import UserError
from factual_dpo.import_paths import load, require_importable_by_jobs, source_key
from tests.own_code import own_folder as own_folder

FILES = {
    "own_code.py": (
        '"""My experiments."""\nimport json\nfrom own_kit.numbers import TWO\n'
        "from own_kit.sizes import twice\nSCALE = TWO + 1\nUNUSED = 1\n\n"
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
        ("own_code.py", "TWO + 1", "TWO + 3", 20),
        ("own_kit/sizes.py", "TWO * x", "TWO - x", 0),
        ("own_kit/numbers.py", "TWO = 2", "TWO = 4", 40),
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


def test_a_module_that_the_user_imported_and_then_edited_is_read_again(edit, monkeypatch):
    monkeypatch.syspath_prepend(".")
    assert (held := importlib.import_module("own_code")).shape(1) == 12
    edit("own_kit/sizes.py", "TWO * x", "TWO - x")
    assert load("own_code:shape")(1) == held.shape(1) == 0


SCRIPT = """
from factual_dpo.import_paths import source_key
from own_kit.sizes import twice

def helper(x):
    return [twice(x) * SCALE for _ in "a"]

if __name__ == "__main__":
    SCALE, x = 3, 5

    def shape(x):
        return helper(x)

    print(source_key("__main__:shape"), end="")
"""


def test_a_scripts_function_is_known_by_what_it_uses_and_not_by_how_the_script_starts_it(edit, tmp_path):
    def key(old="", new=""):
        (tmp_path / "script.py").write_text(SCRIPT.replace(old, new))
        return subprocess.run([sys.executable, "script.py"], capture_output=True, check=True).stdout

    first = key()
    assert key('end=""', 'end="", flush=True') == key("3, 5", "3, 6") == first
    assert (
        len({first, key("3, 5", "4, 5"), key("helper(x)\n\n    print", "helper(-x)\n\n    print"), key("* S", "+ S")})
        == 4
    )
    edit("own_kit/numbers.py", "TWO = 2", "TWO = 22")
    assert key() != first


def test_jobs_must_find_the_same_file(edit, tmp_path, monkeypatch):
    load("own_code:shape"), require_importable_by_jobs("own_code:shape")
    monkeypatch.chdir(tmp_path / "own_kit")
    for path in ("own_code:shape", "__main__:shape"):
        with pytest.raises(UserError, match="could not import"):
            require_importable_by_jobs(path)


def test_our_own_verifiers_do_not_make_the_working_folder_importable(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    source_key("factual_dpo.verifiers.judge:JudgeVerifier")
    assert "" not in sys.path
