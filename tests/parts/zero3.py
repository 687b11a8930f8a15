"""Checks that ZeRO-3 builds, gathers and runs a model as plain torch does."""

import dataclasses

import torch
from torch import nn

from . import runs
from .runs import WIDTH

# Nothing stays gathered between its uses, as in a model too large for that.
TIGHT = runs.config(3, {"stage3_max_reuse_distance": 0})


def partitioning(settings=TIGHT):
    import deepspeed

    return deepspeed.zero.Init(config_dict_or_path=settings)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(1000, dtype=torch.float32).sin()
        self.usual = torch.ones(1)
        self.weight = nn.Parameter(torch.ones(WIDTH, dtype=torch.float32))


def init_dtypes(folder):
    with partitioning(runs.config(3, **runs.BF16)):
        model = Positions()
    assert torch.equal(model.table.cpu(), Positions().table)
    assert model.usual.dtype == model.weight.dtype == model.weight.ds_tensor.dtype == torch.bfloat16
    assert Positions().weight.dtype == torch.float32


def init_values(folder):
    with partitioning():
        assert torch.Tensor([2, 3]).tolist() == [2, 3]
        assert torch.Tensor([[0.5]]).tolist() == [[0.5]]
        assert torch.Tensor(2, 3).shape == torch.Tensor(torch.Size([2, 3])).shape == (2, 3)


def init_mixins(folder):
    class Mixin:
        def __init__(self):
            super().__init__()
            self.has_run = True

    class Mixed(Mixin, nn.Module):
        pass

    with partitioning():
        runs.layers()
    assert Mixed().has_run


def large_then_small():
    return nn.Sequential(nn.Linear(1500, 1500, bias=False), nn.Linear(2, 2))


def gather_repeatedly():
    import deepspeed

    expected = runs.seeded(large_then_small)
    model = runs.seeded(large_then_small)
    deepspeed.zero.Init(module=model, config_dict_or_path=TIGHT)
    for _ in range(10):
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            assert torch.equal(model[0].weight[-1], expected[0].weight[-1])

    model, expected = runs.seeded(), runs.seeded()
    for each in (model, expected):
        each[0].bfloat16()
    deepspeed.zero.Init(module=model, config_dict_or_path=TIGHT)
    expected = {name: each.float() for name, each in expected.named_parameters()}
    torch.testing.assert_close(runs.weights(model), expected, rtol=0, atol=0)


def gather_waits(folder):
    runs.on_two_ranks(gather_repeatedly)


def edit_between_steps():
    import deepspeed

    engine, plain = runs.engine_for(runs.seeded(), runs.config(3, **runs.BF16)), runs.seeded()
    weight = engine.module[0].weight
    runs.train(engine, [0])
    version = engine.module[2].weight._version
    with deepspeed.zero.GatheredParameters(list(engine.parameters()), modifier_rank=1):
        if runs.rank() == 1:
            weight.data[1:] = 0.5
    assert engine.module[2].weight._version == version  # Autograd may have saved it.

    runs.train(engine, [1])
    runs.train_plain(plain, [0])[0].weight.data[1:] = 0.5
    runs.assert_same_weights(engine, runs.train_plain(plain, [1]), tolerance=0.01)


def wide():
    return nn.Sequential(nn.Linear(WIDTH, 600), nn.Linear(600, 600), nn.Linear(600, WIDTH))


def edit_on_disk(folder):
    import deepspeed

    disk = {"device": "nvme", "nvme_path": str(folder)}
    on_disk = {**disk, "buffer_size": 1_000_000, "max_in_cpu": 0}
    zero = {"offload_optimizer": disk, "offload_param": on_disk}
    settings = runs.config(3, zero, optimizer={"type": "Adam", "params": {"lr": 1e-4}})
    engine, plain = runs.engine_for(runs.seeded(wide), settings), runs.seeded(wide)
    optimizer = torch.optim.Adam(plain.parameters(), lr=1e-4)
    for step in range(2):
        with deepspeed.zero.GatheredParameters(engine.module[1].weight, modifier_rank=0):
            engine.module[1].weight.data.mul_(0.5)
        plain[1].weight.data.mul_(0.5)
        runs.train(engine, [step])
        runs.train_plain(plain, [step], optimizer=optimizer)
    runs.assert_same_weights(engine, plain, tolerance=1e-4)


def gathered_edits(folder):
    runs.on_two_ranks(edit_between_steps)
    edit_on_disk(folder)


def edit_while_nested():
    from deepspeed.runtime.zero import GatheredParameters

    engine, plain = runs.engine_for(runs.seeded(), runs.config(3)), runs.seeded()
    weight = engine.module[0].weight
    for step, (outer, inner) in enumerate([(0, None), (None, 1), (1, 1)]):
        with GatheredParameters(weight, modifier_rank=outer):
            if runs.rank() == outer:
                weight.data.mul_(2)
            with GatheredParameters(list(engine.parameters()), modifier_rank=inner):
                if runs.rank() == inner:
                    weight.data.add_(0.25)
            assert weight.shape == (WIDTH, WIDTH)
        assert weight.numel() == 0
        plain[0].weight.data.mul_(1 if outer is None else 2).add_(0 if inner is None else 0.25)
        runs.train(engine, [step])
        runs.assert_same_weights(engine, runs.train_plain(plain, [step]))


def nested_gathers(folder):
    runs.on_two_ranks(edit_while_nested)


class Numbered(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.id = 0.5

    def forward(self, inputs):
        return super().forward(inputs) * self.id


def module_ids(folder):
    runs.assert_trains_like_torch(lambda: nn.Sequential(Numbered(), Numbered()), TIGHT)


@dataclasses.dataclass(frozen=True)
class Output:
    hidden: torch.Tensor


class Down(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, inputs, skips):
        skips.append(inputs.tanh())
        return Output(inputs @ self.weight)


class Up(nn.Linear):
    def forward(self, inputs, skips):
        return super().forward(inputs + skips.pop())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.downs = nn.ModuleList(Down() for _ in range(2))
        self.ups = nn.ModuleList(Up(WIDTH, WIDTH) for _ in range(2))

    def forward(self, inputs):
        hidden, skips = self.first(inputs), []
        for layer in self.downs:
            hidden = layer(hidden, skips).hidden.tanh()
        for layer in self.ups:
            hidden = layer(hidden, skips)
        return hidden


def zero3_containers(folder):
    runs.assert_trains_like_torch(UNet, TIGHT)


class Stack(nn.ModuleList):
    """Its later layers are frozen, so that skipping them leaves no weight without a gradient."""

    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH).requires_grad_(index == 0) for index in range(3))

    def forward(self, inputs, depth=3):
        for layer in list(self)[:depth]:
            inputs = layer(inputs)
        return inputs


def zero3_skips(folder):
    def loss(model, inputs, step):
        return model(inputs, depth=1 if step % 4 == 3 else 3).square().mean()

    runs.assert_trains_like_torch(Stack, TIGHT, loss, steps=9)


def zero3_eval(folder):
    def loss(model, inputs, step):
        getattr(model, "module", model)[1].eval()
        with torch.no_grad():
            target = model(2 * inputs)
        return (model(inputs) - target).square().mean()

    runs.assert_trains_like_torch(Stack, TIGHT, loss, steps=5)


def zero3_late_modules(folder):
    engine, plain = runs.engine_for(runs.seeded(), TIGHT), runs.seeded()
    engine.module.append(nn.Tanh())
    runs.train(engine, range(2))
    runs.assert_same_weights(engine, runs.train_plain(plain.append(nn.Tanh()), range(2)))


def zero3_linear(folder):
    def build():
        model = runs.seeded()
        model[2].weight.requires_grad_(False)
        return model

    def loss(model, inputs, step):
        return runs.squared(model, inputs[0] if step % 2 else inputs, step)

    plain = runs.train_plain(build(), range(3), loss)
    with partitioning():
        model = build()
    engine = runs.engine_for(model, TIGHT)
    runs.train(engine, range(3), loss)
    runs.assert_same_weights(engine, plain)


def offload_states(folder):
    from deepspeed.ops.adam import FusedAdam

    def groups(model):
        model[0].bias.requires_grad_(False)
        return [{"params": [model[2].bias]}, {"params": [model[0].weight, model[2].weight]}]

    model, plain = runs.seeded(), runs.seeded()
    engine = runs.engine_for(model, TIGHT, lambda model: FusedAdam(groups(model), lr=0.01))
    for step in range(4):
        runs.train(engine, [step])
        engine.offload_states(pin_memory=step > 1)
        engine.reload_states()
    runs.train_plain(plain, range(4), optimizer=torch.optim.Adam(groups(plain), lr=0.01))
    runs.assert_same_weights(engine, plain)


CHECKS = (
    *(init_dtypes, init_values, init_mixins, gather_waits, gathered_edits, zero3_containers),
    *(zero3_skips, zero3_eval, zero3_late_modules, zero3_linear, offload_states),
    *(nested_gathers, module_ids),
)
