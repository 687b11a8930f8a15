"""The checksum by which the engine finds changes through `.data`."""

import random

import pytest
import torch

from deepwheel.runtime.compat.training.checksums import checksum


def drawn_weights(draw, device):
    """Yields matrices that start and end anywhere in a word."""
    for _ in range(40):
        rows, width, skipped = draw.randint(2, 2000), draw.choice([7, 768]), draw.randint(0, 3)
        source = torch.Generator().manual_seed(rows)
        values = torch.randn(skipped + rows * width, generator=source)
        dtype = draw.choice([torch.float32, torch.float16, torch.bfloat16])
        yield values.to(device, dtype)[skipped:].view(rows, width)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_shows_one_changed_value_and_two_exchanged_rows(device):
    draw = random.Random(0)
    for weights in drawn_weights(draw, device):
        before = checksum(weights)
        for index in (0, -1, draw.randrange(weights.numel())):
            weights.view(-1)[index].neg_()
            assert not torch.equal(checksum(weights), before)
            weights.view(-1)[index].neg_()
            assert torch.equal(checksum(weights), before)
        rows = draw.sample(range(len(weights)), 2)
        weights[rows] = weights[rows[::-1]]
        assert not torch.equal(checksum(weights), before)
