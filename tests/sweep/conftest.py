import pytest

from tests.sweep import rig


@pytest.fixture(autouse=True)
def no_site_controller(tmp_path_factory, monkeypatch, request):
    """Outside the Slurm tests, Slurm's clients find an empty configuration and give up at once."""
    if not request.node.get_closest_marker("slurm"):
        empty = tmp_path_factory.mktemp("no-slurm") / "slurm.conf"
        empty.touch()
        monkeypatch.setenv("SLURM_CONF", str(empty))


@pytest.fixture
def stand_in(monkeypatch):
    rig.use_stand_in(monkeypatch.setattr)
