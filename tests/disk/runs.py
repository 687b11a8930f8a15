"""Training runs with ZeRO-Infinity, compared with plain torch. Each needs a fresh process."""

import os

import pytest
import torch

from ..support.releases import is_release
from ..training.runs import join

WIDTH = 777  # A matrix of this width is swapped, and is no whole number of pages.
ROWS, STEPS = 8, 6
ADAMW = {"lr": 1e-3, "eps": 1e-6, "weight_decay": 0.1}


def model(seed, width=WIDTH):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(size, width) for size in (16, width, width, width)]
    steps = [each for layer in layers for each in (layer, torch.nn.Tanh())]
    return torch.nn.Sequential(*steps, torch.nn.Linear(width, 16))


def batches():
    return torch.randn(ROWS, 16, generator=torch.Generator().manual_seed(1)).expand(STEPS, -1, -1)


def loss_of(network, batch):
    return (network(batch) - batch.flip(1)).float().square().mean()


def reference_losses():
    plain, losses = model(0).double(), []
    optimizer = torch.optim.AdamW(plain.parameters(), **ADAMW)
    for batch in batches():
        optimizer.zero_grad()
        losses.append((loss := loss_of(plain, batch.double())).item())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    return losses


def settings(swap, optimizer=None, parameters=None, **more):
    """`optimizer` and `parameters` add to the settings of their offload. False turns it off."""
    disk = {"device": "nvme", "nvme_path": str(swap)}
    zero = {
        "stage": 3,
        "sub_group_size": 600_000,
        "reduce_bucket_size": 700_000,
        "stage3_prefetch_bucket_size": 10_000,
    }
    if optimizer is not False:
        zero["offload_optimizer"] = {**disk, **(optimizer or {})}
    if parameters is not False:
        zero["offload_param"] = {
            **disk,
            "max_in_cpu": 0,
            "buffer_size": 700_000,
            "buffer_count": 6,
            **(parameters or {}),
        }
    return {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": dict(ADAMW)},
        "zero_optimization": {**zero, **more.pop("zero", {})},
        **more,
    }


RUNS = {
    "float32": {},
    "bfloat16": {
        "bf16": {"enabled": True},
        "aio": {"block_size": 65536, "intra_op_parallelism": 3},
    },
    "optimizer": {"parameters": False},
    "parameters": {"optimizer": {"device": "cpu"}},
    "parameters-only": {"optimizer": False},
    "fast-init": {"optimizer": {"fast_init": True}},
    "pipelined": {"optimizer": {"pipeline_read": True, "pipeline_write": True, "buffer_count": 12}},
    "fast-writer": {"checkpoint": {"writer": {"type": "fast", "io_buffer_size": 1 << 20}}},
}


def engine_for(config, seed, width=WIDTH):
    import deepspeed

    return deepspeed.initialize(model=model(seed, width), config=config)[0]


def train(engine, data, uses_disk=True):
    from _deepwheel.native import library

    losses, transfers = [], library.info().file_transfers
    dtype = torch.bfloat16 if engine.bfloat16_enabled() else torch.float32
    for batch in data:
        losses.append((loss := loss_of(engine, batch.to(engine.device, dtype))).item())
        engine.backward(loss)
        engine.step()
    assert library.info().file_transfers - transfers >= 3 * len(data) * uses_disk
    return losses


def follow_and_resume(folder, name, backend=None, rank=0, ranks=1):
    if backend:
        join(folder, rank, ranks, backend)
    engine = engine_for(settings(folder / "swäp 1", **RUNS[name]), seed=0)
    losses = train(engine, batches()[:3])
    if is_release("<0.13"):
        with pytest.raises(NotImplementedError, match="checkpointing with NVMe"):
            engine.save_checkpoint(str(folder / "saved"))
    else:
        engine.save_checkpoint(str(folder / "saved"))
    losses += train(engine, batches()[3:])
    tolerance = 0.03 if name == "bfloat16" else 1e-4
    torch.testing.assert_close(losses, reference_losses(), rtol=0, atol=tolerance)
    if is_release("<0.13"):
        return

    resumed = engine_for(settings(folder / "swäp 2", **RUNS[name]), seed=1)
    resumed.load_checkpoint(str(folder / "saved"))
    torch.testing.assert_close(train(resumed, batches()[3:]), losses[3:], rtol=0, atol=1e-6)
    torch.distributed.destroy_process_group()


def resume_elsewhere(folder):
    """Each engine saves for the next, under one tag. The last goes back after it has trained on."""
    expected, saved = reference_losses(), str(folder / "saved")
    in_memory = {"optimizer": {"device": "cpu"}, "parameters": False}
    places = [in_memory, {}, {"aio": {"intra_op_parallelism": 8}}, {"optimizer": {"device": "cpu"}}]
    for step, place in enumerate(places):
        engine = engine_for(settings(folder / "swap", **place), seed=step)
        if step:
            engine.load_checkpoint(saved)
        assert train(engine, batches()[:1], step > 0) == pytest.approx([expected[step]], abs=1e-4)
        engine.save_checkpoint(saved, "tag")
    engine = engine_for(settings(folder / "swap"), seed=9)
    for _ in range(2):
        engine.load_checkpoint(saved)
        assert train(engine, batches()[:2]) == pytest.approx(expected[4:], abs=1e-4)

    for option in ({"load_module_only": True}, {"load_optimizer_states": False}):
        engine = engine_for(settings(folder / "swap"), seed=9)
        engine.load_checkpoint(saved, **option)
        assert train(engine, batches()[:1]) == pytest.approx([expected[4]], abs=1e-4)
        steps = {int(state["step"]) for state in engine.basic_optimizer.state.values()}
        assert steps == {1}


def resume_muon(folder):
    """Muon's momentum is kept in memory, beside sub-groups that are on disk."""

    def muon_engine(seed):
        zero = {"save_muon_momentum_buffer_in_memory": True, "reduce_scatter": False}
        config = settings(folder / f"swap{seed}", parameters=False, zero=zero)
        config["optimizer"] = {"type": "Muon", "params": {"lr": 0.01}}
        return engine_for(config, seed, width=600)

    first, resumed = muon_engine(0), muon_engine(1)
    train(first, batches()[:2])
    first.save_checkpoint(str(folder / "saved"))
    resumed.load_checkpoint(str(folder / "saved"))
    expected = train(first, batches()[:3])
    torch.testing.assert_close(train(resumed, batches()[:3]), expected, rtol=0, atol=1e-6)


def refuse_misfits(folder):
    engine, saved = engine_for(settings(folder / "swap"), seed=0), folder / "saved"
    train(engine, batches()[:1])
    engine.save_checkpoint(str(saved))
    for other, cause in (
        (engine_for(settings(folder / "narrow"), 0, WIDTH - 1), "other names or shapes"),
        (
            engine_for(settings(folder / "whole", zero={"sub_group_size": 10**7}), 0),
            "sub-groups|shapes",
        ),
    ):
        with pytest.raises(ValueError, match=cause):
            other.load_checkpoint(str(saved))
    train(engine, batches()[:1])
    os.truncate(file := max(saved.rglob("exp_avg_sq*")), 4096)
    with pytest.raises(ValueError, match=f"{file.name} is damaged"):
        engine.load_checkpoint(str(saved))
    assert train(engine, batches()[:2]) == pytest.approx(reference_losses()[2:4], abs=1e-4)
