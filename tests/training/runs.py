"""Training runs of a small GPT-2, each checked against plain torch. They run in fresh processes."""

import os
from datetime import timedelta

import torch

from ..support.reference import Lamb, Lion

# With no backend named, DeepSpeed gets our process group.
CUDA_BACKEND = "nccl" if torch.distributed.is_nccl_available() else None

STEPS, BATCH = 6, 4
ADAMW = {"lr": 3e-3, "eps": 1e-6, "weight_decay": 0.1}
LION = {"lr": 5e-4, "betas": (0.9, 0.99), "weight_decay": 0.1}
ADAGRAD = {"lr": 5e-3, "eps": 1e-6}
BUCKETS = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
ZERO2 = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}, **BUCKETS}
ZERO3 = {**ZERO2, "stage": 3, "offload_param": {"device": "cpu", "pin_memory": True}}

# By name: ZeRO's settings, the optimizer's name and settings, DeepSpeed's class, the reference.
RUNS = {
    "zero2": (ZERO2, "AdamW", ADAMW, "DeepSpeedCPUAdam", torch.optim.AdamW),
    "zero3": (ZERO3, "AdamW", ADAMW, "DeepSpeedCPUAdam", torch.optim.AdamW),
    "lion": (ZERO2, "Lion", LION, "DeepSpeedCPULion", Lion),
    "adagrad": (ZERO2, "Adagrad", ADAGRAD, "DeepSpeedCPUAdagrad", torch.optim.Adagrad),
    "fused-adam": ({"stage": 0}, "AdamW", ADAMW, "FusedAdam", torch.optim.AdamW),
    "fused-adam-zero1": ({"stage": 1, **BUCKETS}, "AdamW", ADAMW, "FusedAdam", torch.optim.AdamW),
    "fused-adam-zero3": ({"stage": 3, **BUCKETS}, "AdamW", ADAMW, "FusedAdam", torch.optim.AdamW),
    "fused-lion": ({"stage": 0}, "Lion", LION, "FusedLion", Lion),
    "fused-lamb": ({"stage": 0}, "Lamb", {**ADAMW, "lr": 2e-2}, "FusedLamb", Lamb),
}


def model(seed=0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    shape = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    plain = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(**shape, **plain, bos_token_id=None, eos_token_id=None))


def batches(rows=BATCH):
    starts = torch.randint(16, (STEPS, rows, 1), generator=torch.Generator().manual_seed(1))
    return list((starts + torch.arange(12)) % 16)


def reference_losses(name, data):
    _, _, settings, _, make = RUNS[name]
    plain, losses = model().double(), []
    optimizer = make(plain.parameters(), **settings)
    for batch in data:
        optimizer.zero_grad()
        loss = plain(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.05, "The reference must learn, or any optimizer would pass."
    return losses


def join(folder, rank=0, ranks=1, backend="gloo"):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    store = torch.distributed.FileStore(str(folder / "rendezvous"), ranks)
    torch.distributed.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=3)
    )


def engine_for(name, seed=0):
    import deepspeed

    zero, optimizer, settings, class_name, _ = RUNS[name]
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": 1.0,
        "optimizer": {"type": optimizer, "params": dict(settings)},
        "zero_optimization": dict(zero),
        "zero_allow_untested_optimizer": True,
    }
    engine = deepspeed.initialize(model=model(seed), config=config)[0]
    assert type(engine.basic_optimizer).__name__ == class_name
    assert engine.device.type == os.environ.get("DS_ACCELERATOR", engine.device.type)
    return engine


def train(engine, data, is_ours=True):
    from _deepwheel.native import library

    losses, calls = [], library.info().optimizer_calls
    for batch in data:
        loss = engine(input_ids=batch.to(engine.device), labels=batch.to(engine.device)).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    assert library.info().optimizer_calls - calls >= len(data) * is_ours
    return losses


def follow_and_resume(folder, names, backend=None, more_checks=()):
    """Each run follows its reference, and a new engine resumes its checkpoint to the same curve.

    With no backend it starts as plain `python train.py` does.
    """
    if backend:
        join(folder, backend=backend)
    for name in names:
        data, engine = batches(), engine_for(name)
        losses = train(engine, data[:3])
        engine.save_checkpoint(str(folder / name))
        losses += train(engine, data[3:])
        expected = reference_losses(name, data)
        torch.testing.assert_close(losses, expected, rtol=0, atol=1e-3, msg=lambda m: name + m)  # noqa: B023

        resumed = engine_for(name, seed=1)
        resumed.load_checkpoint(str(folder / name))
        torch.testing.assert_close(train(resumed, data[3:]), losses[3:], rtol=0, atol=1e-6)
    for check in more_checks:
        check()
    torch.distributed.destroy_process_group()


def one_of_two_ranks(folder, rank):
    join(folder, rank, 2)
    losses = train(engine_for("zero2"), [batch.chunk(2)[rank] for batch in batches(2 * BATCH)])
    torch.distributed.barrier()
    return losses
