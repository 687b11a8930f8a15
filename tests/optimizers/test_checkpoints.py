"""A resumed optimizer goes on as the one that was never stopped."""

import copy
import io

import pytest
import torch

from .kinds import CPU_ADAM, DTYPES, FUSED_ADAM, Pair, parameter

pytestmark = pytest.mark.by_release


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)  # which refuses any class of ours


@pytest.mark.parametrize("dtype", DTYPES)
def test_resuming_changes_no_bit(kind, dtype):
    pair = Pair(kind, [parameter(50, dtype=dtype) for _ in range(3)])
    pair.train(2)
    pair.params[1].grad = None  # so that the counts differ
    pair.step()
    twins = [torch.nn.Parameter(param.detach().clone()) for param in pair.params]
    resumed = kind.make(twins)
    resumed.load_state_dict(through_a_file(pair.ours.state_dict()))
    for _ in range(3):
        pair.train(1)
        for twin, param in zip(twins, pair.params):
            twin.grad = param.grad
        resumed.step()
    torch.testing.assert_close(twins, pair.params, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [CPU_ADAM, FUSED_ADAM], ids=lambda kind: kind.name)
def test_a_checkpoint_of_torchs_adamw(kind):
    pair = Pair(kind, [parameter(20), parameter(20)])
    pair.train(1)
    pair.params[0].grad = None
    pair.step()
    pair.ours.load_state_dict(through_a_file(pair.reference.state_dict()))
    pair.train(2)
    pair.check()


def test_a_count_that_parameters_share():
    pair = Pair(CPU_ADAM, [parameter(4), parameter(4)])
    pair.train(1)
    shared = torch.tensor(1.0)
    for state in pair.ours.state.values():
        state["step"] = shared
    pair.train(2)
    pair.check()


def counts_after_loading(saved_counts, dtypes=None, **group):
    params = [parameter(4, dtype=dtype) for dtype in dtypes or [torch.float32] * len(saved_counts)]
    optimizer = FUSED_ADAM.make(params)
    moments = {"exp_avg": torch.zeros(4), "exp_avg_sq": torch.zeros(4)}
    saved = {
        "state": {i: {"step": n, **moments} for i, n in enumerate(saved_counts) if n is not None},
        "param_groups": [{**FUSED_ADAM.settings, "params": list(range(len(params))), **group}],
    }
    untouched = copy.deepcopy(saved)
    optimizer.load_state_dict(saved)
    assert saved["param_groups"] == untouched["param_groups"]
    return [optimizer.state.get(param, {}).get("step") for param in params]


@pytest.mark.parametrize(
    ("saved", "group", "expected"),
    [
        pytest.param([0, 0, 10], {}, [10, 10, 10], id="stock"),
        pytest.param([0, 7, 3], {}, [10, 10, 3], id="stock, last one often idle"),
        pytest.param([0, 10, None], {}, [10, 10, None], id="stock, last one frozen"),
        pytest.param([10, 10, 10], {}, [10, 10, 10], id="stock under ZeRO-3"),
        pytest.param([10], {}, [10], id="stock under ZeRO-2"),
        pytest.param([40, 40, 45], {"step": 40}, [45, 45, 45], id="stock, from a group's count"),
        pytest.param([7, 3], {"deepwheel_steps": [7, 3]}, [7, 3], id="ours"),
        pytest.param([7, 8], {"deepwheel_steps": [7, 3]}, [12, 8], id="ours, then stock"),
        pytest.param([0, 5], {"deepwheel_steps": [None, None]}, [5, 5], id="unstepped, then stock"),
    ],
)
def test_fused_adam_recovers_every_count(saved, group, expected):
    assert counts_after_loading(saved, **{"step": 0, **group}) == expected


def test_stock_fused_adam_counts_once_for_each_dtype():
    assert counts_after_loading([0, 0, 30], DTYPES, step=0) == [10, 10, 10]
