"""What save_pretrained() writes of a LoRA model, and how Init reads it back."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from _deepwheel.compat.linear import saving, unmerged
from deepspeed.linear import QuantizationConfig
from safetensors.torch import load_file, save_file

from .architectures import (
    QUANTIZATION,
    assert_same,
    cases,
    logits,
    lora_for,
    opened,
    plain_model,
    tuned,
)

pytestmark = [pytest.mark.by_release, pytest.mark.by_system]
KIND, LORA = transformers.AutoModelForCausalLM, lora_for("llama")
UNMERGED = "deepwheel_unmerged.tensors"


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def saved(folder, quantization=QUANTIZATION, name="llama", **options):
    plain_model(name).save_pretrained(folder / "base")
    model = tuned(opened(KIND, folder / "base", lora_for(name), quantization))
    model.save_pretrained(folder / "tuned", **options)
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", cases("llama", "gpt2", "mixtral"))
def test_a_large_model_is_merged_a_block_at_a_time(name, tmp_path, monkeypatch):
    model, folder = saved(tmp_path, name=name), tmp_path / "tuned"
    whole = load_file(folder / "model.safetensors")
    whole = {key: each.clone() for key, each in whole.items()}
    with monkeypatch.context() as patches:
        patches.setattr(saving, "PART_BYTES", 1)
        model.save_pretrained(folder)
    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    assert len(files) == 2
    torch.testing.assert_close({k: files[f][k] for k, f in index["weight_map"].items()}, whole)
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in whole.values())
    assert torch.equal(logits(opened(KIND, folder, lora_for(name), QUANTIZATION)), logits(model))
    del files
    model.save_pretrained(folder)
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize("options", [{"max_shard_size": 3000}, {"variant": "tuned"}])
def test_transformers_options(options, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "PART_BYTES", 1)
    model, folder = saved(tmp_path, **options), tmp_path / "tuned"
    options = {"variant": options.get("variant")}
    assert torch.equal(logits(opened(KIND, folder, LORA, QUANTIZATION, **options)), logits(model))
    assert_same(logits(opened(KIND, folder, **options)), logits(model))


@pytest.mark.parametrize(
    ("lora", "quantization"),
    [
        (lora_for("llama", lora_alpha=1), QUANTIZATION),
        (lora_for("llama", target_mods=["q_proj"]), QUANTIZATION),
        (LORA, None),
        (lora_for("llama", lora_r=3), None),
    ],
)
def test_other_settings_give_the_same_model(lora, quantization, tmp_path):
    model = saved(tmp_path)
    assert_same(logits(opened(KIND, tmp_path / "tuned", lora, quantization)), logits(model))


def test_another_format_quantizes_the_base_alone(tmp_path):
    model, four_bits = saved(tmp_path, None), QuantizationConfig(q_bits=4, group_size=16)
    ours = opened(KIND, tmp_path / "tuned", LORA, four_bits)
    expected = opened(KIND, tmp_path / "base", LORA, four_bits)
    expected.load_state_dict(model.state_dict())
    assert torch.equal(logits(ours), logits(expected))


def test_another_type_or_class_keeps_the_adapters(tmp_path):
    layer = saved(tmp_path).model.layers[1].mlp.up_proj
    body = opened(
        transformers.AutoModel, tmp_path / "tuned", LORA, QUANTIZATION, torch_dtype=torch.bfloat16
    )
    ours = body.layers[1].mlp.up_proj
    assert torch.equal(ours.weight, layer.weight)
    assert torch.equal(ours.lora_weight_2.weight, layer.lora_weight_2.weight.bfloat16())


@pytest.mark.parametrize("lora", [None, lora_for("llama", lora_r=3)])
def test_adapters_are_never_rounded_away(lora, tmp_path):
    saved(tmp_path)
    with pytest.raises(ValueError, match=r"adapters of rank 2.*LoRAConfig\(lora_r=2\)"):
        opened(KIND, tmp_path / "tuned", lora, QUANTIZATION)


def test_a_model_that_was_saved_over_ours_wins(tmp_path):
    saved(tmp_path)
    (other := plain_model("llama")).save_pretrained(tmp_path / "tuned")
    with pytest.warns(UserWarning, match="does not match the weights beside it"):
        assert_same(logits(opened(KIND, tmp_path / "tuned", LORA)), logits(other))


def test_a_damaged_file_is_named(tmp_path):
    saved(tmp_path)
    (path := tmp_path / "tuned" / UNMERGED).write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{UNMERGED} is damaged"):
        opened(KIND, path.parent, LORA, QUANTIZATION)


def test_a_failed_save_leaves_the_earlier_one(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    model, before = tuned(saved(tmp_path)), contents(tmp_path / "tuned")
    with pytest.raises(ValueError, match=r"call model\.push_to_hub"):
        model.save_pretrained(tmp_path / "tuned", push_to_hub=True)
    with pytest.raises(ValueError, match=r"no values for model\.layers\.0\.self_attn\.q_proj"):
        model.save_pretrained(tmp_path / "tuned", state_dict=model.lm_head.state_dict())
    monkeypatch.setattr(unmerged, "write", fail)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path / "tuned")
    assert contents(tmp_path / "tuned") == before


def test_a_folder_with_the_raw_state_is_refused_and_migrates(tmp_path):
    """Stock DeepSpeed and deepwheel 0.1.0 wrote such folders."""
    model, folder = saved(tmp_path, None), tmp_path / "tuned"
    (folder / UNMERGED).unlink()
    state = {key: each for key, each in model.state_dict().items() if key != "lm_head.weight"}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"would drop.*load_state_dict"):
        opened(KIND, folder, LORA)
    again = opened(KIND, tmp_path / "base", LORA)
    again.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    assert torch.equal(logits(again), logits(model))


def test_the_stored_form(tmp_path):
    """Written out by hand. It must load in every later release."""
    plain, name = plain_model("llama"), "model.layers.0.self_attn.q_proj"
    plain.get_submodule(name).weight.copy_(torch.tensor([0, 1, 2, 3, -12, 12, 0, 0]).repeat(16, 2))
    plain.get_submodule(name).weight += 3 * 2 * 0.5 * 0.25
    plain.save_pretrained(tmp_path)
    note = {"exponent_bits": 2, "mantissa_bits": 1, "has_zero": True, "group_size": 8}
    note.update(shape=[16, 16], is_transposed=False, dtype="float32", scale=3)
    tensors = {
        f"{name}.weight": torch.tensor([[0x10, 0x32, 0x7F, 0, 0, 0, 0, 0x40]] * 32).byte(),
        f"{name}.lora_weight_1.weight": torch.full((2, 16), 0.5),
        f"{name}.lora_weight_2.weight": torch.full((16, 2), 0.25),
    }
    described = {"version": 1, "layers": {name: note}, "new": ["model.norm.weight"], "plain": []}
    save_file(tensors, tmp_path / UNMERGED, {"deepwheel": json.dumps(described)})
    model = opened(KIND, tmp_path, LORA, QuantizationConfig(q_bits=4, group_size=8))
    torch.testing.assert_close({key: model.state_dict()[key] for key in tensors}, tensors)
    assert model.model.norm.weight.requires_grad


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_stays_mapped(tmp_path):
    models = [saved(tmp_path), opened(KIND, tmp_path / "tuned", LORA, QUANTIZATION)]
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert torch.equal(*map(logits, models))
