"""Symptom checks for the fixes to deepspeed.linear and FP_Quantize."""

import copy
import pickle
import tempfile
from pathlib import Path

import torch

from ..quantization import runs
from ..training.runs import join

X = torch.linspace(-1, 1, 64).view(1, 64).bfloat16()


def quantizer():
    from deepspeed.linear import QuantizationConfig
    from deepspeed.ops.fp_quantizer import FP_Quantize

    return FP_Quantize(QuantizationConfig(group_size=64))


def layer(lora=False, bias=False):
    from deepspeed.linear import LoRAConfig, OptimizedLinear, QuantizationConfig

    return OptimizedLinear(64, 32, bias, LoRAConfig(2) if lora else None, QuantizationConfig())


def fp_no_zero():
    each = quantizer()
    assert each.dequantize(each.quantize(torch.eye(1, 64) * 480))[0, 1] == 2**-7


def fp_quantize():
    each = quantizer()
    assert each.dequantize(each.quantize(X.half())).dtype == torch.half


def fp_move():
    each = quantizer()
    each.to("cpu")
    each.quantize(X, return_meta_tensor=True)
    each.to(torch.bfloat16)
    assert each.scale.dtype == torch.uint8


def fp8_matmul():
    from deepspeed.ops.fp_quantizer import matmul_fp8

    each = quantizer()
    codes, scales = each.quantize(torch.ones(64, 64).bfloat16(), return_meta_tensor=True)
    each.quantize(X)
    assert matmul_fp8(X.abs(), codes, scales, 64, each)[0, 0] == X.abs().sum()


def quantized_anywhere():
    from deepspeed.linear.quantization import QuantizedParameter

    weight = QuantizedParameter(X)
    assert (weight.dtype, weight.dequantized().shape) == (torch.uint8, X.shape)


def quantized_copy():
    for clone in (copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        weight = layer().weight
        assert torch.equal(clone(weight).dequantized(), weight.dequantized())


def keeps_no_weight(module):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        module(X.clone().requires_grad_())
    assert all(each.numel() < 64 * 32 for each in saved)


def quantized_linear():
    keeps_no_weight(layer())


def lora_forward():
    keeps_no_weight(layer(lora=True))


def quantized_load():
    (each := layer()).load_state_dict({"weight": torch.ones(32, 64).bfloat16()})
    assert each.weight.dequantized().eq(1).all()


def lora_bias():
    each = layer(lora=True, bias=True)
    assert torch.equal(each(X * 0)[0], each.bias)


def lora_offload():
    with tempfile.TemporaryDirectory() as folder:
        join(Path(folder))
        engine = runs.engine_for(runs.network(0, is_quantized=False, offload_ratio=1.0))
        assert engine.module.to("meta")[0].weight.is_cpu


def zero_dtype():
    with tempfile.TemporaryDirectory() as folder:
        join(Path(folder))
        first, second = runs.train(runs.engine_for(runs.network(0)), 2)
        assert second < first


def lora_checkpoint():
    """On one rank it shows as a checkpoint of floats that a quantized model cannot take."""
    with tempfile.TemporaryDirectory() as folder:
        join(Path(folder))
        runs.engine_for(runs.network(0, is_quantized=False)).save_checkpoint(folder)
        (engine := runs.engine_for(runs.network(1))).load_checkpoint(folder)
        assert torch.equal(engine.module[0].weight, runs.network(0)[0].weight)


def linear_init():
    from deepspeed.linear import Init, LoRAConfig

    with Init(LoRAConfig(2)):
        assert torch.nn.Linear(4, 4).bias.shape == (4,)


CHECKS = (
    *(fp_no_zero, fp_quantize, fp_move, fp8_matmul, quantized_anywhere, quantized_copy),
    *(quantized_linear, quantized_load, lora_bias, lora_forward, lora_offload, lora_checkpoint),
    *(zero_dtype, linear_init),
)
