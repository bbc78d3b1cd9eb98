from collections.abc import Callable
from pathlib import Path
from typing import Any

Record = dict[str, Any]

BY_FILE: dict[str, Callable[[Record, Path], Record]] = {}
