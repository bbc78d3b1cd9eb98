"""Fit the encoder's heads: the kind of a sentence, the kind and the scope of a request, and whether it is English.

    python fitting/heads.py DATA_FOLDER [--heads HEAD ...] [--cross_validate]

It takes a few minutes on one core. The sentences and requests beside this file are synthetic and model-labelled.
Ordinary claims come from the answers that `labelled.py` reads, so that the head knows how varied claims are.
"""

import argparse
import random
import re
from pathlib import Path

import numpy as np
import torch
from labelled import pointed_questions, public_answers
from safetensors.torch import load, save
from sklearn.metrics import confusion_matrix
from torch.nn.functional import cross_entropy, dropout

from factual_dpo.verifiers.encoder import FITTED, HEADS, Encoder, head_logits
from factual_dpo.verifiers.markup import without_markup
from factual_dpo.verifiers.steps import split_steps

WIDTH, EPOCHS, BATCH, DROPOUT, FOLDS = 64, 16, 64, 0.25, 5
ORDINARY_CLAIMS = 1400
Example = tuple[str, str]  # a class, a text


def read(head: str, data: Path) -> list[Example]:
    if head == "scope":
        return [(each.scope, each.question) for each in pointed_questions()]
    if head == "language":
        named = {"english": "sentences-en.tsv", "other": "sentences-other.tsv"}
        found = [(label, text) for label, file in named.items() for _, text in lines_of(file)]
        return found + [("english", text) for _, text in lines_of("sentences-asides.tsv")]
    return lines_of("requests.tsv") if head == "request" else lines_of("sentences-*.tsv") + ordinary_claims(data)


def ordinary_claims(data: Path) -> list[Example]:
    """Whole sentences of real answers, without any that might speak of the sources or to the user."""
    texts = [each.response for each in public_answers(data)]
    found = {without_markup(text[start:end]) for text in texts for start, end in split_steps(text, "sentences")}
    doubtful = re.compile(r"passage|\b(?:I|me|answer|question|hope|steps|information|provided|given)\b", re.IGNORECASE)
    plain = sorted(text for text in found if text.endswith(".") and len(text) < 250 and not doubtful.search(text))
    return [("claim", text) for text in random.Random(0).sample(plain, ORDINARY_CLAIMS)]


def lines_of(pattern: str) -> list[Example]:
    files = sorted(Path(__file__).parent.glob(pattern))
    return [tuple(line.split("\t")) for file in files for line in file.read_text(encoding="utf-8").splitlines()]


def joined(examples: list[Example]) -> list[Example]:
    """Two sentences as one: it is a claim if either is, and else a decline if either is."""
    draw, order = random.Random(0), HEADS["sentence"]
    short = [each for each in examples if each[1].isascii() and len(each[1]) < 60 and each[1][-1] in ".!"]
    asides = [each for each in short if each[0] != "claim"]
    pairs = [draw.sample([draw.choice(asides), draw.choice(short)], 2) for _ in range(len(examples) // 4)]
    return [
        (
            min(first, second, key=order.index),
            f"{start[:-1]}, {end if end[:2] in ('I ', 'I’') else end[0].lower() + end[1:]}",
        )
        for (first, start), (second, end) in pairs
    ]


def fit(head: str, examples: list[Example], encoder: Encoder) -> dict[str, torch.Tensor]:
    examples = examples + (joined(examples) if head == "sentence" else [])
    states = [own for own, _ in encoder.states([text for _, text in examples])]
    labels = torch.tensor([HEADS[head].index(label) for label, _ in examples])
    spread, mean = torch.std_mean(torch.cat(states), 0)
    states = [(own - mean) / spread for own in states]

    torch.manual_seed(0)
    count = len(HEADS[head])
    shapes = {"inner": (len(mean), WIDTH), "inner_bias": (WIDTH,), "outer": (2 * WIDTH, count), "outer_bias": (count,)}
    weights = {f"{head}.{name}": (0.03 * torch.randn(shape)).requires_grad_() for name, shape in shapes.items()}
    optimizer = torch.optim.AdamW(weights.values(), 3e-3, weight_decay=0.3)
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(labels)).split(BATCH)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in batches:
        logits = head_logits(weights, head, [dropout(states[index], DROPOUT) for index in batch])
        optimizer.zero_grad()
        cross_entropy(logits, labels[batch], label_smoothing=0.005).backward()
        optimizer.step()
        schedule.step()

    fitted = {name: each.detach() for name, each in weights.items()}
    fitted[f"{head}.inner"] /= spread[:, None]  # so that it takes the states as they come
    fitted[f"{head}.inner_bias"] -= mean @ fitted[f"{head}.inner"]
    return fitted


def cross_validate(head: str, examples: list[Example], encoder: Encoder) -> None:
    counts = np.zeros((len(HEADS[head]),) * 2, int)
    for fold in range(FOLDS):
        held_out = examples[fold::FOLDS]
        weights = fit(head, [each for number, each in enumerate(examples) if number % FOLDS != fold], encoder)
        logits = head_logits(weights, head, [own for own, _ in encoder.states([text for _, text in held_out])])
        found = [HEADS[head][index] for index in logits.argmax(1)]
        counts += confusion_matrix([label for label, _ in held_out], found, labels=HEADS[head])
    print(f"{head}: {counts.trace() / counts.sum():.1%} right; a row for each of {HEADS[head]}:\n{counts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cross_validate", action="store_true", help="Print the errors, and write nothing.")
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=HEADS, help="The others stay as they are.")
    parser.add_argument("data", type=Path)
    options, encoder, weights = parser.parse_args(), Encoder(None), {}
    for head in options.heads:
        weights |= (cross_validate if options.cross_validate else fit)(head, read(head, options.data), encoder) or {}
    if weights:
        file = FITTED / "heads.safetensors"
        file.write_bytes(save(load(file.read_bytes()) | weights))


if __name__ == "__main__":
    main()
