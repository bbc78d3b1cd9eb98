import os
import subprocess
import sys

import pytest
from kernels import LayerRepository, use_kernel_mapping
from transformers import AutoModel, AutoModelForCausalLM

from factual_dpo.models.ref import ModelRef
from tests.training.trainers import ours

# As on a processor with AVX-512 BF16. Any request to the Hub is recorded, and not sent.
SCRIPT = """
import importlib, sys, unittest.mock, huggingface_hub
{first}
import bitsandbytes.backends.cpu.ops as operators
import bitsandbytes._ops, bitsandbytes.functional
from huggingface_hub.utils import get_session
bitsandbytes.functional.has_avx512bf16 = lambda: True
bitsandbytes._ops.register_kernel = lambda *_, **__: lambda function: function
with unittest.mock.patch.object(type(get_session()), "send", side_effect=RuntimeError("no network")) as send:
    importlib.reload(operators)
print(send.called)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="bitsandbytes is installed on Linux only")
@pytest.mark.parametrize(("first", "asks_the_hub"), [("", True), ("import factual_dpo", False)])
@pytest.mark.slow
def test_bitsandbytes_fetches_no_code(first, asks_the_hub, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in ("LOCAL_KERNELS", "HF_HUB_OFFLINE")}
    environment |= {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_HOME": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT.format(first=first)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.stdout.strip() == str(asks_the_hub), result.stderr
    assert ("from kernels-community" in result.stderr) == asks_the_hub


class Fetched(Exception):
    pass


@pytest.fixture
def as_on_cuda(monkeypatch):
    """There, transformers has a kernel on the Hub for each norm. To fetch one fails in a job without a network."""

    def fetch(_):
        raise Fetched

    monkeypatch.setattr(LayerRepository, "load", fetch)
    norm = LayerRepository("kernels-community/norms", layer_name="RMSNorm", version=1)
    with use_kernel_mapping({"RMSNorm": {"cpu": norm}}):
        yield


def test_transformers_fetches_code_only_for_who_asks(tiny_model, tmp_path, as_on_cuda):
    with pytest.raises(Fetched):
        AutoModelForCausalLM.from_pretrained(tiny_model())
    with pytest.raises(Fetched):
        ours(tiny_model(), tmp_path, model_init_kwargs={"use_kernels": True})
    for model in (ModelRef(tiny_model()).load(), ModelRef(tiny_model()).load(AutoModel)):
        assert not model.use_kernels
    for packing in (True, False):
        assert ours(tiny_model(), tmp_path / str(packing), packing=packing).train().global_step == 2
