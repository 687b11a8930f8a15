"""deepspeed.checkpointing, against the same computation with no checkpoints."""

import itertools
import weakref
from types import SimpleNamespace

import torch
from torch import nn

CONTIGUOUS = {"partition_activations": True, "contiguous_checkpointing": True, "num_checkpoints": 2}
RUNS = {
    "plain": {},
    "cpu": {"checkpoint_in_cpu": True, "profile": True, "synchronize": True},
    "partitioned": {"partition_activations": True},
    "contiguous": CONTIGUOUS,
    "contiguous cpu": {**CONTIGUOUS, "checkpoint_in_cpu": True},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.linear = nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 5)

    def forward(self, hidden, scale, order, nothing, mask, pair=(0, 0)):
        from deepspeed.runtime.activation_checkpointing.checkpointing import get_cuda_rng_tracker

        hidden = self.linear(self.frozen(nn.functional.dropout(hidden, 0.3))[order] * mask)
        with get_cuda_rng_tracker().fork():
            hidden = nn.functional.dropout(hidden + pair[1], 0.3)
        return hidden.tanh() * scale, nothing, hidden.argmax(1), "text"


class Stack(nn.Module):
    """Uses each checkpoint's arguments again, and starts from input that needs no gradient."""

    def __init__(self, call):
        super().__init__()
        torch.manual_seed(0)
        self.call, self.blocks = call, nn.ModuleList(Block() for _ in range(5))

    def forward(self, hidden):
        mask, order = torch.rand_like(hidden), torch.arange(2, -1, -1, device=hidden.device)
        for number, block in enumerate(self.blocks):
            more = [{}, {}, {"pair": (None, hidden)}, {}, {}][number]
            strided = hidden.t().contiguous().t()
            result = self.call(block, strided, 0.5, order, None, mask=mask, **more)
            assert result[1::2] == (None, "text")
            hidden = strided + result[0]
        return hidden.float().square().sum()


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


def reseed():
    import deepspeed

    tracker = deepspeed.checkpointing.get_cuda_rng_tracker()
    tracker.reset()
    tracker.add("model-parallel-rng", 7)
    torch.manual_seed(1)


def gradients(call, autocast):
    from deepspeed.accelerator import get_accelerator

    device = torch.device(get_accelerator().current_device_name())
    stack = Stack(call).to(device)
    reseed()
    for _ in range(2):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast, cache_enabled=False):
            loss = stack(torch.randn(3, 5, device=device))
        loss.backward()
    return [each.grad for each in stack.parameters() if each.requires_grad]


def model_parallel_unit():
    ranks = torch.distributed
    return SimpleNamespace(
        get_model_parallel_rank=ranks.get_rank,
        get_model_parallel_world_size=ranks.get_world_size,
        get_model_parallel_group=lambda: ranks.group.WORLD,
    )


def follow_all(folder, names):
    import deepspeed

    checkpointing, unit = deepspeed.checkpointing, None
    if torch.distributed.is_initialized():
        deepspeed.init_distributed("gloo")
        unit = model_parallel_unit()
    kinds = checkpointing.checkpoint, checkpointing.non_reentrant_checkpoint
    for name, call, autocast in itertools.product(names, kinds, (False, True)):
        checkpointing.configure(unit, **RUNS[name])
        torch.testing.assert_close(gradients(call, autocast), gradients(directly, autocast))


def let_go_of_arguments(folder):
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    checkpointing = deepspeed.checkpointing
    checkpointing.configure(None, checkpoint_in_cpu=True)
    for call in (checkpointing.checkpoint, checkpointing.non_reentrant_checkpoint):
        start = torch.ones(9, requires_grad=True, device=get_accelerator().current_device_name())
        hidden = start * 2
        result, argument = call(torch.sin, hidden), weakref.ref(hidden)
        del hidden
        assert argument() is None
        result.sum().backward()
        torch.testing.assert_close(start.grad, 2 * torch.cos(2 * start.detach()))


def train_under_zero(folder):
    import deepspeed

    checkpointing = deepspeed.checkpointing
    checkpointing.configure(None, checkpoint_in_cpu=True)

    def losses(call, stage):
        stack, found = Stack(call), []
        step = optimizer = torch.optim.SGD([p for p in stack.parameters() if p.requires_grad], 0.02)
        backward = torch.Tensor.backward
        if stage:
            zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
            config = {
                "train_micro_batch_size_per_gpu": 3,
                "gradient_clipping": 0.0,
                "zero_optimization": {**zero, "reduce_bucket_size": 100},
                "zero_allow_untested_optimizer": True,
            }
            step = stack = deepspeed.initialize(model=stack, optimizer=optimizer, config=config)[0]
            backward = stack.backward
        reseed()
        for _ in range(3):
            backward(loss := stack(torch.randn(3, 5)))
            step.step()
            step.zero_grad()
            found.append(loss.item())
        return found

    kinds = checkpointing.checkpoint, checkpointing.non_reentrant_checkpoint
    for call, stage in itertools.product(kinds, (2, 3)):
        torch.testing.assert_close(losses(call, stage), losses(directly, 0), rtol=1e-5, atol=0)
