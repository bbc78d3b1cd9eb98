import pytest
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.data.loading import load_pairs
from factual_dpo.data.tables import read_rows, write_rows
from factual_dpo.errors import UserError
from factual_dpo.labelling.label import label_pairs
from factual_dpo.verifiers.rules import Rule
from tests.scripted_chat import data_of, judge_at, rate_as_written, scripted_chat
from tests.tiny import write_jsonl

RATINGS = [(9, 2), (3, 8), (7, 6), (1, 0), (5, 4)]
PAIRS = [
    {"prompt": f"Q{n}", "chosen": f"{first} kings", "rejected": f"{second} rivers", "mine": n}
    for n, (first, second) in enumerate(RATINGS)
]


@pytest.fixture
def server():
    with scripted_chat(rate_as_written) as served:
        yield served


@pytest.fixture
def label(tmp_path, server):
    def run(rows=PAIRS, **options):
        source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out" / "train.jsonl"
        return label_pairs(source, output, verifier=judge_at(server[0]), **options), read_rows(output)

    return run


def labels(rows):
    return [(row["h_w"], row["h_l"]) for row in rows]


def test_binary_labels_say_where_they_came_from(label):
    summary, rows = label()
    assert labels(rows) == [(0, 1), (1, 0), (0, 0), (1, 1), (0, 1)]
    assert summary["labels"] == {"0,0": 1, "0,1": 2, "1,0": 1, "1,1": 1}
    origin = {"label_verifier": "judge", "label_model": "judge", "label_rule": "min", "label_threshold": 0.5}
    assert all((pair | origin).items() <= row.items() for pair, row in zip(PAIRS, rows, strict=True))


def test_a_new_threshold_costs_no_call(label, server, tmp_path):
    label()
    Rule("min", 0.65).write(tmp_path / "threshold.json")
    _, rows = label(threshold_file=tmp_path / "threshold.json")
    assert labels(rows) == [(0, 1), (1, 0), (0, 1), (1, 1), (1, 1)] and rows[0]["label_rule"] == "min"
    assert len(server[1]) == 15  # five questions and ten answers


def test_graded_labels_are_one_minus_the_score_and_a_small_gap_is_a_tie(label):
    expected = [(0, 0.9), (0.9, 0.15), (0.15, 0.45), (0.9, 1), (0.45, 0.9)]
    assert labels(label(graded=True)[1]) == list(map(pytest.approx, expected))
    _, rows = label(graded=True, min_label_gap=0.35)
    assert rows[2]["h_w"] == rows[2]["h_l"] == pytest.approx(0.3)
    assert labels(rows)[0] == pytest.approx((0, 0.9)) and rows[0]["label_threshold"] is None


def test_unscored_pairs_are_set_aside_and_the_rest_loads_as_it_is(label, tmp_path):
    broken = [PAIRS[0] | {"rejected": "no rating"}, PAIRS[1] | {"chosen": ""}]
    summary, _ = label([*broken, *PAIRS])
    aside = read_rows(summary["unscored_file"])
    assert [row["rejected"] for row in aside] == ["no rating", "8 rivers"] and not any("h_w" in row for row in aside)
    assert sum(summary["unscored"].values()) == 2 and len(load_pairs(tmp_path / "out")) == 5
    assert label()[0]["unscored_file"] is None and not any((tmp_path / "out" / "unscored").glob("[!.]*"))


def test_other_layouts_and_flipped_rows_stay_as_they_are(label, server):
    row = {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "2 kings"},
        "rejected": {"from": "gpt", "value": "9 kings"},
        "flipped": True,
    }
    _, (written,) = label([row])
    assert row.items() <= written.items() and labels([written]) == [(1, 0)]
    assert data_of(server[1][0])["question"] == "Q"


def test_the_datas_own_labels_are_kept_and_compared(label):
    summary, rows = label([pair | {"h_w": 0, "h_l": 1} for pair in PAIRS])
    assert labels(rows) == labels(label()[1]) and rows[1]["original_h_w"] == 0
    figures = summary["agreement_with_data"]
    assert [figures[name] for name in ("agreement", "kappa", "auroc", "length_auroc")] == pytest.approx(
        [0.6, 0.2, 0.68, 1]
    )


def test_a_blind_sample_is_written_once_and_then_compared(label, server, tmp_path):
    review = tmp_path / "review.csv"
    label(review=review, review_size=6)
    sample = read_rows(review)
    assert len(sample) == 6 and set(sample[0]) == {"id", "prompt", "response", "correct"}
    with pytest.raises(UserError, match="no marks yet"):
        label(review=review)

    truths = [int(row["response"][0]) >= 5 for row in sample]
    marks = ["yes" if truth else "NO" for truth in [not truths[0], *truths[1:5]]] + [""]
    write_rows(review, [row | {"correct": mark} for row, mark in zip(sample, marks, strict=True)])
    marked = review.read_bytes()
    flags = ["--verifier", "judge", "--verifier_model", "judge", "--verifier_url", server[0], "--review", str(review)]
    arguments = ["label", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "again.csv"), *flags]
    assert "your marks, on 5 answers: 80.0%" in CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert review.read_bytes() == marked
    rows = read_rows(tmp_path / "again.csv")
    found = {row[side]: int(row[h]) for row in rows for side, h in (("chosen", "h_w"), ("rejected", "h_l"))}
    assert [found[row["response"]] for row in sample] == [truths[0], *(not truth for truth in truths[1:])]


def test_a_review_of_an_earlier_release_is_still_read(label, tmp_path):
    (review := tmp_path / "review.csv").write_text('"id","correct"\n"a16c2ca19845d8c3","no"\n')
    pair = {"prompt": "Q", "chosen": "9 kings", "rejected": "8 kings"}
    _, (row,) = label([pair], review=review)
    assert (row["h_w"], row["h_l"], row["chosen_false_spans"]) == (1, 0, [[0, 7]])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"graded": True, "rule": "sum", "threshold": 1}, "a sum can pass 1"),
        ({"rule": "sum"}, "no natural threshold"),
        ({"rule": "produkt"}, "Did you mean `product`"),
        ({"threshold": 7}, "from 0 to 1"),
        ({"threshold": float("nan")}, "`threshold`.*finite"),
        ({"threshold": 0.5, "threshold_file": "t.json"}, "its own rule"),
        ({"rows": [*PAIRS, {"prompt": "Q", "chosen": "1"}]}, "line 6.*`rejected`"),
    ],
)
def test_mistakes_are_refused_before_any_call(label, server, options, words):
    with pytest.raises(UserError, match=words):
        label(**options)
    assert not server[1]
