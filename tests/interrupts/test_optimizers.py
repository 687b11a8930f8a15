"""After Ctrl-C at any moment of a step, the weights, moments and counts are of one step."""

import itertools
import random

import pytest
import torch

from ..optimizers.kinds import CPU_ADAM, CPU_KINDS, FUSED_KINDS
from .signals import is_interrupted, run_with_signal


def started(kind, is_strided):
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(5, 6)[:, :: 1 + is_strided]) for _ in range(2)]
    for param in params:
        param.grad = torch.randn(param.shape)
    return kind.make([{"params": [param]} for param in params])


def state_of(optimizer):
    params = [group["params"][0] for group in optimizer.param_groups]
    states = [optimizer.state.get(param, {}) for param in params]
    values = [*params, *(each for state in states for each in state.values())]
    values += getattr(optimizer, "lamb_coeffs", [])
    return [torch.as_tensor(each).tolist() for each in values]


def check_moments(make, step):
    whole = make()
    before, count = state_of(whole), run_with_signal(lambda: step(whole), moment=0)
    after, seen = state_of(whole), set()
    assert before != after
    gaps = random.Random(0).choices(range(1, max(2, count // 30)), k=count)
    for moment in itertools.accumulate(gaps):
        optimizer = make()
        if not is_interrupted(lambda: step(optimizer), moment):  # noqa: B023
            break
        assert state_of(optimizer) in (before, after), moment
        seen.add(state_of(optimizer) == after)
    assert seen == {False, True}


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("kind", CPU_KINDS + FUSED_KINDS, ids=lambda kind: kind.name)
def test_a_step_is_whole_or_not_made(kind, is_strided):
    started(kind, is_strided).step()  # A first call fills caches, and so has more moments.
    check_moments(lambda: started(kind, is_strided), lambda optimizer: optimizer.step())


def test_deepspeeds_own_loop():
    check_moments(lambda: started(CPU_ADAM, True), lambda optimizer: optimizer.step_subgroup(0))


def test_a_strided_inference_tensor_is_stepped():
    with torch.inference_mode():
        optimizer = started(CPU_ADAM, True)
    usual = started(CPU_ADAM, True)
    optimizer.step()
    usual.step()
    assert state_of(optimizer) == state_of(usual)
