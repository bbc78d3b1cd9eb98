"""Process reward models: one forward pass gives P(the step is good) for all of an answer's steps."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, Qwen2Model, Qwen2PreTrainedModel

from factual_dpo.data.cells import plain_text
from factual_dpo.errors import UserError
from factual_dpo.models.batches import batches_by_length, padded_inputs
from factual_dpo.verifiers.interface import Answer, ScoredAnswer, Verifier
from factual_dpo.verifiers.prm_inputs import INPUT_BUILDERS, PrmInput, last_token
from factual_dpo.verifiers.settings import VerifierSettings


class QwenProcessRewardModel(Qwen2PreTrainedModel):
    """The layout of Qwen's PRM checkpoints, so that they load without their remote code."""

    _keys_to_ignore_on_load_unexpected = (r"lm_head\.",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.model = Qwen2Model(config)
        self.score = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 2))
        self.post_init()


_MODEL_CLASSES = {
    "qwen": QwenProcessRewardModel,
    "math_shepherd": AutoModelForCausalLM,
    "rlhflow": AutoModelForCausalLM,
    "token_classifier": AutoModelForTokenClassification,
}


class PrmVerifier(Verifier):
    takes: ClassVar = {"model", "steps", "prm_family"}
    step_unit, judges_facts = "paragraphs", False

    def __init__(self, settings: VerifierSettings, device: str | None = None) -> None:
        self.settings, model = settings, settings.model_ref(device)
        name, config = model.name, model.config()
        self._family = _family_of(name, config) if settings.prm_family == "auto" else settings.prm_family
        if self._family == "token_classifier" and config.num_labels != 2:
            raise UserError(f"`{name}` has {config.num_labels} classes, and a PRM has two. Name a PRM.")
        self._tokenizer = model.tokenizer()
        if self._family in ("qwen", "rlhflow") and not self._tokenizer.chat_template:
            raise UserError(f"`{name}` has no chat template, so it is no `{self._family}` PRM. Check `prm_family`.")
        self._model = model.load(_MODEL_CLASSES[self._family])
        self._window = getattr(config, "max_position_embeddings", self._tokenizer.model_max_length)

    def score(self, answers: Sequence[Answer]) -> list[ScoredAnswer]:
        results: dict[int, ScoredAnswer] = {}
        ready: list[tuple[int, PrmInput]] = []
        for index, answer in enumerate(answers):
            built = INPUT_BUILDERS[self._family](self._tokenizer, _question(answer), answer.steps)
            if built is None:
                error = f"the tokens lack the `{self._family}` family's marker after a step; check `prm_family`"
                results[index] = ScoredAnswer(answer.steps, None, error)
            elif len(built.tokens) > self._window:
                results[index] = ScoredAnswer(answer.steps, None, f"longer than the PRM's {self._window} tokens")
            else:
                ready.append((index, built))
        lengths = [len(built.tokens) for _, built in ready]
        for batch in batches_by_length(lengths, self.settings.batch_size, small=self._model.device.type == "cpu"):
            indices, inputs = zip(*(ready[place] for place in batch), strict=True)
            for index, scores in zip(indices, self._step_scores(inputs), strict=True):
                results[index] = ScoredAnswer(answers[index].steps, scores)
        return [results[index] for index in range(len(answers))]

    @torch.no_grad()
    def _step_scores(self, inputs: Sequence[PrmInput]) -> list[list[float]]:
        model = self._model
        batch = padded_inputs([each.tokens for each in inputs], 0, model.device)
        rows = [row for row, each in enumerate(inputs) for _ in each.places]
        places = [place for each in inputs for place in each.places]
        if self._family == "token_classifier":
            logits = model(**batch).logits[rows, places]
        else:  # the head runs on the steps' ends alone
            hidden = model.base_model(**batch, use_cache=False).last_hidden_state[rows, places]
            logits = model.score(hidden) if self._family == "qwen" else self._bad_and_good(hidden)
        good = logits.float().softmax(-1)[:, 1].cpu()
        return [scores.tolist() for scores in good.split([len(each.places) for each in inputs])]

    def _bad_and_good(self, hidden: torch.Tensor) -> torch.Tensor:
        before = "a " if self._family == "math_shepherd" else ""  # its signs are the tokens with a leading space
        signs = [last_token(self._tokenizer, before + sign) for sign in "-+"]
        return self._model.get_output_embeddings()(hidden)[:, signs]


def _question(answer: Answer) -> str:
    """PRMs know one question a solution, so a conversation gives them everything but its system prompt."""
    prompt = answer.prompt
    return prompt if isinstance(prompt, str) else plain_text([turn for turn in prompt if turn["role"] != "system"])


def _family_of(name: str, config: Any) -> str:
    architecture = "".join(config.architectures or [])
    if architecture == "Qwen2ForProcessRewardModel":
        return "qwen"
    if architecture.endswith("ForTokenClassification"):
        return "token_classifier"
    if "shepherd" in name.lower():
        return "math_shepherd"
    if "rlhflow" in name.lower():
        return "rlhflow"
    raise UserError(
        f"Cannot tell what kind of PRM `{name}` is. Set `prm_family` to one of {', '.join(INPUT_BUILDERS)}."
    )
