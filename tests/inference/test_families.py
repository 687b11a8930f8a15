"""Every family in the registry gives the plain model's results, from native code."""

from pathlib import Path

import pytest
import torch
from _deepwheel.inference import families as descriptions
from _deepwheel.inference.registry import families

from .families import VARIANTS, attentions_of, generated, is_native, logits_in_steps, model_of
from .models import assert_close, inject, native_calls, relative_error, tokens

STEPS = [3, 1, 1, 2, 1]  # They go past every sliding window, and two such fit a GPU's call.


def padded(batch=2):
    sequence = tokens(batch, sum(STEPS))
    sequence[-1, :2] = 0
    return sequence


def expected_calls(name):
    if not is_native(name):
        return 0
    return {"bert": 1, "whisper": len(STEPS) - 1}.get(name, len(STEPS))


def test_each_family_has_a_test_and_a_short_file():
    assert {each.name for each in families()} == {each.family for each in VARIANTS.values()}
    for file in Path(descriptions.__file__).parent.glob("*.py"):
        assert len(file.read_text(encoding="utf-8").splitlines()) < 40, file.name


@pytest.mark.by_release
@pytest.mark.filterwarnings("ignore:.*runs transformers' own layers")
@pytest.mark.parametrize(
    ("name", "attention"), [(name, each) for name in VARIANTS for each in attentions_of(name)]
)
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


@pytest.mark.parametrize("name", VARIANTS)
def test_a_long_prompt_and_then_tokens(name):
    plain, sequence, steps = model_of(name), tokens(1, 103), [100, 1, 1, 1]
    ours = inject(plain).module
    with native_calls() as calls:
        actual = logits_in_steps(ours, sequence, steps)
    assert_close(actual, logits_in_steps(plain, sequence, steps))
    assert calls.count("dw_program_run") == (0 if name == "bert" else 3)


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
