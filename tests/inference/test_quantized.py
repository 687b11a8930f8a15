"""Models with int8 and int4 weights: their rounding, their head, and what they save and load."""

import copy
import io

import psutil
import pytest
import safetensors.torch
import torch
from _deepwheel.inference import rounding
from _deepwheel.inference.rounding import Scheme

from . import models
from .models import generate, inject, layers_of, plain_model, relative_error, tokens
from .quantized import with_weights_of

pytestmark = pytest.mark.by_release
BITS = pytest.mark.parametrize("bits", [8, 4])


def quantized(model, bits, **settings):
    return inject(model, torch.int8, quant={"weight": {"num_bits": bits, **settings}}).module


def q4_0(weight):
    """Rounds as llama.cpp's Q4_0 is defined: each 32 weights' largest becomes the code -8."""
    groups = weight.reshape(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    return ((groups / scales).round().clamp(-8, 7) * scales.half()).view_as(weight)


@BITS
@pytest.mark.parametrize("length", [1, 5, 20])
def test_results_are_those_of_the_stored_weights(family, bits, length, place):
    plain, prompt = plain_model(family, width=64), tokens(1, length)
    ours = quantized(plain, bits)
    with models.native_calls() as calls:
        logits = ours(prompt).logits
    assert {"dw_program_run", "dw_expand_matrix"} & {*calls}
    bound = 6e-2 if bits == 4 and place == "host" else 1e-2  # A CPU rounds to 8 bits for int4.
    assert relative_error(logits, with_weights_of(ours, plain)(prompt).logits) < bound
    assert relative_error(logits, plain(prompt).logits) < (0.06 if bits == 8 else 0.6)


@BITS
def test_a_gradient_passes_through(family, bits):
    plain = plain_model(family)
    ours, gradients = quantized(plain, bits), []
    given = torch.randn(1, 3, 48)
    for model in (ours, with_weights_of(ours, plain)):
        with torch.enable_grad():
            x = given.to(model.dtype).requires_grad_()
            gradients += torch.autograd.grad(model(inputs_embeds=x).logits[..., 0].sum(), x)
    assert relative_error(*gradients) < 2e-2


@pytest.mark.parametrize(("bits", "most"), [(8, 8.26), (4, 4.51)])
def test_the_bits_that_a_weight_takes(family, bits, most):
    plain = plain_model(family, width=256)
    state = layers_of(quantized(plain, bits)).state_dict()
    named = layers_of(plain).named_parameters()
    for name, weight in ((name, each) for name, each in named if each.dim() == 2):
        if weight.shape[1] != 70:  # Such a row is padded, or has one scale.
            stored = state[name].nbytes + state[name.replace("weight", "scale")].nbytes
            assert bits < 8 * stored / weight.numel() < most


@BITS
@pytest.mark.parametrize(("groups", "found"), [(1, 1), (2, 2), (3, 4), (8, 8), (100, 8)])
def test_q_groups_is_the_fewest_groups_of_a_row(bits, groups, found):
    plain, prompt = plain_model("llama", width=256), tokens(1, 3)
    ours = quantized(plain, bits, q_groups=groups)
    assert layers_of(ours)[0].self_attn.q_proj.scale.numel() == 256 * found
    assert relative_error(ours(prompt).logits, with_weights_of(ours, plain)(prompt).logits) < 0.1


@pytest.mark.parametrize("seed", range(4))
def test_int4_rounds_closer_than_q4_0(seed):
    torch.manual_seed(seed)
    weight = torch.randn(64, 256) * torch.randn(64, 256).abs() ** (seed / 4) * 10.0 ** (seed - 3)
    ours = rounding.as_floats(rounding.quantized(weight, Scheme(4)))
    assert (ours - weight).norm() < 0.98 * (q4_0(weight) - weight).norm()


def test_int4_favours_the_weights_of_large_inputs(family, place):
    plain, state = plain_model(family, width=128), torch.get_rng_state()
    norm, linear = next(
        (each.ln_1, each.attn.c_attn)
        if family == "gpt2"
        else (each.input_layernorm, each.self_attn.q_proj)
        for each in layers_of(plain)
    )
    norm.weight[::32] = 30
    name = next(name for name, each in plain.named_modules() if each is linear)
    twin = with_weights_of(quantized(plain, 4), plain).get_submodule(name)
    exact, ours = (each.weight.t() if family == "gpt2" else each.weight for each in (linear, twin))
    assert (ours - exact)[:, ::32].norm() < 0.6 * (q4_0(exact) - exact)[:, ::32].norm()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_stack_with_no_embedding_is_rounded_too():
    plain, x = plain_model("gpt2").transformer, torch.randn(1, 3, 48)
    del plain.wte
    ours = quantized(plain, 4)
    expected = with_weights_of(ours, plain)(inputs_embeds=x)[0]
    assert relative_error(ours(inputs_embeds=x.half())[0], expected) < 6e-2


@BITS
def test_zeros_stay_and_what_is_not_finite_shows(bits):
    weight = torch.randn(4, 64)
    weight[0], weight[1, 3], weight[2, 40] = 0, torch.nan, torch.inf
    back = rounding.as_floats(rounding.quantized(weight, Scheme(bits)))
    assert back.isfinite().all(1).tolist() == [True, False, False, True]
    assert not back[0].any()


@BITS
def test_rounding_needs_no_copy_of_the_matrix(bits, monkeypatch):
    weight, process, sizes = torch.randn(8192, 4096).bfloat16(), psutil.Process(), []
    store = rounding._as_stored
    monkeypatch.setattr(
        rounding, "_as_stored", lambda x: sizes.append(process.memory_info().rss) or store(x)
    )
    before = process.memory_info().rss
    codes = rounding.quantized(weight, Scheme(bits)).weight
    assert max(sizes) - before < codes.nbytes + weight.nbytes / 2


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize(("saved", "loading"), [(4, 4), (4, 8), (8, 4)])
def test_a_state_dict_brings_its_format(family, saved, loading, place):
    ours = quantized(plain_model(family, width=128), saved, q_groups=2)
    other, prompt = quantized(plain_model(family, width=128), loading), tokens(1, 4)
    other(prompt)
    other.load_state_dict(through_safetensors(ours.state_dict()))
    with models.native_calls() as calls:
        assert torch.equal(other(prompt).logits, ours(prompt).logits)
    assert calls.count("dw_program_run") == 2
    assert other.state_dict().keys() == ours.state_dict().keys()


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("weight_format", lambda x: None, "weight_format is None"),
        ("weight_format", lambda x: x + torch.tensor([0, -1, 0]), r"is \[4, 47, 32\]"),
        ("weight_format", lambda x: x + torch.tensor([-1, 0, 0]), r"is \[3, 48, 32\]"),
        ("scale", lambda x: None, "not the quantized weights"),
        ("scale", lambda x: x[1:], "not the quantized weights"),
        ("weight", lambda x: x[:, :16], "not the quantized weights"),
    ],
)
def test_a_state_dict_that_is_not_whole_is_refused(key, change, message):
    ours, prompt = quantized(plain_model("llama"), 4), tokens(1, 4)
    state, before = dict(ours.state_dict()), ours(prompt).logits
    name = f"model.layers.0.self_attn.q_proj.{key}"
    state[name] = change(state[name])
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=False)
    assert torch.equal(ours(prompt).logits, before)


@models.from_release(4, 52)
@pytest.mark.parametrize("is_tied", [False, True])
def test_four_bits_save_as_the_plain_model(family, is_tied, tmp_path):
    plain, prompt = plain_model(family, tie_word_embeddings=is_tied), tokens(1, 5)
    ours, file = quantized(plain, 4), io.BytesIO()
    ours.save_pretrained(tmp_path)
    torch.save(ours, file)
    for loaded in (
        type(plain).from_pretrained(tmp_path),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == is_tied
        assert relative_error(loaded.float()(prompt).logits, ours(prompt).logits.double()) < 4e-2


@models.from_release(4, 52)
def test_a_head_is_saved_after_the_config_has_been_untied(family, tmp_path):
    plain = plain_model(family, tie_word_embeddings=True)
    ours = quantized(plain, 8)
    ours.config.tie_word_embeddings = False
    ours.save_pretrained(tmp_path)
    loaded = type(plain).from_pretrained(tmp_path)
    assert torch.equal(loaded.lm_head.weight.half(), plain.lm_head.weight.half())


@BITS
def test_the_head_is_int8_and_the_embedding_stays(family, bits, place):
    plain = plain_model(family, tie_word_embeddings=True)
    ours = quantized(plain, bits)
    assert ours.lm_head.weight.dtype == torch.int8
    assert torch.equal(ours.get_input_embeddings().weight, plain.lm_head.weight.half())
    assert generate(ours, tokens(1, 3)).shape == (1, 11)


def test_outliers_of_the_final_norm_do_not_magnify_the_heads_errors(place):
    plain, prompt = plain_model("gpt2", width=64, tie_word_embeddings=False), tokens(1, 5)
    plain.transformer.ln_f.weight[:3] = 64
    plain.lm_head.weight[:, :3] /= 64
    ours = quantized(plain, 8)
    other = quantized(plain_model("gpt2", width=64, tie_word_embeddings=False), 8)
    other.load_state_dict(through_safetensors(ours.state_dict()))
    x = plain.transformer(prompt)[0].half()
    expected = plain.lm_head(x.float())
    unscaled = rounding.as_floats(rounding.quantized(plain.lm_head.weight, Scheme(8)))
    for model in (ours, other):
        error = relative_error(model.lm_head(x), expected)
        assert error < relative_error(x.float() @ unscaled.t(), expected) / 3


def test_a_tied_head_follows_its_embedding(family):
    ours = quantized(plain_model(family, tie_word_embeddings=True), 8)
    x = torch.randn(2, 48).half()

    def assert_tied(model, dtype):
        expected = x.double() @ model.get_input_embeddings().weight.double().t()
        assert relative_error(model.lm_head(x), expected) < 1e-2
        assert model.lm_head.weight.dtype == dtype

    ours.get_input_embeddings().weight.normal_()
    assert_tied(copy.deepcopy(ours), torch.int8)
    ours.get_input_embeddings().load_state_dict({"weight": torch.randn(models.VOCABULARY, 48)})
    assert_tied(ours, torch.int8)
    ours.tie_weights()
    assert_tied(ours, torch.float16)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_takes_float_weights_exactly(family, is_tied):
    ours, source = (quantized(plain_model(family, tie_word_embeddings=is_tied), 8) for _ in "ab")
    state = {key: each for key, each in source.state_dict().items() if "lm_head" not in key}
    embedding = source.get_input_embeddings().weight
    floats = embedding if is_tied else torch.randn_like(embedding)
    ours.load_state_dict({**state, "lm_head.weight": floats})
    assert torch.equal(ours.lm_head.weight, floats)
    ours.load_state_dict(source.state_dict())
    prompt = tokens(1, 4)
    assert torch.equal(ours(prompt).logits, source(prompt).logits)


def test_a_head_that_is_to_be_trained_becomes_floats():
    ours, x = quantized(plain_model("llama"), 4), torch.randn(2, 48).half()
    before = ours.lm_head(x)
    assert ours.lm_head.requires_grad_().weight.requires_grad
    assert relative_error(ours.lm_head(x), before.double()) < 2e-3


def test_the_vocabulary_can_grow(family):
    ours, prompt = quantized(plain_model(family), 8), tokens(1, 4)
    before = ours(prompt).logits
    ours.resize_token_embeddings(models.VOCABULARY + 3)
    assert relative_error(ours(prompt).logits[..., :-3], before.double()) < 2e-2
