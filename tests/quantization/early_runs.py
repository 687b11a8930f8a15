"""Training with the sharded LoRA layer of 0.14.2 to 0.14.4. Each rank runs in a fresh process."""

import sys

import torch

from ..training.runs import join
from .runs import engine_for


def on_one_of_two_ranks(folder, rank):
    sys.modules["transformers"] = None
    import deepspeed
    from deepspeed.linear import LoRAConfig, OptimizedLinear, QuantizationConfig

    join(folder, rank, 2)
    deepspeed.init_distributed("gloo")
    # Powers of two with one largest in each group, which quantization keeps.
    whole = 2.0 ** -torch.randint(1, 5, (8, 32), generator=torch.Generator().manual_seed(0))
    whole[:, ::16] = 1
    for index, config in enumerate((None, QuantizationConfig(group_size=16))):
        first, second = (OptimizedLinear(32, 8, False, LoRAConfig(2, 2, 2), config) for _ in "12")
        first.load_state_dict({"base_weight": whole}, strict=False)
        before = first.full_weight()
        torch.testing.assert_close(before.float(), whole, rtol=0.07, atol=0)
        engine, resumed = (engine_for(each, bf16={"enabled": True}) for each in (first, second))
        engine.backward(engine(torch.ones(1, 32).bfloat16()).sum())
        engine.step()
        engine.save_checkpoint(str(folder / str(index)))
        resumed.load_checkpoint(str(folder / str(index)))
        kept = [torch.equal(each.full_weight(), before) for each in (first, second)]
        assert kept == [True, True]
    torch.distributed.barrier()
