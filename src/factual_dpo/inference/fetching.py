"""Getting a model's files, and saying why that failed. It needs no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from factual_dpo.errors import UserError


def fetch_model(name: str, revision: str | None = None) -> None:
    """Download a model ahead of a job that has no network."""
    from huggingface_hub import constants, list_repo_files, snapshot_download

    if Path(name).expanduser().is_dir():
        return
    with explained_loading(name):
        try:
            files = [] if constants.HF_HUB_OFFLINE else list_repo_files(name, revision=revision)
        except Exception:  # the Hub is out of reach, or refuses: `snapshot_download` tries the cache, or says which
            files = []
        is_pickled = files and not any(file.endswith(".safetensors") for file in files)
        weights = "pytorch_model*.bin" if is_pickled else "model*.safetensors"
        patterns = [weights, "*.json", "*.txt", "*.model", "*.jinja", "*.py"]
        snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")


@contextmanager
def explained_loading(name: str, called: str = "the model") -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            fix = f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
        else:
            cause = str(error).strip().partition("\n")[0]
            fix = f"{cause}\nGive a model's folder, or a Hub id that is reachable or already downloaded."
        raise UserError(f"Cannot load {called} `{name}`: {fix}") from None
