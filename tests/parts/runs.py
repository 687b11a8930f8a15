"""Small training runs under DeepSpeed and under plain torch, on one rank or on two."""

import copy
import multiprocessing
import os
import socket
import sys
import traceback

import torch
from torch import nn

WIDTH, RATE = 5, 0.1  # An odd width leaves padding when two ranks share a tensor.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4}}
BF16 = {"bf16": {"enabled": True}}


def rank():
    return int(os.environ.get("RANK", "0"))


def ranks():
    return int(os.environ.get("WORLD_SIZE", "1"))


def _as_rank(index, port, outcomes, function, arguments):
    import deepspeed

    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE="2", LOCAL_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    try:
        deepspeed.init_distributed("gloo")
        function(*arguments)
        torch.distributed.barrier()
        outcomes.put("")
    except BaseException:
        outcomes.put(traceback.format_exc())


def on_two_ranks(function, *arguments):
    """Runs the function in two new processes. Call it before this process has trained."""
    import deepspeed  # noqa: F401  Forked ranks need not import it again.

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    outcomes = context.Queue()
    processes = [
        context.Process(target=_as_rank, args=(index, port, outcomes, function, arguments))
        for index in (0, 1)
    ]
    for process in processes:
        process.start()
    try:
        for _ in processes:
            failure = outcomes.get(timeout=120)
            assert not failure, failure
    finally:
        for process in processes:  # One may be waiting for the other, which has failed.
            process.kill()
            process.join()


def layers():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def seeded(build=layers):
    torch.manual_seed(0)
    return build()


def batch(step, index=None):
    seed = 2 * step + (rank() if index is None else index)
    return torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(seed))


def config(stage=0, zero=None, **more):
    zero = {"stage": stage, "reduce_bucket_size": 1000, **(zero or {})}
    if stage == 3:
        zero.setdefault("stage3_param_persistence_threshold", 0)
    return {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "steps_per_print": 1000,
        **copy.deepcopy(more),
    }


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=RATE)


def engine_for(model, settings, optimizer=sgd, **more):
    import deepspeed

    if "optimizer" in settings:
        more.setdefault("model_parameters", list(model.parameters()))
    else:
        more["optimizer"] = optimizer(model)
    return deepspeed.initialize(model=model, config=settings, **more)[0]


def squared(model, inputs, step):
    return model(inputs).float().square().mean()


def backward(engine, step, loss=squared):
    dtype = next(engine.parameters()).dtype
    engine.backward(loss(engine, batch(step).to(engine.device, dtype), step))


def train(engine, steps, loss=squared):
    for step in steps:
        backward(engine, step, loss)
        engine.step()


def plain_backward(model, step, loss=squared):
    model.zero_grad()
    for index in range(ranks()):
        (loss(model, batch(step, index), step) / ranks()).backward()


def train_plain(model, steps, loss=squared, optimizer=None):
    optimizer = optimizer or sgd(model)
    for step in steps:
        plain_backward(model, step, loss)
        optimizer.step()
    return model


def weights(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {
            name: each.detach().float().cpu().clone() for name, each in model.named_parameters()
        }


def assert_same_weights(engine, plain, tolerance=1e-5):
    found = weights(engine.module)
    expected = {name: each.detach() for name, each in plain.named_parameters() if name in found}
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def assert_trains_like_torch(build, settings, loss=squared, steps=4):
    engine = engine_for(seeded(build), settings)
    train(engine, range(steps), loss)
    assert_same_weights(engine, train_plain(seeded(build), range(steps), loss))
    return engine
