"""Study C's prompts, from SQuAD 2.0's development set (Rajpurkar et al. 2016, 2018; CC BY-SA 4.0).

    python evals/studies/improve/build_prompts.py squad-dev-v2.json OUTPUT_DIR

It takes the answerable questions of the short paragraphs, and gives every third another paragraph of its article that
holds none of its gold answers. Articles are split whole. The training file has only questions and passages.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from factual_dpo.data.tables import write_rows

Row = dict[str, Any]
MOST_WORDS = {"train": 115, "validation": 100, "test": 100}  # in a paragraph: two CPU cores pay for every token
ARTICLES = {
    "train": (
        *("Computational_complexity_theory", "European_Union_law", "French_and_Indian_War", "Harvard_University"),
        *("Imperialism", "Normans", "Packet_switching", "Steam_engine", "Warsaw", "Yuan_dynasty"),
    ),
    "validation": ("1973_oil_crisis", "Huguenot"),
    "test": ("Force", "Immune_system", "Islamism", "Scottish_Parliament"),
}


def article_rows(article: Row, most_words: int) -> list[Row]:
    draw = random.Random(article["title"])
    paragraphs = [each for each in article["paragraphs"] if len(each["context"].split()) <= most_words]
    asked = [(each["context"], question) for each in paragraphs for question in each["qas"] if question["answers"]]
    draw.shuffle(asked)
    rows = []
    for number, (passage, question) in enumerate(asked):
        gold = list(dict.fromkeys(answer["text"] for answer in question["answers"]))
        others = [each["context"] for each in paragraphs]
        silent = [other for other in others if not any(text.casefold() in other.casefold() for text in gold)]
        if number % 3 == 2 and silent:
            rows.append({"question": question["question"], "evidence": draw.choice(silent), "answerable": False})
        else:
            rows.append({"question": question["question"], "evidence": passage, "answerable": True, "answer": gold})
    return rows


def main(source: Path, folder: Path) -> None:
    articles = {article["title"]: article for article in json.loads(source.read_bytes())["data"]}
    for split, titles in ARTICLES.items():
        rows = [row for title in titles for row in article_rows(articles[title], MOST_WORDS[split])]
        if split == "train":
            rows = [{name: row[name] for name in ("question", "evidence")} for row in rows]
        write_rows(folder / f"{split}.jsonl", rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
