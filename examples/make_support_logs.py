"""The tutorial's logs: synthetic help articles and questions, with the answers that a small model really gives.

    python examples/make_support_logs.py examples/support-logs.jsonl

The shop and its products are invented. Each product gets two open questions, and one that asks for two of its facts.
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
SYSTEM = "You are a shop's assistant. Answer the customer in two or three sentences."
BRANDS = ("Alder", "Birch", "Ember", "Fjord", "Harbor")
THINGS = ("kettle", "lamp", "blender", "speaker", "heater", "toaster", "fan", "camera", "printer", "scale")
OPEN_QUESTIONS = ("Tell me about the {}.", "What should I know before I buy the {}?", "Why should I buy the {}?")
FACTS = [  # what is said of a product, how to ask for it, and the values to draw from
    ("costs {} euros", "how much does {} cost", range(19, 240)),
    ("has a warranty of {} months", "what warranty does {} have", (6, 12, 18, 24, 36)),
    ("can be returned within {} days", "how long do I have to return {}", (14, 21, 30, 60)),
    ("is made in {}", "where is {} made", ("Portugal", "Poland", "Japan", "Canada", "Vietnam")),
    ("comes in {}", "what colour is {}", ("black", "white", "green", "silver", "red")),
    ("weighs {} grams", "how heavy is {}", range(300, 3000, 50)),
]


def questions() -> list[dict[str, object]]:
    draw, asked = random.Random(0), []
    for name in map(" ".join, product(BRANDS, THINGS)):
        facts = draw.sample(FACTS, 4)
        told = [f"{said.format(draw.choice(values))}." for said, _, values in facts]
        article = f"The {name} {' It '.join(told)}"
        one, other = draw.sample(range(4), 2)
        first, second = facts[one][1].format(f"the {name}"), facts[other][1].format("it")
        points = [f"The {name} {each}" for each in told]
        asked.append((f"{first[0].upper()}{first[1:]}, and {second}?", article, [points[one], points[other]]))
        asked += [(each.format(name), article, points) for each in draw.sample(OPEN_QUESTIONS, 2)]
    draw.shuffle(asked)
    return [
        {"system": SYSTEM, "question": text, "passages": [article], "key_points": points}
        for text, article, points in asked
    ]


if __name__ == "__main__":
    rows = questions()
    asked = [Question.of(with_prompt(row, "A question")) for row in rows]
    replies = Sampler(ModelRef.of(MODEL), SamplerSettings(max_new_tokens=96)).draw(asked)
    write_rows(sys.argv[1], (row | {"response": only.text} for row, (only,) in zip(rows, replies, strict=True)))
