"""DS4Sci_EvoformerAttention, against the formula in float64."""

import random

import pytest
import torch
from _deepwheel.tiled import tile
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch):
    monkeypatch.setattr(get_accelerator(), "on_accelerator", lambda _: True)


def inputs(batch, rows, length, heads, size, dtype=torch.float32):
    shapes = [(batch, rows, length, heads, size)] * 3
    shapes += [(batch, rows, 1, 1, length), (batch, 1, heads, length, length)]
    return [torch.randn(each, dtype=dtype).requires_grad_() for each in shapes]


def reference(q, k, v, *biases):
    scores = torch.einsum("bnqhd,bnkhd->bnhqk", q.double(), k.double()) / q.shape[-1] ** 0.5
    scores = scores + sum(each.double() for each in biases if each is not None)
    return torch.einsum("bnhqk,bnkhd->bnqhd", scores.softmax(-1), v.double())


def assert_close_in_its_type(actual, expected):
    tolerance = max(torch.finfo(actual.dtype).eps, 3e-6) * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def check(q, k, v, *biases):
    trained = [each for each in (q, k, v, *biases) if each is not None and each.requires_grad]
    actual, expected = DS4Sci_EvoformerAttention(q, k, v, [*biases]), reference(q, k, v, *biases)
    assert actual.dtype == q.dtype
    assert_close_in_its_type(actual, expected)
    upstream = torch.randn(q.shape[::-1], dtype=q.dtype).permute(4, 3, 2, 1, 0)  # not contiguous
    gradients = torch.autograd.grad(actual, trained, upstream)
    for pair in zip(gradients, torch.autograd.grad(expected, trained, upstream.double())):
        assert_close_in_its_type(*pair)


@pytest.mark.by_release
@pytest.mark.by_system
def test_values_and_gradients(place, dtype):
    check(*inputs(2, 3, 20, 2, 8, dtype))


@pytest.mark.parametrize("seed", range(10))
def test_any_shape_tiling_and_choice_of_biases(place, seed, monkeypatch):
    chance = random.Random(seed)
    room = chance.choice([1, 200, 1500, 4000])
    monkeypatch.setattr(tile, "TILE_VALUES", dict.fromkeys(tile.TILE_VALUES, room))
    sizes = (chance.randint(*each) for each in ((1, 2), (1, 3), (17, 24), (1, 3), (1, 40)))
    q, k, v, mask, pair = inputs(*sizes)
    check(q, k, v, *[[], [mask], [None, pair], [mask.detach(), pair], [mask, pair]][seed % 5])


def test_masks_as_openfold_makes_them(place, dtype):
    q, k, v, _, pair = inputs(1, 3, 18, 2, 4, dtype)
    is_kept = torch.rand(1, 3, 1, 1, 18) < 0.6
    mask = (1e9 * (is_kept.float() - 1)).to(dtype)  # minus infinity, in float16
    check(q, k, v, mask, pair)
    mask[0, 1] = mask.min()  # a row that is all padding
    result = DS4Sci_EvoformerAttention(q, k, v, [mask, pair])
    gradients = torch.autograd.grad(result.sum(), (q, k, v, pair))
    assert all(each.isfinite().all() for each in (result, *gradients))


def test_autocast_changes_nothing(place):
    q, k, v, *biases = inputs(1, 2, 17, 2, 8)
    with torch.autocast(q.device.type, torch.bfloat16):
        check(q, k, v, *biases)


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.untyped_storage().nbytes() // result.itemsize)
        return result


def test_the_whole_of_the_scores_is_never_made():
    q, k, v, *biases = inputs(1, 64, 128, 4, 4)
    with LargestTensor() as largest:
        DS4Sci_EvoformerAttention(q, k, v, biases).sum().backward()
    assert largest.values <= 64 * 4 * 128 * 128 / 4


def test_a_wrong_input_is_named():
    q, k, v, *biases = inputs(1, 2, 17, 2, 8)
    with pytest.raises(ValueError, match=r"V has shape \(1, 2, 17, 2, 4\)"):
        DS4Sci_EvoformerAttention(q, k, v[..., :4], biases)
    with pytest.raises(TypeError, match="float64"):
        DS4Sci_EvoformerAttention(q.double(), k, v, biases)
