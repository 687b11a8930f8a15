"""Every family in the registry gives the plain model's results, from native code."""

from pathlib import Path

import pytest
import torch
from _deepwheel.inference import families as descriptions
from _deepwheel.inference.registry import families
from _deepwheel.native.program import MOST_ROWS

from .families import (
    LAYERS,
    VARIANTS,
    attentions_of,
    generated,
    is_native,
    logits_in_steps,
    model_of,
)
from .models import assert_close, inject, native_calls, relative_error, tokens
from .quantized import with_weights_of

STEPS = [3, 1, 1, 2, 1]  # They go past every sliding window, and two such fit a GPU's call.
EVERY_ATTENTION = pytest.mark.parametrize(
    ("name", "attention"), [(name, each) for name in VARIANTS for each in attentions_of(name)]
)


def padded(steps=STEPS):
    sequence = tokens(2, sum(steps))
    sequence[-1, :2] = 0
    return sequence


def expected_calls(name, steps=STEPS):
    if not is_native(name):
        return 0
    return 1 if name == "bert" else len(steps)


def test_each_family_has_a_test_and_a_short_file():
    assert {each.name for each in families()} == {each.family for each in VARIANTS.values()}
    for file in Path(descriptions.__file__).parent.glob("*.py"):
        assert len(file.read_text(encoding="utf-8").splitlines()) < 40, file.name


@pytest.mark.by_release
@pytest.mark.filterwarnings("ignore:.*runs transformers' own layers")
@EVERY_ATTENTION
def test_a_family_with_its_options(name, attention, place):
    plain = model_of(name, attention)
    engine = inject(plain)
    for sequence in (padded(), tokens(1, sum(STEPS))):  # With no padding, sdpa gets no mask.
        with native_calls() as calls:
            actual = logits_in_steps(engine.module, sequence, STEPS)
        assert_close(actual, logits_in_steps(plain, sequence, STEPS))
        assert calls.count("dw_program_run") == expected_calls(name), engine.injection_report()
    if name != "bert":
        prompt = padded()[:, :4]
        assert torch.equal(
            *(generated(each, prompt, num_beams=2) for each in (engine.module, plain))
        )


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float16, 5e-3), (torch.bfloat16, 4e-2), (torch.int8, 5e-2)], ids=str
)
@pytest.mark.parametrize("name", VARIANTS)
def test_a_family_in_a_narrow_type(name, dtype, bound, place):
    plain, sequence = model_of(name), tokens(1, sum(STEPS))
    for weight in plain.parameters():
        weight.copy_(weight.to(torch.float16 if dtype == torch.int8 else dtype))
    engine = inject(plain, dtype)
    with native_calls() as calls:
        actual = logits_in_steps(engine.module, sequence, STEPS)
    assert calls.count("dw_program_run") == expected_calls(name), engine.injection_report()
    assert bool(engine.injection_report().int8_layers) == (dtype == torch.int8)
    assert relative_error(actual, logits_in_steps(plain, sequence, STEPS)) < bound
    if place == "host":  # Its kernels for many rows are others.
        prompt = tokens(1, 60)
        both = (logits_in_steps(each, prompt, [40, 20]) for each in (engine.module, plain))
        assert relative_error(*both) < bound


@pytest.mark.parametrize("name", VARIANTS)
def test_a_family_in_four_bits(name, place):
    plain, sequence = model_of(name), tokens(1, sum(STEPS))
    engine = inject(plain, torch.int8, quant={"weight": {"num_bits": 4}})
    with native_calls() as calls:
        actual = logits_in_steps(engine.module, sequence, STEPS)
    assert calls.count("dw_program_run") == expected_calls(name), engine.injection_report()
    assert engine.injection_report().int4_layers
    expected = logits_in_steps(with_weights_of(engine.module, plain), sequence, STEPS)
    assert relative_error(actual, expected) < (6e-2 if place == "host" else 1e-2)


@pytest.mark.by_release
@pytest.mark.filterwarnings("ignore:.*runs transformers' own layers")
@EVERY_ATTENTION
def test_long_prompts_in_one_call(name, attention):
    plain, steps = model_of(name, attention), [70, 33, 1]
    ours = inject(plain).module
    for sequence in (padded(steps), tokens(1, sum(steps))):
        with native_calls() as calls:
            actual = logits_in_steps(ours, sequence, steps)
        assert_close(actual, logits_in_steps(plain, sequence, steps))
        assert calls.count("dw_program_run") == expected_calls(name, steps)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_prompt_too_long_for_one_call_and_then_tokens(name):
    plain, sequence, steps = model_of(name), tokens(MOST_ROWS // 100 + 1, 103), [100, 1, 1, 1]
    ours = inject(plain).module
    with native_calls() as calls:
        actual = logits_in_steps(ours, sequence, steps)
    assert_close(actual, logits_in_steps(plain, sequence, steps))
    assert calls.count("dw_program_run") == (0 if name == "bert" else 3)


@pytest.mark.by_release
@pytest.mark.filterwarnings("ignore:.*runs transformers' own layers")
@pytest.mark.parametrize("way", ["argument", "config"])
@pytest.mark.parametrize("name", [name for name in VARIANTS if attentions_of(name)])
def test_every_layers_hidden_states(name, way):
    plain, inputs = model_of(name), {"input_ids": tokens(2, 4), "use_cache": False}
    if name == "whisper":
        plain, inputs["encoder_hidden_states"] = plain.model.decoder, torch.randn(2, 6, 32)
    if name == "bert":
        del inputs["use_cache"]
    if way == "config":
        plain.config.output_hidden_states = True
    else:
        inputs["output_hidden_states"] = True
    ours = inject(plain).module
    with native_calls() as calls:
        actual = ours(**inputs).hidden_states
    assert len(actual) == LAYERS + 1
    assert_close(actual, plain(**inputs).hidden_states)
    assert calls.count("dw_program_run") == is_native(name)


def test_a_sliding_window_outlasts_its_buffer(place):
    plain, sequence, steps = model_of("gemma3"), tokens(1, 80), [1, 1, 2, 4] * 10
    assert_close(
        *(logits_in_steps(each, sequence, steps) for each in (inject(plain).module, plain))
    )


@pytest.mark.by_release
@pytest.mark.filterwarnings("ignore:.*runs transformers' own layers")
def test_whisper_suppresses_the_same_tokens():
    plain, options = model_of("whisper"), {"output_scores": True, "return_dict_in_generate": True}
    options.update(suppress_tokens=[2, 5, 90], begin_suppress_tokens=[7], num_beams=2)
    both = [
        generated(each, tokens(2, 1), **options).scores for each in (inject(plain).module, plain)
    ]
    assert_close(*both)
    assert [int(each[0].isinf().sum()) for each in both[0][:2]] == [4, 3]
