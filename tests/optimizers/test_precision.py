"""Stochastic rounding and moments in 8 bits, against AdamW in float64."""

import contextlib
import copy
import io

import pytest
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

from ..support.places import CUDA, tensors_on_cuda
from .kinds import CPU_ADAGRAD, CPU_ADAM, CPU_LION, Pair, native_calls, parameter

BLOCKS = "deepwheel_moments"
SMALL_STEPS = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}


@pytest.fixture(params=["cpu_adam", "host", CUDA])
def adam(request):
    """DeepSpeedCPUAdam, and then FusedAdam in each place."""
    with tensors_on_cuda() if request.param == "cuda" else contextlib.nullcontext():
        yield DeepSpeedCPUAdam if request.param == "cpu_adam" else FusedAdam


def ones(size=2048):
    param = torch.nn.Parameter(torch.ones(size, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    return param


def train(optimizer, steps, first=0):
    params = optimizer.param_groups[0]["params"]
    for step in range(first, first + steps):
        source = torch.Generator().manual_seed(step)
        for param in params:
            param.grad = torch.randn(param.shape, generator=source, device="cpu").to(param)
        with native_calls(1):
            optimizer.step()
    return torch.cat([each.detach().flatten() for each in params])


def model(dtype, seed=0):
    torch.manual_seed(seed)
    return [parameter(*shape, dtype=dtype) for shape in ((7, 111), (3,), (256,), (0,))]


def decoded(blocks, size):
    """The format as docs/optimizers.md gives it."""
    blocks = blocks.cpu()
    codes, scales = blocks[:, :512].long(), blocks[:, 512:].contiguous().view(torch.float32)

    def magnitude(code):
        return (1 + code % 8 / 8).double() * 2.0 ** (code // 8) - 1

    means = magnitude(codes[:, :256] % 128) * (1 - 2 * (codes[:, :256] // 128)) * scales[:, :1]
    return means.flatten()[:size], (magnitude(codes[:, 256:]) * scales[:, 1:]).flatten()[:size]


@pytest.mark.by_system
@pytest.mark.by_release
@pytest.mark.parametrize("kind", [CPU_ADAM, CPU_LION, CPU_ADAGRAD], ids=lambda kind: kind.name)
def test_bfloat16_state_takes_small_steps_by_default(kind):
    settings = {key: SMALL_STEPS[key] for key in kind.settings}
    pair = Pair(kind, [ones(1 << 14)], fp32_optimizer_states=False, **settings)
    for _ in range(60):
        pair.step()
    moved, expected = (1 - each[0].double().mean().item() for each in (pair.params, pair.twins))
    assert moved == pytest.approx(expected, rel=0.05)


def test_it_is_asked_for_elsewhere(adam):
    for setting, expected in ((None, 0), (False, 0), (True, 20e-4)):
        optimizer = adam([param := ones()], **SMALL_STEPS, stochastic_rounding=setting)
        for _ in range(20):
            optimizer.step()
        assert 1 - param.double().mean().item() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("bits", [None, 8])
def test_the_second_moment_decays(bits):
    param = ones()
    optimizer = DeepSpeedCPUAdam([param], fp32_optimizer_states=False, state_bits=bits)
    optimizer.step()
    param.grad[1:] = 0  # The first value keeps its block's scale from following the others.
    for _ in range(400):
        optimizer.step()
    state = optimizer.state[param]
    square = decoded(state[BLOCKS], 256)[1] if bits else state["exp_avg_sq"].double()
    assert square[1:].mean().item() == pytest.approx(1e-3 * 0.999**400, rel=0.04)


@pytest.mark.parametrize("bits", [None, 8])
def test_results_follow_the_seed_and_survive_a_resume(adam, bits):
    def start(seed):
        params = model(torch.bfloat16)
        torch.manual_seed(seed)
        return adam(params, stochastic_rounding=True, state_bits=bits)

    first, resumed = start(1), start(2)
    halfway = train(first, 2)
    assert torch.equal(train(start(1), 2), halfway)
    assert not torch.equal(train(resumed, 2), halfway)
    torch.save(first.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for ours, theirs in zip(*(each.param_groups[0]["params"] for each in (resumed, first))):
        ours.data.copy_(theirs)
    assert torch.equal(train(resumed, 2, first=2), train(first, 2, first=2))


@pytest.mark.parametrize("bits", [None, 8])
def test_results_do_not_depend_on_the_threads(bits):
    found, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            param = parameter(2_200_001, dtype=torch.bfloat16)
            optimizer = DeepSpeedCPUAdam([param], fp32_optimizer_states=False, state_bits=bits)
            optimizer.step()
            optimizer.step()
            found.append(param)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found)


@pytest.mark.by_system
@pytest.mark.by_release
def test_8_bits_follow_float64_for_gradients_of_any_size(adam):
    param = torch.nn.Parameter(torch.zeros(1000))
    twin, sizes = param.detach().double(), 10 ** -(torch.arange(1000) % 5).float()
    sizes[::9] = 0
    ours = adam([param], lr=1e-3, eps=1e-12, state_bits=8)
    plain = torch.optim.Adam([twin], lr=1e-3, eps=1e-12)
    for _ in range(20):
        param.grad = sizes * (1 + torch.randn(1000))
        twin.grad = param.grad.double()
        with native_calls(1):
            ours.step()
        plain.step()
    assert not param[::9].any()
    for power in range(5):
        assert (param - twin)[power::5].norm() < 0.1 * twin[power::5].norm()
    state = ours.state[param]
    assert (state.keys(), state[BLOCKS].shape) == ({"step", BLOCKS}, (4, 520))
    for found, key in zip(decoded(state[BLOCKS], 1000), ("exp_avg", "exp_avg_sq")):
        expected = plain.state[twin][key].cpu()
        assert (found - expected).norm() < 0.2 * expected.norm()


def test_each_form_takes_every_type_in_one_step(adam):
    for form in ({"stochastic_rounding": False}, {"stochastic_rounding": True}, {"state_bits": 8}):
        is_plain = form.get("stochastic_rounding") is False
        dtypes = torch.float32, torch.bfloat16, *[torch.float16] * is_plain
        params = [parameter(size, dtype=dtype) for size in (1, 33, 304) for dtype in dtypes]
        twins = [each.detach().double() for each in params]
        for param, twin in zip(params, twins):
            twin.grad = param.grad.double()
        with native_calls(1):
            adam(params, lr=0.25, **form).step()
        torch.optim.Adam(twins, lr=0.25).step()
        for param, twin in zip(params, twins):
            spacing = torch.finfo(param.dtype).eps
            torch.testing.assert_close(param.detach().double(), twin, rtol=spacing, atol=1e-5)


def test_a_checkpoint_loads_into_the_other_form(adam):
    small, full = adam(model(torch.float32), state_bits=8), adam(model(torch.float32))
    train(small, 3)
    saved = small.state_dict()
    before = copy.deepcopy(saved)
    full.load_state_dict(saved)
    assert torch.equal(saved["state"][0][BLOCKS], before["state"][0][BLOCKS])
    state = full.state_dict()["state"][0]
    assert (state.keys(), state["step"]) == ({"step", "exp_avg", "exp_avg_sq"}, 3)
    for key, expected in zip(("exp_avg", "exp_avg_sq"), decoded(saved["state"][0][BLOCKS], 777)):
        torch.testing.assert_close(state[key].cpu(), expected.float().view(7, 111))

    train(full, 1)
    small.load_state_dict(full.state_dict())
    state = small.state_dict()["state"][0]
    assert (state.keys(), state["step"]) == ({"step", BLOCKS}, 4)
    for key, found in zip(("exp_avg", "exp_avg_sq"), decoded(state[BLOCKS], 777)):
        expected = full.state_dict()["state"][0][key].flatten().double().cpu()
        torch.testing.assert_close(found, expected, rtol=1 / 16, atol=1e-5)


def test_8_bits_take_any_layout(adam):
    strided = torch.nn.Parameter(torch.randn(30, 20).t())
    dense = torch.nn.Parameter(strided.detach().contiguous())
    torch.testing.assert_close(
        *(train(adam([each], state_bits=8), 3) for each in (strided, dense)), rtol=0, atol=0
    )


def test_a_gradient_that_is_not_finite_shows(adam):
    param = ones(600)
    param.grad[300] = torch.nan
    adam([param], state_bits=8).step()
    assert param.isnan().nonzero().flatten().tolist() == [300]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"state_bits": 4}, ValueError, "state_bits is 4, but must be 8 or 32"),
        ({"state_bits": 32, "fp32_optimizer_states": False}, ValueError, "state_bits is 32"),
        ({"stochastic_rounding": "no"}, TypeError, "must be True or False"),
    ],
)
def test_bad_settings_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        DeepSpeedCPUAdam([ones()], **settings).step()


def test_what_cannot_be_honoured_is_refused_before_any_change():
    with pytest.raises(TypeError, match="state_bits"):
        CPU_LION.make([ones()], state_bits=8)
    half, param = parameter(5, dtype=torch.float16), ones()
    with pytest.raises(ValueError, match="for bfloat16, but a parameter is float16"):
        DeepSpeedCPUAdam([param, half], lr=1, stochastic_rounding=True).step()
    with pytest.raises(ValueError, match="set in a parameter group"):
        DeepSpeedCPUAdam([{"params": [param], "state_bits": 8}], lr=1).step()
    other = DeepSpeedCPUAdam([ones(9)], state_bits=8)
    other.step()
    for bits in (8, None):
        with pytest.raises(ValueError, match="another model"):
            DeepSpeedCPUAdam([param], state_bits=bits).load_state_dict(other.state_dict())
    assert param.eq(1).all()
