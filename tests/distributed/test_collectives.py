"""Our process group against plain torch, and on Linux against gloo too."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

from ..support.processes import in_fresh_process
from . import collectives

lacks_gloo = sys.platform == "win32" and "2.8" <= torch.__version__ < "2.10"


def in_ranks(size, folder, *rest):
    def one(rank):
        in_fresh_process(collectives.one_rank_of, folder, rank, size, *rest, OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(one, range(size)))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.by_system
def test_every_collective(tmp_path, size, record_property):
    if size > 1 and lacks_gloo:
        record_property("outcome", "refused")
        with pytest.raises(RuntimeError, match=r"Install torch 2\.7\.1"):
            in_ranks(size, tmp_path)
    else:
        in_ranks(size, tmp_path)


@pytest.mark.cuda
@pytest.mark.parametrize("size", [1, 2])
def test_every_collective_on_cuda(tmp_path, size):
    in_ranks(size, tmp_path, "cuda")


def wait_on_another_stream():
    import deepspeed

    deepspeed.init_distributed("deepwheel")
    source, output = torch.zeros(2, 1 << 20, device="cuda")
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        work = dist.all_gather_into_tensor(output, source.add_(1), async_op=True)
    work.wait()
    assert output.eq(1).all()


@pytest.mark.cuda
@pytest.mark.needs_hardware("stream order")
def test_waiting_orders_cuda_streams():
    in_fresh_process(wait_on_another_stream)


def misuse_one_rank():
    import deepspeed

    deepspeed.init_distributed()
    assert dist.get_backend() == "deepwheel"
    three = torch.ones(3)
    for mistake, message in (
        (lambda: dist.all_gather_into_tensor(torch.ones(4), three), "3 values .* holds 4"),
        (lambda: dist.reduce_scatter_tensor(three.double(), three), "float32 .* torch.float64"),
        (lambda: dist.all_gather([three, three], three), "2 tensors for 1 ranks"),
        (lambda: dist.broadcast(three, 1), "rank 1"),
        (lambda: dist.isend(three, 0), "one rank|itself|same as"),
    ):
        with pytest.raises(ValueError, match=message):
            mistake()
    if sys.platform == "linux":
        assert not psutil.Process().net_connections("inet")


def test_one_rank_opens_no_socket_and_refuses_mistakes():
    in_fresh_process(misuse_one_rank)
