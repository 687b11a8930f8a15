"""A change to an injected model, at any time, gives what it gives in the plain model."""

import copy
import functools
import sys
import warnings
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from . import models
from .models import assert_close, both, from_release, inject, layers_of, plain_model, step, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*runs transformers' own layers")


def scores(model, sequence):
    """Returns the logits of a prompt and of one more token, with any dropout seeded."""
    torch.manual_seed(1)
    first, cache = step(model, sequence[:, :-1])
    return torch.cat([first, step(model, sequence[:, -1:], cache)[0]], 1)


def attention_of(layer):
    return layer.attn if hasattr(layer, "attn") else layer.self_attn


def stack_of(model):
    return model.base_model


def double_in_place(module, inputs, output):
    (output[0] if isinstance(output, tuple) else output).mul_(2)


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def setting(**values):
    def change(model):
        for module in layers_of(model)[1].modules():
            for name in vars(module).keys() & values.keys():
                setattr(module, name, values[name])

    return change


def patch_forward(model):
    mlp = layers_of(model)[0].mlp
    mlp.forward = lambda x, forward=mlp.forward: 2 * forward(x)


def hook_in_a_new_dict(model):
    mlp = layers_of(model)[1].mlp
    mlp._forward_hooks = type(mlp._forward_hooks)()
    mlp.register_forward_hook(double_in_place)


def other_activation(model):
    mlp = layers_of(model)[1].mlp
    setattr(mlp, "act" if hasattr(mlp, "act") else "act_fn", nn.ReLU())


def new_bias(model):
    linear = [*layers_of(model)[1].mlp.children()][1]
    size = linear.weight.shape[0 if isinstance(linear, nn.Linear) else 1]
    linear._parameters["bias"] = nn.Parameter(torch.ones(size), requires_grad=False)


def transposed(model):
    attention = attention_of(layers_of(model)[1])
    square = (attention.c_proj if hasattr(attention, "c_proj") else attention.o_proj).weight
    square.data = square.data.t()


def through_the_state_dict(model):
    for name, weight in model.state_dict().items():
        if ".mlp." in name:
            weight.data.mul_(2)


def fewer_layers(model):
    del layers_of(model)[2]
    model.config.num_hidden_layers = 2


def other_class(model):
    mlp = layers_of(model)[1].mlp
    kind = type(mlp)
    mlp.__class__ = type(
        kind.__name__, (kind,), {"forward": lambda self, x: -kind.forward(self, x)}
    )


def other_class_of_a_layer(model):
    layer = layers_of(model)[1]
    kind = type(layer)
    layer.__class__ = type(kind.__name__, (kind,), {"forward": halving(kind.forward)})


def parametrized(model):
    for module in layers_of(model)[1].modules():
        if "weight" in module._parameters:
            nn.utils.parametrize.register_parametrization(module, "weight", nn.Tanh())


def halved(result):
    if isinstance(result, dict):
        result["last_hidden_state"] = result["last_hidden_state"] / 2
        return result
    return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2


def halving(function):
    return functools.wraps(function)(lambda *args, **kwargs: halved(function(*args, **kwargs)))


# Each with whether native code still runs after it.
CHANGES = {
    "eps": (setting(eps=0.5, variance_epsilon=0.5), True),
    "another activation": (other_activation, True),
    "a new bias": (new_bias, True),
    "a write through the state dict": (through_the_state_dict, True),
    "fewer layers": (fewer_layers, True),
    "a transposed weight": (transposed, None),
    "train mode": (lambda model: model.train(), False),
    "a part's train mode": (lambda model: attention_of(layers_of(model)[1]).train(), None),
    "a layer's hook": (lambda m: layers_of(m)[1].register_forward_hook(double_in_place), False),
    "a part's hook": (lambda m: layers_of(m)[1].mlp.register_forward_hook(double_in_place), False),
    "a hook in a new dict": (hook_in_a_new_dict, False),
    "a wrapped part": (
        lambda m: setattr(layers_of(m)[1], "mlp", Doubled(layers_of(m)[1].mlp)),
        False,
    ),
    "a patched part": (patch_forward, False),
    "a part of another class": (other_class, False),
    "a layer of another class": (other_class_of_a_layer, False),
    "parametrized weights": (parametrized, False),
}
if models.RELEASE >= (5, 0):
    CHANGES["scaling"] = (setting(scaling=0.7), True)
    CHANGES["is_causal"] = (setting(is_causal=False), False)
    CHANGES["a config that is not causal"] = (
        lambda m: setattr(m.config, "is_causal", False),
        False,
    )
    CHANGES["fewer layers in the config"] = (
        lambda m: setattr(m.config, "num_hidden_layers", 2),
        None,
    )
if models.RELEASE != (4, 36):  # whose own Llama fails then
    CHANGES["a new order"] = (lambda m: layers_of(m).insert(1, layers_of(m).pop(2)), None)


@pytest.mark.by_release
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call(family, name, place):
    if name == "fewer layers in the config" and family == "gpt2":
        name = "fewer layers"  # GPT-2 does not read that setting.
    dropout = {"attention_dropout": 0.5} if models.RELEASE > (4, 31) else {}
    (change, stays_native), sequence, results = CHANGES[name], tokens(1, 4), []
    for model in both(family, layers=3, **dropout):
        before = scores(model, sequence)
        change(model)
        with models.native_calls() as calls:
            results.append(scores(model, sequence))
    assert_close(*results)
    assert "train" in name or not torch.allclose(before, results[0], atol=1e-3)
    assert stays_native is None or ("dw_program_run" in calls) == stays_native


@pytest.mark.by_release
@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_hook_for_all_modules(family, kind, place):
    def hook(module, inputs, *output):
        if "MLP" in type(module).__name__:
            (*output, inputs[0])[0].mul_(2)

    (plain, ours), sequence = both(family), tokens(1, 4)
    before = scores(ours, sequence)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(hook):
        assert_close(scores(ours, sequence), scores(plain, sequence))
    assert_close(scores(ours, sequence), before, 0)


def patch_targets(model):
    layer = layers_of(model)[0]
    llama = sys.modules[type(layer.mlp).__module__]
    return {
        "the stack": (type(stack_of(model)), "forward"),
        "a layer": (type(layer), "forward"),
        "the attention": (type(layer.self_attn), "forward"),
        "the norm": (type(layer.input_layernorm), "forward"),
        "the activation": (type(layer.mlp.act_fn), "forward"),
        "nn.Linear": (nn.Linear, "forward"),
        "a function of its module": (llama, "rotate_half"),
        "torch's attention": (nn.functional, "scaled_dot_product_attention"),
        "the cache": (transformers.cache_utils.DynamicLayer, "update"),
    }


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(
    "target", patch_targets(plain_model("llama")) if models.RELEASE > (5,) else ()
)
def test_code_that_is_replaced(target, is_early, monkeypatch):
    plain, sequences = plain_model("llama", "sdpa"), (tokens(1, 4), tokens(11, 100))
    before, ours = scores(plain, sequences[0]), None
    if not is_early:
        scores(ours := inject(plain).module, sequences[0])
    owner, name = patch_targets(plain)[target]
    monkeypatch.setattr(owner, name, halving(getattr(owner, name)))
    ours = ours or inject(plain).module
    for sequence in sequences:
        assert_close(scores(ours, sequence), scores(plain, sequence))
    assert not torch.allclose(scores(ours, sequences[0]), before, atol=1e-3)
    monkeypatch.undo()
    with models.native_calls() as calls:
        assert_close(scores(ours, sequences[0]), before)
    assert "dw_program_run" in calls


@pytest.mark.parametrize("path", ["layers.0", "layers.0.input_layernorm", "layers.0.mlp.up_proj"])
def test_a_forward_that_is_patched_on_the_class_of_an_injected_module(path):
    sequence, results = tokens(1, 4), []
    for model in both("llama"):
        scores(model, sequence)
        kind = type(stack_of(model).get_submodule(path))
        with mock.patch.object(kind, "forward", halving(kind.forward)):
            results.append(scores(model, sequence))
    assert_close(*results)


@pytest.mark.by_release
@pytest.mark.skipif(models.RELEASE >= (5, 0), reason="GPT-2 has no mask of its own")
def test_a_change_to_gpt2s_own_mask():
    sequence, results = tokens(1, 4), []
    for model in both("gpt2", "eager"):
        scores(model, sequence)
        layers_of(model)[0].attn.bias.fill_(True)
        results.append(scores(model, sequence))
    assert_close(*results)


class HubNorm(nn.Module):
    def forward(self, hidden_states):
        return nn.functional.rms_norm(hidden_states, (48,), self.weight, self.variance_epsilon)


@from_release(5, 27)
def test_a_kernel_from_the_hub_counts_as_its_class():
    import kernels

    class Repository:
        layer_name = "HubNorm"

        def load(self):
            return HubNorm

    plain, sequence = plain_model("llama"), tokens(1, 4)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": Repository()}}, inherit_mapping=False):
        kernels.kernelize(plain, mode=kernels.Mode.INFERENCE, device="cpu")
    engine = inject(plain)
    norm = layers_of(engine.module)[0].input_layernorm
    assert norm.forward.__func__ is HubNorm.forward
    assert_close(scores(engine, sequence), scores(plain, sequence))
    assert engine.injection_report().stacks[0].native_calls == 2
    norm.forward = lambda x: x
    assert "has its own forward" in engine.injection_report().stacks[0].obstacle


def test_a_state_dict_that_is_held_goes_on_sharing_the_weights(place):
    (plain, ours), sequence = both("gpt2"), tokens(1, 4)
    states = plain.state_dict(), ours.state_dict()
    with pytest.warns(UserWarning, match="a state dict that is still in use"):
        scores(ours, sequence)
    for state in states:
        state["transformer.h.1.mlp.c_fc.weight"].mul_(2)
    assert_close(scores(ours, sequence), scores(plain, sequence))
    del states, state
    with models.native_calls() as calls:
        assert_close(scores(ours, sequence), scores(plain, sequence))
    assert "dw_program_run" in calls


@from_release(5, 0)
def test_what_is_unknown_runs_plain_and_says_why_once():
    plain, sequence = plain_model("llama"), tokens(1, 4)
    extra = copy.deepcopy(plain)
    layers_of(extra)[1].mlp.register_parameter("gate", nn.Parameter(torch.ones(1)))
    for model, options, reason in (
        (extra, {}, "layers.1.mlp has gate, which native code does not know"),
        (plain_model("llama", hidden_act="tanh"), {}, "layers.0.mlp.act_fn is a Tanh"),
        (plain, {"is_causal": False}, "its layers are given is_causal"),
    ):
        engine = inject(model)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for _ in range(3):
                assert_close(engine(sequence, **options).logits, model(sequence, **options).logits)
        assert [reason in str(each.message) for each in said] == [True]
        [(why, count)] = engine.injection_report().stacks[0].plain_calls.items()
        assert (reason in why, count) == (True, 3)
