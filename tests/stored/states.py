"""The state dicts of format 1, and the engines' checkpoints that are checked with no training."""

import copy
import importlib

import torch
from torch import nn

from ..quantization.reference import assert_near, decoded
from ..support.reference import Lamb, Lion
from ..support.releases import is_release
from .engines import ADAMW, SAVED_AT, STEPS, wave

_ADAM = {**ADAMW, "betas": (0.9, 0.99)}
_LION = {"lr": 0.05, "betas": (0.9, 0.99), "weight_decay": 0.1}
# By DeepSpeed's class: its module in deepspeed.ops, its settings, and the reference.
OPTIMIZERS = {
    "FusedAdam": ("adam", _ADAM, torch.optim.AdamW),
    "DeepSpeedCPUAdam": ("adam", _ADAM, torch.optim.AdamW),
    "DeepSpeedCPUAdagrad": ("adagrad", {"lr": 0.05, "eps": 1e-6}, torch.optim.Adagrad),
    "FusedLion": ("lion", _LION, Lion),
    "DeepSpeedCPULion": ("lion", _LION, Lion),
    "FusedLamb": ("lamb", _ADAM, Lamb),
}
# By name: the bits of a value and of its mantissa.
MINIFLOATS = {"e2m1": (4, 1), "e3m2": (6, 2), "e4m3": (8, 3), "e5m2": (8, 2), "e4m7": (12, 7)}
_INPUTS, _OUTPUTS = 20, 6


def _load(folder, name):
    return torch.load(folder / f"{name}.pt", weights_only=True)


def _optimizer(name, params):
    module, settings, _ = OPTIMIZERS[name]
    return getattr(importlib.import_module(f"deepspeed.ops.{module}"), name)(params, **settings)


def _step(optimizer, params, steps):
    """Steps with made-up gradients. The second parameter misses one, so that the counts differ."""
    for step in steps:
        for index, param in enumerate(params):
            is_idle = (step, index) == (1, 1)
            param.grad = None if is_idle else wave(5, phase=step + index).to(param)
        optimizer.step()


def write_optimizers(folder):
    expected = {}
    for name, (_, settings, make_plain) in OPTIMIZERS.items():
        params = [nn.Parameter(wave(5, phase=index)) for index in range(3)]
        plain = [nn.Parameter(each.detach().double()) for each in params]
        _step(optimizer := _optimizer(name, params), params, range(SAVED_AT))
        torch.save({"params": params, "state": optimizer.state_dict()}, folder / f"{name}.pt")
        _step(make_plain(plain, **settings), plain, range(STEPS))
        expected[name] = [each.tolist() for each in plain]
    return expected


def check_optimizers(folder, expected):
    assert _load(folder, "FusedAdam")["state"]["param_groups"][0]["deepwheel_steps"] == [3, 2, 3]
    for name, wanted in expected.items():
        saved = _load(folder, name)
        optimizer = _optimizer(name, params := saved["params"])
        optimizer.load_state_dict(saved["state"])
        _step(optimizer, params, range(SAVED_AT, STEPS))
        actual = {name: [each.tolist() for each in params]}
        torch.testing.assert_close(actual, {name: wanted}, rtol=0, atol=1e-5)


def _lora_layer(name, seed):
    from deepspeed.linear import LoRAConfig, OptimizedLinear, QuantizationConfig

    torch.manual_seed(seed)
    settings = LoRAConfig(2, 4), QuantizationConfig(*MINIFLOATS[name], group_size=64)
    layer = OptimizedLinear(_INPUTS, _OUTPUTS, False, *settings, dtype=torch.float32)
    nn.init.normal_(layer.lora_weight_2.weight)
    return layer


def _lora_engine(seed):
    import deepspeed

    config = {"train_batch_size": 1, "optimizer": {"type": "AdamW", "params": dict(ADAMW)}}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 1000}
    return deepspeed.initialize(model=_lora_layer("e4m3", seed), config=config)[0]


def write_quantized_layers(folder):
    expected = {}
    for name in MINIFLOATS:
        torch.save(state := _lora_layer(name, seed=0).state_dict(), folder / f"{name}.pt")
        base = decoded(state["weight"], name, state._metadata[""]["deepwheel_weight"]["has_zero"])
        base = base.flatten()[: _INPUTS * _OUTPUTS].view(_OUTPUTS, _INPUTS)
        weight = base + 2 * state["lora_weight_2.weight"] @ state["lora_weight_1.weight"]
        expected[name] = (wave(2, _INPUTS, phase=0).double() @ weight.t()).tolist()
    _lora_engine(seed=0).save_checkpoint(str(folder / "engine"))
    return expected


def check_quantized_layers(folder, expected):
    x = wave(2, _INPUTS, phase=0)
    for name, wanted in expected.items():
        (layer := _lora_layer(name, seed=1)).load_state_dict(_load(folder, name))
        assert_near(layer(x), torch.tensor(wanted))
    (engine := _lora_engine(seed=1)).load_checkpoint(str(folder / "engine"))
    assert_near(engine(x), torch.tensor(expected["e4m3"]))


def _language_model(family, seed):
    import transformers

    torch.manual_seed(seed)
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes.update(max_position_embeddings=8, initializer_range=0.5)
    sizes.update(bos_token_id=None, eos_token_id=None)
    if family == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    config = transformers.LlamaConfig(**sizes, intermediate_size=12)
    return transformers.LlamaForCausalLM(config).eval()


def _injected(model):
    import deepspeed

    options = {"dtype": torch.int8, "replace_with_kernel_inject": True}
    return deepspeed.init_inference(copy.deepcopy(model), **options).module


@torch.no_grad()
def _logits(model):
    return model(torch.tensor([[3, 1, 4, 10]])).logits.float()


def write_int8_models(folder):
    expected = {}
    for family in ("gpt2", "llama"):
        plain = _language_model(family, seed=0)
        torch.save(_injected(plain).state_dict(), folder / f"{family}.pt")
        expected[family] = _logits(plain).tolist()
    return expected


def check_int8_models(folder, expected):
    for family, wanted in expected.items():
        state, model = _load(folder, family), _injected(_language_model(family, seed=1))
        scaled = [name.removesuffix("scale") for name in state if name.endswith(".scale")]
        assert {state[f"{name}weight"].dtype for name in scaled} == {torch.int8}
        model.load_state_dict(state)
        # The reference has the weights as they were before rounding to int8.
        torch.testing.assert_close(_logits(model), torch.tensor(wanted), rtol=0, atol=0.15)


def _engines_with_more_files(phase):
    """Yields a pipeline, which has a file for each layer, and a model with one for each expert."""
    import deepspeed
    from deepspeed.moe.layer import MoE

    models = {
        "pipeline": deepspeed.PipelineModule([nn.Linear(3, 3), nn.Linear(3, 2)], num_stages=1),
        "experts": nn.Sequential(nn.Linear(3, 3), MoE(3, nn.Linear(3, 3), num_experts=2)),
    }
    for name, model in models.items():
        for index, param in enumerate(model.parameters()):
            param.data = wave(*param.shape, phase=phase + index)
        config = {"train_batch_size": 1, "optimizer": {"type": "AdamW", "params": dict(ADAMW)}}
        config["fp16"] = {"enabled": True}  # In float32, DeepSpeed cannot resume experts.
        given = {"model": model, "model_parameters": list(model.parameters())}
        yield name, deepspeed.initialize(**given, config=config)[0]


def _weights(engine):
    return {name: param.tolist() for name, param in engine.module.named_parameters()}


def write_split_models(folder):
    expected = {}
    for name, engine in _engines_with_more_files(phase=0):
        engine.save_checkpoint(str(folder / name))
        expected[name] = _weights(engine)
    return expected


def check_split_models(folder, expected):
    for name, engine in _engines_with_more_files(phase=20):
        engine.load_checkpoint(str(folder / name))
        assert _weights(engine) == expected[name]


def kinds():
    """Returns the writer and the check of each kind that this release of DeepSpeed has."""
    found = {
        "optimizers": (write_optimizers, check_optimizers),
        "int8": (write_int8_models, check_int8_models),
        "split": (write_split_models, check_split_models),
    }
    if is_release(">=0.14.5"):
        found["linear"] = (write_quantized_layers, check_quantized_layers)
    return found
