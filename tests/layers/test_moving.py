"""random_ltd and ragged_ops, which only move and alias values."""

import random

import pytest
import torch
from _deepwheel import ops

ltd, ragged = ops.load("random_ltd"), ops.load("ragged_ops")


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.by_release
@pytest.mark.by_system
def test_random_ltd_values_and_gradients(device, dtype, batch_first, seed):
    from deepspeed.ops.random_ltd.dropping_utils import (
        GatherTokens,
        ScatterTokens,
        gpt_sample_tokens,
    )

    chance = random.Random(seed)
    batch, length, width = (chance.randint(1, most) for most in (4, 40, 9))
    [chosen], _ = gpt_sample_tokens(chance.randint(1, length), length, batch, device=device)
    assert [sorted(set(row)) for row in chosen.tolist()] == chosen.tolist()
    x = torch.randn(batch, length, width).to(dtype).requires_grad_()
    whole, part = GatherTokens.apply(x if batch_first else x.transpose(0, 1), chosen, batch_first)
    y = ScatterTokens.apply(whole, part * 2, chosen, batch_first)
    y = y if batch_first else y.transpose(0, 1)
    factor = torch.tensor([[1 + (i in row) for i in range(length)] for row in chosen.tolist()])
    assert torch.equal(y, x * factor[..., None])
    weight = torch.randn_like(x)
    assert torch.equal(torch.autograd.grad(y, x, weight.clone())[0], weight * factor[..., None])


def test_random_ltd_masks(device):
    mask = torch.randn(2, 1, 6, 6)
    assert torch.equal(ltd.mask_gather_gpt(mask, 4), mask[..., :4, :4])
    indices = torch.rand(3, 2, 6).argsort()[..., :4].int()
    expected = [[m[:, i][:, :, i].tolist() for m, i in zip(mask, layer)] for layer in indices]
    assert ltd.mask_gather_bert(mask, indices).tolist() == expected


def test_random_ltd_refuses_what_does_not_fit():
    x, part, mask = torch.zeros(1, 4, 3), torch.ones(1, 2, 3), torch.zeros(1, 1, 4, 4)

    def ids(*values):
        return torch.tensor([values], dtype=torch.int32)

    cases = [
        (IndexError, "has 4", lambda: ltd.token_gather(x, ids(0, 4), True)),
        (IndexError, "has -1", lambda: ltd.token_scatter_(x, part, ids(-1, 1), True)),
        (IndexError, "has 9", lambda: ltd.token_sort_(ids(9, 1)[None], 4)),
        (IndexError, "has 4", lambda: ltd.mask_gather_bert(mask, ids(4)[None])),
        (IndexError, "length is 5", lambda: ltd.mask_gather_gpt(mask, 5)),
        (TypeError, "float32", lambda: ltd.token_gather(x, ids(0).float(), True)),
        (TypeError, "float16", lambda: ltd.token_scatter_(x, part.half(), ids(0, 1), True)),
        (ValueError, "indices has shape", lambda: ltd.token_gather(x, ids(0), False)),
        (ValueError, "has shape", lambda: ltd.token_scatter_(x, part[..., :1], ids(0, 1), True)),
        (ValueError, "twice", lambda: ltd.token_scatter_(x, part, ids(1, 1), True)),
    ]
    for kind, message, call in cases:
        with pytest.raises(kind, match=message):
            call()
    assert not x.any()


@pytest.mark.by_release
@pytest.mark.by_system
def test_ragged_views_share_the_buffer(device, dtype):
    buffer, like = torch.zeros(200, dtype=torch.uint8)[8:], torch.randn(3, 5).to(dtype).t()
    view = ragged.allocate_view_on(like, buffer, 16).copy_(like)
    assert (view.stride(), view.data_ptr()) == (like.stride(), buffer.data_ptr() + 16)
    assert torch.equal(buffer[16 : 16 + like.nbytes].view(dtype), like.t().flatten())
    assert torch.equal(ragged.allocate_view_like((3,), (5,), like, buffer, 16), like[0])
    assert ragged.allocate_view_like((0, 2), (2, 1), like, buffer, 192).shape == (0, 2)
    host = ragged.allocate_fast_host_buffer(like)
    assert (host.shape, host.dtype, host.is_cpu) == (like.shape, dtype, True)


@pytest.mark.parametrize(
    ("kind", "strides", "offset"),
    [(IndexError, (1,), 28), (IndexError, (1,), -4), (ValueError, (1,), 2), (ValueError, (-1,), 0)],
)
def test_a_ragged_view_that_does_not_fit(kind, strides, offset):
    with pytest.raises(kind):
        ragged.allocate_view_like((2,), strides, torch.empty(0), torch.zeros(8), offset)
