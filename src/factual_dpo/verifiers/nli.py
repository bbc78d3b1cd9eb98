"""A step's score is the probability that the evidence entails it: the highest over the evidence's chunks."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from factual_dpo.errors import UserError
from factual_dpo.inference.models import explained_loading, load_tokenizer, load_weights
from factual_dpo.logprobs.cpu_linear import use_fast_linears
from factual_dpo.verifiers.batches import batches_by_length, right_padded
from factual_dpo.verifiers.interface import Answer, ScoredAnswer
from factual_dpo.verifiers.settings import VerifierSettings

_ENTAILMENT_NAMES = {"entailment", "entails", "entailed", "supports", "supported"}
_Claim = tuple[str, str]  # evidence, step


class NliVerifier:
    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        self.settings = settings
        name, trust = str(settings.model), settings.trust_remote_code
        with explained_loading(name):
            config = AutoConfig.from_pretrained(name, trust_remote_code=trust)
        self._entailment = _entailment_class(config, name)
        # A "[SEP]" in an answer is text, and must not end the model's input.
        self._tokenizer = load_tokenizer(name, trust_remote_code=trust, split_special_tokens=True)
        self._model = load_weights(
            AutoModelForSequenceClassification, name, dtype=settings.dtype, device=device, trust_remote_code=trust
        )
        use_fast_linears(self._model)
        self._window = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        claims = [[(str(answer.evidence), step) for step in answer.steps] for answer in answers]
        fits = [all(map(self._leaves_room, answer.steps)) for answer in answers]
        distinct = dict.fromkeys(claim for each, fit in zip(claims, fits, strict=True) if fit for claim in each)
        scores = self._entailments(list(distinct))
        too_long = f"a step takes over half of the NLI model's {self._window} tokens; use shorter steps"
        return [
            ScoredAnswer(answer.steps, [scores[claim] for claim in each])
            if fit
            else ScoredAnswer(answer.steps, None, too_long)
            for answer, each, fit in zip(answers, claims, fits, strict=True)
        ]

    def _leaves_room(self, step: str) -> bool:
        return len(self._tokenizer(step, verbose=False)["input_ids"]) <= self._window // 2

    @torch.no_grad()
    def _entailments(self, claims: list[_Claim]) -> dict[_Claim, float]:
        if not claims:
            return {}
        # Chunks overlap by an eighth of the window, so a sentence up to that long is whole in one of them.
        chunks = self._tokenizer(
            [evidence for evidence, _ in claims],
            [step for _, step in claims],
            truncation="only_first",
            max_length=self._window,
            stride=self._window // 8,
            return_overflowing_tokens=True,
        )
        owners = chunks.pop("overflow_to_sample_mapping")
        device, padding = self._model.device, {"input_ids": self._tokenizer.pad_token_id}
        scores = torch.zeros(len(owners))
        for batch in batches_by_length(list(map(len, chunks["input_ids"])), self.settings.batch_size, device):
            inputs = {
                name: right_padded([rows[index] for index in batch], padding.get(name, 0), device)
                for name, rows in chunks.items()
            }
            scores[batch] = self._model(**inputs).logits.float().softmax(-1)[:, self._entailment].cpu()
        best = torch.zeros(len(claims)).scatter_reduce(0, torch.tensor(owners), scores, "amax")
        return dict(zip(claims, best.tolist(), strict=True))


def _entailment_class(config: Any, name: str) -> int:
    found = [int(index) for index, label in config.id2label.items() if label.lower() in _ENTAILMENT_NAMES]
    if len(found) != 1:
        raise UserError(
            f"The config of `{name}` names the classes {', '.join(config.id2label.values())}, and none is "
            "`entailment`. Use an NLI model, or name its classes in `id2label` of its config.json."
        )
    return found[0]
