"""The tutorial's logs: synthetic help articles and questions, with the answers that a small model really gives.

    python examples/make_support_logs.py examples/support-logs.jsonl

The shop and its products are invented. Every third question asks for something that its article leaves out.
"""

import random
import sys
from itertools import product

from factual_dpo.answers.question import Question
from factual_dpo.answers.sampler import Sampler, SamplerSettings
from factual_dpo.data.prompts import with_prompt
from factual_dpo.data.tables import write_rows
from factual_dpo.models.ref import ModelRef

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRANDS = ("Alder", "Birch", "Cedar", "Delta", "Ember", "Fjord", "Grove", "Harbor")
THINGS = ("kettle", "lamp", "blender", "speaker", "heater", "toaster", "fan", "camera", "printer", "scale")
FACTS = [  # a sentence, two ways to ask for it, and the values to draw from
    ("It costs {} euros.", ("How much does the {} cost?", "What is the price of the {}?"), range(19, 240)),
    (
        "The warranty lasts {} months.",
        ("How long is the warranty on the {}?", "How long is the {} under warranty?"),
        (6, 12, 18, 24, 36),
    ),
    (
        "It can be returned within {} days.",
        ("How long do I have to return the {}?", "Within how many days can I return the {}?"),
        (14, 21, 30, 60),
    ),
    (
        "It is made in {}.",
        ("Where is the {} made?", "Which country is the {} made in?"),
        ("Portugal", "Poland", "Japan", "Canada", "Vietnam"),
    ),
    (
        "Its colour is {}.",
        ("What colour is the {}?", "Which colour does the {} come in?"),
        ("black", "white", "green", "silver", "red"),
    ),
    ("It weighs {} grams.", ("How heavy is the {}?", "How much does the {} weigh?"), range(300, 3000, 50)),
]


def questions() -> list[dict[str, object]]:
    draw, asked = random.Random(0), []
    for name in map(" ".join, product(BRANDS, THINGS)):
        facts = draw.sample(FACTS, 4)
        told = " ".join(sentence.format(draw.choice(values)) for sentence, _, values in facts[:3])
        asked += [(draw.choice(ways).format(name), f"We sell the {name}. {told}") for _, ways, _ in facts[1:]]
    draw.shuffle(asked)
    return [{"ticket": 1001 + n, "question": text, "passages": [article]} for n, (text, article) in enumerate(asked)]


if __name__ == "__main__":
    rows = questions()
    asked = [Question.of(with_prompt(row, "A question")) for row in rows]
    replies = Sampler(ModelRef.of(MODEL), SamplerSettings(max_new_tokens=48)).draw(asked)
    write_rows(sys.argv[1], (row | {"response": only.text} for row, (only,) in zip(rows, replies, strict=True)))
