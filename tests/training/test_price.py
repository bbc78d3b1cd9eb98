"""λ as the price of a false claim, against a plain computation in exact fractions, an answer at a time."""

from fractions import Fraction
from itertools import permutations

import pytest
import torch
from accelerate.state import AcceleratorState
from peft import get_peft_model
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from factual_dpo import train_recipe
from factual_dpo.errors import UserError
from factual_dpo.logprobs import packer
from factual_dpo.recipes.inputs import Inputs
from factual_dpo.recipes.reading import read_recipe
from factual_dpo.runs.folders import RunFolder
from factual_dpo.runs.identity import Identity
from tests import tiny
from tests.training import plain
from tests.training.jobs import job, run_jobs, saved_weights
from tests.training.test_groups import without
from tests.training.trainers import assert_same, chat, lora, ours, update

W = 10
TEXTS = ["It lies by the river.", "It is a pub by the river, and cheap.", "It is a pub.", "Who knows?"]


def group(number, *marks):
    """From each answer's preference and false claims."""
    answers = [{"response": text, "false_spans": []} for text in TEXTS[: len(marks)]]
    for answer, (preference, claims) in zip(answers, marks, strict=True):
        answer |= {} if preference is None else {"preference": preference}
        answer |= {} if claims is None else {"h": min(claims, 1), "false_claims": claims}
        answer["false_spans"] = [[3, 7]] if claims else []
    return {"prompt": f"Describe place {number}.", "answers": answers}


ROWS = [
    group(0, (1, 0), (3, 2), (2, 1), (0, 0)),  # the order turns round at λ = 10
    group(1, (1, None), (0, None)),  # a general pair
    group(2, (0.1, 0), (0.8, 1)),  # a tie at λ = 7, though 10 · (0.8 − 0.1) > 7 in floats
    group(3, (2, 1), (2, 1), (2, 1)),  # a tie at every λ; with the last, a whole step without a comparison
    group(4, (1, 3), (0, 0)),  # silence is best from λ = 10/3 on
    group(5, (None, 2), (None, 0), (None, 0)),
    group(6, (4, None), (1, None), (0, None)),
]
PRICED = {"preference_weight": W, "pairs_per_step": 2, "train_sampling_strategy": "sequential"}
WITH_SFT = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5], "sft_answers": "best"}
SFT_ALONE = {"loss_type": ["sft"], "sft_answers": "best"}


def hinge(compared):
    margin = compared.logratios[:, 0] - compared.logratios[:, 1]
    return (1 - compared.beta * (margin - compared.factuality_lambda * compared.delta_h)).relu()


PLAIN_LOSSES = {
    "sigmoid": lambda first, second, owed: -logsigmoid(0.1 * (first - second - owed)),
    f"{__name__}:hinge": lambda first, second, owed: (1 - 0.1 * (first - second - owed)).relu(),
    "apo_zero": lambda first, second, _: torch.sigmoid(-0.1 * first) + torch.sigmoid(0.1 * second),
}


def plainly(folder, rows, factuality_lambda, loss_type=("sigmoid",), loss_weights=(1.0,), **keys):
    """Each step's loss, and how far an epoch of SGD moves a fresh adapter."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    set_seed(42)
    model = get_peft_model(model, lora())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before, optimizer = torch.nn.utils.parameters_to_vector(trained).detach(), torch.optim.SGD(trained, 0.05)
    factors, masks = dict(zip(loss_type, loss_weights, strict=True)), keys.get("factuality_mask")
    sft = factors.pop("sft", 0)

    def worth(answer):
        return W * Fraction(str(answer.get("preference", 0))) - factuality_lambda * answer.get("false_claims", 0)

    def compared(row):
        return [(a, b) for a, b in permutations(row["answers"], 2) if factors and worth(a) > worth(b)]

    def best(row):
        top = max(map(worth, row["answers"]))
        return [each for each in row["answers"] if sft and worth(each) == top and each.get("preference") != 0]

    def loss(prompt, first, second):
        sums = []
        for answer in (first, second):
            ids, start, false, ending = plain.tokens_of(tokenizer, prompt, answer, None)
            logratios = plain.token_logratios(model, ids, start)
            counted = ~false if answer is first else false | ending
            sums.append((logratios[counted] if masks and second["false_spans"] else logratios).sum())
        weight = float(2 * (worth(first) - worth(second)) / (W + factuality_lambda)) if "h" in first else 1
        owed = factuality_lambda * max(second.get("false_claims", 0) - first.get("false_claims", 0), 0)
        return weight * sum(factor * PLAIN_LOSSES[name](*sums, owed) for name, factor in factors.items())

    def logps(prompt, answer):
        ids, start, false, _ = plain.tokens_of(tokenizer, prompt, answer, None)
        own = model(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids.T[start:])[:, 0]
        return own[~false] if masks else own

    rows, losses = [row for row in rows if compared(row) or best(row)], []
    for step in (rows[start : start + 2] for start in range(0, len(rows), 2)):
        of_groups = [[loss(row["prompt"], *pair) for pair in compared(row)] for row in step if compared(row)]
        total = sum(sum(own) / len(own) / len(of_groups) for own in of_groups)
        if imitated := [(logps(row["prompt"], each), len(best(row))) for row in step for each in best(row)]:
            tokens = sum(len(own) / ties for own, ties in imitated)
            total = total - sft * sum(own.sum() / ties for own, ties in imitated) / tokens
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        losses.append(total.item())
    return losses, torch.nn.utils.parameters_to_vector(trained).detach() - before


TREE, SPLIT, PADDED = {}, {"max_tokens_per_pack": 30}, {"packing": False}


@pytest.mark.parametrize(
    ("factuality_lambda", "keys", "paths"),
    [
        (0, {}, [TREE]),
        (7, {}, [TREE, PADDED]),
        (12, {}, [TREE, PADDED]),
        (7, WITH_SFT, [TREE, SPLIT, PADDED]),
        (3, WITH_SFT | {"factuality_mask": True}, [TREE, SPLIT, PADDED]),
        (12, {"loss_type": [f"{__name__}:hinge", "apo_zero"], "loss_weights": [1.0, 2.0]}, [TREE]),
        (7, SFT_ALONE, [TREE, PADDED]),
        (12, SFT_ALONE, [SPLIT]),
    ],
)
def test_losses_and_updates_equal_a_plain_computation(tiny_model, tmp_path, factuality_lambda, keys, paths):
    losses, expected = plainly(tiny_model(), ROWS, factuality_lambda, **keys)
    for path in paths:
        trainer = ours(tiny_model(), tmp_path, ROWS, factuality_lambda=factuality_lambda, **PRICED | keys | path)
        assert_same(update(trainer), expected)
        assert [row["loss"] for row in trainer.state.log_history if "loss" in row] == pytest.approx(losses, rel=1e-4)


def priced_job(model, folder, name="run", **changes):
    tiny.write_jsonl(folder / "groups" / "train.jsonl", ROWS)
    tiny.write_jsonl(folder / "groups" / "validation.jsonl", [group(9, (0.1, 0), (0.8, 1))])
    keys = {"dataset_name": str(folder / "groups"), "factuality_lambda": 7, "num_train_epochs": 1, "test_size": 0}
    return job(model, folder, name, **PRICED | keys | changes)


def test_sft_on_the_best_reads_no_other_answer_and_no_reference(tiny_model, tmp_path, monkeypatch):
    scored, run_pack = [], packer.run_pack
    monkeypatch.setattr(
        packer, "run_pack", lambda model, pack: scored.extend(pack.targets.tokens.tolist()) or run_pack(model, pack)
    )
    summary = train_recipe(**priced_job(tiny_model(), tmp_path, **SFT_ALONE))
    question_mark = AutoTokenizer.from_pretrained(tiny_model())(TEXTS[3], add_special_tokens=False).input_ids[-1]
    assert scored and question_mark not in scored
    assert summary["reference"]["computed"] == summary["reference"]["cached"] == 0
    assert summary["data"]["train"]["kept"] == 6 and summary["validation"]["loss"] > 0


def test_a_file_may_mix_counted_groups_with_unlabelled_ones_in_every_arm(tiny_model, tmp_path):
    arms = {
        "priced": WITH_SFT,
        "unpriced": {"preference_weight": None},
        "dpo": {"factuality_lambda": 0, "label_flipping": False},
        "dpo-without": {"factuality_lambda": 0, "label_flipping": False, "preference_weight": None},
    }
    for name, keys in arms.items():
        assert train_recipe(**priced_job(tiny_model(), tmp_path, name, **keys))["data"]["train"]["unlabelled"] == 2
    assert torch.equal(saved_weights(tmp_path / "dpo"), saved_weights(tmp_path / "dpo-without"))


def test_best_without_a_price_is_the_top_of_f_dpos_order(tiny_model, tmp_path):
    rows = [group(0, (1, 0), (3, 1), (2, 0)), group(1, (0, None), (-1, None)), group(2, (0, 0), (1, 1))]
    tops = [
        {"prompt": row["prompt"], "chosen": TEXTS[top], "rejected": "No."}
        for row, top in zip(rows[:2], (2, 0), strict=True)
    ]
    expected = update(ours(tiny_model(), tmp_path, tops, loss_type=["sft"]))
    assert_same(update(ours(tiny_model(), tmp_path, rows, **SFT_ALONE)), expected)


def test_counts_change_nothing_without_the_key(tiny_model, tmp_path):
    rows = [ROWS[0], ROWS[4]]
    counted, uncounted = (
        update(ours(tiny_model(), tmp_path, own, factuality_lambda=7)) for own in (rows, without("false_claims", rows))
    )
    assert torch.equal(counted, uncounted)


def as_pair(row, flipped):
    pair = {"prompt": row["prompt"], "flipped": flipped}
    answers = row["answers"][:: -1 if flipped else 1]
    for (side, label), answer in zip([("chosen", "h_w"), ("rejected", "h_l")], answers, strict=True):
        pair |= {side: answer["response"], label: answer["h"], f"{side}_false_claims": answer["false_claims"]}
    return pair


def test_a_pairs_counts_are_priced_as_a_groups_are_and_so_are_counts_without_labels(tiny_model, tmp_path):
    rows = [group(0, (1, 3), (0, 1)), group(1, (1, 2), (0, 1)), group(2, (1, 0), (0, 2))]
    _, expected = plainly(tiny_model(), rows, 7)
    for own in ([as_pair(row, number == 1) for number, row in enumerate(rows)], without("h", rows)):
        assert_same(update(ours(tiny_model(), tmp_path, own, factuality_lambda=7, **PRICED)), expected)


def test_a_pairs_changed_count_makes_another_run_only_where_it_is_priced(tiny_model, tmp_path):
    def start(name, claims, **keys):
        pairs = [as_pair(group(number, (1, claims), (0, 0)), False) for number in range(2)]
        file = tiny.write_jsonl(tmp_path / "counted.jsonl", pairs)
        recipe = read_recipe(None, job(tiny_model(), tmp_path, name, dataset_name=str(file), **keys))
        inputs = Inputs(recipe)
        return Identity.of(recipe, inputs), inputs.tokenized("train").dataset["h"][0]

    (before, _), (after, labels) = (start("unpriced", claims) for claims in (1, 3))
    assert not before.diff(after) and labels == [1, 0]
    (before, _), (after, labels) = (start("priced", claims, preference_weight=W) for claims in (1, 3))
    assert before.diff(after) and labels == [3, 0]


def test_validation_measures_the_same_pairs_at_a_tie_as_beside_it(tiny_model, tmp_path):
    def measured(factuality_lambda, rows):
        options = {"trainer_options": {"eval_dataset": chat(rows)}}
        trainer = ours(tiny_model(), tmp_path, ROWS, factuality_lambda=factuality_lambda, **PRICED | options)
        for name, weight in trainer.model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.1, generator=torch.Generator().manual_seed(0))
        found = trainer.evaluate()
        return [found[f"eval_{name}"] for name in ("labels_differ/pairs", "labels_differ/margin", "loss")]

    at_seven, at_ten, at_zero = (measured(factuality_lambda, ROWS) for factuality_lambda in (7, 10, 0))
    assert at_seven[0] == at_ten[0] == at_zero[0] == 8
    assert at_seven[1] != 0 and [at_ten[1], at_zero[1]] == pytest.approx([at_seven[1]] * 2, rel=1e-4)
    assert measured(7, [ROWS[2]])[::2] == [1, 0]


def test_data_that_ties_throughout_is_refused_unless_its_best_answers_train(tiny_model, tmp_path):
    with pytest.raises(UserError, match=r"same worth.*`factuality_lambda`"):
        ours(tiny_model(), tmp_path, [ROWS[2]], factuality_lambda=7, **PRICED)
    _, expected = plainly(tiny_model(), [ROWS[2]], 7, **WITH_SFT)
    assert_same(update(ours(tiny_model(), tmp_path, [ROWS[2]], factuality_lambda=7, **PRICED | WITH_SFT)), expected)


def test_sft_goes_on_where_no_validation_row_has_a_best_answer(tiny_model, tmp_path):
    keys = priced_job(tiny_model(), tmp_path, **SFT_ALONE)
    tiny.write_jsonl(tmp_path / "groups" / "validation.jsonl", [group(9, (1, 3), (0, 0))])
    assert train_recipe(**keys)["validation"] == {}


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp", "fsdp2"])
def test_two_ranks_end_with_one_processs_weights(tiny_model, tmp_path, config):
    cases = {"mixed": WITH_SFT | SPLIT | {"factuality_mask": True}, "sft": SFT_ALONE, "plain": WITH_SFT | PADDED}
    run_jobs(config, [priced_job(tiny_model(), tmp_path, name, **keys) for name, keys in cases.items()])
    for name, keys in cases.items():
        AcceleratorState._reset_state(reset_partial_state=True)
        alone = train_recipe(**priced_job(tiny_model(), tmp_path, f"{name}-alone", **keys))
        summary = RunFolder(tmp_path / name).summary()
        assert summary["world_size"] == 2
        assert summary["validation"] == pytest.approx(alone["validation"], rel=1e-4, abs=1e-4)
        assert_same(*(saved_weights(tmp_path / run, "lora_B") for run in (name, f"{name}-alone")))
