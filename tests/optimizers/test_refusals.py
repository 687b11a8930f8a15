"""A bad argument raises, names itself, and leaves every parameter and state as it was."""

import copy
import re

import pytest
import torch
from _deepwheel.native.abi import Rule

from .kinds import CPU_ADAM, FUSED_ADAM, FUSED_LAMB, native_calls, parameter

pytestmark = pytest.mark.by_release
PLACE = re.escape("param_groups[0]['params'][1]")


class Wrapper(torch.Tensor):
    """Like DTensor, it has a shape but no memory."""

    def __new__(cls, size):
        return torch.Tensor._make_wrapper_subclass(cls, (size,), device="cpu")

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return args[0]


def freed(size, offset=0):
    tensor = torch.ones(offset + size)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_TENSORS = {
    "too small": (lambda: torch.ones(7), "has 7 values, but param has 8"),
    "too large": (lambda: torch.ones(9), "has 9 values, but param has 8"),
    "float64": (lambda: torch.ones(8).double(), "is torch.float64"),
    "integer": (lambda: torch.ones(8).int(), "is torch.int32"),
    "meta": (lambda: torch.ones(8, device="meta"), "is on the meta device"),
    "sparse": (lambda: torch.ones(8, device="cpu").to_sparse(), "is not dense"),
    "wrapper": (lambda: Wrapper(8), "is a Wrapper"),
    "freed": (lambda: freed(8), "has had its storage freed"),
    "view of freed": (lambda: freed(8, offset=100_000), "has had its storage freed"),
    "expanded": (lambda: torch.ones(1).expand(8), "is an expanded view"),
    "no tensor": (lambda: [1.0] * 8, "must be a tensor"),
}


def assert_refused(optimizer, message, **arguments):
    first = optimizer.param_groups[0]["params"][0]
    before = copy.deepcopy((first.data, optimizer.state.get(first)))
    with native_calls(0), pytest.raises((TypeError, ValueError), match=message):
        optimizer.step(**arguments)
    torch.testing.assert_close((first.data, optimizer.state.get(first)), before, rtol=0, atol=0)


def stepped_once(kind):
    params = [parameter(8), parameter(8)]
    optimizer = kind.make(params)
    optimizer.step()
    return optimizer, params[1]


def first_moment(kind):
    return (Rule.ADAGRAD if "adagrad" in kind.name else Rule.ADAM).moments[0]


@pytest.mark.parametrize("bad", BAD_TENSORS)
@pytest.mark.by_system
def test_bad_state(kind, bad):
    make, message = BAD_TENSORS[bad]
    optimizer, param = stepped_once(kind)
    optimizer.state[param][first_moment(kind)] = make()
    assert_refused(optimizer, f"{first_moment(kind)} of {PLACE} {message}")


@pytest.mark.parametrize("bad", ["too small", "too large", "float64"])
def test_bad_gradient_on_the_first_step(kind, bad):
    make, message = BAD_TENSORS[bad]
    params = [parameter(8), parameter(8)]
    params[1].grad.data = make()
    optimizer = kind.make(params)
    assert_refused(optimizer, f"grad of {PLACE} {message}")
    assert not optimizer.state


@pytest.mark.parametrize("bad", ["float64", "meta", "wrapper", "freed", "expanded"])
def test_bad_parameter(kind, bad):
    make, message = BAD_TENSORS[bad]
    param = make().requires_grad_()
    param.grad = make()
    assert_refused(kind.make([parameter(8), param]), f"param of {PLACE} {message}")


def test_sparse_gradient():
    optimizer, param = stepped_once(FUSED_ADAM)
    param.grad = param.grad.to_sparse()
    assert_refused(optimizer, f"grad of {PLACE} is not dense")


def test_moments_of_two_types():
    optimizer, param = stepped_once(FUSED_ADAM)
    optimizer.state[param]["exp_avg_sq"] = torch.ones(8).half()
    assert_refused(optimizer, f"exp_avg_sq of {PLACE} is torch.float16, but exp_avg is")


def test_state_of_another_kind_of_optimizer(kind):
    optimizer, param = stepped_once(kind)
    del optimizer.state[param][first_moment(kind)]
    assert_refused(optimizer, f"state of {PLACE} has no '{first_moment(kind)}'")


def test_a_parameter_listed_twice(kind):
    optimizer, param = stepped_once(kind)
    optimizer.param_groups[0]["params"].append(param)
    assert_refused(optimizer, "is listed twice")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lr", float("nan"), "lr is -?nan"),
        ("lr", "1e-3", "lr is '1e-3', but must be a number"),
        ("weight_decay", -0.1, "weight_decay is -0.1"),
    ],
)
def test_bad_setting_in_a_later_group(kind, name, value, message):
    optimizer = kind.make([{"params": [parameter(8)]}, {"params": [parameter(8)], name: value}])
    assert_refused(optimizer, message)


def test_amsgrad_is_never_ignored():
    optimizer, _ = stepped_once(CPU_ADAM)
    optimizer.param_groups[0]["amsgrad"] = True
    assert_refused(optimizer, "amsgrad")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grads": [torch.ones(8)]}, "grads has lists of"),
        ({"output_params": [torch.ones(8), torch.ones(3)]}, f"copy of {PLACE} has 3 values"),
        ({"grad_norms": [1.0, 1.0]}, "grad_norms"),
        ({"scale": 0}, "grad_scale is 0"),
    ],
)
def test_bad_arguments_to_lamb(arguments, message):
    assert_refused(stepped_once(FUSED_LAMB)[0], message, **arguments)
