"""Engines with the two-pass update, beside plain torch. Each run needs a fresh process."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from ..parts.universal import convert
from ..support.releases import is_release

WIDTH, STEPS = 45, 6  # No tensor ends with a block of 256 values.
ADAMW = {"lr": 1e-2, "eps": 1e-6, "weight_decay": 0.1}
BF16_MASTERS = {"enabled": True, "bf16_master_weights_and_grads": True}
MOMENTS = ("exp_avg", "exp_avg_sq")


class Network(nn.Module):
    """Its middle layer sits out every third step."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.middle, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, step):
        weight = self.last.weight
        x = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(step % 2))
        hidden = self.first(x := x.to(weight.device, weight.dtype)).tanh()
        hidden = hidden if step % 3 == 1 else self.middle(hidden).tanh()
        return (self.last(hidden) - x.flip(1)).float().square().mean()


def in_small_pieces():
    """Makes these small tensors go to disk, and through several pieces."""
    import deepspeed  # noqa: F401
    from _deepwheel.compat.update import files, step, weights, zero3
    from deepspeed.runtime.swap_tensor import optimizer_utils, partitioned_param_swapper

    for module in (files, step, weights, zero3):
        module.PIECE = 768
    optimizer_utils.MIN_AIO_BYTES = partitioned_param_swapper.MIN_AIO_BYTES = 1024


def config_for(place, folder, params=None, **more):
    """`place` is the stage, and then the devices of the optimizer and of the parameters."""
    stage, *devices = place.split()
    zero = {"stage": int(stage), "sub_group_size": 4000, "stage3_param_persistence_threshold": 50}
    for key, device in zip(("offload_optimizer", "offload_param"), devices):
        zero[key] = {"device": device, **({"nvme_path": str(folder)} if device == "nvme" else {})}
    return {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 0.1,
        "optimizer": {"type": "AdamW", "params": {**ADAMW, **(params or {})}},
        "zero_optimization": {**zero, **more.pop("zero", {})},
        "aio": {"block_size": 1024},
        **more,
    }


def engine_for(place, folder, seed=0, params=None, **more):
    import deepspeed

    config = config_for(place, folder, params, **more)
    return deepspeed.initialize(model=Network(seed), config=config)[0]


def weights_of(engine):
    import deepspeed

    found = []
    for param in engine.module.parameters():
        with deepspeed.zero.GatheredParameters(param, enabled=hasattr(param, "ds_id")):
            found.append(param.detach().to("cpu", torch.float64, copy=True).flatten())
    return torch.cat(found)


def train(engine, steps):
    from _deepwheel.native import library

    calls = library.info().optimizer_calls
    for step in steps:
        engine.backward(engine(step))
        engine.step()
    assert library.info().optimizer_calls >= calls + len(steps)
    return weights_of(engine)


def reference(steps=STEPS, **params):
    plain = Network().double()
    start = nn.utils.parameters_to_vector(plain.parameters()).detach()
    optimizer = torch.optim.AdamW(plain.parameters(), **{**ADAMW, **params})
    for step in range(steps):
        optimizer.zero_grad()
        plain(step).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
    return start, nn.utils.parameters_to_vector(plain.parameters()).detach()


def assert_follows(found, share):
    start, expected = reference()
    assert (found - expected).norm() <= share * (expected - start).norm()


def follow_and_resume(folder, place, bits=None, bf16=None):
    in_small_pieces()
    settings = {"params": {"state_bits": bits} if bits else {}, **({"bf16": bf16} if bf16 else {})}
    engine = engine_for(place, folder, **settings)
    after_one = train(engine, [0])
    idle = slice(WIDTH * (WIDTH + 1), 2 * WIDTH * (WIDTH + 1))
    assert torch.equal(train(engine, [1])[idle], after_one[idle])
    engine.save_checkpoint(str(folder / "saved"))
    found = train(engine, range(2, STEPS))
    assert_follows(found, 0.08 if bits or bf16 else 1e-4)
    resumed = engine_for(place, folder, seed=1, **settings)
    resumed.load_checkpoint(str(folder / "saved"))
    assert torch.equal(train(resumed, range(2, STEPS)), found)


def change_form(folder, places):
    """Each engine takes a step from the checkpoint of the last, with moments of the other form."""
    in_small_pieces()
    for step, place in enumerate(places):
        engine = engine_for(place, folder, step, {"state_bits": 8} if step % 2 == 0 else {})
        if step:
            engine.load_checkpoint(str(folder / "saved"))
        found = train(engine, range(2 * step, 2 * step + 2))
        engine.save_checkpoint(str(folder / "saved"))
    assert_follows(found, 0.05)


def through_universal(folder, place):
    in_small_pieces()
    engine = engine_for(place, folder, params={"state_bits": 8})
    train(engine, [0, 2])
    engine.save_checkpoint(str(folder / "saved"), "tag")
    convert(folder / "saved", "tag")
    before, expected = weights_of(engine), train(engine, [3, 5])
    for params in ({}, {"state_bits": 8}):
        resumed = engine_for(place, folder, 1, params, checkpoint={"load_universal": True})
        resumed.load_checkpoint(str(folder / "saved"), "universal")
        assert (train(resumed, [3, 5]) - expected).norm() < 0.05 * (expected - before).norm()


def reach_the_state(folder, place):
    from deepspeed import utils

    in_small_pieces()
    engine = engine_for(place, folder, params={"state_bits": 8}, gradient_clipping=0.0)
    plain = Network()
    plain(0).backward()
    engine.backward(engine(0))
    bias, grad = engine.module.middle.bias, plain.middle.bias.grad
    torch.testing.assert_close(utils.safe_get_full_grad(bias).cpu(), grad)
    utils.safe_set_full_grad(bias, -grad.to(engine.device))
    engine.step()

    def moments(param):
        return [utils.safe_get_full_optimizer_state(param, key).cpu() for key in MOMENTS]

    torch.testing.assert_close(moments(bias), [-0.1 * grad, 1e-3 * grad**2], rtol=0.13, atol=1e-8)
    neighbours = moments(engine.module.last.weight)
    utils.safe_set_full_optimizer_state(bias, 0.05 * grad.to(engine.device), "exp_avg")
    torch.testing.assert_close(moments(bias)[0], 0.05 * grad, rtol=0.07, atol=1e-8)
    torch.testing.assert_close(moments(engine.module.last.weight), neighbours, rtol=0.07, atol=1e-8)


def release_between_the_passes(folder):
    """Looks at a weight, and evaluates, between each forward and backward pass."""
    import deepspeed

    engine = engine_for("3 cpu", folder)
    weight = engine.module.last.weight
    for step in range(STEPS):
        loss = engine(step)
        with deepspeed.zero.GatheredParameters(weight):
            assert weight.shape == (WIDTH, WIDTH)
        if step % 2:
            with torch.no_grad():
                assert engine(step).item() == pytest.approx(loss.item())
        assert not weight.numel()
        engine.backward(loss)
        engine.step()
        assert not weight.numel()
    assert engine.module.last(torch.ones(1, WIDTH)).shape == (1, WIDTH)
    assert_follows(weights_of(engine), 1e-4)


def take_small_steps(folder, place):
    """At this rate, rounding to nearest would leave most weights where they are."""
    in_small_pieces()
    bf16 = {**BF16_MASTERS, "bf16_optimizer_states": True}
    engine = engine_for(place, folder, params={"lr": 5e-5}, bf16=bf16)
    before, (start, end) = weights_of(engine), reference(30, lr=5e-5)
    moved, expected = train(engine, range(30)) - before, end - start
    if "nvme" not in place:
        (state,) = engine.basic_optimizer.state.values()
        assert state["exp_avg"].dtype == torch.bfloat16
    assert (moved @ expected / (expected @ expected)).item() == pytest.approx(1, abs=0.05)


def move_the_state(folder):
    engine = engine_for("3", folder, params={"state_bits": 8})
    train(engine, [0])
    for move, device in ((engine.offload_states, "cpu"), (engine.reload_states, "cuda")):
        move()
        states = engine.basic_optimizer.state.values()
        assert {each["deepwheel_moments"].device.type for each in states} == {device}
    assert_follows(train(engine, range(1, STEPS)), 0.08)


def change_weights(folder):
    import deepspeed

    in_small_pieces()
    engine = engine_for("3 nvme nvme", folder, seed=1)
    for ours, wanted in zip(engine.module.parameters(), Network().parameters()):
        with deepspeed.zero.GatheredParameters(ours, modifier_rank=0), torch.no_grad():
            ours.copy_(wanted)
    assert_follows(train(engine, range(STEPS)), 1e-4)


def fail_halfway(folder):
    from _deepwheel.native.files.transfers import TransferError

    in_small_pieces()
    engine = engine_for("3 nvme", folder)
    train(engine, [0])
    engine.save_checkpoint(str(folder / "saved"))
    os.truncate(max(folder.glob("deepwheel-*/**/exp_avg_sq*")), 4000)
    with pytest.raises(TransferError, match="exp_avg_sq"):
        train(engine, [1])
    for attempt in (
        lambda: engine.save_checkpoint(str(folder / "saved")),
        lambda: train(engine, [1]),
    ):
        with pytest.raises(RuntimeError, match=r"failed halfway.*load the last checkpoint"):
            attempt()
    engine.load_checkpoint(str(folder / "saved"))
    assert_follows(train(engine, range(1, STEPS)), 1e-4)


def refuse_8_bits(folder):
    obstacles = {
        "elastic_checkpoint": {"elastic_checkpoint": True},
        "ratio below 1": {"offload_optimizer": {"device": "cpu", "ratio": 0.5}},
        "zenflow": {"zenflow": {}},
        "reflow": {"reflow": {}},
    }
    for name, zero in obstacles.items():
        with pytest.raises((ValueError, TypeError), match=f"state_bits.*{name}|Reflow.*state_bits"):
            engine_for("3 cpu", folder, params={"state_bits": 8}, zero=zero, bf16={"enabled": True})


def read_as_typed(folder):
    typed = {"state_bits": "8", "stochastic_rounding": "False"}
    optimizer = engine_for("2 cpu", folder, params=typed).basic_optimizer
    assert (optimizer.state_bits, optimizer.stochastic_rounding) == (8, False)
    with pytest.raises(ValueError, match="Did you mean 'state_bits'"):
        engine_for("2 cpu", folder, params={"state_bit": 8})
    if is_release(">=0.17.6"):
        with pytest.raises(ValueError, match="state_bits does not work with Muon"):
            engine_for("2", folder, optimizer={"type": "Muon", "params": {"state_bits": 8}})
    if is_release("<0.18.3"):
        with pytest.raises(ValueError, match=r"bf16_master_weights_and_grads.*0\.18\.3"):
            engine_for("2 cpu", folder, bf16=BF16_MASTERS)


def _status(name):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def peak_for_each_weight(folder, place, **more):
    """Trains a bfloat16 model with only these settings, and returns the bytes of the peak."""
    import deepspeed

    def run(width, depth):
        config = config_for(place, folder, **{"bf16": {"enabled": True}, **more})
        del config["aio"], config["zero_optimization"]["sub_group_size"]
        layers = (nn.Linear(width, width, dtype=torch.bfloat16) for _ in range(depth))
        engine = deepspeed.initialize(model=nn.Sequential(*layers), config=config)[0]
        for _ in range(2):
            engine.backward(engine(torch.ones(1, width, dtype=torch.bfloat16)).sum())
            engine.step()
        return width * width * depth

    run(8, 1)  # for the imports
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    with mock.patch("_deepwheel.compat.update.files.PIECE", 1 << 20):
        count = run(1024, 40)
    return (_status("VmHWM") - before) / count
