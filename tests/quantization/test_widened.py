"""16-bit matmuls as they run on a CPU with no instructions for them, whichever this one is."""

import copy
import random

import pytest
import torch
from _deepwheel.native import matmul as native
from _deepwheel.quantized import matmul, widened
from deepspeed.linear import merge_lora
from torch.utils._python_dispatch import TorchDispatchMode

from .architectures import QUANTIZATION, cases, logits, lora_for, opened, plain_model, tuned
from .reference import assert_near


@pytest.fixture(autouse=True)
def _without_the_instructions(monkeypatch):
    monkeypatch.setattr(native, "cpu_multiplies", lambda dtype: dtype.itemsize > 2)
    monkeypatch.setattr(matmul, "TILE_VALUES", dict.fromkeys(matmul.TILE_VALUES, 1000))


class MatmulTypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.seen.add(args[0].dtype)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("seed", range(12))
def test_values_and_gradients_agree_with_float64(seed):
    chance = random.Random(seed)
    dtype = chance.choice([torch.bfloat16, torch.float16])
    inputs, outputs = chance.randint(1, 90), chance.randint(1, 90)
    rows = [chance.randint(1, 7) for _ in range(seed % 3)]
    x, weight = (
        torch.randn(*shape, inputs, dtype=dtype).requires_grad_() for shape in (rows, [outputs])
    )
    exact = x.double() @ weight.double().t()
    upstream = torch.randn_like(exact).to(dtype)
    with MatmulTypes() as types:
        y = widened.linear(x, weight)
        gradients = torch.autograd.grad(y, (x, weight), upstream)
    assert types.seen == {torch.float32}
    assert (y.dtype, y.shape) == (dtype, exact.shape)
    assert_near(y, exact)
    for ours, theirs in zip(gradients, torch.autograd.grad(exact, (x, weight), upstream.double())):
        assert_near(ours, theirs.double())


@pytest.mark.parametrize("name", cases("llama", "gpt2", "qwen3-moe"))
def test_a_whole_model_gives_what_torch_does(name, tmp_path, monkeypatch):
    (plain := plain_model(name)).bfloat16().save_pretrained(tmp_path)
    model = tuned(opened(type(plain), tmp_path, lora_for(name), QUANTIZATION).bfloat16())

    def step(model):
        trained = [each for each in model.parameters() if each.requires_grad]
        gradients = torch.autograd.grad((y := logits(model)).float().square().sum(), trained)
        return y.float(), torch.cat([each.flatten().float() for each in gradients])

    with MatmulTypes() as types:
        ours = step(copy.deepcopy(model))
    assert types.seen == {torch.float32} or name == "qwen3-moe"  # Its router is no nn.Linear.
    monkeypatch.setattr(native, "cpu_multiplies", lambda _: True)
    for actual, expected in zip(ours, step(model)):
        assert (actual - expected).norm() < 0.05 * expected.norm()
    assert not any("forward" in vars(each) for each in merge_lora(model).modules())
