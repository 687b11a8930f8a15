"""Checks of the way that batches reach the model."""

import torch
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

from . import runs


def order(batches):
    return torch.cat([rows for (rows,) in batches]).tolist()


def reshuffle(folder):
    data = TensorDataset(torch.arange(20))
    engine = runs.engine_for(runs.seeded(), runs.config())
    loader = engine.deepspeed_io(data, pin_memory=False, num_local_io_workers=0)
    sampler = DistributedSampler(data, num_replicas=1, rank=0)
    for epoch in range(3):
        next(iter(loader))
        sampler.set_epoch(epoch)
        assert order(loader) == list(sampler)

    loader.data_sampler.set_epoch(2)
    assert order(loader) == list(sampler)

    own = engine.deepspeed_io(data, pin_memory=False, num_local_io_workers=0, data_sampler=sampler)
    assert order(own) == order(own)


class Echo(nn.Linear):
    def forward(self, inputs):
        return inputs


def integer_inputs(folder):
    engine = runs.engine_for(Echo(1, 1), runs.config(fp16={"enabled": True, "auto_cast": True}))
    seen = engine({"ids": torch.tensor([2049]), "values": torch.ones(1)})
    assert seen["ids"].tolist() == [2049]
    assert seen["values"].dtype == torch.float16


CHECKS = (reshuffle, integer_inputs)
