"""torch has no variable-length kernel for the CPU, so there a stand-in with its documented meaning reads our layout."""

from itertools import pairwise

import pytest
import torch
from torch.nn.attention import varlen

from factual_dpo.logprobs.attention import attend_in_one_call, choose_kernel, fault_of_one_call

CPU = torch.device("cpu")


def by_the_book(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size, lower_right=True):
    before, after = window_size
    assert after == 0
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    outputs = []
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        scores = torch.einsum("qhd,khd->hqk", query[q0:q1], key[k0:k1]) * scale
        visible = torch.ones(q1 - q0, k1 - k0).tril((k1 - k0) - (q1 - q0) if lower_right else 0).bool()
        if before >= 0:
            visible = visible.triu((k1 - k0) - (q1 - q0) - before)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value[k0:k1]))
    return torch.cat(outputs)


def with_grouped_heads(query, key, value, *offsets, enable_gqa, **options):
    assert enable_gqa and key.shape[1] == 2
    return by_the_book(query, key.repeat_interleave(2, 1), value.repeat_interleave(2, 1), *offsets, **options)


@pytest.mark.parametrize("kernel", [by_the_book, with_grouped_heads])
def test_the_one_call_layout_agrees_with_the_segments(monkeypatch, kernel):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    with torch.no_grad():
        assert fault_of_one_call(CPU, torch.float32, 4, 2, 16) is None


def test_the_check_rejects_upper_left_causality(monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", lambda *args, **kw: by_the_book(*args, **kw, lower_right=False))
    assert fault_of_one_call(CPU, torch.float32, 4, 2, 16) == "gives other results"


def test_the_check_rejects_a_kernel_that_ignores_the_window(monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", lambda *args, **kw: by_the_book(*args, **kw | {"window_size": (-1, 0)}))
    assert fault_of_one_call(CPU, torch.float32, 4, 2, 16) == "gives other results"


def test_the_check_rejects_a_kernel_that_cannot_run():
    fault = fault_of_one_call(CPU, torch.float32, 4, 2, 16)
    assert "does not run here" in fault
    assert "CPU" in fault  # so torch took our arguments, and lacks only the kernel


@pytest.mark.gpu
def test_cuda_takes_one_call_a_layer():
    assert choose_kernel(torch.device("cuda"), torch.bfloat16, 32, 8, 128) is attend_in_one_call
