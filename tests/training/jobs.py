"""Whole runs on a tiny model: in this process, or on real ranks."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from factual_dpo.bundled import bundled
from tests import tiny
from tests.training.trainers import SETTINGS


def job(model, folder, name="run", **changes):
    """Eleven pairs in steps of five, so that the last step has fewer pairs than two ranks; so has validation."""
    rows = tiny.make_pairs(11)
    rows[0]["chosen"] *= 12  # one rank's packs outnumber the other's
    tiny.write_jsonl(folder / "pairs" / "train.jsonl", rows)
    tiny.write_jsonl(folder / "pairs" / "validation.jsonl", tiny.make_pairs(1, seed=1))
    settings = {"model_name_or_path": model, "dataset_name": str(folder / "pairs"), "output_dir": str(folder / name)}
    settings |= {"use_peft": True, "lora_r": 4, "lora_target_modules": "all-linear", "factuality_lambda": 5.0}
    settings |= {"pairs_per_step": 5, "max_tokens_per_pack": 90, "num_train_epochs": 2, "learning_rate": 0.02}
    return SETTINGS | settings | {"cache_dir": str(folder / f"{name}-cache")} | changes


def launcher(config, processes=2):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return [
        *(sys.executable, "-m", "accelerate.commands.launch", "--num_processes", str(processes)),
        *("--config_file", str(bundled(f"launch/accelerate/{config}.yaml"))),
        *("--main_process_ip", "127.0.0.1", "--main_process_port", str(port)),
    ]


def run_jobs(config, jobs, *, killed=False):
    start = launcher(config) if config else [sys.executable]
    command = [*start, str(Path(__file__).with_name("rank.py")), json.dumps(jobs)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=500)
        finally:  # ranks that hang would outlive a killed launcher
            for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []:
                child.kill()
            process.kill()
    result = subprocess.CompletedProcess(command, process.returncode, *output)
    assert (result.returncode != 0) == killed, result.stdout + result.stderr
    assert not killed or result.returncode == -9 or "SIGKILL" in result.stderr, result.stderr
    return result


def saved_weights(folder, matching=""):
    (file,) = Path(folder).glob("*model.safetensors")
    return torch.cat([tensor.flatten() for name, tensor in sorted(load_file(file).items()) if matching in name])
