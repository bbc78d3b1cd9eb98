"""The verifier's flags, written once for `score`, `label`, `pairs` and `improve`."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from factual_dpo.errors import UserError

_OPTIONS: dict[str, tuple[str, type, str]] = {  # the setting: its flag, its type and its help
    "kind": ("--verifier", str, "reader, nli, judge, reference or prm."),
    "model": ("--verifier_model", str, "A Hub id, a folder, or a name at the endpoint. reader and nli have one."),
    "base_url": ("--verifier_url", str, "judge, reader: an OpenAI-compatible endpoint, with $OPENAI_API_KEY."),
    "extra_body": ("--verifier_extra_body", str, "judge, reader: more fields for each request, as a JSON object."),
    "steps": ("--steps", str, "sentences, paragraphs or whole. By default the row's own, or the verifier's usual."),
    "use_gold": ("--use_gold/--ignore_gold", bool, "Let a row's gold `answer` decide (on for reader, and in improve)."),
    "nli_family": ("--nli_family", str, "nli: nli, minicheck or factcg (by the model's name)."),
    "chunk_sentences": ("--chunk_sentences", int, "nli: sentences of evidence read together (1)."),
    "max_chunks": ("--max_chunks", int, "nli: read only the chunks that share the most words with a step (all)."),
    "prm_family": ("--prm_family", str, "prm: qwen, math_shepherd, rlhflow or token_classifier (detected)."),
    "match": ("--match", str, "reference: math, exact, contains or f1 (math for a boxed answer, else contains)."),
    "max_extra_words": ("--max_extra_words", int, "reference, reader: words allowed beside the right answer (10)."),
    "max_tokens": ("--max_tokens", int, "judge: the longest reply (512, and more for a judge that is still thinking)."),
    "dtype": ("--dtype", str, "float32, bfloat16 or float16 (bfloat16 on a GPU, float32 on a CPU)."),
    "batch_size": ("--batch_size", int, "Sequences in a forward pass (16)."),
    "concurrency": ("--concurrency", int, "Calls to an endpoint at a time (8)."),
    "timeout": ("--timeout", float, "Seconds for each try of a call, start to end (120)."),
    "retries": ("--retries", int, "Further tries of a failed call (4)."),
    "cache_dir": ("--cache_dir", Path, "Where scores and replies are kept ($FACTUAL_DPO_CACHE)."),
    "cache_tag": ("--cache_tag", str, "A new tag starts afresh, as after new weights behind an old name."),
    "trust_remote_code": ("--trust_remote_code", bool, "Run the model's own code."),
}


def with_verifier_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer these flags in place of the command's `**flags`."""
    own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
    added = []
    for name, (flag, kind, text) in _OPTIONS.items():
        annotation: Any = Annotated[kind | None, typer.Option(flag, help=text, rich_help_panel="Verifier")]
        added.append(
            inspect.Parameter(f"verifier_{name}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    command.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in own + added}
    return command


def chosen_verifier(flags: Mapping[str, Any]) -> dict[str, Any]:
    given = {name.removeprefix("verifier_"): value for name, value in flags.items() if value is not None}
    if "kind" not in given:
        raise UserError(
            "Choose a verifier with --verifier: reader or nli (need `evidence`), reference (needs a gold `answer`), "
            "judge, or prm (for mathematics)."
        )
    return given


def as_arguments(settings: Mapping[str, Any]) -> list[str]:
    flags = [(_OPTIONS[name][0], value) for name, value in settings.items()]
    return [flag.split("/")[not value] if isinstance(value, bool) else f"{flag}={value}" for flag, value in flags]
