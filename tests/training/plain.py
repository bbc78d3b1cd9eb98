"""The rules for groups and masks, written out slowly and with nothing of ours, to compare the trainer with."""

from itertools import permutations

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from tests.training.trainers import lora


def compared(answers, flipping):
    def wins(a, b):
        if "preference" not in a or (flipping and a["h"] != b["h"]):
            return a["h"] < b["h"]
        return a["preference"] > b["preference"]

    return [(a, b) for a, b in permutations(answers, 2) if wins(a, b)]


def tokens_of(tokenizer, prompt, answer, max_length):
    """The ids; where the answer starts; and which of its tokens are false, and which end the turn."""
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer["response"]}]
    options = {"tokenize": False, "enable_thinking": False}
    opening = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, **options)
    whole = tokenizer.apply_chat_template(turns, **options)
    assert whole.startswith(opening + answer["response"])
    encoded = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True)
    start = len(tokenizer(opening, add_special_tokens=False)["input_ids"])
    places = [range(a - len(opening), b - len(opening)) for a, b in encoded["offset_mapping"][start:max_length]]
    false_characters = {place for a, b in answer["false_spans"] for place in range(a, b)}
    false = torch.tensor([not false_characters.isdisjoint(own) for own in places])
    ending = torch.tensor([own.start >= len(answer["response"]) for own in places])
    return torch.tensor([encoded["input_ids"][:max_length]]), start, false, ending


def token_logratios(model, ids, start):
    def logps():
        return model(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids.T[start:])[:, 0]

    with torch.no_grad(), model.disable_adapter():
        reference = logps()
    return logps() - reference


def masked_update(folder, rows, *, rows_per_step, factuality_lambda, label_flipping, learning_rate, max_length=None):
    """How far one epoch of SGD, in the rows' order, moves a fresh adapter; and that adapter's model."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    set_seed(42)
    model = get_peft_model(model, lora())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before, optimizer = torch.nn.utils.parameters_to_vector(trained).detach(), torch.optim.SGD(trained, learning_rate)

    def loss(prompt, first, second):
        sums = []
        for answer in (first, second):
            ids, start, false, ending = tokens_of(tokenizer, prompt, answer, max_length)
            logratios = token_logratios(model, ids, start)
            counted = ~false if answer is first else false | ending
            sums.append((logratios[counted] if second["false_spans"] else logratios).sum())
        margin = sums[0] - sums[1] - factuality_lambda * (second["h"] - first["h"])
        return -torch.nn.functional.logsigmoid(0.1 * margin)

    rows = [row for row in rows if compared(row["answers"], label_flipping)]
    for start in range(0, len(rows), rows_per_step):
        of_groups = [
            torch.stack([loss(row["prompt"], *pair) for pair in compared(row["answers"], label_flipping)]).mean()
            for row in rows[start : start + rows_per_step]
        ]
        optimizer.zero_grad()
        torch.stack(of_groups).mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(trained).detach() - before, model
