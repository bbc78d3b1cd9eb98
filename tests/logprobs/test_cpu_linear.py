import pytest
import torch

from factual_dpo.logprobs.cpu_linear import onednn_linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@pytest.mark.parametrize("shape", [(1, 24), (9, 24), (2, 5, 24)])
@pytest.mark.parametrize("transposed", [False, True])
def test_values_and_gradients_equal_torchs(shape, transposed):
    torch.manual_seed(0)
    weight = torch.randn(24, 40).T if transposed else torch.randn(40, 24)
    inputs = [tensor.requires_grad_() for tensor in (torch.randn(shape), weight, torch.randn(40))]
    found, expected = onednn_linear(*inputs), torch.nn.functional.linear(*inputs)
    torch.testing.assert_close(found, expected)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, direction), torch.autograd.grad(expected, inputs, direction)
    )
