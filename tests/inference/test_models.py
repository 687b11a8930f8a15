"""An injected model is still the user's model."""

import copy
import gc
import pickle
import weakref

import deepspeed
import pytest
import torch
import transformers

from . import models
from .models import assert_close, both, generate, inject, layers_of, plain_model, step, tokens

pytestmark = pytest.mark.by_release


def scores(model, prompt, **options):
    return generate(model, prompt, 5, output_scores=True, return_dict_in_generate=True, **options)


def storage_bytes(model):
    values = [each for module in model.modules() for each in vars(module).values()]
    tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, values)]
    storages = [each.untyped_storage() for each in tensors]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.mark.parametrize("rows", [11, 12, 20])
def test_bfloat16_weights_do_not_round_a_float32_models_activations(rows):
    rounded, prompt = plain_model("gpt2").bfloat16(), tokens(1, rows)
    assert_close(inject(rounded)(prompt).logits, rounded.float()(prompt).logits)


def test_the_weights_keep_their_names_and_are_not_copied(family, place):
    plain, ours = (model := plain_model(family)), copy.deepcopy(model)
    before = {name: (each, each.data_ptr()) for name, each in ours.named_parameters()}
    deepspeed.init_inference(ours, dtype=torch.float32, replace_with_kernel_inject=True)
    generate(ours, tokens(1, 3))
    for name, weight in ours.named_parameters():
        is_transposed = family == "gpt2" and ".h." in name and weight.dim() == 2
        assert weight is before[name][0]
        assert is_transposed or weight.data_ptr() == before[name][1], name
    assert storage_bytes(ours) == storage_bytes(plain)
    assert_close(ours.state_dict(), plain.state_dict(), 0)


@pytest.mark.parametrize("assign", [False, True])
def test_other_weights_can_be_loaded(family, assign, place):
    (_, ours), other, prompt = both(family), plain_model(family), tokens(1, 3)
    generate(ours, prompt)
    ours.load_state_dict(other.state_dict(), assign=assign)
    assert torch.equal(generate(ours, prompt), generate(other, prompt))


def test_a_copy_is_injected_and_independent(family, place):
    (plain, ours), prompt = both(family), tokens(1, 3)
    generate(ours, prompt)
    twin = copy.deepcopy(ours)
    for weight in ours.parameters():
        weight.zero_()
    with models.native_calls() as calls:
        assert torch.equal(generate(twin, prompt), generate(plain, prompt))
    assert "dw_program_run" in calls


def test_int8_weights_take_a_byte_each_and_load_back(family, place):
    ours, other = (inject(plain_model(family), torch.int8).module for _ in range(2))
    named = layers_of(ours).named_parameters()
    matrices = [each for name, each in named if each.dim() == 2 and name.endswith("weight")]
    assert {each.dtype for each in matrices} == {torch.int8}
    other.load_state_dict(ours.state_dict())
    prompt = tokens(1, 4)
    assert torch.equal(other(prompt).logits, ours(prompt).logits)
    with pytest.raises(TypeError, match=r"weight is int8 here, but torch\.float32 in the state"):
        ours.load_state_dict(plain_model(family).state_dict())
    with pytest.raises(TypeError, match=r"weight is int8 in the state dict, but torch\.float32"):
        both(family)[1].load_state_dict(ours.state_dict())


def test_hidden_states_and_attentions(family, place):
    (plain, ours), prompt = both(family, "eager", layers=3), tokens(2, 4)
    for name in ("hidden_states", "attentions", "hidden_states"):
        with models.native_calls() as calls:
            actual = scores(ours, prompt, **{f"output_{name}": True})[name]
        assert_close(actual, scores(plain, prompt, **{f"output_{name}": True})[name])
        assert ("dw_program_run" in calls) == (name == "hidden_states")


def test_gradients_are_the_plain_models_where_they_are_asked_for(family, place):
    (plain, ours), gradients = both(family), []
    embeddings = torch.randn(1, 4, 48, requires_grad=True)
    with torch.enable_grad():
        assert not ours(tokens(1, 4)).logits.requires_grad
        for model in (plain, ours):
            weight = list(layers_of(model)[1].parameters())[2]
            loss = model(inputs_embeds=embeddings).logits.sum()
            to_input = torch.autograd.grad(loss, embeddings)
            weight.requires_grad_()
            loss = model(inputs_embeds=embeddings.detach()).logits.sum()
            gradients.append((to_input, torch.autograd.grad(loss, weight)))
    assert_close(*gradients, 1e-3)


@models.from_release(4, 55)
def test_torch_compile_sees_the_plain_layers(family):
    (plain, ours), prompt = both(family), tokens(1, 4)
    assert_close(torch.compile(ours, backend="eager")(prompt).logits, plain(prompt).logits)


@pytest.mark.filterwarnings("ignore:.*runs transformers' own layers")
def test_cross_attention(place):
    (plain, ours), prompt = both("gpt2", add_cross_attention=True), tokens(1, 4)
    options = {"encoder_hidden_states": torch.randn(1, 5, 48)}
    assert_close(step(ours, prompt, **options)[0], step(plain, prompt, **options)[0])


def test_the_call_that_speech_apps_make(place):
    plain, prompt = plain_model("gpt2").half().float(), tokens(1, 4)
    engine = deepspeed.init_inference(
        model=copy.deepcopy(plain).half(),
        mp_size=1,
        dtype=torch.float32,
        replace_method="auto",
        replace_with_kernel_inject=True,
        enable_cuda_graph=True,
    ).to(prompt.device)
    engine.module.reset_cache()
    assert torch.equal(generate(engine.module.eval(), prompt), generate(plain, prompt))
    engine.destroy()
    assert torch.equal(generate(inject(engine.module), prompt), generate(plain, prompt))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_half_weights_stay_so_in_a_float32_model_until_they_must_change(half, place):
    rounded, other = plain_model("gpt2").to(half), plain_model("gpt2")
    ours, plain = inject(rounded).module, copy.deepcopy(rounded).float()
    assert storage_bytes(ours) < 0.7 * storage_bytes(plain)
    for prompt in (tokens(2, 3), tokens(11, 100), tokens(1, 100)):
        assert_close(scores(ours, prompt).scores, scores(plain, prompt).scores)
    assert_close(pickle.loads(pickle.dumps(ours)).state_dict(), plain.state_dict(), 0)

    learner = copy.deepcopy(ours).requires_grad_()
    with torch.enable_grad():
        learner(prompt).logits.sum().backward()
    assert {each.grad.dtype for each in learner.parameters()} == {torch.float32}
    ours.load_state_dict(other.state_dict())
    assert_close(ours.state_dict(), other.state_dict(), 0)


def test_a_model_is_freed_as_soon_as_it_is_dropped(family):
    ours = both(family)[1]
    generate(ours, tokens(1, 3))
    gc.collect()  # The engine is in a cycle.
    weight = weakref.ref(next(layers_of(ours).parameters()))
    gc.disable()
    try:
        del ours
        assert weight() is None
    finally:
        gc.enable()


def test_a_subclass_of_a_stack_and_layers_in_another_module(place):
    class Voice(transformers.GPT2Model):
        pass

    config, prompt = plain_model("gpt2").config, tokens(1, 4)
    plain = torch.nn.ModuleDict({"voice": models.randomized(Voice(config).to(prompt.device))})
    plain["loose"] = copy.deepcopy(plain.voice.h)
    engine = inject(plain)
    assert_close(engine.module.voice(prompt)[0], plain.voice(prompt)[0])
    hidden = torch.randn(1, 4, 48)
    assert_close(engine.module.loose[0](hidden)[0], plain.loose[0](hidden)[0])
    report = engine.injection_report()
    assert [(each.name, each.native_calls) for each in report.stacks] == [("voice", 1)]
    assert "a known stack must hold GPT2Block" in report.left_out["loose"]


def test_another_family_is_named_and_runs_as_it_is():
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": 2, "vocab_size": models.VOCABULARY}
    plain = transformers.OpenAIGPTLMHeadModel(transformers.OpenAIGPTConfig(**sizes)).eval()
    with pytest.warns(UserWarning, match="OpenAIGPTLMHeadModel has none. It runs as") as said:
        engine, prompt = inject(plain), tokens(2, 6)
    assert [each.filename for each in said if "has none" in str(each.message)] == [models.__file__]
    assert torch.equal(engine(prompt).logits, plain(prompt).logits)
    assert "transformer.h: not injected, because no family" in str(engine.injection_report())
    with pytest.raises(ValueError, match="OpenAIGPTLMHeadModel has none to quantize"):
        inject(plain, torch.int8)


def test_the_report(family):
    engine = inject(plain_model(family))
    generate(engine, tokens(11, 100), 3)
    name, label, matrices = {"gpt2": ("transformer", "GPT-2", 8), "llama": ("model", "Llama", 14)}[
        family
    ]
    assert str(engine.injection_report()).splitlines() == [
        f"{name}: 2 layers of {label}, native",
        "  native calls: 2",
        "  plain calls: 1, because it has over 1024 tokens, the most for one native call",
        f"Injected linear layers: {matrices + 1} (0 of int8)",
    ]
    assert inject(plain_model(family), torch.int8).injection_report().int8_layers == matrices + 1
