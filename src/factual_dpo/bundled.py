"""The recipes, launch configs and suites that ship with the package."""

from pathlib import Path

BUNDLED_FOLDERS = ("recipes", "launch", "evals")


def bundled(relative: str) -> Path:
    """A shipped file or folder, by its path in the repository."""
    package = Path(__file__).parent
    in_wheel = package / "_bundled"
    return (in_wheel if in_wheel.is_dir() else package.parents[1]) / relative
