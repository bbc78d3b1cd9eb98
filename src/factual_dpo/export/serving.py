"""The files beside an export's weights, by which any server prompts, decodes and stops as `eval` did.

They are the base's own, changed only where training changed them. What transformers 5 writes anew is misread by
version 4, which many servers and converters use.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from factual_dpo.console import notice
from factual_dpo.models.files import ModelFiles
from factual_dpo.models.turn_end import stop_tokens
from factual_dpo.storage import write_text

TEMPLATE_FILE = "chat_template.jinja"
_TOKENIZER_FILES = (
    *("tokenizer*.json", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("*.model", "*.model.v*", "*.tiktoken", "tekken.json", "chat_template.*", "tokenization_*.py"),
)
_MODEL_FILES = ("*processor_config.json", "*.py", "LICENSE*", "NOTICE*", "USE_POLICY*")
_HOLD_A_TEMPLATE = ("tokenizer_config.json", "chat_template.json")
_NOT_OF_THE_MODEL = ("_name_or_path", "transformers_version", "use_cache")
# Servers do not read `do_sample`, and transformers refuses to save a temperature of 0. All take this for greedy.
_GREEDY = {"do_sample": True, "top_k": 1}


def on_disk(base: ModelFiles) -> ModelFiles | None:
    """The base as a folder, which the other functions here take. None if it is neither here nor within reach."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError

    if Path(base.base).is_dir():
        return base
    wanted = {"allow_patterns": ["*config.json", *_TOKENIZER_FILES, *_MODEL_FILES], "ignore_patterns": "*/*"}
    for is_offline in (False, True):  # the Hub may refuse what the cache still holds
        try:
            folder = snapshot_download(base.base, revision=base.revision, local_files_only=is_offline, **wanted)
        except IncompleteSnapshotError as error:  # training downloads only what it reads
            notice(f"The Hub is out of reach, so files of {base.base} that were never downloaded are not copied.")
            folder = error.snapshot_path
        except (OSError, ValueError):
            continue
        return replace(base, base=str(folder), revision=None)
    notice(f"{base.base} is neither downloaded nor within reach, so the export has none of its files.")
    return None


def keep_base_config(base: ModelFiles, folder: Path) -> None:
    """In place of the config that transformers saved beside whole weights in `folder`."""
    source = Path(base.base)
    for file in files_in(source, *_MODEL_FILES):
        shutil.copyfile(file, folder / file.name)
    was, now = base.config(), ModelFiles(str(folder), trust_remote_code=base.trust_remote_code).config()
    if was.model_type == now.model_type:  # else it is the text part alone, which has no config of the base's
        _write(folder / "config.json", _patched(_read(source / "config.json"), was.to_dict(), now.to_dict()))


def write_tokenizer(tokenizer: Any, base: ModelFiles | None, folder: Path) -> None:
    for file in files_in(folder, *_TOKENIZER_FILES):
        file.unlink()
    template = tokenizer.chat_template
    if not base or isinstance(template, dict) or not _reads_like(tokenizer, base):
        tokenizer.save_pretrained(folder)
        return
    for file in files_in(Path(base.base), *_TOKENIZER_FILES):
        shutil.copyfile(file, folder / file.name)
    if template:
        write_text(folder / TEMPLATE_FILE, template)
        for file in files_in(folder, *_HOLD_A_TEMPLATE):
            if (stored := _read(file)).get("chat_template", template) != template:
                _write(file, stored | {"chat_template": template})


def with_defaults(template: str, variables: Mapping[str, Any]) -> str:
    """A server gives a template no variables, so the trained ones become its defaults."""
    lines = [
        f"{{% set {name} = {name} if {name} is defined and {name} is not none else {value!r} %}}\n"
        for name, value in variables.items()
        if name.isidentifier() and name in template
    ]
    return "".join(line for line in lines if not template.startswith(line)) + template


def write_decoding(tokenizer: Any, base: ModelFiles | None, folder: Path) -> None:
    """A base's repetition penalty, which servers apply, would punish quoting the passage."""
    sources = [folder, *([Path(base.base)] if base else [])]
    files = (source / name for name in ("generation_config.json", "config.json") for source in sources)
    configured = next((_read(file) for file in files if file.exists()), {})
    tokens = {name: configured[name] for name in ("bos_token_id", "pad_token_id") if configured.get(name) is not None}
    tokens["eos_token_id"] = stop_tokens(tokenizer, configured.get("eos_token_id"))
    _write(folder / "generation_config.json", tokens | _GREEDY)


def _patched(stored: dict[str, Any], was: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    changed = {key: value for key, value in now.items() if value != was.get(key) and key not in _NOT_OF_THE_MODEL}
    for key, value in list(changed.items()):
        if key.endswith("_config") and isinstance(stored.get(key), dict):
            changed[key] = _patched(stored[key], was[key], value)
    if "dtype" in changed and "torch_dtype" in stored:
        changed["torch_dtype"] = changed["dtype"]
    if "rope_theta" in (rope := changed.get("rope_parameters") or {}) and "rope_parameters" not in stored:
        scaling = {key: value for key, value in changed.pop("rope_parameters").items() if key != "rope_theta"}
        changed |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    return stored | changed


def _reads_like(tokenizer: Any, base: ModelFiles) -> bool:
    """Whether training left the base's tokenizer as it is, but for its template and its padding."""
    from transformers import AutoTokenizer

    def traits(it: Any) -> tuple[Any, ...]:
        text = " ".join([" Café 東京 1,234\n\n", *it.get_added_vocab()])
        return it.get_vocab(), it.bos_token, it.eos_token, it(text, verbose=False)["input_ids"]

    if not (source := Path(base.base)).joinpath("tokenizer_config.json").exists():
        return False
    return traits(tokenizer) == traits(AutoTokenizer.from_pretrained(source, trust_remote_code=base.trust_remote_code))


def files_in(folder: Path, *patterns: str) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes()))


def _write(file: Path, values: Mapping[str, Any]) -> None:
    """Without our `format_version`, as the file is transformers'."""
    write_text(file, json.dumps(values, indent=2, ensure_ascii=False) + "\n")
