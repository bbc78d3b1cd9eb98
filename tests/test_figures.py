import pytest
from matplotlib.figure import Figure

from factual_dpo.figures import save_figure


def test_a_figure_is_saved_in_both_forms_under_its_whole_name(tmp_path):
    png, pdf = save_figure(Figure(), tmp_path / "new" / "qwen2.5")
    assert (png.name, png.read_bytes()[:4]) == ("qwen2.5.png", b"\x89PNG")
    assert (pdf.name, pdf.read_bytes()[:4]) == ("qwen2.5.pdf", b"%PDF")


def test_a_failed_save_leaves_the_earlier_figure_whole(tmp_path):
    before = {path: path.read_bytes() for path in save_figure(Figure(), tmp_path / "plot")}
    broken = Figure()
    broken.text(0, 0, r"$\nonsense$")
    with pytest.raises(ValueError, match="nonsense"):
        save_figure(broken, tmp_path / "plot")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
