"""The reference: the starting model's log-probs, cached by its weights and each answer's tokens, and computed once."""

import json
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from accelerate.utils import broadcast_object_list
from numpy.typing import NDArray
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from tqdm.auto import tqdm
from trl.trainer.utils import use_adapter

from factual_dpo.console import notice
from factual_dpo.errors import UserError
from factual_dpo.logprobs.families import causal_lm_of
from factual_dpo.logprobs.head import LOGP
from factual_dpo.logprobs.packer import Packer
from factual_dpo.logprobs.tree import Indices
from factual_dpo.models.origin import plain_name
from factual_dpo.storage import FORMAT_VERSION, atomic, check_format_version
from factual_dpo.training.steps import GroupTable, ranges, sequences_of, units_of

REFERENCE_ADAPTER = "ref"  # TRL's frozen copy of an adapter that training continues

# Parts of a model's config that no log-prob depends on.
_BOOKKEEPING = {"_name_or_path", "transformers_version", "architectures", "use_cache", "dtype"}
_BOOKKEEPING |= {"pad_token_id", "bos_token_id", "eos_token_id"}
_ADAPTER_BOOKKEEPING = {"base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping"}
_ADAPTED_LAYERS = (BaseTunerLayer, AuxiliaryTrainingWrapper)
_LAYER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
Keys = NDArray[np.uint64]
_SECONDS_BETWEEN_WRITES = 60  # what a killed pass loses at most


def reference_fingerprint(model: Any, *, precision: str) -> str:
    """It changes exactly when the log-probs can: with the weights themselves, and every adapter that acts on them.

    A `PeftModel` is the one being trained: it counts with its starting adapter. Any other model counts as it stands.
    """
    config = {key: value for key, value in causal_lm_of(model).config.to_dict().items() if key not in _BOOKKEEPING}
    settings = {"config": config, "precision": precision}
    adapters = getattr(model, "peft_config", {})
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, _ADAPTED_LAYERS)}
    if isinstance(model, PeftModel):
        weights = {
            plain_name(name): tensor
            for name, tensor in causal_lm_of(model).state_dict().items()
            if not adapters.keys() & set(name.split("."))
        }
        if starting := _starting_adapter(model):
            weights |= starting
            scales = {
                name: layer.scaling.get(REFERENCE_ADAPTER)
                for name, layer in layers.items()
                if isinstance(layer, LoraLayer)
            }
            settings["adapter"] = [_adapter_settings(adapters[REFERENCE_ADAPTER]), scales]
    else:
        weights = model.state_dict()
        if layers:  # put on by transformers' `load_adapter`, or by PEFT's `inject_adapter_in_model`
            states = {name: [getattr(layer, key, None) for key in _LAYER_STATE] for name, layer in layers.items()}
            settings["adapter"] = [{name: _adapter_settings(own) for name, own in adapters.items()}, states]

    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True, default=str).encode())
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _starting_adapter(model: Any) -> dict[str, torch.Tensor]:
    """Its weights; none for a fresh LoRA, whose B is zero, so that runs of every rank and seed share one reference."""
    weights = {name: tensor for name, tensor in model.state_dict().items() if REFERENCE_ADAPTER in name.split(".")}
    is_fresh = all(".lora_A." in name or (".lora_B." in name and not tensor.any()) for name, tensor in weights.items())
    return {} if is_fresh else weights


def _adapter_settings(config: Any) -> dict[str, Any]:
    settings = {key: value for key, value in config.to_dict().items() if key not in _ADAPTER_BOOKKEEPING}
    return {key: sorted(value) if isinstance(value, set) else value for key, value in settings.items()}


def answer_keys(table: GroupTable) -> Keys:
    """For each answer, a hash of its tokens and its prompt's."""
    keys = []
    for start in range(0, len(table), 4096):
        for group in table.groups(np.arange(start, min(start + 4096, len(table)))):
            seed = xxhash.xxh3_64_intdigest(group.prompt_ids.astype("<i4").data)
            keys += [xxhash.xxh3_64_intdigest(ids.astype("<i4").data, seed) for ids in group.answer_ids]
    return np.array(keys, dtype=np.uint64)


class ReferenceCache:
    """A folder for each model. Files are only added, each whole, so any number of jobs can read and write at once."""

    def __init__(self, root: Path, model_key: str) -> None:
        self._folder = root / "reference" / model_key / "tokens"

    def tokens(self, keys: Keys) -> Iterator[tuple[Indices, NDArray[np.float32]]]:
        """From each file: which of these answers it holds, and a log-prob for each of their tokens."""
        for known, lengths, logps in self._files():
            order, ends = np.argsort(known), lengths.cumsum()
            places = order[np.searchsorted(known, keys, sorter=order).clip(max=len(known) - 1)]
            answers = np.flatnonzero(known[places] == keys)
            yield answers, logps[ranges((ends - lengths)[places[answers]], ends[places[answers]])]

    def add(self, keys: Keys, lengths: Indices, logps: NDArray[np.float32]) -> None:
        with atomic(self._folder / f"{xxhash.xxh3_64_hexdigest(keys.tobytes())}.npz") as scratch:
            np.savez(scratch, format_version=FORMAT_VERSION, keys=keys, lengths=lengths, logps=logps)

    def _files(self) -> Iterator[list[np.ndarray]]:
        for file in sorted(self._folder.glob("[!.]*.npz")):
            try:
                with file.open("rb") as stream, np.load(stream) as stored:
                    check_format_version({"format_version": int(stored["format_version"])}, str(file))
                    arrays = [stored[name] for name in ("keys", "lengths", "logps")]
            except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
                notice(f"{file} is damaged; its reference log-probs are computed again.")
                file.unlink(missing_ok=True)
            except FileNotFoundError:  # another job found it damaged first
                continue
            else:
                yield arrays


@dataclass
class Reference:
    cache: ReferenceCache
    packer: Packer
    open_model: Callable[[], AbstractContextManager[Any]]
    show_progress: bool
    needed: bool = True  # if not, its log-probs are all 0
    computed: int = 0  # rows
    cached: int = 0
    seconds: float = 0.0
    _logps: dict[GroupTable, torch.Tensor] = field(default_factory=dict)

    def logps(self, table: GroupTable) -> torch.Tensor:
        """One for each of the table's tokens. The first call for a table is a collective."""
        if not self.needed:
            return torch.zeros(1).expand(int(table.first_tokens[-1]))
        if table not in self._logps:
            started = time.perf_counter()
            self._logps[table] = torch.from_numpy(self._find_or_compute(table))
            self.seconds += time.perf_counter() - started
        return self._logps[table]

    def _find_or_compute(self, table: GroupTable) -> np.ndarray:
        # Rank 0 alone reads the cache, so that all ranks agree on what is missing.
        keys = answer_keys(table) if self.packer.rank == 0 else None
        logps, known = broadcast_object_list([None if keys is None else self._look_up(table, keys)])[0]
        if not known.all():
            with self.open_model() as model:
                missing = np.flatnonzero(~np.logical_and.reduceat(known, table.first_answers[:-1]))
                for answers in self._compute(model, table, missing, logps, known):
                    if keys is not None:
                        self.cache.add(keys[answers], table.answer_lengths[answers], logps[table.tokens_of(answers)])
            self.computed += len(missing)
            self.cached -= len(missing)
        self.cached += len(table)
        return logps

    def _look_up(self, table: GroupTable, keys: Keys) -> tuple[np.ndarray, np.ndarray]:
        logps, known = np.zeros(table.first_tokens[-1], np.float32), np.zeros(len(keys), bool)
        for answers, found in self.cache.tokens(keys):
            logps[table.tokens_of(answers)], known[answers] = found, True
        return logps, known

    def _compute(
        self, model: Any, table: GroupTable, rows: Indices, logps: np.ndarray, known: np.ndarray
    ) -> Iterator[Indices]:
        """Fill in `logps`, and yield, now and then, the answers computed since last time."""
        chunks = table.chunks(rows, self.packer) if len(rows) else []
        unwritten, last_write = [], time.monotonic()
        with tqdm(total=len(rows), desc="Reference", unit="row", disable=not (chunks and self.show_progress)) as bar:
            for chunk in chunks:
                answers = table.answers_of(chunk)
                unwritten.append(answers := answers[~known[answers]])
                logps[table.tokens_of(answers)] = self._score(model, table, answers)
                bar.update(len(chunk))
                if chunk is chunks[-1] or time.monotonic() - last_write > _SECONDS_BETWEEN_WRITES:
                    yield np.concatenate(unwritten)
                    unwritten, last_write = [], time.monotonic()

    def _score(self, model: Any, table: GroupTable, answers: Indices) -> np.ndarray:
        row_of_each = np.searchsorted(table.first_answers, answers, side="right") - 1
        rows = np.unique(row_of_each)
        of_rows = dict(zip(table.answers_of(rows).tolist(), sequences_of(table.groups(rows)), strict=True))
        sequences, starts = [of_rows[answer] for answer in answers], np.flatnonzero(np.diff(row_of_each, prepend=-1))
        whole, alone = units_of(sequences, map(range, starts, [*starts[1:], len(answers)]), self.packer)
        packs = self.packer.packs(sequences, whole + alone)
        logps = self.packer.score(model, packs, int(table.answer_lengths[answers].sum())).values[:, LOGP].cpu().numpy()
        if not np.isfinite(logps).all():
            raise UserError("The starting model gives NaN or infinite log-probs. Check its weights and `dtype`.")
        return logps


@contextmanager
def without_trained_adapter(model: Any) -> Iterator[None]:
    """A PEFT model as it started: with its starting adapter if it had one, else with none."""
    trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    with use_adapter(model, REFERENCE_ADAPTER if REFERENCE_ADAPTER in model.peft_config else None):
        # PEFT freezes an adapter that it switches off, and FSDP notes for good what trains at its first forward pass.
        for parameter, requires_grad in trainable:
            parameter.requires_grad_(requires_grad)
        yield
    for parameter, requires_grad in trainable:  # switching back thaws the whole adapter, also parts that were frozen
        parameter.requires_grad_(requires_grad)
