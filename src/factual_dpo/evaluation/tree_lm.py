"""The prefix-tree scorer behind lm-eval's model interface. It tokenises and truncates as lm-eval's own does."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from factual_dpo.errors import UserError
from factual_dpo.logprobs.packer import ScoredSequence, score_sequences


class TreeLM(TemplateLM):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model = model
        self.tokenizer = tokenizer
        self.max_length = resolve_max_length(model.config, tokenizer)
        self._encoded: dict[tuple[str, bool], list[int]] = {}  # every choice of a question repeats its context

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        key = string, add_special_tokens
        if key not in self._encoded:
            self._encoded[key] = self.tokenizer.encode(string, add_special_tokens=add_special_tokens)
        return self._encoded[key]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        self._encoded.clear()
        wanted = [self._window(context, continuation) for _, context, continuation in requests]
        distinct = list(dict.fromkeys(wanted))  # MC1's choices are among MC2's
        scores = score_sequences(self.model, [ScoredSequence(list(tokens), start) for tokens, start in distinct])
        results = dict(zip(distinct, zip(scores.logps.tolist(), scores.greedy.tolist(), strict=True), strict=True))
        return [results[sequence] for sequence in wanted]

    def _window(self, context: list[int], continuation: list[int]) -> tuple[tuple[int, ...], int]:
        if not 0 < len(continuation) <= self.max_length:
            raise UserError(
                f"A benchmark's answer has {len(continuation)} tokens, and this model scores 1 to {self.max_length}."
            )
        tokens = (context + continuation)[-(self.max_length + 1) :]  # the last token is only predicted
        return tuple(tokens), len(tokens) - len(continuation)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            tokens = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1)
            parts = map(make_disjoint_window, windows)
            scores = self._loglikelihood_tokens([(None, context, scored) for context, scored in parts])
            totals.append(sum(logp for logp, _ in scores))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        raise NotImplementedError  # the sampler writes replies
