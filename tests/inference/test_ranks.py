"""Tensor parallelism and the hybrid engine, each in processes of its own."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import deepspeed
import pytest
import torch
import transformers
from deepspeed.inference.config import DeepSpeedInferenceConfig

from ..support.processes import in_fresh_process
from . import families, models
from .models import assert_close, generate, inject, plain_model, tokens
from .test_options import engine_of, on_meta

pytestmark = pytest.mark.by_release
IN_TWO = {"tensor_parallel": {"tp_size": 2}}


def join(rank, size, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_SIZE=str(size))
    torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), None, size, rank)
    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)


def layer_weights(model):
    named = model.named_parameters()
    return sum(
        each.numel() for name, each in named if ".1." in name and "encoder.layers" not in name
    )


@torch.no_grad()
def split_every_family():
    for name in filter(families.is_native, families.VARIANTS):
        plain, sequence = families.model_of(name), tokens(2, 9)
        sequence[1, :2] = 0
        engine = inject(plain, **IN_TWO)
        assert layer_weights(engine.module) < 0.62 * layer_weights(plain), name
        both = (
            families.logits_in_steps(each, sequence, [7, 1, 1]) for each in (engine.module, plain)
        )
        torch.testing.assert_close(*both, rtol=2e-4, atol=2e-4, msg=lambda text: f"{name}: {text}")  # noqa: B023
        assert "tensor parallelism" in engine.injection_report().stacks[0].obstacle


@torch.no_grad()
def split_with_files(folder):
    plain, prompt = plain_model("llama"), tokens(2, 5)
    ours = inject(plain, save_mp_checkpoint_path=str(folder / "whole"), **IN_TWO)
    with pytest.raises(ValueError, match="holds only a part of each matrix"):
        ours.save_pretrained(folder / "part")
    loaded = engine_of(on_meta(plain), checkpoint=str(folder / "whole"), **IN_TWO)
    for engine in (ours, loaded):
        assert torch.equal(
            generate(engine, prompt, num_beams=2), generate(plain, prompt, num_beams=2)
        )
    logits = inject(plain, torch.int8, **IN_TWO)(prompt).logits
    assert models.relative_error(logits, plain(prompt).logits) < 5e-2

    odd = type(plain)(
        plain.config_class(num_hidden_layers=1, hidden_size=12, num_attention_heads=3)
    )
    with pytest.raises(
        ValueError, match="tp_size=2 cannot split LlamaModel, because it has 3 heads"
    ):
        inject(odd, **IN_TWO)


@torch.no_grad()
def split_another_family():
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 256}
    plain = models.randomized(
        transformers.OlmoForCausalLM(
            transformers.OlmoConfig(num_hidden_layers=2, vocab_size=128, eos_token_id=1, **sizes)
        )
    )
    with pytest.warns(UserWarning, match="automatic tensor parallelism splits it"):
        engine, prompt = inject(plain, **IN_TWO), tokens(1, 4)
    assert layer_weights(engine.module) == layer_weights(plain) / 2
    assert_close(engine(prompt).logits, plain(prompt).logits)


@torch.no_grad()
def open_what_deepspeeds_layers_saved(folder):
    parallel = {"tp_size": 2, "tp_group": torch.distributed.group.WORLD}
    for name in ("gpt2", "llama", "opt", "gpt-neo", "gpt-neox", "gpt-j", "bloom"):
        plain = families.model_of(name)
        # DeepSpeed's layers take none of the options.
        usual = {"attention_bias": False, "num_key_value_heads": 4, "rope_scaling": None}
        plain.config.update({**usual, "intermediate_size": 128, "ffn_dim": 128})
        plain = models.randomized(type(plain)(plain.config))
        settings = {"tensor_parallel": parallel, "save_mp_checkpoint_path": str(folder / name)}
        config = DeepSpeedInferenceConfig(dtype=torch.float32, kernel_inject=True, **settings)
        deepspeed.replace_transformer_layer(None, copy.deepcopy(plain), None, config, plain.config)
        torch.distributed.barrier()
        loaded = engine_of(on_meta(plain), checkpoint=str(folder / name)).module
        assert_close(dict(loaded.named_parameters()), dict(plain.named_parameters()), 0)


def train_and_generate(family, zero, is_pinned=True):
    plain, prompt = plain_model(family, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0), tokens(2, 4)
    model = copy.deepcopy(plain)
    optimizer, reference = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain))
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.0}
    config["hybrid_engine"] = {"enabled": True, "pin_parameters": is_pinned}
    config.update(zero_optimization={"stage": zero}, zero_allow_untested_optimizer=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _ in range(3):
        engine.eval()
        with models.native_calls() as calls:
            assert torch.equal(generate(model, prompt, 4), generate(plain, prompt, 4))
        assert calls.count("dw_program_run") == (4 if is_pinned else 0)
        assert "Injected" not in repr(model)
        engine.train()
        engine.backward(loss := engine(prompt, labels=prompt, use_cache=False).loss)
        engine.step()
        (expected := plain(prompt, labels=prompt).loss).backward()
        assert_close(loss, expected)
        reference.step()
        reference.zero_grad()


def on_a_rank(rank, folder):
    join(rank, 2, folder)
    split_every_family()
    split_with_files(folder)
    if models.RELEASE >= (5, 0):
        split_another_family()
    if models.RELEASE == (4, 36):  # DeepSpeed's layers fit few releases.
        open_what_deepspeeds_layers_saved(folder)
    train_and_generate("gpt2", zero=2)
    train_and_generate("llama", zero=0)
    train_and_generate("gpt2", zero=3)
    train_and_generate("llama", zero=3, is_pinned=False)
    config = {"train_batch_size": 2, "hybrid_engine": {"enabled": True, "inference_tp_size": 2}}
    with pytest.raises(ValueError, match="inference_tp_size must be 1"):
        deepspeed.initialize(model=plain_model("llama"), config=config)
    torch.distributed.barrier()


def test_on_two_ranks(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: in_fresh_process(on_a_rank, rank, tmp_path), (0, 1)))
