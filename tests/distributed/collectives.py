"""Seeded calls of every collective, with their expected results. They run in fresh processes."""

import random
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

OPS = {
    "SUM": lambda values: values.sum(0),
    "PRODUCT": lambda values: values.prod(0),
    "MAX": lambda values: values.amax(0),
    "MIN": lambda values: values.amin(0),
    "AVG": lambda values: values.mean(0),
}
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8)
TIMEOUT = timedelta(minutes=2)


class Case:
    """One seeded case. Each collective's method returns (actual, expected), or None.

    Every rank knows every rank's values: `all[sender, receiver]` is one chunk.
    """

    def __init__(self, seed, group, device, is_plain):
        chance, self.group = random.Random(seed), group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.root, self.is_async = chance.randrange(self.size), chance.random() < 0.5
        dtype = chance.choice(DTYPES[:1] + DTYPES[3:] if is_plain else DTYPES)
        self.op_name = chance.choice([*OPS][: 4 if is_plain or not dtype.is_floating_point else 5])
        shape = (self.size, self.size, chance.choice([1, 3, 1000]), chance.choice([1, 5]))
        whole = torch.randint(5, shape, generator=torch.Generator().manual_seed(seed))
        self.all = whole.to(device, dtype)
        self.mine, self.op = self.all[self.rank].clone(), getattr(dist.ReduceOp, self.op_name)
        self.reduced = OPS[self.op_name](whole.double()).to(device, dtype)
        self.is_root = self.rank == self.root

    def call(self, function, *arguments, **options):
        work = function(*arguments, **options, group=self.group, async_op=self.is_async)
        if self.is_async:
            work.wait()

    def all_reduce(self):
        self.call(dist.all_reduce, self.mine, self.op)
        return self.mine, self.reduced

    def all_reduce_coalesced(self):
        self.call(dist.all_reduce_coalesced, [*self.mine], self.op)
        return self.mine, self.reduced

    def reduce(self):
        self.call(dist.reduce, self.mine, self.root, self.op)
        return (self.mine, self.reduced) if self.is_root else None

    def broadcast(self):
        self.call(dist.broadcast, self.mine, self.root)
        return self.mine, self.all[self.root]

    def all_gather(self):
        self.call(dist.all_gather, [*(output := torch.zeros_like(self.all))], self.mine)
        return output, self.all

    def all_gather_into_tensor(self):
        output = torch.zeros_like(self.all)
        output[self.rank] = self.mine  # in place, as ZeRO does it
        self.call(dist.all_gather_into_tensor, output.view(-1), output[self.rank].view(-1))
        return output, self.all

    def gather(self):
        output = torch.zeros_like(self.all)
        self.call(dist.gather, self.mine, [*output] if self.is_root else None, self.root)
        return (output, self.all) if self.is_root else None

    def scatter(self):
        output = torch.zeros_like(self.mine[0])
        self.call(dist.scatter, output, [*self.mine] if self.is_root else None, self.root)
        return output, self.all[self.root, self.rank]

    def reduce_scatter(self):
        self.call(dist.reduce_scatter, self.mine[self.rank], [*self.mine], self.op)
        return self.mine[self.rank], self.reduced[self.rank]

    def reduce_scatter_tensor(self):
        output = torch.zeros_like(self.mine[0])
        self.call(dist.reduce_scatter_tensor, output.view(-1), self.mine.view(-1), self.op)
        return output, self.reduced[self.rank]

    def all_to_all_single(self):
        self.call(dist.all_to_all_single, output := torch.zeros_like(self.mine), self.mine)
        return output, self.all[:, self.rank]

    def uneven_all_to_all(self):
        """Runs an all-to-all in which rank r sends r + 1 rows to every rank."""
        rows = [rank + 1 for rank in range(self.size)]
        expected = torch.cat([self.all[rank, : rank + 1] for rank in range(self.size)])
        sent = torch.cat([self.mine[: self.rank + 1]] * self.size)
        output = torch.zeros_like(expected)
        self.call(dist.all_to_all_single, output, sent, rows, [self.rank + 1] * self.size)
        return output, expected

    def all_to_all(self):
        self.call(dist.all_to_all, [*(output := torch.zeros_like(self.mine))], [*self.mine])
        return output, self.all[:, self.rank]

    def coalesced_all_gather(self):
        output = torch.zeros_like(self.all)
        with dist.distributed_c10d._coalescing_manager(self.group, output.device):
            dist.all_gather_into_tensor(output.view(-1), self.mine.view(-1), self.group)
        return output, self.all

    def data_parallel(self):
        """Runs DistributedDataParallel, which calls the group from torch's C++ code."""
        layer = torch.nn.Linear(1, 1, bias=False, device=self.all.device)
        wrapped = torch.nn.parallel.DistributedDataParallel(layer, process_group=self.group)
        wrapped(torch.full_like(layer.weight, self.rank)).backward()
        return layer.weight.grad.item(), (self.size - 1) / 2

    def strided_all_reduce(self):
        self.call(dist.all_reduce, self.mine.mT, self.op)
        return self.mine, self.reduced

    def objects(self):
        dist.all_gather_object(found := [None] * self.size, {"rank": self.rank}, self.group)
        dist.broadcast_object_list(said := ["é" * self.rank], self.root, self.group)
        self.call(dist.barrier)
        assert (found, said) == ([{"rank": each} for each in range(self.size)], ["é" * self.root])

    def ring(self):
        """Makes every rank send to the next at once, which deadlocks if sending blocks."""
        if self.size == 1:
            return None
        output, before = torch.zeros_like(self.mine), (self.rank - 1) % self.size
        sending = dist.isend(self.mine, (self.rank + 1) % self.size, self.group)
        assert dist.recv(output, before if self.is_async else None, self.group) == before
        sending.wait()
        return output, self.all[before]


# The collectives that gloo supports in every torch release.
IN_GLOO = (
    *(Case.all_reduce, Case.all_reduce_coalesced, Case.reduce, Case.broadcast, Case.all_gather),
    *(Case.gather, Case.scatter, Case.all_to_all_single, Case.uneven_all_to_all),
    *(Case.objects, Case.ring),
)
OTHERS = (
    *(Case.all_gather_into_tensor, Case.reduce_scatter, Case.reduce_scatter_tensor),
    *(Case.all_to_all, Case.strided_all_reduce, Case.coalesced_all_gather, Case.data_parallel),
)


def check(group, device, gloo=None):
    for collective in (*IN_GLOO, *OTHERS):
        for seed in range(12):
            is_compared = gloo is not None and collective in IN_GLOO and seed < 6
            pair = collective(Case(seed, group, device, is_compared))
            if is_compared and (theirs := collective(Case(seed, gloo, "cpu", True))):
                assert torch.equal(pair[0].cpu(), theirs[0]), (collective.__name__, seed)
            if pair:
                torch.testing.assert_close(*pair, msg=f"{collective.__name__}, seed {seed}")


def check_timeout(pair):
    """Checks that a wait ends at its own timeout, and not at the group's. It breaks the group."""
    never_sent = dist.irecv(torch.zeros(1), 1, pair)
    with pytest.raises(RuntimeError, match="Timed out waiting 50ms"):
        never_sent.wait(timedelta(milliseconds=50))


def one_rank_of(folder, rank, size, device="cpu"):
    """Runs one rank of the test: checks every collective on the whole group and on a subgroup."""
    import deepspeed

    meeting = (folder / "meeting").as_uri() if size > 1 else None
    deepspeed.init_distributed(
        "deepwheel", init_method=meeting, rank=rank, world_size=size, timeout=TIMEOUT
    )
    assert type(dist.group.WORLD).__module__.endswith("distributed.group")
    gloo = None
    if sys.platform == "linux":
        store = dist.FileStore(str(folder / "gloo"), size)
        dist.Backend.register_backend(
            "peer", lambda _, *rest: dist.ProcessGroupGloo(store, *rest), devices=["cpu"]
        )
        gloo = dist.new_group(backend="peer", timeout=TIMEOUT)
    check(None, device, gloo)
    pair = dist.new_group([*range(min(size, 2))], timeout=TIMEOUT)
    if rank < 2:
        check(pair, device)
    dist.barrier()
    if rank == 0 and size > 1:
        check_timeout(pair)
    dist.barrier()
    dist.destroy_process_group()
