"""Symptom checks of the fixes for Trainer and accelerate."""

import torch
from torch.utils.checkpoint import checkpoint

from ..clients import loops


def accelerate_cpu_ranks(folder):
    loops.join_as_second_of_two()
    loader = loops.accelerator_for(2).prepare(torch.utils.data.DataLoader(torch.arange(8), 2))
    assert [each.tolist() for each in loader] == [[2, 3], [6, 7]]


def zero_init_ranks(folder):
    import deepspeed

    loops.join_as_second_of_two()
    config = {"train_batch_size": 2, "train_micro_batch_size_per_gpu": 1}
    config.update(gradient_accumulation_steps=1, zero_optimization={"stage": 3})
    with deepspeed.zero.Init(config_dict_or_path=config):
        layer = torch.nn.Linear(4, 4)
    assert layer.weight.ds_tensor.numel() == 8


def accelerate_optimizer(folder):
    def sgd(params):
        return torch.optim.SGD(params, lr=0.1)

    accelerator, data = loops.accelerator_for(2, **loops.OFFLOAD), loops.rows(8)
    loops.assert_same(loops.train(accelerator, data, sgd), loops.plain(data, sgd))


def step_after_every_batch():
    """Makes accelerate drive the engine as it did before 1.8."""
    from accelerate.utils import DeepSpeedEngineWrapper

    def backward(wrapper, loss, **ignored):
        wrapper.engine.backward(loss)
        wrapper.engine.step()

    DeepSpeedEngineWrapper.backward = backward


def accelerate_short_window(folder):
    step_after_every_batch()
    data = loops.rows(6)
    loops.assert_same(loops.train(loops.accelerator_for(2), data), loops.plain(data))


def accelerate_no_sync(folder):
    step_after_every_batch()
    loops.join_as_second_of_two()
    accelerator = loops.accelerator_for(0)
    loops.train(accelerator, loops.rows(8))
    assert accelerator.deepspeed_engine_wrapped.engine.global_steps == loops.EPOCHS


def frozen_recompute(folder):
    class Checkpointed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            first, _, self.last = loops.model()
            self.block = torch.nn.Sequential(first, torch.nn.LayerNorm(4), torch.nn.Linear(4, 4))
            self.block[1:].requires_grad_(False)

        def forward(self, batch):
            return self.last(checkpoint(self.block, batch, use_reentrant=False))

    follows_torch_under_zero3(Checkpointed(), Checkpointed())


def frozen_leaf_input(folder):
    from deepspeed.utils import set_z3_leaf_modules

    class Leaf(torch.nn.Sequential):
        pass

    plain, net = (
        torch.nn.Sequential(Leaf(*each[:2]), each[2]) for each in (loops.model(), loops.model())
    )
    set_z3_leaf_modules(net, [Leaf])
    follows_torch_under_zero3(plain, net)


def follows_torch_under_zero3(plain, net):
    import deepspeed

    batch = loops.rows(2)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, net)]
    config = {"train_batch_size": 2, "gradient_clipping": 0, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": 3, "reduce_bucket_size": 1000}
    config["zero_optimization"].update(stage3_param_persistence_threshold=0)
    config["zero_optimization"].update(stage3_max_reuse_distance=0)
    engine = deepspeed.initialize(model=net, optimizer=optimizers[1], config=config)[0]
    for _ in range(3):
        engine.backward(loops.loss_of(engine, batch))
        engine.step()
        loops.loss_of(plain, batch).backward()
        optimizers[0].step()
        optimizers[0].zero_grad()
    loops.assert_same(loops.weights(net), loops.weights(plain))


CHECKS = (
    *(accelerate_cpu_ranks, zero_init_ranks, accelerate_optimizer),
    *(accelerate_short_window, accelerate_no_sync, frozen_recompute, frozen_leaf_input),
)
