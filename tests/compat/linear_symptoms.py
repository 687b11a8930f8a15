"""Symptom checks for the fixes to deepspeed.linear and FP_Quantize."""

import copy
import os
import pickle
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ..quantization import early_runs, runs
from ..support.processes import in_fresh_process
from ..training.runs import join

X = torch.linspace(-1, 1, 64).view(1, 64).bfloat16()


def layer(lora=False, bias=False):
    from deepspeed.linear import LoRAConfig, OptimizedLinear, QuantizationConfig

    return OptimizedLinear(64, 32, bias, LoRAConfig(2) if lora else None, QuantizationConfig())


def fp_no_zero():
    each = runs.quantizer(64)
    assert each.dequantize(each.quantize(torch.eye(1, 64) * 480))[0, 1] == 2**-7


def fp_quantize():
    each = runs.quantizer(64)
    assert each.dequantize(each.quantize(X.half())).dtype == torch.half


def fp_move():
    each = runs.quantizer(64)
    each.to("cpu")
    each.quantize(X, return_meta_tensor=True)
    each.to(torch.bfloat16)
    assert each.scale.dtype == torch.uint8


def fp8_matmul():
    sys.modules["triton"] = None  # as on Windows
    from deepspeed.ops.fp_quantizer import matmul_fp8

    each = runs.quantizer(64)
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
        engine, losses = runs.engine_for(layer(lora=True), bf16={"enabled": True}), []
        for _ in range(3):
            engine.backward(loss := engine(X).float().square().mean())
            engine.step()
            losses.append(loss.item())
        assert losses[-1] < losses[0]


def lora_checkpoint():
    """On one rank it shows as a checkpoint of floats that a quantized model cannot take."""
    with tempfile.TemporaryDirectory() as folder:
        join(Path(folder))
        runs.engine_for(runs.network(0, is_quantized=False)).save_checkpoint(folder)
        (engine := runs.engine_for(runs.network(1))).load_checkpoint(folder)
        assert torch.equal(engine.module[0].weight, runs.network(0)[0].weight)


def early_lora_device():
    assert layer(lora=True)(X).shape == (1, 32)


def early_lora_load():
    each, state = layer(lora=True), layer(lora=True).state_dict()
    each.load_state_dict({**state, "base_weight": state["base_weight"].view(torch.int8)})
    assert torch.equal(each.base_weight, state["base_weight"])
    each.load_state_dict({**state, "base_weight": torch.ones(32, 64)})
    assert each.base_weight.dequantized().eq(1).all()
    (plain := layer()).load_state_dict({"weight": each.base_weight.data.view(torch.int8)})
    assert plain.weight.dequantized().eq(1).all()


def early_lora_shards():
    def one_rank(rank):
        in_fresh_process(early_runs.on_one_of_two_ranks, Path(folder), rank, **inherited)

    inherited = {"path": sys.path[0], "DEEPWHEEL_SKIP_FIXES": os.getenv("DEEPWHEEL_SKIP_FIXES")}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        list(pool.map(one_rank, range(2)))


def linear_init():
    from deepspeed.linear import Init, LoRAConfig

    with Init(LoRAConfig(2)):
        assert torch.nn.Linear(4, 4).bias.shape == (4,)


def linear_clients():
    from ..quantization import architectures as models

    with tempfile.TemporaryDirectory() as folder:
        (plain := models.plain_model("llama")).save_pretrained(folder)
        model = models.tuned(models.opened(type(plain), folder, models.lora_for("llama")))
        model.save_pretrained(f"{folder}/tuned")
        reopened = type(plain).from_pretrained(f"{folder}/tuned")
        models.assert_same(models.logits(reopened), models.logits(model))


def linear_export():
    from deepspeed.linear import merge_lora

    assert merge_lora(layer(lora=True)).weight.dtype == torch.bfloat16


CHECKS = (
    *(fp_no_zero, fp_quantize, fp_move, fp8_matmul, quantized_anywhere, quantized_copy),
    *(quantized_linear, quantized_load, lora_bias, lora_forward, lora_offload, lora_checkpoint),
    *(zero_dtype, early_lora_device, early_lora_load, early_lora_shards, linear_init),
    *(linear_clients, linear_export),
)
