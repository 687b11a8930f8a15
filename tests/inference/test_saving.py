"""What an injected model saves is the plain model, which opens with no DeepSpeed."""

import io
import pickletools
import zipfile

import pytest
import safetensors.torch
import torch

from . import models
from .models import assert_close, generate, inject, plain_model, tokens

pytestmark = pytest.mark.by_release
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)


def used(family, dtype, **settings):
    """Returns an injected model that has run, its prompt and its logits."""
    ours, prompt = inject(plain_model(family, **settings), dtype).module, tokens(1, 5)
    generate(ours, prompt, 2)
    return ours, prompt, ours(prompt).logits.float()


def tolerance(dtype):
    return 3e-2 if dtype == torch.int8 else 2e-4


@DTYPES
def test_a_pickle_names_nothing_of_ours_or_deepspeeds(family, dtype, place):
    (ours, prompt, expected), file = used(family, dtype), io.BytesIO()
    torch.save(ours, file)
    steps = pickletools.genops(zipfile.ZipFile(file).read("archive/data.pkl"))
    packages = {what.split()[0].partition(".")[0] for step, what, _ in steps if step.code == "c"}
    pythons = {"collections", "copy_reg", "__builtin__"}
    assert packages - pythons <= {"torch", "transformers", "kernels"}  # as the plain model's does
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False).float()
    assert all(each.is_contiguous() for each in loaded.parameters())
    assert_close(loaded(prompt).logits, expected, tolerance(dtype))


@models.from_release(4, 52)
@DTYPES
@pytest.mark.parametrize("gives_state", [False, True])
def test_save_pretrained(family, dtype, gives_state, tmp_path, place):
    ours, prompt, expected = used(family, dtype)
    ours.save_pretrained(tmp_path, **({"state_dict": ours.state_dict()} if gives_state else {}))
    with torch.device("cpu"):  # On a GPU, transformers would fetch kernels from the Hub.
        loaded, notes = type(ours).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(notes.values())
    assert_close(loaded.to(prompt.device).float()(prompt).logits, expected, tolerance(dtype))
    assert_close(ours(prompt).logits.float(), expected, 0)


@models.from_release(4, 52)
def test_a_model_that_holds_an_int8_one_saves_floats(tmp_path):
    whole, prompt = plain_model("llama").half(), tokens(1, 5)
    whole.model = inject(whole.model, torch.int8).module
    whole.save_pretrained(tmp_path)
    loaded = type(whole).from_pretrained(tmp_path).float()
    assert_close(loaded(prompt).logits, whole(prompt).logits.float(), tolerance(torch.int8))


@DTYPES
def test_safetensors_takes_the_state_dict(family, dtype):
    ours, prompt, expected = used(family, dtype, tie_word_embeddings=False)
    other = used(family, dtype, tie_word_embeddings=False)[0]
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(ours.state_dict())))
    with models.native_calls() as calls:
        for model in (ours, other):
            assert_close(model(prompt).logits.float(), expected, 0)
    assert calls.count("dw_program_run") == 2
