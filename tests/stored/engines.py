"""The engine checkpoints of format 1: what wrote each, and how it is resumed and checked.

A change to the model, the data or a config here no longer fits the stored files.
"""

import argparse
import copy
import math
import zipfile
from dataclasses import dataclass, field

import torch
from torch import nn

from ..support.reference import Lamb

SAVED_AT, STEPS, WIDTH = 3, 6, 7
ADAMW = {"lr": 0.05, "eps": 1e-6, "weight_decay": 0.1}
WARM_UP = {"warmup_min_lr": 0.05, "warmup_max_lr": 0.13, "warmup_num_steps": 8}
# Of a loss, relative to plain torch's.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.002, torch.bfloat16: 0.01}
CLIENT_STATE = {"epoch": 2, "args": argparse.Namespace(name="rün"), "seen": {3, 5}}
SWAPPED_ROWS = 80_000  # DeepSpeed keeps a tensor of less than 1 MiB in memory.


@dataclass(frozen=True)
class Kind:
    stage: int
    dtype: torch.dtype = torch.float32
    offload: str = ""  # where the optimizer is, and then the parameters
    optimizer: str = "AdamW"
    scheduler: str = ""
    ranks: int = 1
    releases: str = ">=0"  # those that could write it
    more: dict = field(default_factory=dict)


_WRITER = {"writer": {"type": "fast", "io_buffer_size": 1 << 20}}
_FAST = {"checkpoint": _WRITER}
_FAST_NO_ZIP = {"checkpoint": {**_WRITER, "checkpoint_serialization": False}}
_FLOAT32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
KINDS = {
    "no-zero": Kind(0, scheduler="config"),
    "no-zero-fp16": Kind(0, torch.float16),
    "no-zero-fp16-lamb": Kind(0, torch.float16, optimizer="Lamb"),
    "no-zero-bf16": Kind(0, torch.bfloat16),
    "zero1": Kind(1, optimizer="torch", scheduler="torch"),
    "zero1-bf16-float32-sums": Kind(1, torch.bfloat16, more=_FLOAT32_SUMS),
    "zero2-fp16": Kind(2, torch.float16),
    "zero2-bf16-cpu": Kind(2, torch.bfloat16, "cpu", scheduler="config"),
    "zero3": Kind(3),
    "zero3-fp16-cpu": Kind(3, torch.float16, "cpu cpu"),
    "nvme-optimizer": Kind(3, offload="nvme", releases=">=0.13"),
    "nvme-parameters": Kind(3, offload="cpu nvme", releases=">=0.13"),
    "nvme-both-bf16": Kind(3, torch.bfloat16, "nvme nvme", releases=">=0.13"),
    "fast-writer-no-zip": Kind(3, releases=">=0.17.2", more=_FAST_NO_ZIP),
    "fast-writer-nvme": Kind(3, offload="nvme nvme", releases=">=0.17.2", more=_FAST),
    "two-ranks-zero2": Kind(2, offload="cpu", ranks=2),
    "two-ranks-zero3-bf16": Kind(3, torch.bfloat16, ranks=2),
    "two-ranks-nvme": Kind(3, offload="nvme nvme", ranks=2, releases=">=0.13"),
}


def wave(*shape, phase):
    """Returns values that look random, and are the same with every release of torch."""
    return (torch.arange(math.prod(shape)).double().square() + phase).sin().view(shape).float()


class Model(nn.Module):
    """A network with a frozen weight, a buffer and a table whose equal rows compress well."""

    def __init__(self, kind, phase):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        for index, param in enumerate(self.parameters()):
            param.data = wave(*param.shape, phase=phase + index) / 2
        self.first.bias.requires_grad = False
        rows = SWAPPED_ROWS if "nvme" in kind.offload else 2
        self.table = nn.Parameter(wave(WIDTH, phase=phase).repeat(rows, 1))
        self.register_buffer("gain", 1 + wave(WIDTH, phase=phase) / 4)

    def forward(self, x):
        hidden = self.first(x).tanh() * self.gain.to(x) + self.table.double().mean(0).to(x)
        return (self.last(hidden) - x.flip(1)).float().square().mean()


def batch(kind, step, rank):
    return wave(4, WIDTH, phase=10 * step + rank).to(kind.dtype)


def _decay(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)


def plain_run(kind, has_empty_step, forgets=False):
    """Returns plain torch's weights at the save, and each rank's losses after it.

    Some writers began with a step on zero gradients, which their files show. With `forgets`, the
    optimizer loses its state at the save.
    """
    model = Model(kind, phase=0).to(kind.dtype)
    masters = copy.deepcopy(model).float()
    pairs = list(zip(model.parameters(), masters.parameters()))
    make = Lamb if kind.optimizer == "Lamb" else torch.optim.AdamW
    optimizer, losses = make(masters.parameters(), **ADAMW), []
    decay = _decay(optimizer) if kind.scheduler == "torch" else None
    if has_empty_step:
        for master in masters.parameters():
            master.grad = torch.zeros_like(master) if master.requires_grad else None
        optimizer.step()
    for step in range(STEPS):
        if step == SAVED_AT:
            weights = copy.deepcopy(model.state_dict())
            if forgets:
                optimizer.state.clear()
        if kind.scheduler == "config":  # WarmupLR, which is one step behind
            low, high, steps = WARM_UP.values()
            optimizer.param_groups[0]["lr"] = low + (high - low) * max(step - 1, 0) / steps
        model.zero_grad()
        by_rank = torch.stack([model(batch(kind, step, rank)) for rank in range(kind.ranks)])
        by_rank.mean().backward()
        losses.append(by_rank.detach())
        for param, master in pairs:
            master.grad = None if param.grad is None else param.grad.float()
        optimizer.step()
        if decay:
            decay.step()
        for param, master in pairs:
            param.data.copy_(master)
    return weights, torch.stack(losses[SAVED_AT:]).t().tolist()


def _config(kind, swap, scale_power):
    zero = {"stage": kind.stage, "reduce_bucket_size": 600_000, "allgather_bucket_size": 600_000}
    zero.update(stage3_param_persistence_threshold=10, stage3_prefetch_bucket_size=10)
    zero["stage3_gather_16bit_weights_on_model_save"] = True
    for key, device in zip(("offload_optimizer", "offload_param"), kind.offload.split()):
        zero[key] = {"device": device, **({"nvme_path": swap} if device == "nvme" else {})}
    if kind.offload.endswith(" nvme"):
        zero["offload_param"].update(max_in_cpu=0, buffer_size=600_000)
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.0}
    config.update(zero_optimization=zero, **copy.deepcopy(kind.more))
    if kind.dtype == torch.float16:
        config["fp16"] = {"enabled": True, "initial_scale_power": scale_power}
    if kind.dtype == torch.bfloat16:
        config["bf16"] = {"enabled": True}
    if kind.optimizer != "torch":
        config["optimizer"] = {"type": kind.optimizer, "params": dict(ADAMW)}
    if kind.scheduler == "config":
        config["scheduler"] = {"type": "WarmupLR", "params": {**WARM_UP, "warmup_type": "linear"}}
    return config


def _engine(kind, phase, swap):
    import deepspeed

    model = Model(kind, phase)
    trained = [each for each in model.parameters() if each.requires_grad]
    given = {"model_parameters": trained}
    if kind.optimizer == "torch":
        given = {"optimizer": torch.optim.AdamW(trained, **ADAMW), "lr_scheduler": _decay}
    # The writers had faults with any loss scale but 1. A resumed engine starts with another.
    config = _config(kind, swap, scale_power=phase)
    return deepspeed.initialize(model=model, config=config, **given)[0]


def _train(engine, kind, steps):
    losses = []
    for step in steps:
        engine.backward(loss := engine(batch(kind, step, engine.global_rank)))
        engine.step()
        losses.append(loss.item())
    return losses


def _check_next_losses(engine, kind, by_rank):
    losses, wanted = _train(engine, kind, range(SAVED_AT, STEPS)), by_rank[engine.global_rank]
    torch.testing.assert_close(losses, wanted, rtol=TOLERANCES[kind.dtype], atol=0)


def write(kind, folder):
    """Saves a checkpoint, and returns what it must give."""
    engine = _engine(kind, phase=0, swap=f"swap/{folder}")
    has_empty_step = any(each.get("step") for each in engine.basic_optimizer.state.values())
    _train(engine, kind, range(SAVED_AT))
    engine.save_checkpoint(str(folder), client_state=dict(CLIENT_STATE))
    engine.save_16bit_model(str(folder))
    weights, losses = plain_run(kind, has_empty_step)
    _, astray = plain_run(kind, has_empty_step, forgets=True)
    _check_next_losses(engine, kind, losses)
    assert abs(astray[0][1] / losses[0][1] - 1) > 2 * TOLERANCES[kind.dtype], "Too loose a check."
    return {
        "losses": losses,
        "weights": {name: value[:WIDTH].tolist() for name, value in weights.items()},
    }


def _loss_scale(engine):
    optimizer = engine.optimizer
    return float(getattr(optimizer, "loss_scale_config", optimizer).cur_scale)


def check(kind, folder, expected):
    engine = _engine(kind, phase=5, swap=f"swap/{folder}")
    path, client_state = engine.load_checkpoint(str(folder))
    assert path is not None
    assert zipfile.is_zipfile(path) != (kind.more == _FAST_NO_ZIP)
    assert {key: client_state[key] for key in CLIENT_STATE} == CLIENT_STATE
    assert engine.global_steps == SAVED_AT
    if kind.dtype == torch.float16:
        assert _loss_scale(engine) == 1
    _check_next_losses(engine, kind, expected["losses"])

    # torch reads its older format only with weights_only=False.
    exported = torch.load(folder / "pytorch_model.bin", weights_only=kind.more != _FAST_NO_ZIP)
    weights = {name: value[:WIDTH].tolist() for name, value in exported.items()}
    torch.testing.assert_close(weights, expected["weights"], rtol=0, atol=TOLERANCES[kind.dtype])
