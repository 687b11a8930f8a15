"""Optimizers agree with float64, however people use them."""

import random

import pytest
import torch
from _deepwheel.native.optimizers import step
from _deepwheel.native.optimizers import step as native

from .kinds import (
    CPU_ADAGRAD,
    CPU_ADAM,
    DTYPES,
    FUSED_LAMB,
    Pair,
    assert_close,
    native_calls,
    parameter,
)

pytestmark = pytest.mark.by_release
SIZES = [0, 1, 3, 7, 8, 9, 31, 32, 33, 127, 1009, 70_001]


def test_several_steps_with_a_changing_rate(kind):
    pair = Pair(kind, [parameter(size) for size in SIZES] + [parameter(), parameter(3, 0, 2)])
    for _ in range(4):
        pair.train(1)
        for optimizer in (pair.ours, pair.reference):
            optimizer.param_groups[0]["lr"] *= 0.5
    pair.check()


@pytest.mark.parametrize("grad_dtype", DTYPES)
@pytest.mark.by_system
def test_every_type_in_one_step(kind, grad_dtype):
    params = [parameter(size, dtype=dtype) for size in (1, 33, 304) for dtype in DTYPES]
    for param in params:
        param.grad.data = param.grad.to(grad_dtype)
    pair = Pair(kind, params)
    pair.step()
    pair.check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_tensors_of_any_size_and_alignment(kind, dtype):
    """A GPU takes 4,096 values to a block, and eight at a time if they are aligned."""
    params = [parameter(size, dtype=dtype) for size in (8, 2056, 4096 + 24, 4096 + 21)]
    for offset in (1, 4, 8):
        params.append(torch.nn.Parameter(parameter(72, dtype=dtype).data[offset : offset + 64]))
        params[-1].grad = torch.randn_like(params[-1])
    pair = Pair(kind, params)
    pair.step()
    pair.step()
    pair.check(roundings=3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fp32_state", [True, False])
def test_state_has_the_type_asked_for(cpu_kind, dtype, fp32_state):
    pair = Pair(cpu_kind, [parameter(100, dtype=dtype)], fp32_optimizer_states=fp32_state)
    pair.step()
    pair.step()
    pair.check(roundings=3)
    moments = [v for v in pair.ours.state[pair.params[0]].values() if torch.is_tensor(v)]
    assert {moment.dtype for moment in moments} == {torch.float32 if fp32_state else dtype}


def random_view(shape, chance):
    """A tensor of that shape with its axes in any order, and gaps between its values."""
    order = chance.sample(range(len(shape)), len(shape))
    steps = [chance.choice([1, 1, 2]) for _ in shape]
    store = torch.randn([shape[axis] * step + 1 for axis, step in zip(order, steps)])
    if chance.random() < 0.5:
        store = torch.randn([shape[axis] for axis in order])
        return store.permute([order.index(axis) for axis in range(len(shape))]), store
    view = store[tuple(slice(1, None, step) for step in steps)]
    return view.permute([order.index(axis) for axis in range(len(shape))]), store


@pytest.mark.parametrize("seed", range(3))
def test_any_layout(kind, seed):
    chance = random.Random(seed)
    shapes = [[chance.randint(1, 5) for _ in range(chance.randint(1, 4))] for _ in range(12)]
    views, stores = zip(*(random_view(shape, chance) for shape in shapes))
    before = [store.clone() for store in stores]
    pair = Pair(kind, [torch.nn.Parameter(view) for view in views])
    for _ in range(2):
        for param, shape in zip(pair.params, shapes):
            param.grad = random_view(shape, chance)[0]
        pair.step()
    pair.check()
    for view, store, old in zip(views, stores, before):
        assert (store != old).sum() <= view.numel()


def test_channels_last_needs_no_copy(kind, monkeypatch):
    conv = torch.nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
    staged, stage = [], native.Staging
    monkeypatch.setattr(native, "Staging", lambda batch: staged.append(stage(batch)) or staged[-1])
    pair = Pair(kind, [conv.weight])
    pair.train(1)
    pair.check()
    assert staged[0].operands["param"][0].data_ptr() == conv.weight.data_ptr()
    assert staged[0].operands["grad"][0].data_ptr() == conv.weight.grad.data_ptr()


@pytest.mark.by_system
def test_plain_tensors_take_the_quick_path(kind, monkeypatch):
    monkeypatch.delattr(native, "Staging")
    pair = Pair(
        kind, [parameter(0), parameter(), parameter(5, 1, 3), parameter(4, dtype=torch.half)]
    )
    pair.step()
    pair.check()


def test_an_expanded_gradient(kind):
    param = parameter(50)
    param.grad = torch.tensor(0.3).expand(50)
    pair = Pair(kind, [param])
    pair.step()
    pair.check()


def test_parameters_that_sometimes_have_no_gradient(kind):
    chance, pair = random.Random(0), Pair(kind, [parameter(20) for _ in range(5)])
    for share in (0.0, 0.5, 0.5, 1.0, 0.0, 0.5, 0.5):
        for param in pair.params:
            param.grad = torch.randn(20) if chance.random() < share else None
        pair.step()
    pair.check()


def test_groups_with_their_own_settings_take_one_call(kind):
    groups = [{"params": [parameter(40)], "lr": 0.01 * n, "weight_decay": n % 2} for n in range(9)]
    pair = Pair(kind, [*groups, {"params": []}])
    pair.train(2)
    pair.check()


def test_two_optimizers_at_once(kind):
    first, second = Pair(kind, [parameter(70)]), Pair(kind, [parameter(9)], lr=0.2)
    for pair in (first, second, first):
        pair.train(1)
    first.check()
    del first, pair
    second.train(1)
    second.check()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bad_gradient_shows_in_its_parameter(kind, dtype):
    param = parameter(100, dtype=dtype)
    param.grad[99] = torch.nan
    kind.make([param]).step()
    # LAMB's norms spread it over the tensor.
    assert param.isnan().sum() == (100 if kind is FUSED_LAMB else 1)
    assert param[99].isnan()


def test_a_closure_runs_with_gradients_on(kind):
    pair = Pair(kind, [torch.nn.Parameter(torch.randn(10))])

    def closure():
        loss = pair.params[0].square().sum()
        loss.backward()
        return loss

    assert pair.ours.step(closure).item() == pytest.approx(pair.twins[0].square().sum().item())
    pair.step_reference()
    pair.check()


def test_a_rate_given_as_a_tensor(kind):
    pair = Pair(kind, [parameter(10)])
    pair.ours.param_groups[0]["lr"] = torch.tensor(kind.settings["lr"], dtype=torch.float64)
    pair.step()
    pair.check()


def test_adagrad_sums_repeated_rows_of_a_sparse_gradient():
    embedding = torch.nn.Embedding(10, 6, sparse=True)
    pair = Pair(CPU_ADAGRAD, [embedding.weight], weight_decay=0)
    for rows in ([1, 7, 1, 3], [3, 3, 9]):
        embedding.zero_grad()
        embedding(torch.tensor(rows)).sin().sum().backward()
        pair.step()
    pair.check()


def test_lamb_reports_its_trust_ratios():
    zero = parameter(5)
    zero.data.zero_()
    pair = Pair(FUSED_LAMB, [parameter(40), zero, parameter(0), parameter(70_000)])
    pair.step()
    assert pair.ours.get_lamb_coeffs() == pytest.approx(pair.reference.trust, rel=1e-5)


@pytest.mark.parametrize("norms", [[64.0], [[64.0, 64.0]]])
def test_lamb_as_the_fp16_wrapper_calls_it(norms):
    pair = Pair(FUSED_LAMB, [parameter(33), parameter(5)], max_grad_norm=4.0)
    grads = [(param.grad * 8).half() for param in pair.params]
    copies = [torch.empty_like(grad) for grad in grads]
    for param, grad in zip(pair.params, grads):
        param.grad = grad.float() / 8 / 2  # unscaled, then clipped from a norm of 8 to 4
    pair.step_reference()
    pair.ours.zero_grad()
    with native_calls(1):
        pair.ours.step(grads=grads, output_params=copies, scale=8.0, grad_norms=norms)
    pair.check()
    for copy, twin in zip(copies, pair.twins):
        assert_close(copy, twin)


def test_a_view_of_a_flat_buffer_needs_no_slow_check(monkeypatch):
    monkeypatch.setattr(step, "Staging", lambda _: pytest.fail("took the slow check"))
    flat = torch.randn(1000)
    pair = Pair(CPU_ADAM, [parameter(9), torch.nn.Parameter(flat[500:])])
    pair.train(2)
    pair.check()
