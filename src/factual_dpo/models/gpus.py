"""Which of this machine's GPUs are ours. A vLLM server on the same machine keeps those that it has filled.

They are left out by number. To change CUDA_VISIBLE_DEVICES could come too late for this process: the driver reads it
once, when a user's script or a library first asks for a GPU.
"""

import subprocess
import sys
from functools import cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from factual_dpo.console import notice

_LEAST_FREE = 0.5  # of a card; vLLM takes nine tenths
# In a process of its own, since asking takes memory on each card for as long as the process lives.
_FREE_SHARES = """
import torch
for index in range(torch.cuda.device_count()):
    try:
        free, total = torch.cuda.mem_get_info(index)
    except RuntimeError:  # too full even for that
        free, total = 0, 1
    print(free / total)
"""

_left: set[int] = set()


def own_gpus() -> list[int]:
    return [index for index in _all_gpus() if index not in _left]


def visible_devices() -> list[str]:
    """Where a model may load. If the server has every card, a small verifier may still fit beside it."""
    return [f"cuda:{index}" for index in own_gpus() or _all_gpus()] or ["cpu"]


def default_device() -> str:
    return visible_devices()[0]


def leave_gpus_to(url: str | None) -> bool:
    """Keep off the cards of the server at `url` from now on. Says whether there are any."""
    if url and is_here(url) and _all_gpus():
        _leave_filled()
        return bool(_left)
    return False


def is_here(url: str) -> bool:
    host = str(urlsplit(url).hostname)
    try:
        return (address := ip_address(host)).is_loopback or address.is_unspecified
    except ValueError:
        return host == "localhost"


@cache
def _leave_filled() -> None:
    """Only once: later on, our own models fill cards too."""
    _left.update(index for index, free in enumerate(_free_shares()) if free < _LEAST_FREE)
    if _left and own_gpus():
        notice(f"The vLLM server keeps {len(_left)} of the {len(_all_gpus())} GPUs to itself.")


def _all_gpus() -> range:
    import torch

    return range(torch.cuda.device_count())


def _free_shares() -> list[float]:
    printed = subprocess.run([sys.executable, "-c", _FREE_SHARES], check=True, stdout=subprocess.PIPE).stdout
    return list(map(float, printed.split()))
