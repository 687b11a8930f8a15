"""The functions that DeepSpeed, and applications, call on each op directly."""

import inspect

import pytest
import torch
from deepspeed.ops import op_builder

from .kinds import (
    CPU_ADAGRAD,
    CPU_ADAM,
    CPU_ADAM_L2,
    CPU_LION,
    FUSED_ADAM,
    FUSED_ADAM_L2,
    FUSED_LAMB,
    FUSED_LION,
    Pair,
    native_calls,
    parameter,
)

pytestmark = [pytest.mark.by_release, pytest.mark.by_system]
ID = 1 << 20  # clear of the ids that DeepSpeed hands out
LR, (BETA1, BETA2), EPS, DECAY = map(CPU_ADAM.settings.get, ("lr", "betas", "eps", "weight_decay"))
ADAM = (LR, BETA1, BETA2, EPS, DECAY, True)


def prepared(kind, moments):
    """A reference that has taken its step, and the tensors for ours."""
    pair = Pair(kind, [parameter(77)])
    pair.step_reference()
    return pair, [pair.params[0].data, pair.params[0].grad, *torch.zeros(moments, 77)]


@pytest.fixture
def cpu_adam():
    op = op_builder.CPUAdamBuilder().load()
    op.create_adam(ID, *ADAM[:-1], True, False)
    yield op
    op.destroy_adam(ID)


@pytest.mark.parametrize("kind", [CPU_ADAM, CPU_ADAM_L2], ids=lambda kind: kind.name)
def test_adam_update_and_rollback(cpu_adam, kind):
    cpu_adam.create_adam(ID, *ADAM[:-1], kind is CPU_ADAM, False)
    pair, tensors = prepared(kind, 2)
    before = [tensor.clone() for tensor in tensors]
    with native_calls(2):
        assert cpu_adam.adam_update(ID, 1, *ADAM, *tensors) == 0
        pair.check()
        assert cpu_adam.adam_rollback(ID, 1, *ADAM, *tensors) == 0
    torch.testing.assert_close(tensors, before, rtol=1e-6, atol=1e-6)


def test_rollback_refuses_half_precision(cpu_adam):
    with pytest.raises(TypeError, match=r"param is torch\.bfloat16"):
        cpu_adam.adam_rollback(ID, 1, *ADAM, *torch.ones(4, 5).bfloat16())


def test_an_unknown_optimizer_id(cpu_adam):
    with pytest.raises(ValueError, match="optimizer_id -1"):
        cpu_adam.adam_update(-1, 1, *ADAM, *torch.ones(4, 5))


def test_adam_scales_its_gradient_and_leaves_it_alone(cpu_adam):
    pair, (param, grad, *moments) = prepared(CPU_ADAM, 2)
    scaled = grad * 1024
    cpu_adam.adam_update_scaled(ID, 1, *ADAM, param, scaled, *moments, 1 / 1024)
    pair.check()
    assert torch.equal(scaled, grad * 1024)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("kind", "builder", "function", "settings", "moments"),
    [
        (CPU_ADAM, "CPUAdamBuilder", "adam_update_copy", ADAM, 2),
        (CPU_ADAGRAD, "CPUAdagradBuilder", "adagrad_update_copy", (LR, EPS, DECAY), 1),
        (CPU_LION, "CPULionBuilder", "lion_update_copy", (LR, BETA1, BETA2, DECAY), 1),
    ],
    ids=["adam", "adagrad", "lion"],
)
def test_copy_forms(cpu_adam, kind, builder, function, settings, moments, stride):
    pair, tensors = prepared(kind, moments)
    copy = torch.zeros(77 * stride, dtype=torch.half)[::stride]
    with native_calls(1):
        getattr(getattr(op_builder, builder)().load(), function)(ID, 1, *settings, *tensors, copy)
    pair.check()
    assert torch.equal(copy, tensors[0].half())


def test_a_step_in_pieces_with_a_bfloat16_copy():
    pair = Pair(CPU_ADAM, [parameter(1000)])
    if "bf16_copy" not in inspect.signature(pair.ours.step).parameters:
        pytest.skip("this DeepSpeed has no bf16_copy")
    pair.step_reference()
    pair.params[0].grad *= 4
    copy = torch.zeros(1000, dtype=torch.bfloat16)
    pieces = (300, lambda param, start, count: copy[start : start + count], lambda *_: None)
    with native_calls(4):
        pair.ours.step(grad_scale=0.25, bf16_copy=pieces)
    pair.check()
    assert torch.equal(copy, pair.params[0].bfloat16())


@pytest.mark.parametrize(("kind", "mode"), [(FUSED_ADAM_L2, 0), (FUSED_ADAM, 1)], ids=["l2", "w"])
def test_multi_tensor_adam(kind, mode):
    pair, (param, grad, mean, square) = prepared(kind, 2)
    update, lists = op_builder.FusedAdamBuilder().load().multi_tensor_adam, [[grad], [param]]
    with pytest.raises(ValueError, match="exp_avg_sq lists 0 tensors for 1 parameters"):
        update(65536, None, [*lists, [mean], []], LR, BETA1, BETA2, EPS, 1, mode, 1, DECAY)
    with native_calls(1):
        update(65536, None, [*lists, [mean], [square]], LR, BETA1, BETA2, EPS, 1, mode, 1, DECAY)
    pair.check()


def test_multi_tensor_lion():
    pair, (param, grad, mean) = prepared(FUSED_LION, 1)
    op = op_builder.FusedLionBuilder().load()
    with native_calls(1):
        op.multi_tensor_lion(65536, None, [[grad], [param], [mean]], LR, BETA1, BETA2, 1, DECAY)
    pair.check()


def test_lamb():
    pair, (param, grad, mean, square) = prepared(FUSED_LAMB, 2)
    settings = (LR, BETA1, BETA2, 10.0, 0.01, EPS, 2.0, 1, 1, 1, DECAY)
    op = op_builder.FusedLambBuilder().load()
    with native_calls(1):
        trust = op.lamb(param, torch.empty(0), mean, square, grad * 2, *settings)
    pair.check()
    assert trust.item() == pytest.approx(pair.reference.trust[0], rel=1e-5)
