"""Streams, graphs, devices and training on CUDA. tests/optimizers checks the kernels' results."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from deepspeed.ops import op_builder

from ..optimizers.kinds import CPU_ADAM, FUSED_ADAM, FUSED_KINDS, FUSED_LAMB, Pair, parameter
from ..support.processes import in_fresh_process
from ..training import runs

pytestmark = pytest.mark.cuda
every_kind = pytest.mark.parametrize("kind", FUSED_KINDS, ids=lambda kind: kind.name)


def on_gpu(*shape, index=0, **options):
    with torch.device("cuda", index):
        return parameter(*shape, **options)


@every_kind
@pytest.mark.needs_hardware("stream order")
def test_a_step_queues_on_the_current_stream_and_does_not_wait(kind):
    pair, stream = Pair(kind, [on_gpu(100_000)]), torch.cuda.Stream()
    pair.step()
    pair.step_reference()
    grad = pair.params[0].grad.clone()
    pair.params[0].grad.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        pair.params[0].grad.copy_(grad)  # A step on another stream would see zeros.
        pair.ours.step()
        assert not stream.query()
    stream.synchronize()
    pair.check()


def test_from_a_new_thread():
    pair = Pair(FUSED_ADAM, [on_gpu(1000)])
    pair.step_reference()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pair.ours.step).result()
    pair.check()


@pytest.mark.needs_hardware("torch's graph capture")
def test_a_graph_replays_the_op_but_a_whole_step_is_refused():
    update = op_builder.FusedAdamBuilder().load().multi_tensor_adam
    eager = torch.rand(4, 1, 5000, device="cuda")
    captured, settings = eager.clone(), (0.1, 0.9, 0.99, 1e-3, 1, 1, 0, 0.1)
    for _ in range(2):
        update(65536, None, [list(each) for each in eager], *settings)
    optimizer, graph = FUSED_ADAM.make([on_gpu(10)]), torch.cuda.CUDAGraph()
    optimizer.step()
    with torch.cuda.graph(graph):
        update(65536, None, [list(each) for each in captured], *settings)
        with pytest.raises(RuntimeError, match="bias correction"):
            optimizer.step()
    graph.replay()
    graph.replay()
    assert torch.equal(captured, eager)


@every_kind
def test_one_step_over_every_gpu_and_the_cpu(kind):
    params = [on_gpu(99, index=index) for index in range(torch.cuda.device_count())]
    pair = Pair(kind, [params[0], parameter(50), *params[1:]])
    pair.step_reference()
    pair.ours.step()
    pair.check()
    assert torch.cuda.current_device() == 0


def test_tensors_on_the_wrong_device():
    with pytest.raises(ValueError, match=r"is on cuda:0\. Offload"):
        CPU_ADAM.make([on_gpu(8)]).step()
    optimizer = FUSED_ADAM.make([param := on_gpu(8)])
    optimizer.step()
    optimizer.state[param]["exp_avg"] = torch.zeros(8)
    with pytest.raises(ValueError, match=r"exp_avg of .* is on cpu, but param is on cuda:0"):
        optimizer.step()


def test_a_copy_form_writes_to_the_gpu():
    tensors, copy = torch.rand(3, 999), torch.zeros(999, dtype=torch.half, device="cuda")
    op_builder.CPULionBuilder().load().lion_update_copy(0, 1, 0.1, 0.9, 0.99, 0, *tensors, copy)
    assert torch.equal(copy.cpu(), tensors[0].half())


@pytest.mark.needs_hardware("its size")
def test_past_two_to_the_31_values():
    if torch.cuda.mem_get_info()[0] < 18 << 30:
        pytest.skip("needs 18 GiB of GPU memory")
    large = torch.zeros(2**31 + 77, dtype=torch.bfloat16, device="cuda")
    large.grad = torch.zeros_like(large)
    pair = Pair(FUSED_LAMB, [small := on_gpu(100, dtype=torch.bfloat16)])
    large[-100:], large.grad[-100:] = small.detach(), small.grad
    pair.step_reference()
    FUSED_LAMB.make([large]).step()
    small.data = large[-100:].clone()
    pair.check()


@pytest.mark.parametrize("backend", dict.fromkeys([runs.CUDA_BACKEND, None]))
def test_training(tmp_path, backend):
    """With no backend it gets our process group, as Windows does."""
    few = ["fused-adam-zero1", "zero2", "zero3"]
    names = list(runs.RUNS) if backend == runs.CUDA_BACKEND else few
    in_fresh_process(runs.follow_and_resume, tmp_path, names, backend, DS_ACCELERATOR="cuda")
