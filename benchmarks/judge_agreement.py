"""How well a judge agrees with people's labels on RAGTruth, where no endpoint serves it.

    python benchmarks/judge_agreement.py requests DATA_FOLDER requests.jsonl
    python benchmarks/judge_agreement.py score DATA_FOLDER replies.jsonl --output benchmarks/results/judge.json

`requests` writes what the judge is sent for 300 answers, as {"id", "messages"}, with no label. Have a model reply to
each, as {"id", "reply"}. `score` gives those replies to the Grader. No key points are asked for, since only the
hallucinations have labels. DATA_FOLDER holds groups/ragtruth-qa.jsonl. The prompt was written with its even lines in
view (`--split dev`, counting from 0), and the odd lines are the test. Their first draw is spent: it tested an earlier
prompt, and its errors were read.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from sklearn.metrics import precision_recall_fscore_support

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import Judged, count_errors
from factual_dpo.answers.question import Question
from factual_dpo.labelling.separation import aurocs_with_intervals
from factual_dpo.models.replies import Chat, Deliver, Reply, Request, Sampling
from factual_dpo.storage import write_json
from factual_dpo.store import content_key
from factual_dpo.verifiers.judge_prompts import Verdict
from factual_dpo.verifiers.settings import VerifierSettings

ANSWERS, RESAMPLES = 100, 2000


class Labelled(NamedTuple):
    line: int
    question: Question
    response: str
    hallucinated: bool


class Replay(Chat):
    """Notes each request for a verdict, and gives the reply that it holds for those very messages."""

    is_deterministic = False

    def __init__(self, settings: VerifierSettings, replies: Mapping[str, str]) -> None:
        super().__init__("replay", settings)
        self._replies = replies
        self.asked: dict[str, Any] = {}

    def _answer(self, requests: Sequence[Request], sampling: Sampling, deliver: Deliver) -> None:
        for request in requests:
            key = "r" + content_key(request.prompt.messages)[:12]
            if sampling.schema == Verdict.model_json_schema():
                self.asked[key] = request.prompt.messages
            deliver(request, Reply(self._replies[key]) if key in self._replies else Reply(None, error="no reply"))


def sample_of(data: Path, split: str, draw: int) -> list[Labelled]:
    """Each draw is of answers that no earlier one had, so that a changed prompt is tested on unseen ones."""
    rows = map(json.loads, (data / "groups/ragtruth-qa.jsonl").read_text(encoding="utf-8").splitlines())
    answers = [
        Labelled(line, Question.of({name: row[name] for name in ("prompt", "question", "evidence")}), *labelled)
        for line, row in enumerate(rows)
        if line % 2 == (split == "test")
        for labelled in ((each["response"], bool(each["h"])) for each in row["answers"])
    ]
    for _ in range(draw):
        taken = set(places := random.Random(0).sample(range(len(answers)), ANSWERS))
        sample, answers = [answers[at] for at in places], [it for at, it in enumerate(answers) if at not in taken]
    return sample


def replay(sample: Sequence[Labelled], replies: Mapping[str, str]) -> tuple[list[Judged], dict[str, Any]]:
    """The judged answers, and the requests by their id."""
    with tempfile.TemporaryDirectory() as cache:
        settings = VerifierSettings(kind="judge", model="replay", base_url="http://localhost/v1", cache_dir=cache)
        chat = Replay(settings, replies)
        with patch("factual_dpo.verifiers.judge.open_chat", return_value=chat):  # so the URL is never called
            questions, responses = [each.question for each in sample], [Reply(each.response) for each in sample]
            return Grader(settings).grade(questions, responses), chat.asked


def agreement(sample: Sequence[Labelled], judged: Sequence[Judged]) -> dict[str, Any]:
    """Of the scored answers, with a hallucination as the positive. The 95% intervals resample the questions."""
    scored = [(each, verdict) for each, verdict in zip(sample, judged, strict=True) if not verdict.error]
    counts = {"answers": len(sample), "scored": len(scored), "unscored": count_errors(judged)}
    if not scored:
        raise SystemExit(f"No reply is a verdict on these requests: {counts}")
    truth = np.array([each.hallucinated for each, _ in scored])
    found = np.array([verdict.outcome == "hallucinated" for _, verdict in scored])
    lines, question = np.unique([each.line for each, _ in scored], return_inverse=True)

    def figures(weights: np.ndarray | None) -> Any:
        options = {"average": "binary", "sample_weight": weights, "zero_division": np.nan}
        return precision_recall_fscore_support(truth, found, **options)[:3]

    draws = np.random.default_rng(0).multinomial(len(lines), np.full(len(lines), 1 / len(lines)), RESAMPLES)
    intervals = np.nanquantile([figures(draw[question]) for draw in draws], [0.025, 0.975], axis=0).T.tolist()
    results = dict(zip(("precision", "recall", "f1"), zip(figures(None), intervals, strict=True), strict=True))
    ranked = {
        "auroc": np.array([verdict.support for _, verdict in scored]),
        "length_auroc": np.array([-len(each.response) for each, _ in scored]),
    }
    results |= aurocs_with_intervals(ranked, ~truth, question)
    counts |= {"questions": len(lines), "hallucinated": int(truth.sum()), "flagged": int(found.sum())}
    return counts | {name: {"value": float(value), "interval": interval} for name, (value, interval) in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=("requests", "score"))
    parser.add_argument("data", type=Path)
    parser.add_argument("files", type=Path, nargs="+", help="to share the requests out over, or to read replies from")
    parser.add_argument("--split", choices=("test", "dev"), default="test")
    parser.add_argument("--draws", type=int, nargs="+", choices=range(1, 5), default=[2, 3, 4], help="of 100 each")
    parser.add_argument("--output", type=Path, help="where `score` also writes its figures")
    arguments = parser.parse_args()
    draws, files = [sample_of(arguments.data, arguments.split, draw) for draw in arguments.draws], arguments.files
    sample = [each for draw in draws for each in draw]
    if arguments.stage == "requests":
        lines = [json.dumps({"id": key, "messages": each}) + "\n" for key, each in replay(sample, {})[1].items()]
        for number, file in enumerate(files):
            file.write_text("".join(lines[number :: len(files)]), encoding="utf-8")
        return
    rows = [json.loads(line) for file in files for line in file.read_text(encoding="utf-8").split("\n") if line.strip()]
    replies = {row["id"]: row["reply"] for row in rows}
    figures = agreement(sample, replay(sample, replies)[0])
    figures["f1_of_each_draw"] = [agreement(draw, replay(draw, replies)[0])["f1"]["value"] for draw in draws]
    print(json.dumps(figures, indent=2))
    if arguments.output:
        write_json(arguments.output, {"split": arguments.split, "draws": arguments.draws} | figures)


if __name__ == "__main__":
    main()
