"""Files of format 1, as format 2 has them. They are upgraded as they are read, and no other module knows of them."""

from pathlib import Path
from typing import Any

from factual_dpo.upgrades import jobs, results, runs
from factual_dpo.upgrades.jobs import writers_in as writers_in

_BY_FILE = runs.BY_FILE | results.BY_FILE | jobs.BY_FILE


def upgraded(record: dict[str, Any], path: Path) -> dict[str, Any]:
    """A record of format 1 from this file: the whole of a JSON or YAML file, or one line of a journal."""
    for pattern, upgrade in _BY_FILE.items():
        if path.absolute().match(pattern):
            record = upgrade(record, path)
    return record
