"""Saving a figure in the two forms that people need: one for a screen and one for a paper."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from factual_dpo.storage import atomic


def save_figure(figure: Figure, stem: Path) -> list[Path]:
    """Write `<stem>.png` and `<stem>.pdf`, each whole or not at all, and return their paths in that order."""
    paths = []
    # Without a date, the same figure gives the same bytes. Publishers refuse the default Type 3 fonts.
    for suffix, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
        path = stem.with_name(f"{stem.name}.{suffix}")
        with atomic(path) as scratch, rc_context({"pdf.fonttype": 42}):
            figure.savefig(scratch, format=suffix, dpi=160, metadata=metadata)
        paths.append(path)
    return paths
