"""An injected model generates the plain model's tokens."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from _deepwheel.native import library
from deepspeed.model_implementations import DeepSpeedTransformerInference

from . import models
from .models import assert_close, both, from_release, generate, inject, plain_model, step, tokens

pytestmark = pytest.mark.by_release
ATTENTIONS = pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("gpt2", "eager"),
        ("llama", "eager"),
        pytest.param("gpt2", "sdpa", marks=from_release(4, 42)),
        pytest.param("llama", "sdpa", marks=from_release(4, 36)),
    ],
)


def padded_prompt(batch=3, length=6):
    prompt = tokens(batch, length)
    prompt[1, :2] = prompt[-1, :5] = 0
    return prompt


@ATTENTIONS
@pytest.mark.by_system
def test_greedy_tokens_through_the_engine_and_the_module(family, attention, place):
    plain, prompt = plain_model(family, attention), padded_prompt()
    engine, expected = inject(plain), generate(plain, prompt, 5)
    assert all(
        isinstance(each, DeepSpeedTransformerInference) for each in models.layers_of(engine.module)
    )
    assert expected[:, 6:].unique().numel() > 5
    assert torch.equal(generate(engine, prompt, 5), expected)
    assert torch.equal(generate(engine.module, prompt[:1], 5), expected[:1])
    assert_close(engine(prompt[:1]).logits, plain(prompt[:1]).logits)


@ATTENTIONS
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"num_beams": 4, "num_return_sequences": 2, "length_penalty": 0.0},
        {"num_beams": 3, "do_sample": True, "top_k": 30, "repetition_penalty": 10.0},
        {"do_sample": True, "num_return_sequences": 5},
        {"use_cache": False},
        pytest.param({"cache_implementation": "static"}, marks=from_release(4, 52)),
    ],
    ids=str,
)
def test_other_ways_to_generate(family, attention, options, place):
    plain, prompt = plain_model(family, attention), padded_prompt()
    if "cache_implementation" in options:
        options = {**options, "disable_compile": True}
    expected = generate(plain, prompt, 12, **options)
    assert torch.equal(generate(inject(plain), prompt, 12, **options), expected)


def test_beams_with_few_rows(family, place):
    (plain, ours), prompt = both(family), tokens(1, 3)
    assert torch.equal(
        generate(ours, prompt, 5, num_beams=3), generate(plain, prompt, 5, num_beams=3)
    )


def test_a_helper_model_whose_guesses_get_cropped(family, place):
    (plain, ours), (_, helper), prompt = both(family), both(family, layers=1), tokens(1, 6)
    assert torch.equal(
        generate(ours, prompt, 20, assistant_model=helper), generate(plain, prompt, 20)
    )


@pytest.mark.needs_hardware("its length")
def test_1500_new_tokens_after_150(family, place):
    plain, prompt = plain_model(family, positions=1650, width=32), tokens(1, 150)
    result = generate(inject(plain), prompt, 1500)
    # One pass of the plain model shows what it would choose at every position.
    logits = plain(result[:, :-1], attention_mask=torch.ones_like(result[:, :-1])).logits[0, 149:]
    chosen = logits.gather(1, result[0, 150:, None])[:, 0]
    assert result.shape == (1, 1650)
    assert_close(chosen, logits.amax(1))


def test_any_order_of_batches_and_prompts(family, place):
    plain, ours = both(family)
    for batch, length in ((1, 5), (4, 5), (1, 1), (1, 1), (16, 9), (2, 70), (100, 1), (1, 2)):
        prompt = tokens(batch, length)
        assert torch.equal(generate(ours, prompt, 4), generate(plain, prompt, 4))


@pytest.mark.parametrize("least", [{"min_new_tokens": 3}, {"min_length": 7}], ids=str)
def test_the_end_is_suppressed_for_as_long_as_in_the_plain_model(least):
    (plain, ours), (_, helper), prompt = both("gpt2"), both("gpt2", layers=1), tokens(1, 4)
    options = {"output_scores": True, "return_dict_in_generate": True, "eos_token_id": [3, 5]}
    expected = generate(plain, prompt, 6, **options, **least)
    actual = generate(ours, prompt, 6, **options, **least)
    assert_close(actual.scores, expected.scores)
    assert [int(each.isinf().sum()) for each in actual.scores[:4]] == [2, 2, 2, 0]
    helped = generate(ours, prompt, 6, assistant_model=helper, **options, **least)
    assert torch.equal(helped.sequences, expected.sequences)


def test_the_users_own_logits_processors():
    class Needy(transformers.LogitsProcessor):
        def __call__(self, input_ids, scores, bonus):
            return scores + bonus

    def only_even(input_ids, scores):
        return scores.index_fill(1, torch.arange(1, models.VOCABULARY, 2), -torch.inf)

    (plain, ours), prompt, listed = both("gpt2"), tokens(1, 4), transformers.LogitsProcessorList
    for processor in (transformers.NoRepeatNGramLogitsProcessor(1), only_even):
        actual = generate(ours, prompt, logits_processor=listed([processor]))
        assert torch.equal(actual, generate(plain, prompt, logits_processor=listed([processor])))
    assert not (actual[:, 4:] % 2).any()
    with pytest.raises(ValueError, match="bonus"):
        generate(ours, prompt, logits_processor=listed([Needy()]))


@from_release(4, 36)
def test_padding_with_no_mask_still_gets_its_warning():
    ours, prompt = both("gpt2")[1], torch.tensor([[0, 5, 6]])
    with mock.patch.object(transformers.modeling_utils.logger, "warning_once") as warn:
        ours(prompt, attention_mask=prompt != 0)
        assert not warn.called
        ours(prompt)
    assert "attention_mask" in warn.call_args.args[0]


def test_prompts_given_as_embeddings(family, place):
    (plain, ours), prompt = both(family), torch.randn(2, 48, 7).transpose(1, 2)
    assert_close(ours(inputs_embeds=prompt).logits, plain(inputs_embeds=prompt).logits)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50}),
        ("gpt2", {"scale_attn_weights": False, "layer_norm_epsilon": 0.1}),
        ("gpt2", {"reorder_and_upcast_attn": True, "width": 20}),
        *(("gpt2", {"activation_function": name}) for name in ("gelu", "relu", "silu", "tanh")),
        ("gpt2", {"width": 4 * 260, "initializer_range": 0.02, "layers": 1}),
        ("llama", {"rope_theta": 100.0, "rms_norm_eps": 0.1, "tie_word_embeddings": True}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "positions": 8}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 18, "hidden_act": "gelu"}),
    ],
    ids=str,
)
def test_the_models_settings_count(family, settings, place):
    (plain, ours), sequence = both(family, "eager", **copy.deepcopy(settings)), tokens(2, 14)
    own, theirs, length = None, None, 0
    for new in sequence.split([4, 1, 1, 3, 1, 1, 1, 1, 1], 1):
        mask = torch.ones(2, length := length + new.shape[1])
        actual, own = step(ours, new, own, attention_mask=mask)
        expected, theirs = step(plain, new, theirs, attention_mask=mask)
        assert_close(actual, expected, 1e-3)


@from_release(4, 52)
@ATTENTIONS
def test_a_mask_of_four_dimensions(family, attention, place):
    (plain, ours), prompt = both(family, attention), tokens(2, 6)
    mask = torch.where((torch.rand(2, 1, 6, 6) < 0.5) | torch.eye(6).bool(), 0.0, -1e9)
    assert_close(
        ours(prompt, attention_mask=mask).logits, plain(prompt, attention_mask=mask).logits
    )


def logits_by_steps(model, sequence):
    cache, pieces = None, []
    for new in sequence.split([sequence.shape[1] - 3, 1, 1, 1], 1):
        logits, cache = step(model, new, cache)
        pieces.append(logits)
    return torch.cat(pieces, 1)


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float16, 3e-3), (torch.bfloat16, 3e-2), (torch.int8, 5e-2)], ids=str
)
@pytest.mark.parametrize("length", [6, 60])
@pytest.mark.by_system
def test_narrow_types_against_float32(family, dtype, bound, length, place):
    active = torch.float16 if dtype == torch.int8 else dtype
    plain, sequence = plain_model(family, "eager").to(active), tokens(1, length)
    actual = logits_by_steps(inject(plain, dtype).module, sequence)
    assert actual.dtype == plain(sequence).logits.dtype
    assert models.relative_error(actual, plain.float()(sequence).logits) < bound


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [6, 60])
def test_under_autocast(weights, length, place):
    plain, sequence = plain_model("gpt2", "eager").to(weights), tokens(1, length)
    ours = inject(plain, weights).module
    with torch.autocast(sequence.device.type, torch.bfloat16), models.native_calls() as calls:
        actual = logits_by_steps(ours, sequence)
    assert (actual.dtype, calls[-2]) == (torch.bfloat16, "dw_program_run")
    assert models.relative_error(actual, plain.double()(sequence).logits) < 3e-2


@pytest.mark.parametrize("beams", [1, 3])
def test_each_token_takes_one_call_for_all_layers(family, beams, place):
    _, ours = both(family, layers=3)
    replays = library.info().graph_replays
    with models.native_calls() as calls:
        generate(ours, tokens(1, 2), 6, num_beams=beams, output_hidden_states=True)
    assert calls.count("dw_map_rows") <= 7  # The final norm, which the first step checks.
    others = [name for name in calls if name != "dw_map_rows"]
    assert others == ["dw_program_run", "dw_matmul"] * 6  # The last is the output head.
    # On a GPU a size's first call launches each kernel, and the rest replay a graph.
    assert library.info().graph_replays - replays == (4 if place == "cuda" else 0)
