"""Each of DeepSpeed's optimizers, paired with its float64 reference."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from _deepwheel.native import library
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion

from ..support.reference import Lamb, Lion

DTYPES = [torch.float32, torch.float16, torch.bfloat16]

_DECAY = {"lr": 0.05, "weight_decay": 0.1}
_LION = {**_DECAY, "betas": (0.8371, 0.95)}  # Nothing cancels exactly, so every sign is clear.
_ADAM = {**_LION, "eps": 1e-2}


@dataclass(frozen=True)
class Kind:
    """A DeepSpeed optimizer class, its reference class, and the settings to test them with."""

    name: str
    ours: type
    reference: type
    settings: dict
    only_ours: dict = field(default_factory=dict)

    def make(self, params, **settings):
        return self.ours(params, **{**self.settings, **self.only_ours, **settings})


CPU_ADAM = Kind("cpu_adam", DeepSpeedCPUAdam, torch.optim.AdamW, _ADAM)
CPU_ADAM_L2 = Kind("cpu_adam_l2", DeepSpeedCPUAdam, torch.optim.Adam, _ADAM, {"adamw_mode": False})
CPU_ADAGRAD = Kind("cpu_adagrad", DeepSpeedCPUAdagrad, torch.optim.Adagrad, {**_DECAY, "eps": 1e-2})
CPU_LION = Kind("cpu_lion", DeepSpeedCPULion, Lion, _LION)
FUSED_ADAM = Kind("fused_adam", FusedAdam, torch.optim.AdamW, _ADAM)
FUSED_ADAM_L2 = Kind("fused_adam_l2", FusedAdam, torch.optim.Adam, _ADAM, {"adam_w_mode": False})
FUSED_LION = Kind("fused_lion", FusedLion, Lion, _LION)
FUSED_LAMB = Kind("fused_lamb", FusedLamb, Lamb, _ADAM)

CPU_KINDS = [CPU_ADAM, CPU_ADAM_L2, CPU_ADAGRAD, CPU_LION]
FUSED_KINDS = [FUSED_ADAM, FUSED_ADAM_L2, FUSED_LION, FUSED_LAMB]


@contextmanager
def native_calls(count):
    """Asserts that the block makes exactly `count` native optimizer calls."""
    before = library.info().optimizer_calls
    yield
    assert library.info().optimizer_calls - before == count


def parameter(*shape, dtype=torch.float32):
    param = torch.nn.Parameter(torch.randn(shape).to(dtype))
    param.grad = torch.randn(shape).to(dtype)
    return param


def assert_close(actual, expected, roundings=1):
    """Asserts closeness within `roundings` roundings to the tensor's dtype, plus float32 error."""
    relative = roundings * torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(
        actual.detach().double(),
        expected.detach(),
        rtol=relative + 2e-6,
        atol=2e-6 + (relative / 4 if roundings > 1 else 0),
        equal_nan=True,
    )


class Pair:
    """One of our optimizers, and its reference running on float64 copies of the parameters."""

    def __init__(self, kind, groups, **settings):
        groups = groups if isinstance(groups[0], dict) else [{"params": groups}]
        twins = [
            {**group, "params": [param.detach().double() for param in group["params"]]}
            for group in groups
        ]
        self.params = [param for group in groups for param in group["params"]]
        self.twins = [twin for group in twins for twin in group["params"]]
        self.ours = kind.make(groups, **settings)
        shared = {name: settings.get(name, value) for name, value in kind.settings.items()}
        self.reference = kind.reference(twins, **shared)

    def step_reference(self):
        for param, twin in zip(self.params, self.twins):
            twin.grad = None if param.grad is None else param.grad.to_dense().double()
        self.reference.step()

    def step(self):
        self.step_reference()
        with native_calls(1):
            self.ours.step()

    def train(self, steps):
        for _ in range(steps):
            for param in self.params:
                param.grad = torch.randn_like(param)
            self.step()

    def check(self, roundings=1):
        for param, twin in zip(self.params, self.twins):
            assert_close(param, twin, roundings)
