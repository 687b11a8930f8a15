"""ZenFlow through the engine, against plain torch."""

import copy

import pytest
import torch

from .networks import (
    OFFLOAD,
    TYPES,
    Network,
    assert_moved_alike,
    batch,
    engine_for,
    groups_of,
    on_disk,
    train,
    weights_of,
)

SETTINGS = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}
ADAMW = {"type": "AdamW", "params": SETTINGS}
CLIP, STEPS = 0.5, 9
USUAL = {"topk_ratio": 0.3, "select_strategy": "step", "select_interval": 6, "update_interval": 3}
RUNS = {
    "stage 1": ({"stage": 1}, {}, {"parts": 2}),
    "stage 2": ({"stage": 2}, {"full_warm_up_rounds": 2, "offload": True}, {}),
    "stage 3": ({"stage": 3, "sub_group_size": 100}, {}, {"parts": 2}),
    "one column": ({"stage": 2}, {"topk_ratio": 1e-6}, {}),
    "bf16": ({"stage": 2}, {"update_interval": 1}, {"dtype": "bf16"}),
    "fp16": ({"stage": 3}, {"full_warm_up_rounds": STEPS}, {"dtype": "fp16"}),
}


def reference(zenflow, dtype="fp32", width=13):
    """Keeps two whole copies of the network, each with its AdamW, and picks columns from them."""
    network = Network(width=width).to(TYPES[dtype]).float()
    copies = [copy.deepcopy(network) for _ in range(2)]
    slow, fast = (torch.optim.AdamW(groups_of(each), **SETTINGS) for each in copies)
    weights = zip(network.parameters(), *(each.parameters() for each in copies))
    weights = [each for each in weights if each[0].requires_grad]
    warm, select = zenflow.get("full_warm_up_rounds", 0), zenflow["select_interval"]
    waiting, masks = [], [torch.tensor(False)] * len(weights)
    for step in range(STEPS):
        network.zero_grad()
        network(batch(step)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), CLIP)
        waiting.append([each.grad.clone() for each, _, _ in weights])
        if step == warm or (step > warm and step % select == 0):
            fast.load_state_dict(copy.deepcopy(slow.state_dict()))
            masks = [important(grad, zenflow["topk_ratio"]) for grad in waiting[-1]]
        for (weight, rare, often), grads in zip(weights, zip(*waiting)):
            rare.data, often.data = weight.data.clone(), weight.data.clone()
            rare.grad, often.grad = sum(grads) / len(grads), grads[-1]
        fast.step()
        is_due = (step + 1 - warm) % zenflow["update_interval"] == 0 or (step + 1) % select == 0
        if step < warm or is_due:
            slow.step()
            waiting = []
        for (weight, rare, often), mask in zip(weights, masks):
            weight.data = torch.where(mask, often.data, rare.data)
    return network.state_dict()


def important(grad, ratio):
    if grad.ndim == 1:
        return torch.tensor(True)
    sizes = grad.abs().sum(0)
    return sizes >= sizes.sort(descending=True).values[max(1, int(len(sizes) * ratio)) - 1]


def plain_adamw(forced=()):
    """`forced` has the weights that each of the first steps starts from."""
    network = Network()
    optimizer = torch.optim.AdamW(groups_of(network), **SETTINGS)
    for step in range(STEPS):
        if step < len(forced):
            network.load_state_dict(forced[step])
        network.zero_grad()
        network(batch(step)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), CLIP)
        optimizer.step()
    return network.state_dict()


def zenflow_engine(zero, zenflow, optimizer=ADAMW, **options):
    zero = {**OFFLOAD, **zero, "zenflow": zenflow}
    return engine_for(optimizer, zero, gradient_clipping=CLIP, **options)


def follow_and_resume(folder, zero, zenflow, options):
    dtype, width = options.get("dtype", "fp32"), options.get("width", 13)
    zenflow = {**USUAL, **zenflow}
    first = zenflow_engine(zero, zenflow, **options)
    start = Network(width=width).to(TYPES[dtype]).state_dict()
    torch.testing.assert_close(weights_of(first), start, rtol=0, atol=0)
    train(first, range(4))  # Some gradients are waiting for their update.
    first.save_checkpoint(str(folder / "saved"))
    got = train(first, range(4, STEPS))
    tolerance = 1e-3 if dtype == "fp32" else 0.15
    assert_moved_alike(got, reference(zenflow, dtype, width), tolerance, dtype, width)
    if "nvme" in str(zero):
        zero = {**zero, **on_disk(folder / "second")}
    second = zenflow_engine(zero, zenflow, **options)
    second.load_checkpoint(str(folder / "saved"))
    torch.testing.assert_close(train(second, range(4, STEPS)), got, rtol=0, atol=0)


def follow_all(folder, names):
    for name in names:
        print("ZenFlow:", name)
        follow_and_resume(folder, *RUNS[name])


def follow_on_disk(folder):
    follow_and_resume(folder, {"stage": 3, **on_disk(folder)}, {}, {"width": 600})


def equal_adamw_at_the_limits(folder):
    def own(groups):
        return torch.optim.AdamW(groups, **SETTINGS)

    for limit in ({"update_interval": 1}, {"full_warm_up_rounds": STEPS}):
        for optimizer in (ADAMW, own):
            engine = zenflow_engine({"stage": 2}, {**USUAL, **limit}, optimizer)
            assert_moved_alike(train(engine, range(STEPS)), plain_adamw(), 1e-3)


def update_by_the_gradients(folder):
    """The default settings select once, and update the rest when enough has gathered."""
    scheduler = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.01, "warmup_max_lr": 0.02}}
    engine = zenflow_engine({"stage": 2}, {}, scheduler=scheduler)
    weights = [train(engine, range(step))["middle.weight"] for step in (0, *[1] * 12)]
    moved = [int((new != old).any(0).sum()) for old, new in zip(weights, weights[1:])]
    assert set(moved) == {1, 13}, moved
    assert moved[0] == 1


def refuse_what_cannot_run(folder):
    for zero, zenflow, cause in (
        ({"stage": 3, **on_disk(folder)}, {**USUAL, "overlap_step": True}, "overlap_step.*nvme"),
        ({"stage": 2, "offload_optimizer": None}, USUAL, "offloaded optimizer"),
        ({"stage": 2}, {**USUAL, "select_interval": 2}, "at least its update_interval"),
        ({"stage": 2}, {"select_interval": 2}, "select_strategy"),
    ):
        with pytest.raises(ValueError, match=f"zenflow.*{cause}"):
            zenflow_engine(zero, zenflow)


STILL_WARM = {**USUAL, "update_interval": 1, "full_warm_up_rounds": STEPS + 1}


def save_for_later(folder):
    """While it warms up, stock's ZenFlow has AdamW's moments, though it may scramble weights."""
    engine = zenflow_engine({"stage": 2}, STILL_WARM)
    history = [weights_of(engine), *(train(engine, [step]) for step in range(3))]
    engine.save_checkpoint(str(folder))
    torch.save(history, folder / f"{torch.distributed.get_rank()}.pt")


def resume_from_stock(folder, saved):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    history = torch.load(saved / "0.pt")
    torch.testing.assert_close(get_fp32_state_dict_from_zero_checkpoint(str(saved)), history[-1])
    engine = zenflow_engine({"stage": 2}, STILL_WARM, seed=1)
    engine.load_checkpoint(str(saved))
    got = train(engine, range(3, STEPS))
    torch.testing.assert_close(got, plain_adamw(history), rtol=0, atol=1e-5)
