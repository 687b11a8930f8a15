"""Muon through the engine, against Muon in plain torch."""

import torch

from ..support.releases import is_release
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
)

SETTINGS = {"lr": 0.05, "adam_lr": 0.01, "momentum": 0.9, "weight_decay": 0.1, "eps": 1e-4}
MUON = {"type": "Muon", "params": SETTINGS}
CLIP, STEPS = 0.5, 4
RUNS = {
    "plain": ({"stage": 0}, {}),
    "bf16": ({"stage": 0}, {"dtype": "bf16"}),
    "fp16": ({"stage": 0}, {"dtype": "fp16"}),
    "stage 1": ({"stage": 1}, {"parts": 3}),
    "float32 sums": ({"stage": 1}, {"dtype": "bf16", "data_types": {"grad_accum_dtype": "fp32"}}),
    "stage 2": ({"stage": 2, "round_robin_gradients": True}, {"parts": 2, "dtype": "fp16"}),
    "offload": ({"stage": 2, **OFFLOAD}, {"parts": 2}),
    "stage 3": ({"stage": 3, "sub_group_size": 100}, {"parts": 2, "init": True}),
    "stage 3 offload": ({"stage": 3, **OFFLOAD}, {"dtype": "fp16"}),
}


def orthogonal(matrix):
    """Applies the published quintic five times to the singular values."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right * max(1, len(matrix) / matrix.shape[1]) ** 0.5


def reference(dtype="fp32", width=13, embeddings_too=False):
    network, matrices, others = Network(width=width).to(TYPES[dtype]).float(), [], []
    for group in groups_of(network):
        for each in group["params"]:
            if each.ndim > 1 and (embeddings_too or each is not network.embed.weight):
                matrices.append((each, torch.zeros_like(each), group.get("lr", SETTINGS["lr"])))
            else:
                others.append({"params": [each], "lr": group.get("lr", SETTINGS["adam_lr"])})
    adam = torch.optim.AdamW(others, betas=(0.9, 0.95), eps=1e-4, weight_decay=0.1)
    for step in range(STEPS):
        network.zero_grad()
        network(batch(step)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), CLIP)
        adam.step()
        for weight, momentum, rate in matrices:
            momentum.mul_(0.9).add_(weight.grad)
            update = orthogonal(weight.grad + 0.9 * momentum)
            weight.data.mul_(1 - rate * 0.1).sub_(rate * update)
    return network.state_dict()


def follow_and_resume(folder, zero, options):
    dtype, width = options.get("dtype", "fp32"), options.get("width", 13)
    first = engine_for(MUON, zero, gradient_clipping=CLIP, **options)
    train(first, range(2))
    first.save_checkpoint(str(folder / "saved"))
    got = train(first, range(2, STEPS))
    expected = reference(dtype, width, is_release("<0.18.1") and not options.get("init"))
    # The iteration runs in 16 bits, and magnifies the rounding of a gradient's weak directions.
    assert_moved_alike(got, expected, 0.3 if dtype == "bf16" or width > 13 else 0.1, dtype, width)
    if "nvme" in str(zero):
        zero = {**zero, **on_disk(folder / "second")}
    second = engine_for(MUON, zero, gradient_clipping=CLIP, **options)
    second.load_checkpoint(str(folder / "saved"))
    torch.testing.assert_close(train(second, range(2, STEPS)), got, rtol=0, atol=0)


def follow_all(folder, names):
    for name in names:
        print("Muon:", name)
        follow_and_resume(folder, *RUNS[name])


def follow_on_disk(folder):
    follow_and_resume(folder, {"stage": 3, **on_disk(folder)}, {"width": 600})


def save_for_later(folder):
    """Without clipping and in float32, stock's Muon on stage 2 is right."""
    engine = engine_for(MUON, {"stage": 2})
    train(engine, range(2))
    engine.save_checkpoint(str(folder))
    torch.save(train(engine, range(2, STEPS)), folder / f"{torch.distributed.get_rank()}.pt")


def resume_from_stock(folder, saved):
    engine = engine_for(MUON, {"stage": 2}, seed=1)
    engine.load_checkpoint(str(saved))
    assert_moved_alike(train(engine, range(2, STEPS)), torch.load(saved / "0.pt"), 0.05)
