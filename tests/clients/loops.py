"""A small accelerate training loop, and the same training in plain torch."""

import os
import sys

import torch

BATCH, WINDOW, EPOCHS, CLIP = 2, 2, 3, 0.5
ADAM = {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))


def rows(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(1))


def loss_of(net, batch):
    return (net(batch) - batch[:, :1]).square().mean()


def adamw(params):
    return torch.optim.AdamW(params, **ADAM)


def weights(net):
    """All of the weights as one vector, gathered if ZeRO-3 has split them."""
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(net.parameters())):
        return torch.cat([each.detach().flatten() for each in net.parameters()])


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def plain(data, make=adamw, ranks=1):
    net = model()
    optimizer = make(net.parameters())
    scheduler = halving(optimizer)
    for _ in range(EPOCHS):
        for window in data.split(ranks * BATCH * WINDOW):
            for batch in window.split(ranks * BATCH):
                (loss_of(net, batch) / WINDOW).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
    return weights(net)


def join_as_second_of_two():
    """Starts a process group that counts two ranks, and whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ.update(RANK="1", LOCAL_RANK="1", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)


def forget_state():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def accelerator_for(stage, **zero):
    if not sys.modules.get("transformers", True):
        del sys.modules["transformers"]  # The symptom checks hide it, but the plugin needs it.
    from accelerate import Accelerator, DeepSpeedPlugin

    config = {
        **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
        "gradient_accumulation_steps": WINDOW,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **zero},
    }
    forget_state()
    plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    return Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=WINDOW)


def train(accelerator, data, make=adamw, save_to=None, resume_from=None):
    """Returns the final weights. A checkpoint holds the state after the first epoch."""
    net = model()
    optimizer = make(net.parameters())
    scheduler = halving(optimizer)
    loader = torch.utils.data.DataLoader(data, BATCH)
    engine, optimizer, loader = accelerator.prepare(net, optimizer, loader)
    assert type(engine).__name__ == "DeepSpeedEngine"
    accelerator.register_for_checkpointing(scheduler)
    if resume_from:
        accelerator.load_state(str(resume_from))
    for epoch in range(bool(resume_from), EPOCHS):
        for batch in loader:
            with accelerator.accumulate(engine):
                accelerator.backward(loss_of(engine, batch))
                optimizer.step()
        scheduler.step()
        if save_to and epoch == 0:
            accelerator.save_state(str(save_to))
    return weights(net)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-5)
