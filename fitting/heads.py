"""Fit the encoder's two heads: what kind of sentence, and what kind of request. About two minutes on one core.

    python fitting/heads.py [--cross_validate]

The sentences and requests beside this file are synthetic and model-labelled.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from sklearn.metrics import confusion_matrix

from factual_dpo.verifiers.encoder import FITTED, HEADS, Encoder, head_logits

FILES = {"sentence": "sentences-*.tsv", "request": "requests.tsv"}
WIDTH, STEPS, DECAY, FOLDS = 48, 120, 3e-3, 5
Example = tuple[str, str]  # a class, a text


def read(head: str) -> list[Example]:
    files = sorted(Path(__file__).parent.glob(FILES[head]))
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
    shapes = {"inner": (len(mean), WIDTH), "inner_bias": (WIDTH,), "outer": (2 * WIDTH, 3), "outer_bias": (3,)}
    weights = {f"{head}.{name}": (0.03 * torch.randn(shape)).requires_grad_() for name, shape in shapes.items()}
    optimizer = torch.optim.Adam(weights.values(), 0.01, weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head_logits(weights, head, states), labels).backward()
        optimizer.step()
        schedule.step()

    fitted = {name: each.detach() for name, each in weights.items()}
    fitted[f"{head}.inner"] /= spread[:, None]  # so that it takes the states as they come
    fitted[f"{head}.inner_bias"] -= mean @ fitted[f"{head}.inner"]
    return fitted


def cross_validate(head: str, examples: list[Example], encoder: Encoder) -> None:
    counts = np.zeros((3, 3), int)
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
    only_checks, encoder, weights = parser.parse_args().cross_validate, Encoder(None), {}
    for head in HEADS:
        weights |= (cross_validate if only_checks else fit)(head, read(head), encoder) or {}
    if weights:
        save_file(weights, FITTED / "heads.safetensors")


if __name__ == "__main__":
    main()
