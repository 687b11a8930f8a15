"""Optimizers follow `maximize` and mark weights as changed, as torch's do."""

import inspect

import pytest
import torch
from _deepwheel.native.optimizers import versions
from _deepwheel.ops import cpu_adam, fused_lamb, fused_lion
from deepspeed.ops.adam import DeepSpeedCPUAdam

from .kinds import CPU_ADAGRAD, CPU_ADAM, FUSED_ADAM, Pair, assert_close, parameter

pytestmark = pytest.mark.by_release


def step_uphill(pair, uphill, step=None):
    """Steps both optimizers. The reference minimizes, on the negated gradients of `uphill`."""
    for param, twin in zip(pair.params, pair.twins):
        param.grad = torch.randn_like(param)
        twin.grad = param.grad.double() * (-1 if any(param is each for each in uphill) else 1)
    grads = [(param.grad.clone(), param.grad._version) for param in pair.params]
    pair.reference.step()
    (step or pair.ours.step)()
    pair.check()
    for param, (grad, version) in zip(pair.params, grads):
        assert torch.equal(param.grad, grad)
        assert param.grad._version == version


def test_a_group_overrides_the_constructors_maximize(kind):
    up, down = parameter(33), parameter(9)
    pair = Pair(kind, [{"params": [up]}, {"params": [down], "maximize": False}], maximize=True)
    for _ in range(3):
        step_uphill(pair, [up])


@pytest.mark.parametrize("kind", [CPU_ADAM, CPU_ADAGRAD, FUSED_ADAM], ids=lambda kind: kind.name)
def test_maximize_from_torchs_checkpoint(kind):
    pair = Pair(kind, [parameter(20)])
    pair.reference.param_groups[0]["maximize"] = True
    pair.ours.load_state_dict({**pair.reference.state_dict(), "state": {}})
    pair.train(3)
    pair.check()


def test_maximize_as_text_is_refused():
    with pytest.raises(TypeError, match="maximize is 'false'"):
        DeepSpeedCPUAdam([parameter(3)], maximize="false")


def stock_loops():
    arguments = inspect.signature(DeepSpeedCPUAdam.step).parameters
    if "bf16_copy" in arguments:
        pieces = (4, lambda p, at, count: torch.empty(count).bfloat16(), lambda *_: None)
        yield lambda optimizer: optimizer.step(bf16_copy=pieces)
    if "fp16_param_groups" in arguments:
        yield lambda optimizer: optimizer.step(fp16_param_groups=[[torch.empty(9).half()]])
    if hasattr(DeepSpeedCPUAdam, "step_subgroup"):
        yield lambda optimizer: optimizer.step_subgroup(subgroup_id=0)


@pytest.mark.parametrize("loop", list(stock_loops()))
def test_deepspeeds_own_loops(loop):
    param = parameter(9)
    pair, version = Pair(CPU_ADAM, [param], maximize=True), param._version
    step_uphill(pair, [param], lambda: loop(pair.ours))
    assert param._version > version


@pytest.mark.skipif(not hasattr(DeepSpeedCPUAdam, "rollback_subgroup"), reason="an older release")
def test_a_maximizing_step_is_undone():
    param = parameter(9)
    before, optimizer = param.detach().double(), CPU_ADAM.make([param], maximize=True)
    optimizer.step_subgroup(0)
    optimizer.rollback_subgroup(0)
    assert_close(param, before)
    assert optimizer.state[0]["exp_avg"].abs().max() < 1e-6


@pytest.mark.parametrize("stride", [1, 2])
def test_a_stale_backward_raises(kind, stride):
    stepped, idle = (torch.nn.Parameter(torch.ones(8)[::stride]) for _ in range(2))
    stepped.grad = torch.ones_like(stepped)
    stale, sound = stepped.square().sum(), idle.square().sum()
    kind.make([stepped, idle]).step()
    sound.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_refused_step_marks_nothing(kind):
    param = parameter(4)
    loss, optimizer = param.square().sum(), kind.make([param])
    optimizer.param_groups[0]["weight_decay"] = -1
    with pytest.raises(ValueError, match="weight_decay"):
        optimizer.step()
    loss.backward()


@pytest.mark.parametrize("takes_a_list", {False, versions._takes_a_list()})
def test_op_functions_mark_the_weight_and_its_copy(takes_a_list, monkeypatch):
    monkeypatch.setattr(versions, "_takes_a_list", lambda: takes_a_list)
    param, grad, mean, square, copy = (torch.ones(4) for _ in range(5))
    cpu_adam.create_adam(-7)
    cpu_adam.adam_update_copy(-7, 1, 0.1, 0.9, 0.9, 1e-8, 0, True, param, grad, mean, square, copy)
    fused_lion.multi_tensor_lion(0, None, [[grad], [param], [mean]], 0.1, 0.9, 0.9, 1, 0)
    fused_lamb.lamb(param, copy, mean, square, grad, 0.1, 0.9, 0.9, 9, 0, 1e-8, 1, 1, 1, 1, 0)
    assert (param._version, copy._version, grad._version) == (3, 2, 0)
    with torch.inference_mode():
        unversioned = torch.ones(4)
    fused_lion.multi_tensor_lion(0, None, [[grad], [unversioned], [mean]], 0.1, 0.9, 0.9, 1, 0)
    assert unversioned[0] == pytest.approx(0.9)
