"""Each option of init_inference() works, or is refused by name."""

import copy
import json
import pickle

import deepspeed
import pytest
import safetensors.torch
import torch
import transformers

from . import families, models
from .models import assert_close, generate, inject, plain_model, relative_error, tokens

pytestmark = pytest.mark.by_release
GROUPS = {"num_bits": 8, "group_size": 2, "group_dim": 1, "symmetric": False}


def engine_of(model, is_injected=True, dtype=torch.float32, **options):
    return deepspeed.init_inference(
        model, dtype=dtype, replace_with_kernel_inject=is_injected, **options
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.int8, "quant": {"weight": {"num_bits": 3}}}, "num_bits is 3"),
        ({"dtype": torch.int8, "quant": {"weight": {"q_type": "asymmetric"}}}, "q_type is asym"),
        ({"dtype": torch.int8, "quant": {"weight": {"q_groups": 0}}}, "q_groups is 0"),
        ({"dtype": torch.int8, "quant": {"enabled": False}}, "quant.enabled is false"),
        ({"dtype": torch.int8, "quant": {"qkv": {"enabled": False}}}, "qkv.enabled is false"),
        ({"dtype": torch.int8, "is_injected": False}, "int8 needs replace_with_kernel_inject"),
        ({"quant": {"weight": {"num_bits": 8}}}, "num_bits works only with dtype=torch.int8"),
        ({"quant": {"activation": {"enabled": True}}}, "quant.activation"),
        ({"dtype": torch.float64}, "dtype"),
        ({"zero": {"stage": 3}}, "zero has no effect"),
        ({"checkpoint_config": {"checkpoint_dir": "saved"}}, "checkpoint_config has no effect"),
        ({"training_mp_size": 2}, "training_mp_size"),
        ({"tensor_parallel": {"tp_size": 2, "enabled": False}}, "tensor_parallel.enabled"),
        ({"triangular_masking": False}, "triangular_masking"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_option_that_would_be_ignored_is_refused(options, message):
    model = plain_model("llama")
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        engine_of(model, **options)
    assert pickle.dumps(model) == before


def test_options_that_change_nothing_are_taken():
    options = {"max_out_tokens": 1, "quant": {"enabled": False}, "zero": {"stage": 0}}
    plain, prompt = plain_model("llama"), tokens(1, 4)
    assert torch.equal(generate(inject(plain, **options), prompt), generate(plain, prompt))


@pytest.mark.parametrize("is_injected", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_ropes_frequencies_keep_their_precision(dtype, is_injected):
    plain, prompt = plain_model("llama", positions=4096), tokens(1, 6)
    for weight in plain.parameters():
        weight.copy_(weight.to(dtype))
    ours = engine_of(copy.deepcopy(plain), is_injected, dtype).to(prompt.device)
    if models.RELEASE >= (4, 38):  # Earlier ones have tables, and only as long as the prompt.
        far = {
            "position_ids": 600 * torch.arange(6)[None],
            "attention_mask": torch.ones_like(prompt),
        }
        error = relative_error(ours(prompt, **far).logits, plain(prompt, **far).logits)
        assert error < 6 * torch.finfo(dtype).eps
    frequencies = [each for name, each in ours.named_buffers() if "inv_freq" in name]
    assert {each.dtype for each in frequencies} == {torch.float32}


def listed(state, folder):
    names = [*state]
    for file, part in (("a.bin", names[::2]), ("b.safetensors", names[1::2])):
        save = torch.save if file.endswith("bin") else safetensors.torch.save_file
        save({name: state[name].clone() for name in part}, folder / file)
    return {"type": "BLOOM", "version": 1.0, "checkpoints": ["a.bin", "b.safetensors"]}


def as_a_dict(model, folder):
    return {"checkpoint": listed(model.state_dict(), folder), "base_dir": str(folder)}


def as_a_listing_from_notepad(model, folder):
    text = json.dumps(listed(model.state_dict(), folder), indent=1).replace("\n", "\r\n")
    (folder / "Listing.JSON").write_bytes(text.encode("utf-8-sig"))
    return {"checkpoint": str(folder / "Listing.JSON")}


def as_a_file_with_no_prefix(model, folder):
    prefix = f"{model.base_model_prefix}."
    state = {name.removeprefix(prefix): each for name, each in model.state_dict().items()}
    torch.save(state, folder / "weights.pt", _use_new_zipfile_serialization=False)
    return {"checkpoint": str(folder / "weights.pt")}


def as_a_training_checkpoint(model, folder):
    (folder / "step 5").mkdir()
    torch.save({"module": model.state_dict()}, folder / "step 5/mp_rank_00_model_states.pt")
    (folder / "latest").write_text("step 5\n")
    return {"checkpoint": str(folder)}


def by_save_pretrained(model, folder):
    model.save_pretrained(folder, max_shard_size="40KB")
    return {"checkpoint": str(folder)}


def by_save_mp_checkpoint_path(model, folder):
    inject(model, save_mp_checkpoint_path=str(folder / "first"))
    return {
        "checkpoint": str((folder / "first").rename(folder / "moved") / "ds_inference_config.json")
    }


def on_meta(model):
    with torch.device("meta"):
        return type(model)(model.config).eval()


@pytest.mark.by_system
@pytest.mark.parametrize(
    "save",
    [
        *(as_a_dict, as_a_listing_from_notepad, as_a_file_with_no_prefix),
        *(as_a_training_checkpoint, by_save_pretrained, by_save_mp_checkpoint_path),
    ],
)
def test_the_forms_of_checkpoint(family, save, tmp_path):
    saved, prompt, folder = plain_model(family), tokens(1, 4), tmp_path / "é 模型"
    folder.mkdir()
    options = save(saved, folder)
    engines = [
        engine_of(model, is_injected, **options)
        for is_injected in (False, True)
        for model in (plain_model(family), on_meta(saved))
    ]
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        file.write_bytes(b"")  # No weight may still view it.
    for engine in engines:
        assert_close(engine.to(prompt.device)(prompt).logits, saved(prompt).logits)
        is_tied = engine.lm_head.weight is engine.get_input_embeddings().weight
        assert is_tied == (family == "gpt2")


@pytest.mark.parametrize("name", ["gpt-j", "gpt-neo", "bert", "gemma3"])
def test_a_meta_model_gets_the_buffers_that_no_file_holds(name, tmp_path):
    if not families.attentions_of(name):
        pytest.skip("transformers is too old")
    saved, sequence = families.model_of(name), tokens(1, 6)
    ours = engine_of(on_meta(saved), dtype=torch.int8, **as_a_dict(saved, tmp_path))
    both = (families.logits_in_steps(each, sequence, [5, 1]) for each in (ours.to("cpu"), saved))
    assert relative_error(*both) < 5e-2


class Trap:
    def __reduce__(self):
        return print, ("The file ran code.",)


def test_a_bad_checkpoint_is_named_and_changes_nothing(tmp_path):
    model, state, file = plain_model("gpt2"), plain_model("gpt2").state_dict(), tmp_path / "w.pt"
    before, last = copy.deepcopy(model.state_dict()), "transformer.ln_f.bias"
    for stored, kind, message in (
        ({key: state[key] for key in state.keys() - {last}}, ValueError, f"lacks 1 .* {last}"),
        ({**state, last: torch.ones(3)}, ValueError, rf"{last} as torch.float32 of shape \(3,\)"),
        ({**state, "extra": Trap()}, pickle.UnpicklingError, "could run any code"),
        ([1], TypeError, "holds no state dict"),
    ):
        torch.save(stored, file)
        with pytest.raises(kind, match=message):
            engine_of(model, checkpoint=str(file))
    for checkpoint, kind, message in (
        (str(tmp_path / "absent"), FileNotFoundError, "absent, which does not exist"),
        (str(tmp_path), ValueError, "which has none of"),
        ({"checkpoints": ["absent.pt"]}, FileNotFoundError, "lists absent.pt"),
        ({"type": "Megatron", "checkpoints": [str(file)]}, ValueError, "the type Megatron"),
    ):
        with pytest.raises(kind, match=message):
            engine_of(model, checkpoint=checkpoint)
    assert_close(model.state_dict(), before, 0)
    for options in ({}, {"set_empty_params": True}):
        with pytest.raises(ValueError, match="on the meta device, so it needs checkpoint"):
            engine_of(on_meta(model), **options)


@pytest.mark.filterwarnings("ignore:.*runs transformers' own layers")
@pytest.mark.parametrize("is_an_option", [False, True])
def test_weight_quantization(is_an_option):
    from deepspeed.inference.quantization import quantization

    def quantized(model):
        forms = {"post_init_quant": {"mlp": GROUPS}}
        if is_an_option:
            return inject(model, torch.float16, quant={"weight": forms}).module
        ours, config = inject(model, torch.float16).module, {"weight_quantization": forms}
        return quantization._init_group_wise_weight_quantization(ours, config)

    plain, prompt = plain_model("llama"), tokens(1, 4)
    ours = quantized(plain)
    assert type(ours.model.layers[0].mlp.up_proj).__name__ == "QuantizedLinear"
    assert relative_error(ours(prompt).logits, plain(prompt).logits) < 1e-2
    with pytest.raises(ValueError, match=r"matches transformer\.h\.0\.mlp\.c_fc, but .* no Conv1D"):
        quantized(plain_model("gpt2"))


@models.from_release(4, 36)
def test_the_engine_is_the_model_of_a_pipeline(family):
    import tokenizers

    vocabulary = {f"w{number}": number for number in range(models.VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")

    def pipeline(model):
        return transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")

    def answer(pipe):
        return pipe("w5 w17 w40", do_sample=False, max_new_tokens=6)

    expected = answer(pipe := pipeline(plain_model(family)))
    pipe.model = inject(pipe.model)
    assert answer(pipe) == answer(pipeline(pipe.model)) == expected
    assert pipe.model.injection_report().stacks[0].native_calls == 12
