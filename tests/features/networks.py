"""A small network with every kind of weight, and its training through an engine."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from ..support.processes import in_fresh_process
from ..training.runs import join

ROWS = 96  # in a whole batch, over all ranks and accumulated parts
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Network(nn.Module):
    """Its sizes are odd, so that two ranks split a matrix within a row."""

    def __init__(self, seed=0, width=13):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(37, 7)
        self.up, self.middle = nn.Linear(7, width), nn.Linear(width, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.down, self.lm_head = nn.Linear(width, 7), nn.Linear(7, 37, bias=False)
        self.lm_head.weight, self.frozen_again = self.embed.weight, self.frozen
        self.register_buffer("gain", torch.rand(width) + 1)
        self.register_buffer("count", torch.tensor(2**40 + 1 + seed))

    def forward(self, tokens):
        hidden = self.middle(self.up(self.embed(tokens)).tanh())
        hidden = hidden * self.gain.to(hidden.dtype)
        logits = self.lm_head(self.down((hidden + self.frozen(hidden)).tanh()))
        return nn.functional.cross_entropy(logits.float(), (3 * tokens + 1) % 37)


def groups_of(network):
    """Returns two groups, the second with settings of its own."""
    trained = [(name, each) for name, each in network.named_parameters() if each.requires_grad]
    return [
        {"params": [each for name, each in trained if "down" not in name]},
        {"params": [each for name, each in trained if "down" in name], "lr": 0.03},
    ]


def batch(step):
    return torch.randint(37, (ROWS,), generator=torch.Generator().manual_seed(step))


def on_disk(folder):
    return {"offload_optimizer": {"device": "nvme", "nvme_path": str(folder / "swap")}}


def engine_for(optimizer, zero, *, seed=0, width=13, dtype="fp32", parts=1, init=False, **more):
    """`optimizer` is the config's section, or a function of the parameter groups."""
    import deepspeed

    ranks = torch.distributed.get_world_size()
    config = {
        "train_micro_batch_size_per_gpu": ROWS // ranks // parts,
        "gradient_accumulation_steps": parts,
        "gradient_clipping": 0.0,
        "zero_optimization": {"reduce_bucket_size": 2 * width * width, **zero},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **{"bf16": {"bf16": {"enabled": True}}, "fp32": {}}.get(
            dtype, {"fp16": {"enabled": True, "initial_scale_power": 8}}
        ),
        **more,
    }
    network = Network(seed, width).to(TYPES[dtype])
    if init:
        deepspeed.zero.Init(module=network, config_dict_or_path=config)
    if callable(optimizer):
        given = {"optimizer": optimizer(groups_of(network))}
    else:
        config["optimizer"], given = optimizer, {"model_parameters": groups_of(network)}
    return deepspeed.initialize(model=network, config=config, **given)[0]


def train(engine, steps):
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    for step in steps:
        for part in batch(step).chunk(ranks)[rank].chunk(engine.gradient_accumulation_steps()):
            engine.backward(engine(part.to(engine.device)))
            engine.step()
    return weights_of(engine)


def weights_of(engine):
    import deepspeed

    gather = deepspeed.zero.GatheredParameters(list(engine.module.parameters()))
    with gather if engine.zero_optimization_stage() == 3 else contextlib.nullcontext():
        return {name: each.cpu().clone() for name, each in engine.module.state_dict().items()}


def assert_moved_alike(got, expected, tolerance, dtype="fp32", width=13):
    """Compares each weight's change since the start, relative to the size of that change."""
    for name, start in Network(width=width).to(TYPES[dtype]).named_parameters():
        if start.requires_grad:
            error = (got[name].float() - expected[name]).norm() / (expected[name] - start).norm()
            assert error < tolerance, f"{name} is off by {error:.2%}"


def _as_rank(function, folder, rank, ranks, *arguments):
    join(folder, rank, ranks)
    function(folder, *arguments)


def on_ranks(ranks, function, folder, *arguments, **options):
    """Runs `function(folder, *arguments)` in a fresh process for each rank, with no compiler."""

    def run(rank):
        in_fresh_process(_as_rank, function, folder, rank, ranks, *arguments, PATH="", **options)

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(run, range(ranks)))


def check_an_idle_layer(engine):
    """Takes steps in which a layer sits out now and then, and so must not move."""
    middle = engine.module.middle
    for step in range(6):
        before = weights_of(engine)["middle.weight"]
        bypass = middle.register_forward_hook(lambda layer, inputs, output: inputs[0])
        if step % 3 != 2:
            bypass.remove()
        after = train(engine, [step])["middle.weight"]
        bypass.remove()
        assert torch.equal(before, after) == (step % 3 == 2)
