"""Does one text follow from another? By an NLI (natural language inference) model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from factual_dpo.errors import UserError
from factual_dpo.models.ref import ModelRef

ENGLISH_NLI = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
MULTILINGUAL_NLI = "MoritzLaurer/mDeBERTa-v3-base-xnli-multilingual-nli-2mil7"
QNLI = "cross-encoder/qnli-electra-base"  # its premise is a question, and it says whether the other text answers it
_ENTAILMENT_NAMES = {"entailment", "entails", "entailed", "supports", "supported"}
_CONTRADICTION_NAMES = {"contradiction", "contradicts", "refutes", "refuted"}
Pair = tuple[str, str]  # a premise, a hypothesis


class Entailment(NamedTuple):
    entails: float
    contradicts: float = 0.0  # a model of two classes does not say


class Entailer:
    def __init__(self, model: ModelRef, batch_size: int) -> None:
        from transformers import AutoModelForSequenceClassification

        self._classes, self._batch_size = _classes_of(config := model.config(), model.name), batch_size
        self._tokenizer, self._model = model.tokenizer(), model.load(AutoModelForSequenceClassification)
        self.window = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
        for module in self._model.modules():
            if type(module).__name__ == "DisentangledSelfAttention" and getattr(module, "pos_ebd_size", None):
                module.register_forward_pre_hook(_with_near_distances, with_kwargs=True)

    def fits(self, hypothesis: str) -> bool:
        """Whether it leaves half of the window to a premise. `read` takes no other."""
        return len(self._tokenizer(hypothesis, verbose=False)["input_ids"]) <= self.window // 2

    def read(self, pairs: Sequence[Pair]) -> list[Entailment]:
        """A premise that is too long is read in overlapping windows, and the one that entails most counts."""
        import torch

        from factual_dpo.models.batches import batches_by_length, right_padded

        if not (distinct := list(dict.fromkeys(pairs))):
            return []
        windows = self._tokenizer(
            [premise for premise, _ in distinct],
            [hypothesis for _, hypothesis in distinct],
            truncation="only_first",
            max_length=self.window,
            stride=self.window // 8,
            return_overflowing_tokens=True,
        )
        owners, lengths = windows.pop("overflow_to_sample_mapping"), list(map(len, windows["input_ids"]))
        device, padding = self._model.device, {"input_ids": self._tokenizer.pad_token_id}
        best: dict[Pair, Entailment] = {}
        for batch in batches_by_length(lengths, self._batch_size, small=device.type == "cpu"):
            inputs = {
                name: right_padded([rows[index] for index in batch], padding.get(name, 0), device)
                for name, rows in windows.items()
            }
            with torch.no_grad():
                logits = self._model(**inputs).logits.float()
            chances = (logits.softmax(-1)[:, self._classes] if self._classes else logits.sigmoid()).tolist()
            for index, own in zip(batch, chances, strict=True):
                pair, found = distinct[owners[index]], Entailment(*own)
                best[pair] = max(found, best.get(pair, found))
        return [best[pair] for pair in pairs]


def _with_near_distances(attention: Any, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """DeBERTa scores each token against all 512 distances, which is half of the time for a short pair. Those that are
    longer than the pair are never looked up."""
    table = named["rel_embeddings"]
    attention.pos_ebd_size = span = min(middle := len(table) // 2, args[0].shape[1])
    return args, named | {"rel_embeddings": table[middle - span : middle + span]}


def _classes_of(config: Any, name: str) -> list[int]:
    if name == QNLI:  # it has a single output
        return []
    entailing, contradicting = (
        [int(index) for index, label in config.id2label.items() if label.lower() in names]
        for names in (_ENTAILMENT_NAMES, _CONTRADICTION_NAMES)
    )
    if len(entailing) != 1:
        raise UserError(
            f"The config of `{name}` names the classes {', '.join(config.id2label.values())}, and none is "
            "`entailment`. Use an NLI model, or name its classes in `id2label` of its config.json. "
            "For a renamed MiniCheck or FactCG, set `nli_family`."
        )
    return entailing + contradicting[:1]
