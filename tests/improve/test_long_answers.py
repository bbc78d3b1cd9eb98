"""`improve` on answers of several sentences, with a scripted judge: its groups must not teach saying less."""

import functools
import random
import re

import pytest

from factual_dpo import improve_model
from factual_dpo.answers.grader import Grader
from factual_dpo.answers.question import Question
from factual_dpo.data.groups import F_DPO, Order, answers_of
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.improve import run
from factual_dpo.improve.groups import label_samples
from factual_dpo.improve.options import ImproveOptions
from factual_dpo.models import generation
from factual_dpo.models.replies import Reply
from factual_dpo.recipes.reading import read_recipe
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import read_records
from factual_dpo.verifiers.markup import list_sign
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.steps import split_steps
from tests.improve import loop
from tests.scripted_chat import data_of, expectation, judge_at, judging, replacing, scripted_chat, sentences_of, verdict

DECLINES = re.compile(r"unable to answer|passage does not say", re.IGNORECASE)


@functools.cache
def stems(text):
    return {word[:5] for word in re.findall(r"\w{4,}", text.lower())}


def gives(sentence, point):
    return 2 * len(stems(sentence) & stems(point)) >= len(stems(point))


def bare(sentence):
    return sentence.removeprefix(list_sign(sentence)).rstrip(".")


class Judge:
    """A sentence fails where the rows' `false_spans` touch it. The key points are the sentences of the passages that
    are nearest to the question, and a sentence states one if it has half of its words. Length decides nothing."""

    def __init__(self, rows):
        self.false, self.facts = {}, {}
        for row in rows:
            facts = re.split(r"(?<=[.!?])\s+|\n+|passage \d:", row["evidence"])
            self.facts[row["question"]] = list(dict.fromkeys(each.strip() for each in facts if len(stems(each)) >= 4))
            self.false[row["question"]] = [
                (bare(answer["response"][start:end]), len(bare(answer["response"][start : max(start, first)])))
                for answer in row["answers"]
                if answer["false_spans"]
                for start, end in split_steps(answer["response"], "sentences")
                for first, last in answer["false_spans"]
                if first < end and start < last
            ]
        self.script = judging(self.of_answer, self.of_question, replacing(self.rewrite))

    def of_question(self, request):
        question = data_of(request)["question"]
        return expectation(*sorted(self.facts[question], key=lambda fact: -len(stems(fact) & stems(question)))[:8])

    def of_answer(self, request):
        data, sentences = data_of(request), sentences_of(request)

        def grade(sentence):
            said = bare(sentence)  # one that was cut short still fails if it reaches into the span
            if any(whole.startswith(said) and len(said) > safe for whole, safe in self.false[data["question"]]):
                return "unsupported"
            return "decline" if DECLINES.search(sentence) else "stated"

        stated = [it["number"] for it in data["key_points"] if any(gives(each, it["text"]) for each in sentences)]
        return verdict(*map(grade, sentences), key_points_stated=stated)

    def rewrite(self, sentence, data):
        if not data["to_replace"][0]["reason"]:
            return sentence  # the stock decline
        return next((fact for fact in self.facts[data["question"]] if gives(sentence, fact)), "")


def improve_on(rows, folder, model, monkeypatch):
    """The rows' answers are the model's samples. Returns the training groups, and each arm's order."""

    def generate(model, tokenizer, prompts, samples=1, **_):
        asked = [next(row for row in rows if row["prompt"] in text) for text in tokenizer.batch_decode(prompts)]
        return [[Reply(it["response"], tokens=3) for it in (row["answers"] * samples)[:samples]] for row in asked]

    monkeypatch.setattr(generation, "generate", generate)
    monkeypatch.setattr(run, "run_locally", loop.in_this_process)
    logs = [{name: row[name] for name in ("prompt", "question", "evidence")} for row in rows]
    options = loop.options(folder, model, logs, max_steps=1, pairs_per_step=1, max_length=8192)
    with scripted_chat(Judge(rows).script) as (url, _):
        result = improve_model(
            **options | {"verifier": judge_at(url), "samples": 6, "rounds": 1, "max_new_tokens": 2048}
        )
    assert not result.failures and (result.output_dir / "report/verdict.json").exists()
    sweep = SweepFolder(result.output_dir)
    orders = [read_recipe(sweep.folder_of(each).recipe_file).loss.order for each in sweep.runs()]
    return read_records(result.output_dir / "improve/round-1/train.jsonl"), orders


def shorter_wins(groups, order):
    """The share of the comparisons whose preferred answer is the shorter, and their share of the loss's weights."""
    found = []
    for answers in groups:
        weights = {pair: weight for pair, weight in order.weights(*order.marks(answers)).items() if weight}
        found += [(len(answers[a].text) < len(answers[b].text), it / len(weights)) for (a, b), it in weights.items()]
    return sum(wins for wins, _ in found) / len(found), sum(wins * it for wins, it in found) / sum(
        it for _, it in found
    )


def assert_no_bias(rows, groups, orders):
    """Where ranking the same prompts' samples only as clean or not has one. `pytest -s` shows the shares."""
    asked = {group["asked"] for group in groups}
    clean_or_not = shorter_wins([answers_of(row) for row in rows if row["question"] in asked], F_DPO)
    by_price = {order.price: shorter_wins(list(map(answers_of, groups)), order) for order in orders}
    print(f"The shorter answer wins (plain, weighted). Clean or not: {clean_or_not}. By λ: {by_price}")
    assert min(clean_or_not) > 0.75 and max(map(max, by_price.values())) < 0.55


def made_up_row(number):
    """As in real logs, each further sentence is one more chance to invent something."""
    rng, name = random.Random(number), f"tower {number}"
    facts = [
        f"People built {name} from granite blocks around {1500 + number}.",
        f"Visitors climb {number + 80} wooden steps inside.",
        f"Adult tickets cost {number + 3} euros each.",
        f"Seven bronze bells ring there every {number + 2} hours.",
        f"Storks have nested under its roof since {1900 + number}.",
    ]
    answers, false = [], ", thanks to a dragon"
    for count in (1, 2, 3, 4, 5, 5):
        said = facts[:count]
        if invents := count == 5 or rng.random() < count / 6:
            place = rng.randrange(count)
            said[place] = f"{said[place][:-1]}{false}."
        text = " ".join(said)
        spans = [[start := text.index(false), start + len(false)]] if invents else []
        answers.append({"response": text, "h": int(invents), "false_spans": spans})
    others = [f"Bus {line} stops at gate {line + 1} on day {line + 2}." for line in range(8)]
    question, evidence = f"What is there to know about {name}?", "\n".join([" ".join(facts), *others])
    return {"prompt": f"{evidence}\n\n{question}", "question": question, "evidence": evidence, "answers": answers}


def test_a_corrected_answer_is_the_best_and_short_answers_are_not_favoured():
    rows = list(map(made_up_row, range(8)))
    replies = [[Reply(answer["response"]) for answer in row["answers"]] for row in rows]
    with scripted_chat(Judge(rows).script) as (url, _):
        grader = Grader(VerifierSettings(**judge_at(url)))
        groups = label_samples(list(map(Question.of, rows)), replies, grader, DECLINING_ANSWER).groups
    prices = ImproveOptions.model_fields["lambdas"].default
    orders = [Order(preference_weight=10, price=price, trains_best=True) for price in prices]
    for row, group in zip(rows, groups, strict=True):
        answers = answers_of(group)
        (best,) = orders[-1].best(*orders[-1].marks(answers))
        assert group["answers"][best]["origin"] == "mended" and answers[best].text == row["evidence"].split("\n")[0]
    assert_no_bias(rows, groups, orders)


@pytest.mark.slow
def test_ragtruths_groups_do_not_favour_short_answers(real_data, tmp_path, tiny_model, monkeypatch):
    rows = read_records(real_data / "groups/ragtruth-qa.jsonl")
    groups, orders = improve_on(rows, tmp_path, tiny_model("smollm2", max_position_embeddings=8192), monkeypatch)
    assert any(answer["origin"] == "mended" for group in groups for answer in group["answers"])
    assert_no_bias(rows, groups, orders)
