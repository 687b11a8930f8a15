"""PEFT's adapters over an injected model give what they give over the plain one."""

import copy
import warnings

import pytest
import torch

from ..support import installs
from ..support.processes import in_fresh_process


def with_lora(model, **options):
    """Adds an adapter whose weights depend on nothing but their shapes."""
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", **options)
    model, generator = peft.get_peft_model(model, config).eval(), torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_B" in name or "lora_A" in name:
            weight.copy_(0.15 * torch.randn(weight.shape, generator=generator))
    return model


def matrices(model):
    named = model.named_parameters()
    return {
        each.dtype
        for name, each in named
        if ".0." in name and "lora" not in name and name.endswith("weight") and each.dim() == 2
    }


@torch.no_grad()
def compare(family, dtype, folder):
    from ..inference.models import inject, native_calls, plain_model, relative_error, tokens

    torch.manual_seed(0)
    base, prompt = plain_model(family), tokens(2, 6)
    tuned = with_lora(copy.deepcopy(base))
    untuned, expected = base(prompt).logits, tuned(prompt).logits
    bound = 6e-2 if dtype == torch.int8 else 1e-5
    assert relative_error(untuned, expected) > 0.3

    def assert_gives(model, logits):
        assert relative_error(model(prompt).logits, logits) < bound

    for ours in (inject(tuned, dtype).module, with_lora(inject(base, dtype).module)):
        assert matrices(ours) == {dtype}
        assert_gives(ours, expected)
        ours.merge_adapter()
        assert_gives(ours, expected)
        ours.unmerge_adapter()
        with ours.disable_adapter():
            assert_gives(ours, untuned)
        merged = ours.merge_and_unload(safe_merge=True)
        with native_calls() as calls:
            assert_gives(merged, expected)
        assert matrices(merged) == {dtype}
        assert "dw_program_run" in calls
        merged.save_pretrained(folder)
        assert_gives(type(base).from_pretrained(folder).float(), expected)

    if dtype == torch.int8:  # DoRA reads the base layer's weights at every call.
        tuned = with_lora(copy.deepcopy(base), use_dora=True)
        with pytest.warns(UserWarning, match="not plain LoRA keep float16"):
            assert_gives(inject(tuned, dtype), tuned(prompt).logits)
        with pytest.warns(UserWarning, match="not plain LoRA keep float16"):
            assert_gives(with_lora(inject(base, dtype).module, use_dora=True), tuned(prompt).logits)


def compare_all(folder):
    warnings.simplefilter("ignore")
    for family in ("gpt2", "llama"):
        for dtype in (torch.float32, torch.int8):
            compare(family, dtype, folder / f"{family}-{dtype}")


def test_adapters_before_and_after_injection_and_merged(tmp_path):
    in_fresh_process(compare_all, tmp_path, path=installs.alone(installs.PEFT))
