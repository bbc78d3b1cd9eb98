"""Downloading a model ahead of a job that has no network. It needs no torch."""

from pathlib import Path

from factual_dpo.errors import UserError


def fetch_model(name: str) -> None:
    from huggingface_hub import constants, list_repo_files, snapshot_download

    if Path(name).is_dir():
        return
    try:
        files = [] if constants.HF_HUB_OFFLINE else list_repo_files(name)
        weights = "*.safetensors" if any(file.endswith(".safetensors") for file in files) else "pytorch_model*.bin"
        patterns = [weights, "*.json", "*.txt", "*.model", "*.jinja", "*.py"]
        snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
    except Exception as error:  # the Hub's client raises its own errors, its HTTP library's, and OSError
        raise UserError(f"The model `{name}` is no folder, and could not be downloaded: {error}") from None
