"""A model's files, short of loading its weights: where they are, what they say of their origin, and their hashes."""

import functools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, field_validator

from factual_dpo.errors import UserError
from factual_dpo.storage import file_hash, read_json, write_json
from factual_dpo.store import content_key
from factual_dpo.upgrades import origin_of_run

ADAPTER_CONFIG = "adapter_config.json"
ORIGIN_FILE = "origin.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "tokenizer.json", "*.model", "*.jinja")
_CONFIG_FILES = "*config.json"
# Options of `from_pretrained` that say where and how fast a model runs, or what code may run, or that are keys of ours.
_PASSING_OPTIONS = {"device_map", "max_memory", "low_cpu_mem_usage", "attn_implementation", "use_kernels", "use_cache"}
_PASSING_OPTIONS |= {"token", "cache_dir", "local_files_only", "offload_folder", "trust_remote_code", "weights_only"}
_PASSING_OPTIONS |= {"revision", "dtype", "torch_dtype", "quantization_config", "kernel_config", "allow_all_kernels"}
_PASSING_OPTIONS |= {"experts_implementation", "proxies", "force_download", "use_auth_token"}


@dataclass(frozen=True)
class ModelFiles:
    """A whole model, and maybe an adapter on it."""

    base: str
    revision: str | None = None
    adapter: Path | None = None
    trust_remote_code: bool = False

    def config(self, called: str = "the model", **options: Any) -> Any:
        from transformers import AutoConfig

        with explained_loading(self.base, called):
            return AutoConfig.from_pretrained(
                self.base, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )


def lasting_options(model_init_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Those that make it another model, such as `rope_parameters`, and so must hold wherever it is loaded."""
    given = (model_init_kwargs or {}).items()
    kept = {key: value for key, value in given if key not in _PASSING_OPTIONS and not key.startswith("_")}
    return json.loads(json.dumps(kept, default=lambda config: config.to_dict()))


class Origin(BaseModel):
    """How saved weights were trained. It is published with them, so it names no folder."""

    max_length: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # The rest is about an adapter's base. PEFT records only a name, which may come to mean other weights.
    dtype: str | None = None
    four_bit: tuple[str, bool] | None = None
    model_init_kwargs: dict[str, Any] = {}
    base_files: str | None = None
    trained_base_weights: list[str] = []
    base_sample: dict[str, tuple[int, list[float]]] = {}  # of each matrix: its rows, and its first values

    _only_lasting = field_validator("model_init_kwargs")(lasting_options)

    @classmethod
    def read(cls, folder: Path) -> "Origin":
        """Empty for weights that we did not save."""
        if not (file := folder / ORIGIN_FILE).exists():
            return cls(**origin_of_run(folder))
        try:
            return cls.model_validate(read_json(file, damaged={}) or None)
        except ValidationError:
            raise UserError(
                f"{file} is damaged. Restore it, or delete it to use the weights without their training settings."
            ) from None

    def write(self, folder: Path) -> None:
        write_json(folder / ORIGIN_FILE, self.model_dump(exclude_defaults=True))


def locate(name: str | Path, revision: str | None = None) -> ModelFiles:
    """What a name stands for. Beside an adapter's folder, `revision` is that of its base."""
    name = _expanded(name)
    is_local = Path(name).exists()
    adapter = Path(name) if is_adapter(name) else None if is_local else _hub_adapter(name, revision)
    if adapter is None:
        return ModelFiles(name, revision)
    return ModelFiles(_base_of(adapter), (is_local and revision) or adapter_config(adapter).get("revision"), adapter)


def is_adapter(folder: str | Path) -> bool:
    return Path(folder, ADAPTER_CONFIG).is_file()


def adapter_config(folder: Path) -> dict[str, Any]:
    """Read as PEFT reads it, so that its faults are named here."""
    with explained_loading(str(folder / ADAPTER_CONFIG), "the file", "Restore it, as UTF-8 without a BOM."):
        config = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
        if not isinstance(config, dict):
            raise ValueError("It holds no JSON object.")
    return config


def adapter_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Of each stored weight, by its name in the model."""
    file = next((folder / name for name in _ADAPTER_WEIGHTS if (folder / name).exists()), None)
    if file is None:
        raise UserError(f"{folder} holds no weights: it has no {_ADAPTER_WEIGHTS[0]}. Copy the whole folder.")
    return {name.removeprefix("base_model.model."): shape for name, shape in stored_shapes(file).items()}


def stored_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    """A file that was cut short is an error."""
    from safetensors import safe_open

    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy") as stored:
                return {name: tuple(stored.get_slice(name).get_shape()) for name in stored.keys()}  # noqa: SIM118
        import torch

        return {name: tuple(weight.shape) for name, weight in torch.load(file, "meta", weights_only=True).items()}
    except Exception as error:  # each format has kinds of its own
        raise UserError(f"{file} is damaged or cut short ({error}). Copy it again, or train again.") from None


def places_of(stored: str, near: Path) -> list[str]:
    """Where a stored path may be now, if it was moved together with the folder `near`; the nearest to that first.

    These are guesses. Whoever takes another than the stored one must check its content.
    """
    path, near = Path(stored), near.resolve()
    endings = [Path(*path.parts[start:]) for start in range(1, len(path.parts))] if path.is_absolute() else [path]
    guesses = [folder / ending for ending in endings for folder in near.parents[:-1]]
    # `Path.exists` raises in a folder that may not be read.
    found = dict.fromkeys(str(place.absolute()) for place in (path, *guesses) if os.path.exists(place))  # noqa: PTH110
    return sorted(found, key=lambda place: -len(Path(os.path.commonpath([place, near])).parts))


def _expanded(name: str | Path) -> str:
    return os.path.expanduser(name)  # noqa: PTH111  `Path` would drop the "./" that tells a folder from a Hub id


def _base_of(adapter: Path) -> str:
    stated, recorded = adapter_config(adapter).get("base_model_name_or_path"), Origin.read(adapter).base_files
    fix = f"Set `base_model_name_or_path` in {adapter / ADAPTER_CONFIG} to the folder or Hub id of that model."
    if not (stated and isinstance(stated, str)):
        raise UserError(f"The adapter {adapter} does not name the model that it was trained on. {fix}")
    stated = _expanded(stated)
    places = [place for place in places_of(stated, adapter) if Path(place, "config.json").exists()]
    if recorded and (same := next((place for place in places if folder_hash(place) == recorded), None)):
        return same
    if Path(stated).exists() or Path(stated).is_absolute():
        places = [stated] if Path(stated).exists() else []
    if places and recorded:
        raise UserError(
            f"The model {places[0]} has changed since the adapter {adapter} was trained on it. Put it back as it was, "
            f"or delete {adapter / ORIGIN_FILE} to use the adapter on it anyway."
        )
    if not places and stated.startswith(("/", ".")):
        raise UserError(f"The adapter {adapter} was trained on {stated}, which is not there. {fix}")
    if places and is_adapter(places[0]):
        raise UserError(f"The adapter {adapter} names another adapter, {places[0]}, as its base model. {fix}")
    return places[0] if places else stated


@functools.cache
def _hub_adapter(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download
    from transformers.utils import find_adapter_config_file

    found = None
    with suppress(OSError, ValueError):  # loading it as a whole model will say what is wrong
        found = find_adapter_config_file(name, revision=revision)
    if found is None:
        return None
    with explained_loading(name):
        patterns = [*_ADAPTER_WEIGHTS, "*.json", "*.txt", "*.model", "*.jinja"]
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))


@contextmanager
def explained_loading(
    name: str,
    called: str = "the model",
    advice: str = "Give a model's folder, or a Hub id that is reachable or already downloaded.",
) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError
    from safetensors import SafetensorError

    try:
        yield
    except UserError:
        raise
    except SafetensorError as error:
        raise UserError(f"A weight file of `{name}` is damaged or cut short ({error}). Copy it again.") from None
    except (OSError, ValueError) as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            fix = f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
        else:
            cause = str(error).strip().partition("\n")[0]
            fix = f"{cause}\n{advice}"
        raise UserError(f"Cannot load {called} `{name}`: {fix}") from None


def folder_hash(name: str | Path) -> str:
    """Of this folder's own files, wherever it lies. A Hub id stands for itself."""
    return content_key(file_hashes(Path(name))) if Path(name).is_dir() else str(name)


def file_hashes(folder: Path, without: str = "") -> list[str]:
    files = {
        file for pattern in (*_MODEL_FILES, _CONFIG_FILES) for file in folder.glob(pattern) if file.name != without
    }
    return [_cached_hash(file.resolve(), file.stat().st_size, file.stat().st_ctime_ns) for file in sorted(files)]


@functools.cache  # all runs of a sweep ask for the same base model's files
def _cached_hash(file: Path, size: int, changed: int) -> str:
    return file_hash(file)
