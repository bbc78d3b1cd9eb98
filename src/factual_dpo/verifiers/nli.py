"""A step's score is the probability that the evidence entails it: the highest over the evidence's chunks."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from transformers import AutoModelForSequenceClassification

from factual_dpo.errors import UserError
from factual_dpo.models.batches import batches_by_length, right_padded
from factual_dpo.verifiers.fact_checkers import FactChecker, family_of
from factual_dpo.verifiers.interface import Answer, ScoredAnswer, Verifier
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.steps import split_steps

_ENTAILMENT_NAMES = {"entailment", "entails", "entailed", "supports", "supported"}
_Claim = tuple[str, str]  # a chunk of evidence, a step


class NliVerifier(Verifier):
    takes: ClassVar = {"model", "steps", "use_gold", "nli_family", "chunk_sentences", "max_chunks"}
    default_model, needs, step_unit = "cross-encoder/nli-deberta-v3-small", "evidence", "sentences"
    blind_to_gold = True

    @classmethod
    def open(cls, settings: VerifierSettings, device: str | None = None) -> Any:
        return (cls if family_of(settings) == "nli" else FactChecker)(settings, device)

    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        self.settings, model = settings, settings.model_ref(device)
        self._entailment = _entailment_class(config := model.config(), model.name)
        self._tokenizer, self._model = model.tokenizer(), model.load(AutoModelForSequenceClassification)
        self._window = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        readable = [answer for answer in answers if all(map(self._leaves_room, answer.steps))]
        texts = {answer.evidence for answer in readable}
        evidence = {text: Evidence(text, self.settings.chunk_sentences) for text in texts}
        chunks = {
            (answer.evidence, step): evidence[answer.evidence].chunks_for(step, self.settings.max_chunks)
            for answer in readable
            for step in answer.steps
        }
        claims = dict.fromkeys((chunk, step) for (_, step), each in chunks.items() for chunk in each)
        entailed = self._entailments(list(claims))
        best = {(text, step): max(entailed[chunk, step] for chunk in each) for (text, step), each in chunks.items()}

        too_long = f"a step takes over half of the NLI model's {self._window} tokens; use shorter steps"
        return [
            ScoredAnswer(answer.steps, [best[answer.evidence, step] for step in answer.steps])
            if all((answer.evidence, step) in best for step in answer.steps)
            else ScoredAnswer(answer.steps, None, too_long)
            for answer in answers
        ]

    def _leaves_room(self, step: str) -> bool:
        return len(self._tokenizer(step, verbose=False)["input_ids"]) <= self._window // 2

    @torch.no_grad()
    def _entailments(self, claims: list[_Claim]) -> dict[_Claim, float]:
        if not claims:
            return {}
        # A chunk that is still too long is read in overlapping windows.
        windows = self._tokenizer(
            [chunk for chunk, _ in claims],
            [step for _, step in claims],
            truncation="only_first",
            max_length=self._window,
            stride=self._window // 8,
            return_overflowing_tokens=True,
        )
        owners = windows.pop("overflow_to_sample_mapping")
        device, padding = self._model.device, {"input_ids": self._tokenizer.pad_token_id}
        scores = torch.zeros(len(owners))
        lengths = list(map(len, windows["input_ids"]))
        for batch in batches_by_length(lengths, self.settings.batch_size, small=device.type == "cpu"):
            inputs = {
                name: right_padded([rows[index] for index in batch], padding.get(name, 0), device)
                for name, rows in windows.items()
            }
            scores[batch] = self._model(**inputs).logits.float().softmax(-1)[:, self._entailment].cpu()
        best = torch.zeros(len(claims)).scatter_reduce(0, torch.tensor(owners), scores, "amax")
        return dict(zip(claims, best.tolist(), strict=True))


def _entailment_class(config: Any, name: str) -> int:
    found = [int(index) for index, label in config.id2label.items() if label.lower() in _ENTAILMENT_NAMES]
    if len(found) != 1:
        raise UserError(
            f"The config of `{name}` names the classes {', '.join(config.id2label.values())}, and none is "
            "`entailment`. Use an NLI model, or name its classes in `id2label` of its config.json. "
            "For a renamed MiniCheck or FactCG, set `nli_family`."
        )
    return found[0]


class Evidence:
    """Evidence in chunks of whole sentences.

    Common NLI models were trained on one-sentence premises. Given a paragraph, they often deny even a sentence that is
    copied from it, long before their window is full.
    """

    def __init__(self, text: str, chunk_sentences: int) -> None:
        spans = split_steps(text, "sentences")
        stride = (chunk_sentences + 1) // 2  # neighbours overlap by half, for claims that span sentences
        starts = range(0, max(len(spans) - chunk_sentences, 0) + stride, stride)
        groups = [spans[start : start + chunk_sentences] for start in starts]
        self._words = {chunk: _words(chunk) for chunk in (text[group[0][0] : group[-1][1]] for group in groups)}
        self._chunks_with = Counter(word for words in self._words.values() for word in words)

    def chunks_for(self, step: str, most: int | None) -> list[str]:
        """Every chunk, or the `most` that share the most words with the step, rare words counting more."""
        if most is None:
            return list(self._words)
        wanted = _words(step)

        def overlap(chunk: str) -> float:
            return sum(1 / self._chunks_with[word] for word in sorted(wanted & self._words[chunk]))

        return sorted(self._words, key=overlap, reverse=True)[:most]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
