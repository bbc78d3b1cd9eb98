"""Models that were trained to check a claim against a document, each in the form that its authors give it.

MiniCheck is by Tang et al. (arXiv 2404.10774), and FactCG by Lei et al. (arXiv 2501.17144).
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from factual_dpo.errors import UserError
from factual_dpo.models.batches import batches_by_length, padded_inputs
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.steps import overlapping_pieces, split_steps

_FACTCG_FORM = (
    '{}\n\nChoose your answer: based on the paragraph above can we conclude that "{}"?\n\n'
    "OPTIONS:\n- Yes\n- No\nI think the answer is "
)
_T5_NO_AND_YES = [3, 209]  # the first tokens of "0" and "1"
_LONGEST_INPUT = 2048


def family_of(settings: VerifierSettings) -> str:
    name = Path(str(settings.model)).name.casefold()
    named = next((family for family in ("minicheck", "factcg") if family in name), "nli")
    return named if settings.nli_family == "auto" else settings.nli_family


class FactChecker:
    """A claim's support is the highest, over the evidence's chunks, of the probability that the chunk supports it."""

    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        self.settings, self._family = settings, family_of(settings)
        model, name = settings.model_ref(device), settings.model
        if settings.chunk_sentences != 1 or settings.max_chunks:
            raise UserError(f"`{name}` reads whole documents. Leave out `chunk_sentences` and `max_chunks`.")
        config = model.config()
        self._is_t5 = config.is_encoder_decoder
        if self._family == "factcg" if self._is_t5 else config.num_labels != 2:
            raise UserError(f"`{name}` is not a two-class classifier, nor MiniCheck's Flan-T5. Check `nli_family`.")
        kind = AutoModelForSeq2SeqLM if self._is_t5 else AutoModelForSequenceClassification
        self._tokenizer, self._model = model.tokenizer(), model.load(kind)
        # RoBERTa has a table of positions, whose first two are not used. The others count only distances.
        has_table = not self._is_t5 and getattr(config, "position_biased_input", True)
        self._window = config.max_position_embeddings - 2 if has_table else _LONGEST_INPUT

    def supports(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """For each evidence and claim. Of a long claim, every part must be supported."""
        chunks = {text: self._chunks(text) for text in {evidence for evidence, _ in pairs}}
        parts = [overlapping_pieces(claim, self._tokenizer, self._window // 3) for _, claim in pairs]
        inputs = [
            [self._inputs(chunks[text], part) for part in own] for (text, _), own in zip(pairs, parts, strict=True)
        ]
        distinct = list(dict.fromkeys(row for own in inputs for rows in own for row in rows))
        support = dict(zip(distinct, self._support(distinct), strict=True))
        return [min(max(map(support.__getitem__, rows)) for rows in own) for own in inputs]

    def _chunks(self, evidence: str) -> list[str]:
        """Whole sentences, up to the size that its authors use: in words, or for MiniCheck's classifiers in tokens."""
        in_words = self._family == "factcg" or self._is_t5
        most = 550 if self._family == "factcg" else 500 if self._is_t5 else 400
        chunks: list[list[int]] = []
        filled = most
        for start, end in split_steps(evidence, "sentences"):
            size = len(evidence[start:end].split() if in_words else self._tokenizer.tokenize(evidence[start:end]))
            if filled + size > most:
                chunks.append([start, end])
                filled = 0
            chunks[-1][1], filled = end, filled + size
        texts = [evidence[start:end] for start, end in chunks]
        if self._family == "factcg":  # it has a line for each sentence
            return ["\n".join(text[start:end] for start, end in split_steps(text, "sentences")) for text in texts]
        return texts

    def _inputs(self, chunks: Sequence[str], claim: str) -> list[tuple[int, ...]]:
        """Its authors would cut a long input's end, which is the claim."""
        room = self._window - len(self._encoded("", claim))
        pieces = [piece for chunk in chunks for piece in overlapping_pieces(chunk, self._tokenizer, room)]
        return [self._encoded(piece, claim) for piece in pieces]

    def _encoded(self, document: str, claim: str) -> tuple[int, ...]:
        if self._family == "factcg":
            text = _FACTCG_FORM.format(document, claim)
        else:
            text = f"{'predict: ' if self._is_t5 else ''}{document}{self._tokenizer.eos_token}{claim}"
        return tuple(self._tokenizer(text, verbose=False)["input_ids"])

    @torch.no_grad()
    def _support(self, rows: Sequence[tuple[int, ...]]) -> list[float]:
        scores, device = torch.zeros(len(rows)), self._model.device
        for batch in batches_by_length(list(map(len, rows)), self.settings.batch_size, small=device.type == "cpu"):
            inputs = padded_inputs([rows[index] for index in batch], self._tokenizer.pad_token_id, device)
            if self._is_t5:
                start = torch.zeros(len(batch), 1, dtype=torch.long, device=device)
                logits = self._model(**inputs, decoder_input_ids=start).logits[:, 0, _T5_NO_AND_YES]
            else:
                logits = self._model(**inputs).logits
            scores[batch] = logits.float().softmax(-1)[:, 1].cpu()
        return scores.tolist()
