"""A span detector marks the tokens of an answer that its passages do not support.

The input is that of LettuceDetect (Kovács and Recski 2025), as its package `lettucedetect` 0.2.3 writes it.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, ClassVar, NamedTuple

from factual_dpo.errors import UserError
from factual_dpo.verifiers.interface import Answer, ScoredAnswer, Verifier
from factual_dpo.verifiers.markup import without_markup
from factual_dpo.verifiers.matching import MATCHING_MODELS, NOT_THE_GOLD, Matcher, claiming, matched
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.sorter import Said, sort_answers
from factual_dpo.verifiers.steps import overlapping_pieces
from factual_dpo.verifiers.terms import is_latin

_PROMPT = (
    "Briefly answer the following question:\n{question}\n"
    "Bear in mind that your response should be strictly based on the following {count} passages:\n{passages}\n"
    "In case the passages do not contain the necessary information to answer the question, please reply with: "
    '"Unable to answer based on given passages."\noutput:'
)
_LONGEST_INPUT = 4096  # tokens, as in its training
_SLACK = 8  # tokens, for a passage's number and the joins
_HALLUCINATED = 1


class _Token(NamedTuple):
    start: int
    end: int
    flagged: float  # P(it is hallucinated)


class SpanVerifier(Verifier):
    """A sentence's score is 1 minus its worst token's. Of long evidence, the part that supports it best counts."""

    takes: ClassVar = {"model", "steps", "use_gold"}
    default_model, needs = "KRLabsOrg/lettucedect-base-modernbert-en-v1", "evidence"
    helper_models = MATCHING_MODELS

    @classmethod
    def unsuited_to(cls, settings: VerifierSettings, answers: Sequence[Answer]) -> str | None:
        foreign = sum(not is_latin(f"{each.question} {each.evidence}") for each in answers)
        if "-en-" in str(settings.model) and foreign > len(answers) / 10:
            return f"`{settings.model}` reads only English. Use `--verifier nli`, or a `judge`."
        return None

    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        from transformers import AutoModelForTokenClassification

        super().__init__(settings, device)
        config = (model := settings.model_ref(device)).config()
        if config.num_labels != 2 or not any("TokenClassification" in name for name in config.architectures or ()):
            raise UserError(f"`{model.name}` is no span detector: a token classifier of two classes is needed.")
        self._tokenizer, self._model = model.tokenizer(), model.load(AutoModelForTokenClassification)
        positions = getattr(config, "max_position_embeddings", _LONGEST_INPUT)
        self._window = min(_LONGEST_INPUT, positions, self._tokenizer.model_max_length)
        self._matcher = Matcher(settings, device)

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        said = [claiming(each, each.answer.gold) for each in sort_answers(answers, self.device)]
        texts = [" ".join(map(without_markup, answer.steps)) for answer in answers]
        prompts = [
            self._prompts(each.answer, text) if each.claims else [] for each, text in zip(said, texts, strict=True)
        ]
        tokens = iter(self._tokens([(it, text) for own, text in zip(prompts, texts, strict=True) for it in own or ()]))
        gives = self._matcher.gives_any([(it.answer, it.text, it.answer.gold if it.claims else []) for it in said])
        scored = []
        for each, text, own, chance in zip(said, texts, prompts, gives, strict=True):
            if own is None:
                error = f"the question and the answer take most of the span detector's {self._window} tokens"
                scored.append(ScoredAnswer(each.answer.steps, None, error))
                continue
            checked = list(_checked(each, text, [next(tokens) for _ in own]))
            if each.answer.gold:
                scored.append(matched(each, chance, NOT_THE_GOLD, checked if each.answer.passages else ()))
            else:
                scored.append(each.scored([support for support, _ in checked], [reason for _, reason in checked]))
        return scored

    def _prompts(self, answer: Answer, text: str) -> list[str] | None:
        """As few as hold all of the sources. None where there is no room for them."""
        if not answer.sources:
            return []
        prompt = functools.partial(_prompt, answer.question)
        if self._size(prompt(answer.sources), text) <= self._window:
            return [prompt(answer.sources)]
        room = self._window - self._size(prompt([""]), text) - _SLACK
        if room < self._window // 8:
            return None
        groups: list[list[str]] = [[]]
        for piece in (it for source in answer.sources for it in overlapping_pieces(source, self._tokenizer, room)):
            if groups[-1] and self._size(prompt([*groups[-1], piece]), text) > self._window:
                groups.append([])
            groups[-1].append(piece)
        return list(map(prompt, groups))

    def _size(self, prompt: str, text: str) -> int:
        return len(self._tokenizer(prompt, text, verbose=False)["input_ids"])

    def _tokens(self, pairs: Sequence[tuple[str, str]]) -> list[list[_Token]]:
        """The answer's own, for each prompt and answer."""
        import torch

        from factual_dpo.models.batches import batches_by_length, padded_inputs

        rows: list[Any] = [self._tokenizer(*pair, return_offsets_mapping=True, verbose=False) for pair in pairs]
        found: list[list[_Token]] = [[] for _ in rows]
        lengths, device = [len(row["input_ids"]) for row in rows], self._model.device
        for batch in batches_by_length(lengths, self.settings.batch_size, small=device.type == "cpu"):
            inputs = padded_inputs([rows[index]["input_ids"] for index in batch], self._tokenizer.pad_token_id, device)
            with torch.no_grad():
                chances = self._model(**inputs).logits.float().softmax(-1)[..., _HALLUCINATED].tolist()
            for index, own in zip(batch, chances, strict=True):
                each = zip(rows[index].sequence_ids(), rows[index]["offset_mapping"], own, strict=False)
                found[index] = [_Token(start, end, chance) for side, (start, end), chance in each if side == 1]
        return found


def _prompt(question: str, passages: Sequence[str]) -> str:
    lines = "\n".join(f"passage {number}: {passage}" for number, passage in enumerate(passages, 1))
    return _PROMPT.format(question=question, count=len(passages), passages=lines)


def _checked(said: Said, text: str, readings: Sequence[Sequence[_Token]]) -> Iterator[tuple[float, str]]:
    """Each claim's support and reason, from the answer's tokens under each prompt."""
    sizes = [len(without_markup(step)) + 1 for step in said.answer.steps]
    for kind, size, end in zip(said.kinds, sizes, accumulate(sizes), strict=True):
        if kind != "claim":
            continue
        # A token may hold the space before its word, so its end says which sentence it is in.
        own = [[token for token in tokens if end - size < token.end < end] for tokens in readings]
        if not any(own):
            yield 0.0, "There is no evidence for it."
            continue
        worst, best = min((max(token.flagged for token in tokens), tokens) for tokens in own)
        yield 1 - worst, f"The evidence does not support {_quoted(text, best, min(0.5, worst))}."


def _quoted(text: str, tokens: Sequence[_Token], least: float) -> str:
    runs = (list(run) for is_flagged, run in groupby(tokens, lambda token: token.flagged >= least) if is_flagged)
    return ", ".join(f'"{text[run[0].start : run[-1].end].strip()}"' for run in runs)
