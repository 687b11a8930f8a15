"""Adapters go to PEFT and come from it, and PEFT trains over our layers. PEFT is the reference."""

import copy
import json
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from deepspeed.linear import load_peft_adapter, merge_lora, save_peft_adapter

from ..support.places import tensors_on_cuda
from .architectures import (
    QUANTIZATION,
    assert_same,
    logits,
    lora_for,
    opened,
    plain_model,
    tuned,
)


def with_peft(model, **options):
    device = torch.empty(0).device
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 5, **options}))
    for name, each in model.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            each += 0.03 * torch.randn(each.shape)
    return model.to(device).eval()


def base_in(folder, name):
    (plain := plain_model(name)).save_pretrained(folder)
    return plain


def to_peft_and_back(folder, name):
    plain = base_in(folder, name)
    ours, again = (tuned(opened(type(plain), folder, lora_for(name))) for _ in range(2))
    save_peft_adapter(ours, folder / "ours")
    theirs = peft.PeftModel.from_pretrained(plain, folder / "ours", torch_device="cpu")
    assert_same(logits(theirs), logits(ours))
    theirs.save_pretrained(folder / "theirs")
    load_peft_adapter(again, folder / "theirs")
    assert_same(logits(again), logits(ours))


def a_new_head_travels(folder):
    base_in(folder, "llama")
    kind = transformers.AutoModelForSequenceClassification
    ours, again = (tuned(opened(kind, folder, lora_for("llama"))) for _ in range(2))
    save_peft_adapter(ours, folder / "ours")
    theirs = peft.PeftModel.from_pretrained(
        opened(kind, folder), folder / "ours", torch_device="cpu"
    )
    assert_same(logits(theirs), logits(ours))
    theirs = with_peft(opened(kind, folder), task_type="SEQ_CLS")
    theirs.save_pretrained(folder / "theirs")
    load_peft_adapter(again, folder / "theirs")
    assert_same(logits(again), logits(theirs))


def peft_s_options(folder, name, **options):
    theirs = with_peft(plain := base_in(folder, name), **options)
    theirs.save_pretrained(folder / "theirs")
    path = folder / "theirs/adapter_config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
    ours = tuned(opened(type(plain), folder, lora_for(name, lora_r=4)))
    load_peft_adapter(ours, folder / "theirs")
    assert_same(logits(ours), logits(theirs))


def refusals(folder):
    plain = base_in(folder, "llama")
    ours = tuned(opened(type(plain), folder, lora_for("llama", target_mods=["q_proj", "v_proj"])))
    before = logits(ours)
    for options, message in [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        ({"r": 3}, "Raise lora_r from 2"),
        ({"target_modules": ["q_proj", "up_proj"]}, r"mlp\.up_proj.*add it to target_mods"),
    ]:
        with_peft(copy.deepcopy(plain), **options).save_pretrained(folder / "theirs")
        with pytest.raises(ValueError, match=message):
            load_peft_adapter(ours, folder / "theirs")
    config = json.loads((path := folder / "theirs/adapter_config.json").read_bytes())
    path.write_text(json.dumps(config)[:-5])
    with pytest.raises(ValueError, match="is damaged"):
        load_peft_adapter(ours, folder / "theirs")
    with pytest.raises(FileNotFoundError, match="has no adapter_config"):
        load_peft_adapter(ours, folder)
    assert torch.equal(logits(ours), before)


def over_a_quantized_base(folder, name, **options):
    kind = type(base_in(folder, name))
    base = opened(kind, folder, quantization=QUANTIZATION)
    floats = merge_lora(copy.deepcopy(base))
    ours = with_peft(base, **options)
    if options.get("target_modules") == ["q_proj"]:
        assert base.model.layers[0].mlp.experts.down_proj.weight.dtype == torch.uint8
    ours.save_pretrained(folder / "adapter")
    theirs = peft.PeftModel.from_pretrained(
        floats, folder / "adapter", is_trainable=True, torch_device="cpu"
    ).eval()
    with torch.enable_grad():
        for each in (ours, theirs):
            logits(each).sin().sum().backward()
    grads = (
        [p.grad.flatten() for p in each.parameters() if p.requires_grad] for each in (ours, theirs)
    )
    assert_same(*map(torch.cat, grads))
    expected = logits(theirs)
    assert_same(logits(merged := ours.merge_and_unload()), expected)
    merged.save_pretrained(folder / "merged")
    assert_same(logits(opened(kind, folder / "merged")), expected)
    if options.get("target_modules") != "all-linear":  # If not, nothing is quantized any more.
        assert_same(logits(opened(kind, folder / "merged", quantization=QUANTIZATION)), expected)


def over_quantized_experts(folder, name, **options):
    with pytest.warns(UserWarning, match="give Init a LoRAConfig"):
        over_a_quantized_base(folder, name, **options)


@torch.no_grad()
def check_all(folder, place):
    torch.manual_seed(0)
    folders = (folder / str(number) for number in range(99))
    with tensors_on_cuda() if place == "cuda" else nullcontext():
        for name in ("llama", "gpt2", "t5", "whisper", "qwen3-moe", "mixtral", "gpt-oss", "llama4"):
            to_peft_and_back(next(folders), name)
        a_new_head_travels(next(folders))
        patterns = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"1.self_attn.q_proj": 9}}
        peft_s_options(next(folders), "llama", use_rslora=True, **patterns)
        peft_s_options(next(folders), "bert", bias="all", task_type="SEQ_CLS")
        peft_s_options(next(folders), "qwen3-moe", target_parameters=["experts.down_proj"])
        peft_s_options(
            next(folders), "qwen3-moe", target_modules=["q_proj", "gate_proj", "up_proj"]
        )
        refusals(next(folders))
        for name in ("llama", "gpt2", "t5"):
            over_a_quantized_base(next(folders), name, target_modules="all-linear")
        over_a_quantized_base(next(folders), "qwen3-moe", target_modules=["q_proj"])
        over_quantized_experts(next(folders), "qwen3-moe", target_modules="all-linear")
        for name in ("mixtral", "llama4"):
            targets = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
            over_quantized_experts(next(folders), name, **targets)
        for name in ("llama", "gpt2"):
            over_a_quantized_base(next(folders), name, use_dora=True)
