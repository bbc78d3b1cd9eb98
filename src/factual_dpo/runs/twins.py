"""A run that would repeat another's training gets a copy of its folder. The sweep's manifest says which those are."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from factual_dpo.console import notice
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.recipes.recipe import write_recipe
from factual_dpo.runs.folders import RunFolder, SweepFolder
from factual_dpo.runs.identity import Identity
from factual_dpo.storage import atomic, is_locked, locked, write_json

Twins = dict[str, dict[str, Any]]  # by a copy's name: `same_as`, the run that trains; and its own `arm` and `keys`


def copy_twins(sweep: SweepFolder) -> None:
    for name, twin in sweep.manifest()["twins"].items():
        source, copy = RunFolder(sweep.path / twin["same_as"]), RunFolder(sweep.path / name)
        if source.finished and not copy.finished and not is_locked(copy.path):
            with locked(copy.path):
                _copy(source, copy, twin)
            notice(f"finished {name}, as a copy of {twin['same_as']}")


def _copy(source: RunFolder, copy: RunFolder, twin: Mapping[str, Any]) -> None:
    """The summary comes last, since it marks the run as finished."""
    own = {source.recipe_file, source.identity_file, source.summary_file, source.tracking_file, source.log_file}
    for file in _visible_files(source.path) - own - {source.stop_file}:
        with atomic(copy.path / file.name) as scratch:
            shutil.copyfile(file, scratch)
    flipping = {"label_flipping": twin["keys"]["label_flipping"]}
    write_recipe(copy.recipe_file, read_yaml(source.recipe_file) | twin["keys"])
    identity = Identity.read(source.identity_file)
    identity.settings.update(flipping)
    identity.write(copy.identity_file)
    write_json(copy.summary_file, source.summary() | flipping | {"arm": twin["arm"], "same_as": twin["same_as"]})


def _visible_files(folder: Path) -> set[Path]:
    return {path for path in folder.glob("[!.]*") if path.is_file()}
