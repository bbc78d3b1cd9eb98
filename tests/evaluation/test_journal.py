from hypothesis import given, settings
from hypothesis import strategies as st

from factual_dpo.evaluation.journal import Journal
from factual_dpo.storage import read_records


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sets(st.integers(0, 6), min_size=1), st.sampled_from("ab")), max_size=6))
def test_the_file_holds_just_what_is_wanted_and_nothing_is_computed_twice(tmp_path_factory, evaluations):
    path, computed = tmp_path_factory.mktemp("journal") / "rows.jsonl", []
    for numbers, weights in evaluations:

        def compute(items, weights=weights):
            computed.extend((item["id"], weights) for item in items)
            return [{"value": f"{item['id']}{weights}"} for item in items]

        rows = Journal(path, [{"id": n, "prompt_id": n} for n in numbers], weights).fill(compute, 2, "test")
        assert [row["value"] for row in rows] == [f"{n}{weights}" for n in numbers]
        assert sorted(row["value"] for row in read_records(path)) == sorted(row["value"] for row in rows)
    assert len(computed) == len(set(computed))


def test_a_row_that_the_first_release_stored_is_found_beside_a_damaged_line(tmp_path):
    stored = '{"format_version": 1, "id": "a", "prompt_id": "p", "value": 1, "key": "aa418faa8d8ea05b5d85cd8ce767138d"}'
    (path := tmp_path / "rows.jsonl").write_text(f'{{"form\n{stored}\n')
    items = [{"id": name, "prompt_id": "p"} for name in "ab"]
    Journal(path, items, "settings").fill(lambda missing: [{"value": 2} for _ in missing], 2, "test")
    assert [row["value"] for row in read_records(path)] == [1, 2]
