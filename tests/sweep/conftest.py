import pytest

from tests.sweep import rig


@pytest.fixture
def stand_in(monkeypatch):
    rig.use_stand_in(monkeypatch.setattr)


@pytest.fixture
def write(tmp_path, tiny_model):
    """Writes a sweep file of these settings, over a real recipe."""
    recipe = rig.tiny_recipe(tiny_model("qwen3"), tmp_path)
    return lambda **settings: rig.write_sweep(tmp_path, recipe, **settings)
