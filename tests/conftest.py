import functools
import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest
from PIL import Image

# Set before any library reads them. Subprocesses inherit them.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    TOKENIZERS_PARALLELISM="false",
)

from tests import tiny

REPOSITORY = Path(__file__).parents[1]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def pytest_runtest_teardown():
    """Trainers and loaders collect garbage, which takes 0.4 s each time if it has to look at all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """For what every test needs. pytest's own numbered folders get slower with each one."""
    folder = tmp_path_factory.mktemp("scratch")
    (folder / "slurm.conf").touch()
    return folder


@pytest.fixture(autouse=True)
def private_cache(scratch, monkeypatch):
    """Each test starts with a cold cache of its own."""
    folder = Path(tempfile.mkdtemp(prefix="cache", dir=scratch))
    monkeypatch.setenv("FACTUAL_DPO_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("qwen3", tie_word_embeddings=True)` is the folder of such a model and its tokenizer."""

    @functools.cache
    def build(family="qwen3", **config):
        return tiny.save_model(tmp_path_factory.mktemp(f"tiny-{family}"), family, **config)

    return build


@pytest.fixture(scope="session")
def real_data():
    """Public data sets kept outside the repository; tests that need them skip without them."""
    folder = Path(os.environ.get("FACTUAL_DPO_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set FACTUAL_DPO_TEST_DATA to the folder of the public data sets")
    return folder


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps the first trainer's device and precision for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        assert not sys.modules["torch"]._C.is_autocast_enabled("cpu"), "later tests would compute in bf16"


@pytest.fixture(autouse=True)
def plain_models_on_a_gpu(monkeypatch, request):
    """What the tests compare with is loaded by transformers itself, which would fetch kernels from the Hub."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("USE_HUB_KERNELS", "NO")


@pytest.fixture(autouse=True)
def no_site_controller(scratch, monkeypatch, request):
    """Outside the Slurm tests, Slurm's clients find an empty configuration and give up at once."""
    if not request.node.get_closest_marker("slurm"):
        monkeypatch.setenv("SLURM_CONF", str(scratch / "slurm.conf"))


@pytest.fixture(autouse=True)
def words_stand_in_for_nli(monkeypatch, request):
    """A tiny model's gibberish is not worth a real NLI model. The tests marked `hub` get one."""
    if not request.node.get_closest_marker("hub"):
        from tests.tiny_nli import stand_in_for_default_nli

        stand_in_for_default_nli(monkeypatch)


@pytest.fixture(autouse=True)
def figures_are_not_rendered(monkeypatch, request):
    """That is half the time of a report. The tests of figures and pages render them, and so do the slow ones."""
    looks_at_them = request.path.parent.name == "report" or request.path.stem in ("test_figures", "test_aggregate")
    if not (looks_at_them or request.node.get_closest_marker("slow")):
        dot = Image.new("L", (1, 1))
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **__: dot.save(file, "png"))
