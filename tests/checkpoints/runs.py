"""A small run that saves at steps 2 and 4, and the losses that plain torch gives after each."""

import functools
import shutil

import pytest
import torch
import torch.distributed as dist

ADAMW = {"eps": 1e-6, "weight_decay": 0.1}
NARROW, WIDE = 12, 750  # A wide matrix goes to disk, on two ranks too.
RATES = {NARROW: 1e-2, WIDE: 1e-5}
OLD, NEW = 2, 4

_FAST = {"type": "fast", "io_buffer_size": 1 << 14}
WRITERS = {
    "default": {},
    "fast": {"checkpoint": {"writer": _FAST}},
    "decoupled": {"checkpoint": {"writer": {**_FAST, "decoupled": True}}},
    "python": {"checkpoint": {"writer": {"type": "python"}}},
    "no-zip": {"checkpoint": {"checkpoint_serialization": False}},
    "fast-no-zip": {"checkpoint": {"writer": _FAST, "checkpoint_serialization": False}},
    "replica": {"checkpoint": {"writer": {**_FAST, "data_parallel": "replica"}}},
}


def model(seed, width):
    torch.manual_seed(seed)
    sizes = ((5, width), (width, width), (width, 5))
    return torch.nn.Sequential(
        *(x for each in sizes for x in (torch.nn.Linear(*each), torch.nn.Tanh()))
    )


def loss_of(network, device="cpu"):
    batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(1)).to(device)
    return (network(batch) - batch.flip(1).tanh()).square().mean()


@functools.cache
def reference(width):
    plain, losses = model(0, width), []
    optimizer = torch.optim.AdamW(plain.parameters(), **{**ADAMW, "lr": RATES[width]})
    for _ in range(NEW + 4):
        optimizer.zero_grad()
        losses.append((loss := loss_of(plain)).item())
        loss.backward()
        optimizer.step()
    assert all(later < 0.995 * earlier for earlier, later in zip(losses, losses[1:]))
    return losses


def engine_for(writer="default", stage=2, *, swap=None, seed=0, **more):
    """With a `swap` folder, the model is wide and the optimizer's state is on disk."""
    import deepspeed

    width = WIDE if swap else NARROW
    zero = {"stage": stage, "reduce_bucket_size": 2 * width * width}
    if swap:
        zero["offload_optimizer"] = {"device": "nvme", "nvme_path": str(swap)}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.0,
        "steps_per_print": 10**9,
        "optimizer": {"type": "AdamW", "params": {**ADAMW, "lr": RATES[width]}},
        "zero_optimization": zero,
        **WRITERS[writer],
        **more,
    }
    engine = deepspeed.initialize(model=model(seed, width), config=config)[0]
    engine.width = width
    return engine


def train(engine, steps):
    """Takes steps, and checks that their losses are those of the plain run at that point."""
    for _ in range(steps):
        loss = loss_of(engine, engine.device)
        assert loss.item() == pytest.approx(reference(engine.width)[engine.global_steps], rel=2e-4)
        engine.backward(loss)
        engine.step()
    return engine


def save(engine, folder, tag="last", **options):
    """Saves, and waits for a writer that works in the background."""
    engine.save_checkpoint(str(folder), tag, **options)
    if "decoupled" in str(engine.config):
        engine._commit_decoupled_checkpoint()


def resume(engine, folder, tag=None):
    """Returns the step of the checkpoint, after checking the losses that follow it."""
    path, _ = engine.load_checkpoint(str(folder), tag)
    assert path is not None
    step = engine.global_steps
    train(engine, 2)
    return step


def on_first_rank(function, *arguments):
    """Runs a function while the other ranks wait."""
    dist.barrier()
    if dist.get_rank() == 0:
        function(*arguments)
    dist.barrier()


def remove(folder):
    shutil.rmtree(folder, ignore_errors=True)


def hidden_in(folder):
    return list(folder.rglob(".*"))
