"""The first pass, on sums so large that a first gradient is stored past the cache."""

import pytest
import torch
from _deepwheel.native.optimizers import gradients


@pytest.mark.parametrize("offset", [0, 3, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_large_gradient_replaces_its_sum_and_then_adds_to_it(dtype, offset):
    source = torch.Generator().manual_seed(offset)
    size = (1 << 18) + int(torch.randint(40_000, (), generator=source))
    grad = torch.randn(size + 1, generator=source).to(dtype)[1:]
    buffer = torch.full((size + 64,), 7, dtype=dtype)
    wanted, where = buffer.clone(), slice(offset, offset + size)
    for count in (1, 2):
        norm = gradients.take(buffer[where], grad, adds=count > 1)
        wanted[where] = count * grad
        assert torch.equal(buffer, wanted)
        assert norm == pytest.approx(wanted[where].double().norm().item(), rel=1e-5)
    grad[size // 2] = torch.inf
    assert gradients.take(buffer[where], grad) == torch.inf
