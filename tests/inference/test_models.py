"""An injected model is still the user's model."""

import copy
import io
import pickle

import deepspeed
import pytest
import torch
import transformers
from torch import nn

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


def test_the_weights_keep_their_names_and_are_not_copied(family, place):
    plain, ours = both(family)
    generate(ours, tokens(1, 3))
    assert_close(ours.state_dict(), plain.state_dict(), 0)
    assert storage_bytes(ours) == storage_bytes(plain)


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_a_saved_model_is_a_plain_one(family, dtype, place):
    ours, prompt, file = inject(plain_model(family), dtype).module, tokens(1, 5), io.BytesIO()
    expected = ours(prompt).logits.float()
    torch.save(ours, file)
    assert b"deepwheel" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False).float()
    assert_close(loaded(prompt).logits, expected, 3e-2 if dtype == torch.int8 else 2e-4)


@models.from_release(4, 52)
def test_save_pretrained(family, tmp_path):
    plain, ours = both(family)
    ours.save_pretrained(tmp_path)
    assert_close(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict(), 0)


def test_int8_weights_take_a_byte_each_and_load_back(family, place):
    ours, other = (inject(plain_model(family), torch.int8).module for _ in range(2))
    matrices = [each for each in layers_of(ours).parameters() if each.dim() == 2]
    assert {each.dtype for each in matrices} == {torch.int8}
    other.load_state_dict(ours.state_dict())
    prompt = tokens(1, 4)
    assert torch.equal(other(prompt).logits, ours(prompt).logits)
    with pytest.raises(TypeError, match=r"weight is int8 here, but torch\.float32 in the state"):
        ours.load_state_dict(plain_model(family).state_dict())


def test_hidden_states_and_attentions(family, place):
    (plain, ours), prompt = both(family, "eager", layers=3), tokens(2, 4)
    for name in ("hidden_states", "attentions", "hidden_states"):
        with models.native_calls() as calls:
            actual = scores(ours, prompt, **{f"output_{name}": True})[name]
        assert_close(actual, scores(plain, prompt, **{f"output_{name}": True})[name])
        assert ("dw_program_run" in calls) == (name == "hidden_states")


def hidden_of(output):
    return output[0] if isinstance(output, tuple) else output


def double_in_place(module, inputs, output):
    hidden_of(output).mul_(2)


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def patch_forward(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


CHANGES = {
    "a layer's hook": lambda layers: layers[1].register_forward_hook(double_in_place),
    "a part's hook": lambda layers: layers[1].mlp.register_forward_hook(double_in_place),
    "a wrapped part": lambda layers: setattr(layers[1], "mlp", Doubled(layers[1].mlp)),
    "a patched part": lambda layers: patch_forward(layers[0].mlp),
}
if models.RELEASE != (4, 36):  # whose own Llama fails then
    CHANGES["a new order"] = lambda layers: layers.insert(1, layers.pop(2))


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_to_the_modules_count(family, change, place):
    prompt, results = tokens(1, 3), []
    for model in both(family, layers=3):
        generate(model, prompt)
        CHANGES[change](layers_of(model))
        results.append(scores(model, prompt).scores)
    assert_close(*results)


def test_a_change_between_layers_that_they_cannot_see_counts(family, place):
    prompt, results = tokens(1, 3), []
    for model in both(family, layers=3):
        first = layers_of(model)[0]

        def hook(module, inputs, output, first=first):
            if module is first:
                double_in_place(module, inputs, output)

        with nn.modules.module.register_module_forward_hook(hook), torch.inference_mode():
            results.append(scores(model, prompt).scores)
    assert_close(*results)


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
    for prompt in (tokens(2, 3), tokens(1, 70)):
        assert_close(scores(ours, prompt).scores, scores(plain, prompt).scores)
    assert_close(pickle.loads(pickle.dumps(ours)).state_dict(), plain.state_dict(), 0)

    learner = copy.deepcopy(ours).requires_grad_()
    with torch.enable_grad():
        learner(prompt).logits.sum().backward()
    assert {each.grad.dtype for each in learner.parameters()} == {torch.float32}
    ours.load_state_dict(other.state_dict())
    assert_close(ours.state_dict(), other.state_dict(), 0)


_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 97}
OTHER_FAMILIES = {
    "BertForMaskedLM": {"intermediate_size": 40},
    "OPTForCausalLM": {"ffn_dim": 40, "word_embed_proj_dim": 32},
    "GPTNeoForCausalLM": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "GPTJForCausalLM": {"rotary_dim": 4},
    "GPTNeoXForCausalLM": {"intermediate_size": 40},
    "BloomForCausalLM": {},
}


@pytest.mark.parametrize("name", OTHER_FAMILIES)
def test_another_family_is_named_and_runs_as_it_is(name):
    kind, prompt = getattr(transformers, name), tokens(2, 6)
    plain = models.randomized(kind(kind.config_class(**_SIZES, **OTHER_FAMILIES[name])))
    mask = torch.tensor([[1] * 6, [0] * 2 + [1] * 4])
    with pytest.warns(UserWarning, match=f"{name} has none. It runs as it is"):
        engine = inject(plain)
    assert torch.equal(
        engine(prompt, attention_mask=mask).logits, plain(prompt, attention_mask=mask).logits
    )
    if "Causal" in name:
        options = {"num_beams": 2, "pad_token_id": 0}
        assert torch.equal(generate(engine, prompt, **options), generate(plain, prompt, **options))
    with pytest.raises(ValueError, match=f"{name} has none to quantize"):
        inject(plain, torch.int8)
