"""One rank of a test: runs a list of jobs in one process, since importing the libraries takes longer than a job."""

import json
import os
import runpy
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from factual_dpo import FactualDPOTrainer
from factual_dpo.errors import UserError
from factual_dpo.runs.folders import StoppedOnRequest
from factual_dpo.training.run import train_recipe


def allow_fsdp_on_the_cpu():
    """Accelerate keeps FSDP for accelerators, and would silently give plain DDP here."""
    original = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP  # or the next call would undo it
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    AcceleratorState.__init__ = init


def copy_as_cuda_does():
    """FSDP gathers weights with `_foreach_copy_`. On CUDA that goes through float, which has one spelling of NaN."""
    original = torch._foreach_copy_

    def copy(targets, *args, **kwargs):
        result = original(targets, *args, **kwargs)
        for target in targets:
            if target.dtype == torch.bfloat16:
                target.view(torch.int16).masked_fill_(target.isnan(), 0x7FFF)
        return result

    torch._foreach_copy_ = copy


def signal_after(method, step, name):
    """Send this process a signal when `method` returns, `step` steps into the run. Only the last rank does."""
    original = getattr(FactualDPOTrainer, method)

    def interrupted(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        if self.state.global_step == step and self.args.process_index == self.args.world_size - 1:
            os.kill(os.getpid(), getattr(signal, name))
        return result

    return patch.object(FactualDPOTrainer, method, interrupted)


if __name__ == "__main__":
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        allow_fsdp_on_the_cpu()
        copy_as_cuda_does()
    jobs = json.loads(sys.argv[1])
    if any(job.get("use_liger_kernel") for job in jobs):
        runpy.run_path(str(Path(__file__).parents[1] / "logprobs/interpreted_liger.py"))
    for job in jobs:
        with ExitStack() as stack, suppress(StoppedOnRequest):
            if fault := job.pop("fault", None):
                stack.enter_context(signal_after(*fault))
            if refusal := job.pop("refusal", None):
                stack.enter_context(pytest.raises(UserError, match=refusal))
            train_recipe(None, **job)
        AcceleratorState._reset_state()
