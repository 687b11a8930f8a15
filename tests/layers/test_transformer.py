"""DeepSpeedTransformerLayer."""

import copy
import itertools
import random

import pytest
import torch
from _deepwheel.bert_layer.layer import Pass
from _deepwheel.native import matmul
from _deepwheel.native.rowwise import Dropout, Term, map_rows
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from .bert import assert_near, make_layer, plain

SAVINGS = ("normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint")
both_norms = pytest.mark.parametrize("is_pre", [True, False], ids=["pre", "post"])


def padding_mask(batch, length):
    mask = torch.zeros(batch, 1, 1, length)
    mask[0, ..., length // 2 + 1 :] = -10000
    return mask


def factors(dropout, *shape):
    return map_rows([Term("ones", torch.ones(shape))], dropout=dropout).double()


def results(layer, x, *arguments, **options):
    x = x.detach().requires_grad_()
    y = layer(x, *arguments, **options)
    weight = torch.linspace(-1, 2, y.numel()).view(y.shape).cos()
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], weight.to(y.dtype))]


def compare(layer, x, mask, monkeypatch, **options):
    passes, begin = [], Pass.begin
    monkeypatch.setattr(Pass, "begin", lambda *a: passes.append(begin(*a)) or passes[-1])
    actual = results(layer, x, mask, **options)
    [step], (batch, length, _) = passes, x.shape
    kept = [factors(step.of_attention, batch, layer.config.heads, length, length)]
    kept += [factors(each, *x.shape) for each in (step.after_attention, step.after_mlp)]
    exact = copy.deepcopy(layer).double()
    exact.forward = lambda x: plain(dict(exact.named_parameters()), layer.config, x, mask, kept)
    for ours, expected in zip(actual, results(exact, x.double())):
        assert ours.dtype == x.dtype
        assert_near(ours, expected, 10)


@both_norms
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_values_and_gradients_agree_with_float64(place, dtype, is_pre, dropout, monkeypatch):
    layer = make_layer(dropout=dropout, pre_layer_norm=is_pre, fp16=dtype == torch.float16)
    x = torch.randn(2, 5, 24).to(dtype)
    compare(layer.to(dtype), x, padding_mask(2, 5), monkeypatch)


def test_no_matmul_is_in_a_type_that_the_processor_lacks(dtype, monkeypatch):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, arguments=(), options=None):
            if "mm" in function.__name__:
                seen.append(arguments[0].dtype)
            return function(*arguments, **(options or {}))

    monkeypatch.setattr(matmul, "cpu_multiplies", lambda dtype: dtype == torch.float32)
    layer = make_layer(fp16=dtype == torch.float16).to(dtype)
    x = torch.randn(2, 5, 24).to(dtype)
    compare(layer, x, None, monkeypatch)
    with Watch():
        results(layer, x)
    assert set(seen) == {torch.float32}


@pytest.mark.parametrize("seed", range(12))
def test_any_size_and_options(seed, monkeypatch):
    chance = random.Random(seed)
    heads, size, batch, length = (chance.randint(1, most) for most in (4, 33, 3, 70))
    flags = (*SAVINGS, "pre_layer_norm", "stochastic_mode")
    options = {name: chance.random() < 0.5 for name in flags}
    layer = make_layer(heads * (size + 2), heads, chance.randint(1, 130), 0.2, **options)
    causal = torch.full((length, length), -torch.inf).triu(1)[None, None]
    mask = chance.choice([None, causal, torch.randn(batch, heads, length, length)])
    compare(
        layer, torch.randn(length, batch, heads * (size + 2)).transpose(0, 1), mask, monkeypatch
    )


@both_norms
@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.by_release
@pytest.mark.by_system
def test_through_deepspeeds_own_function(place, is_pre, saves, monkeypatch):
    layer = make_layer(dropout=0.2, pre_layer_norm=is_pre, **dict.fromkeys(SAVINGS, saves))
    compare(layer, torch.randn(1, 16, 24), padding_mask(1, 16), monkeypatch, grads=[])


@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 5), (2, 1, 1, 5), (1, 3, 5, 5), (2, 3, 5, 5)])
def test_a_mask_can_be_learnt(place, dtype, shape):
    layer = make_layer().to(dtype).requires_grad_(False)
    x, gradient = torch.randn(2, 2, 5, 24).to(dtype)
    mask = torch.randn(shape).to(dtype).float().requires_grad_()
    weights = {name: each.double() for name, each in layer.named_parameters()}
    exact = mask.detach().double().requires_grad_()
    in_four = exact.view(shape[0], *[1] * (4 - len(shape)), *shape[1:])
    expected = plain(weights, layer.config, x.double(), in_four)
    expected.backward(gradient.double())
    layer(x, mask).backward(gradient)
    assert_near(mask.grad.to(dtype), exact.grad, 10)
    with torch.no_grad():
        assert_near(layer(x, mask), expected, 10)


@both_norms
def test_evaluating(place, is_pre):
    layer = make_layer(dropout=0.5, pre_layer_norm=is_pre, return_tuple=True).eval()
    x, mask = torch.randn(2, 7, 24), padding_mask(2, 7)
    weights = {name: each.double() for name, each in layer.named_parameters()}
    expected = plain(weights, layer.config, x.double(), mask)
    with torch.no_grad():
        assert_near(layer(x, attention_mask=mask[:, 0, 0])[0], expected)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_near(layer(x, mask)[0], expected)


def kept_bytes(layer, x):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    return sum(sizes.values())


@both_norms
def test_each_saving_keeps_less_and_changes_nothing(is_pre):
    x, found = torch.randn(2, 9, 24), {}
    for option in (None, *SAVINGS):
        torch.manual_seed(1)
        layer = make_layer(dropout=0.1, pre_layer_norm=is_pre, **({option: True} if option else {}))
        found[option] = results(layer, x), kept_bytes(layer, x)
    assert all(all(map(torch.equal, found[None][0], each)) for each, _ in found.values())
    saved = [found[None][1] - found[option][1] for option in SAVINGS]
    assert saved == [x.nbytes * (1 + is_pre), 2 * 9 * 37 * 4, 2 * 3 * 9 * 9 * 4]


def test_dropout_follows_the_seed():
    x, weights = torch.randn(2, 9, 24), make_layer().state_dict()

    def outputs(seed, torch_seed):
        torch.manual_seed(torch_seed)
        layers = [make_layer(dropout=0.2, seed=seed) for _ in range(2)]
        for layer in layers:
            layer.load_state_dict(weights)
        return torch.stack([layer(x) for layer in layers * 2])

    first = outputs(7, 0)
    assert not any(torch.equal(a, b) for a, b in itertools.combinations(first, 2))
    assert torch.equal(first, outputs(7, 1))
    assert not torch.equal(first, outputs(8, 0))
    assert torch.equal(outputs(-1, 0), outputs(-1, 0))
    assert not torch.equal(outputs(-1, 0), outputs(-1, 1))


@pytest.mark.parametrize("seed", [-1, 7])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpointed_pass_drops_the_same_values_again(seed, is_reentrant):
    def gradient(call):
        torch.manual_seed(0)
        layer, x = make_layer(dropout=0.3, seed=seed), torch.randn(2, 9, 24, requires_grad=True)
        call(layer, call(layer, x)).square().sum().backward()
        return x.grad

    again = gradient(lambda layer, x: checkpoint(layer, x, use_reentrant=is_reentrant))
    assert torch.equal(again, gradient(lambda layer, x: layer(x)))


@pytest.mark.parametrize("ratio", [0.1, 0.5, 1])
def test_dropout_is_fair_and_the_same_everywhere(place, ratio):
    found = factors(Dropout(ratio, 5), 40, 1000)
    assert found.unique().tolist() == pytest.approx([0, 1 / (1 - ratio)] if ratio < 1 else [0])
    dropped = (found == 0).double() - ratio
    assert abs(dropped.mean()) < 0.01
    other_seed = (factors(Dropout(ratio, 6), 40, 1000) == 0).double() - ratio
    for neighbour in (dropped.roll(1, 0), dropped.roll(1, 1), other_seed):
        assert abs((dropped * neighbour).mean()) < 0.005
    assert torch.equal(factors(Dropout(ratio, 5), 3, 17), found[:3, :17])


def test_a_second_backward_pass_and_an_empty_batch():
    layer, x = make_layer(dropout=0.2), torch.randn(2, 5, 24, requires_grad=True)
    loss = layer(x).mul_(2).sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert not any(each.any() for each in results(layer, x[:0]))


def test_what_does_not_fit_is_refused():
    layer, x = make_layer(), torch.randn(2, 5, 24)
    cases = [
        (ValueError, "must be .batch, length", (x[0],)),
        (ValueError, "attn_qkvw has shape", (torch.randn(2, 5, 27),)),
        (TypeError, "float64", (x.double(),)),
        (TypeError, "the input is torch.bfloat16", (x.bfloat16(),)),
        (TypeError, "attention_mask is torch.int64", (x, torch.ones(2, 5, dtype=torch.long))),
        (ValueError, "attention_mask has shape", (x, torch.zeros(2, 1, 1, 6))),
    ]
    for kind, message, arguments in cases:
        with pytest.raises(kind, match=message):
            layer(*arguments)
    with pytest.raises(ValueError, match="between 0 and 1"):
        make_layer(dropout=1.5)
    with pytest.raises(ValueError, match="must divide"):
        make_layer(heads=5)
