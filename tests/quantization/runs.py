"""LoRA training through the engine, on one rank or several. Each runs in a fresh process."""

import copy

import pytest
import torch
from torch import nn

from ..support.releases import is_release
from ..training.runs import ADAMW, BUCKETS, join

WIDTHS, ROWS = (37, 50, 21), 4


def quantizer(group_size):
    from deepspeed.ops.fp_quantizer import FP_Quantize

    if is_release("<0.16.4"):
        return FP_Quantize(group_size)
    from deepspeed.linear import QuantizationConfig

    return FP_Quantize(QuantizationConfig(group_size=group_size))


def network(seed, shards=1, is_quantized=True, offload_ratio=0.0):
    from deepspeed.linear import LoRAConfig, OptimizedLinear, QuantizationConfig

    torch.manual_seed(seed)
    lora = LoRAConfig(4, 8, shards, offload_ratio > 0, offload_ratio)
    config = QuantizationConfig(group_size=64) if is_quantized else None
    first, second = (
        OptimizedLinear(*shape, True, lora, config, dtype=torch.float32)
        for shape in zip(WIDTHS, WIDTHS[1:])
    )
    return nn.Sequential(first, nn.Tanh(), second)


def engine_for(model, stage=2, **more):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": dict(ADAMW)},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 500, **BUCKETS},
        **more,
    }
    return deepspeed.initialize(model=model, config=config)[0]


def batch(ranks):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(ranks, ROWS, width, generator=generator) for width in WIDTHS[::2]]


def train(engine, steps):
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    (x, wanted), losses = (each[rank].to(engine.device) for each in batch(ranks)), []
    for _ in range(steps):
        engine.backward(loss := (engine(x) - wanted).square().mean())
        engine.step()
        losses.append(loss.item())
    return losses


def reference_losses(model, steps):
    """Of this rank, in plain torch."""
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    layers = [
        [
            each.detach().cpu().double()
            for each in (m.full_weight(), m.bias, m.lora_weight_1.weight, m.lora_weight_2.weight)
        ]
        for m in model[::2]
    ]
    adapters = [each.requires_grad_() for layer in layers for each in layer[2:]]
    optimizer, (x, wanted), losses = torch.optim.AdamW(adapters, **ADAMW), batch(ranks), []

    def through(x, base, bias, down, up):
        return x.double() @ (base + 2 * up @ down).t() + bias

    for _ in range(steps):
        errors = (through(through(x, *layers[0]).tanh(), *layers[1]) - wanted).square()
        optimizer.zero_grad()
        errors.mean().backward()
        optimizer.step()
        losses.append(errors[rank].mean().item())
    assert losses[-1] < losses[0] - 0.01
    return losses


def follow_and_resume(folder, stage, **settings):
    model = copy.deepcopy(network(0, **settings))
    if model[0].zero_shards > 1:  # Equal seeds would give equal shards, and hide any mix-up.
        model.load_state_dict(network(2, is_quantized=False).state_dict())
    expected = reference_losses(model, 6)
    engine = engine_for(model, stage)
    losses = train(engine, 3)
    engine.save_checkpoint(str(folder))
    torch.testing.assert_close(losses + train(engine, 3), expected, rtol=0, atol=1e-4)

    resumed = engine_for(network(1, **settings), stage)
    resumed.load_checkpoint(str(folder))
    torch.testing.assert_close(train(resumed, 3), expected[3:], rtol=0, atol=1e-4)
    return engine


def on_one_rank(folder, backend="gloo"):
    import deepspeed

    if backend:
        join(folder, backend=backend)
    else:
        deepspeed.init_distributed()
    for stage in range(4):
        follow_and_resume(folder / str(stage), stage)
    disk = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": str(folder)}}
    with pytest.raises(ValueError, match="swaps parameters to NVMe as floats"):
        engine_for(network(0), zero_optimization=disk)
    for is_quantized in (False, True):
        settings = {"is_quantized": is_quantized, "offload_ratio": 0.5}
        engine = follow_and_resume(folder / str(is_quantized), 2, **settings)
        first, second = engine.module[::2]
        assert (first.weight.is_cpu, second.weight.device) == (True, engine.device)
        engine.module.to("meta")
        assert (first.weight.is_cpu, first.bias.is_meta, second.weight.is_meta) == (True,) * 3
    torch.distributed.destroy_process_group()


def check_quantized_gradients(rank):
    """DeepSpeed's own ZeRO++ reduction, as on two machines."""
    from deepspeed.runtime.comm.coalesced_collectives import all_to_all_quant_reduce

    groups = {f"local_{each}": torch.distributed.new_group([each]) for each in range(2)}
    groups["global_0"] = torch.distributed.group.WORLD
    gradients = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0)).half()
    [mine] = all_to_all_quant_reduce([gradients[rank]], groups)
    exact = gradients.mean(0).view(2, -1)[rank]
    assert (mine - exact).norm() < 0.2 * exact.norm()


def on_one_of_two_ranks(folder, rank):
    import deepspeed
    from deepspeed.linear import Init, LoRAConfig, QuantizationConfig
    from transformers import AutoModelForCausalLM

    join(folder, rank, 2)
    deepspeed.init_distributed("gloo")
    check_quantized_gradients(rank)
    for is_quantized in (False, True):
        place = folder / str(is_quantized)
        model = follow_and_resume(place, 2, shards=2, is_quantized=is_quantized).module
        whole = network(3, is_quantized=is_quantized)
        assert model[0].weight.nbytes < 0.52 * whole[0].weight.nbytes
        [file] = place.glob("*/*model_states.pt")
        whole.load_state_dict(torch.load(file, weights_only=False)["module"])
        assert torch.equal(whole[0].full_weight(), model[0].full_weight())

        own = copy.deepcopy(model.state_dict())
        torch.distributed.all_gather_object(states := [None, None], own)
        model.load_state_dict(own)
        unrecorded = {key: each for key, each in own.items() if not key.endswith("_format")}
        for state in (states[1 - rank], unrecorded):
            with pytest.raises(RuntimeError, match="one rank's shard"):
                model.load_state_dict(state)

    follow_and_resume(folder / "zero3", 3)
    with pytest.raises(ValueError, match="set base_weight_sharding=1"):
        engine_for(network(0, shards=2), 3)

    logits = []
    for shards in (1, 2):
        with Init(LoRAConfig(2, base_weight_sharding=shards), QuantizationConfig()):
            model = AutoModelForCausalLM.from_pretrained(folder / "model")
        logits.append(model(torch.arange(5)[None]).logits)
    assert torch.equal(*logits)
    torch.distributed.barrier()
