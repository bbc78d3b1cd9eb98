import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from factual_dpo.data.yaml_files import MAX_BYTES, read_yaml
from factual_dpo.errors import UserError

CLEAN = "learning_rate: 1.0e-6\nlambdas: [0, 20]\nuse_peft: true\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


def read(tmp_path, content):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_yaml(path)


@pytest.mark.parametrize(
    "text", ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), "---\n" + CLEAN, CLEAN.replace("1.0e-6", "1e-6")]
)
def test_ways_of_saving_give_the_clean_result(tmp_path, text):
    assert read(tmp_path, text) == {"learning_rate": 1e-6, "lambdas": [0, 20], "use_peft": True}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("12:00:00", "12:00:00"),
        ("30:00", "30:00"),
        ("010", "010"),
        ("2026-01-02", "2026-01-02"),
        ("'1e-6'", "1e-6"),
        ("1.8E6", 1.8e6),
        ("-.5", -0.5),
        ("10_000", 10000),
        ("1.2.3", "1.2.3"),
    ],
)
def test_values_are_read_as_meant(tmp_path, text, value):
    found = read(tmp_path, f"key: {text}")["key"]
    assert (found, type(found)) == (value, type(value))


def test_a_merged_key_may_be_overridden(tmp_path):
    assert read(tmp_path, "a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}")["b"] == {"x": 3, "y": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("beta: 1\nseed: 2\nbeta: 3", "line 3: `beta` is set twice"),
        ("a:\n\tb: 1", "line 2.*spaces, not tabs"),
        ("a: 1\nb:\u00a02", "line 2: a no-break space"),
        ("", "is empty"),
        ("- a", "key: value"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        ("a: !!int x", "not valid YAML"),
        ("a: " + "[" * 50_000, "nested deeper"),
        ("a: &a [*a]", "inside its own anchor"),
        (BOMB, "aliases written out"),
        ("a: " + "x" * MAX_BYTES, "larger than the limit"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_bad_files_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_a_syntax_error_does_not_quote_the_line(tmp_path):
    with pytest.raises(UserError, match="line 1") as refusal:
        read(tmp_path, "hub_token: hf_secret: x")
    assert "hf_secret" not in str(refusal.value)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from("abc"), st.integers() | st.floats(allow_nan=False) | st.booleans(), min_size=1))
def test_numbers_written_by_pyyaml_come_back(tmp_path_factory, values):
    assert read(tmp_path_factory.mktemp("yaml"), yaml.safe_dump(values)) == values
